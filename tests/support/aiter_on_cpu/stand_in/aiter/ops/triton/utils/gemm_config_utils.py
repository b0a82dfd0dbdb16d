import functools
import json
from pathlib import Path

from aiter.jit.utils.chip_info import get_gfx_runtime
from aiter.ops.triton.utils.config_utils import AITER_TRITON_CONFIGS_PATH


@functools.cache
def _get_gemm_config_cached(config_name, M, N, K, bounds, backend, B):
    family = config_name.lower().replace("-", "_")
    folder = Path(AITER_TRITON_CONFIGS_PATH) / get_gfx_runtime() / "triton/gemm" / family
    files = [folder / f"{config_name}{batch}-N={N}-K={K}.json" for batch in (f"-B={B}", "")]
    own = next(filter(Path.exists, files), None)
    buckets = json.loads((own or folder / "DEFAULT.json").read_text())
    for bound in bounds or (1, 4, 8, 16, 32, 64, 128, 256, 512, 1024):
        if bound >= M and f"M_LEQ_{bound}" in buckets:
            return buckets[f"M_LEQ_{bound}"], bool(own)
    return buckets["any"], False


def get_gemm_config(config_name, M, N, K, bounds=None, backend=None, B=None):
    tiles, is_tuned = _get_gemm_config_cached(config_name, M, N, K, bounds, backend, B)
    return dict(tiles), is_tuned
