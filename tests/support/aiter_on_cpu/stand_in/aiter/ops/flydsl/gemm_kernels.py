import itertools
import os


def get_flydsl_splitk_hgemm_kernels(dtype, out_dtype, *, m, n, k):
    """Like AITER's, this list has kernels that do not fit the shape, which its tuner leaves out."""
    variants = range(int(os.environ.get("STAND_IN_FLYDSL_VARIANTS", 1)))
    sizes = itertools.product((16, 512), (64, 96), (1, 2, 3), variants)
    return {
        f"flydsl_gemm_t{tile_m}x{tile_n}_split{splits}_v{variant}": {
            **{"tile_m": tile_m, "tile_n": tile_n, "tile_k": 64, "split_k": splits},
            "b_preshuffle": False,
        }
        for tile_m, tile_n, splits, variant in sizes
    }
