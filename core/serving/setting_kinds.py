"""Tells from its name whether a variable is a server's setting, and whether a setting is lossy.

A lossy setting can change a model's answers by more than rounding does.
"""

import json
import re

from rocmtune.core.serving.argv import json_object
from rocmtune.core.session.server_run import UNSET
from rocmtune.core.session.settings import Value

_OFF = (UNSET, "auto", "none", "0", "false")
_FULL_PRECISION = (UNSET, "auto", "f32", "float32", "float")
# The first pattern that is found in a setting's name gives the values at which it is exact.
_EXACT_VALUES: list[tuple[str, tuple[str, ...]]] = [
    (
        r"(kv|index)_cache_dtype|cache_type_[kv]$",
        (*_FULL_PRECISION, "bf16", "bfloat16", "f16", "float16"),
    ),
    (r"dtype$", _FULL_PRECISION),
    (r"accept_threshold", (UNSET, "1", "1.0")),
    (r"rejection_sample_method", (UNSET, "standard", "strict")),
    # Below this many tokens the activations stay in bf16, so 0 is its most lossy value.
    (r"bf16_fp8_moe_bound|simulate_acc", (UNSET,)),
    (
        r"hf_overrides|model_override|override_kv|generation_config|chat_template$|rope_|yarn_"
        r"|^(model|model_path|tokenizer|tokenizer_path|revision|hf_config_path|lora_modules)$",
        (),
    ),
    (
        r"quant|fp[48]_?bmm|mxfp4_intermediate|fp[48]_(dispatch|attn|per_token|prefill)|lossy"
        r"|load_dummy|fake_eplb|acceptance|relaxed_mtp|e8m0|disable_sliding_window|tf32"
        r"|cast_bf16_to_fp16|routing_simulation|kv_sharing_fast_prefill",
        _OFF,
    ),
]

_SETTING_PREFIXES = (
    *("AITER_", "AMDGCN_", "AMD_", "CK_", "FLYDSL_", "GPU_", "HIP_", "HIPBLASLT_", "HSA_"),
    *("MIOPEN_", "MORI_", "RCCL_", "ROCBLAS_", "ROCM_", "ROCR_", "ROCSHMEM_", "ROC_", "TENSILE_"),
    *("CUBLAS", "CUDA_", "CUDNN_", "DG_", "FLASH_ATTENTION_", "FLASHINFER_", "NCCL_", "NVSHMEM_"),
    *("PYTORCH_", "TORCH", "TRITON_", "SAFETENSORS_", "TOKENIZERS_", "TRANSFORMERS_"),
    *("HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_ENDPOINT"),
    *("GLOO_", "UCX_", "MOONCAKE_", "MC_", "NIXL_", "LMCACHE_", "RUNAI_", "DISABLE_ADDMM_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "MALLOC_", "OPTIMIZE_EPILOGUE"),
    *("USE_ROCM_", "LD_PRELOAD", "PYTHONPATH", "ROCMTUNE_WINNERS"),
)
# An image's build leaves these behind. They say what is installed, and change nothing.
_OF_THE_INSTALLATION = re.compile(
    r".*_(VERSION|BRANCH|COMMIT|REPO|REF|TAG|ARCH_LIST)|.*_(BUILD|IMAGE)_(URL|PIPELINE)"
    r"|(ROCM|HIP|CUDA|CUDNN|NCCL|RCCL)_(PATH|HOME|ROOT|DIR)|PYTORCH_ROCM_ARCH|PYTORCH_BUILD_.*"
    r"|VLLM_(TARGET_DEVICE|USAGE_SOURCE)"
)
_OVERRIDES_A_VERSION = re.compile(r".*_(OVERRIDE|FLASH_ATTN)_.*")


def is_lossy(setting: str, value: Value) -> bool:
    """Returns whether changing a flag or a variable to this value can change answers."""
    name = re.sub(r"\W+", "_", setting).strip("_").lower()
    if name.endswith("load_format"):
        return value == "dummy"
    for pattern, exact in _EXACT_VALUES:
        if re.search(pattern, name):
            return str(value).lower() not in exact
    # A draft is checked by the model itself, so only the rule that accepts it can do harm.
    keys = json_object(value) or {}
    is_draft = "speculative" in name
    return any(
        is_lossy(f"{setting}.{key}", inner if isinstance(inner, Value) else json.dumps(inner))
        for key, inner in keys.items()
        if inner is not None and not (is_draft and re.search("quant|dtype", key))
    )


def is_setting(name: str, own_prefixes: tuple[str, ...] = ()) -> bool:
    """Returns whether an exported variable is a setting, given the framework's own prefixes."""
    is_a_label = _OF_THE_INSTALLATION.fullmatch(name) and not _OVERRIDES_A_VERSION.fullmatch(name)
    return name.startswith(_SETTING_PREFIXES + own_prefixes) and not is_a_label
