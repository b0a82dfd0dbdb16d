import json
from pathlib import Path

from aiter.jit.utils.chip_info import get_gfx_runtime
from aiter.ops.triton.utils.config_utils import AITER_TRITON_CONFIGS_PATH


def _get_gemm_config_cached(config_name, M, N, K):
    family = config_name.lower().replace("-", "_")
    folder = Path(AITER_TRITON_CONFIGS_PATH) / get_gfx_runtime() / "triton/gemm" / family
    own = folder / f"{config_name}-N={N}-K={K}.json"
    buckets = json.loads((own if own.exists() else folder / "DEFAULT.json").read_text())
    fitting = [f"M_LEQ_{b}" for b in (1, 4, 8, 16, 32, 64, 128, 256, 512, 1024) if M <= b]  # noqa: SIM300
    return next(buckets[name] for name in (*fitting, "any") if name in buckets), own.exists()


def get_gemm_config(config_name, M, N, K):
    return _get_gemm_config_cached(config_name, M, N, K)


def compute_splitk_params(config, K):
    return config
