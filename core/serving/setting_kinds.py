"""Tells from its name whether an exported variable is a server's setting."""

import re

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


def is_setting(name: str, own_prefixes: tuple[str, ...] = ()) -> bool:
    """Returns whether an exported variable is a setting, given the framework's own prefixes."""
    is_a_label = _OF_THE_INSTALLATION.fullmatch(name) and not _OVERRIDES_A_VERSION.fullmatch(name)
    return name.startswith(_SETTING_PREFIXES + own_prefixes) and not is_a_label
