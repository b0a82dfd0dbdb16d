"""The FlyDSL kernels of the bf16 and a8w8_bpreshuffle tables, from the lists of AITER's tuners.

A row names its kernel, which FlyDSL compiles on its first use, so an export needs no build.
"""

import math
import random
from collections.abc import Iterator, Sequence

from rocmtune.core.backends.aiter import installation
from rocmtune.core.backends.aiter.tables.kinds import TABLE_KINDS
from rocmtune.core.backends.aiter.tables.table import Row
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.session.records import Params

LIBTYPE = "flydsl"
TABLES = ("bf16", "a8w8_bpreshuffle")
_MOST_SPLIT_TILES = 128


def offers(gemm: StackGemm) -> list[Params]:
    """Returns every kernel that fits the GEMM, the likeliest first.

    There are none without FlyDSL, as AITER then ignores such a row.
    """
    is_offered = (gemm.table, gemm.shape.dtype) in zip(TABLES, ("bf16", "fp8"), strict=True)
    if not (is_offered and installation.module("ops.flydsl.utils").is_flydsl_available()):
        return []
    return _likeliest_first(gemm, list(_of_bf16(gemm) if gemm.table == "bf16" else _of_fp8(gemm)))


def _of_bf16(gemm: StackGemm) -> Iterator[Params]:
    m, n, k = gemm.shape.m, gemm.shape.n, gemm.shape.k
    lister = installation.module("ops.flydsl.gemm_kernels").get_flydsl_splitk_hgemm_kernels
    kernels = lister("bf16", "bf16", m=m, n=n, k=k)
    tallest = max(m, min((each["tile_m"] for each in kernels.values()), default=m))
    for number, name in enumerate(sorted(kernels)):
        kernel = kernels[name]
        splits, tile_m, tile_n = kernel["split_k"], kernel["tile_m"], kernel["tile_n"]
        divides = n % tile_n == k % (splits * kernel["tile_k"]) == 0
        has_counters = splits == 1 or math.ceil(m / tile_m) * (n // tile_n) <= _MOST_SPLIT_TILES
        is_laid_out_alike = kernel.get("b_preshuffle", False) == gemm.is_preshuffled
        if divides and has_counters and is_laid_out_alike and tile_m <= tallest:
            yield {"solidx": number, "splitK": splits, "kernelName": name}


def _of_fp8(gemm: StackGemm) -> Iterator[Params]:
    lists = installation.module("ops.flydsl.gemm_tune.flydsl_gemm_a8w8_bpreshuffle_common")
    for pipeline in lists.PIPELINES:
        for number, kernel in pipeline.kernels_list.items() if "fp8" in pipeline.q_dtypes_w else ():
            if pipeline.fits(kernel, gemm.shape.m, gemm.shape.n, gemm.shape.k):
                yield {"kernelId": number, "splitK": 0, "kernelName": kernel.name}


def _likeliest_first(gemm: StackGemm, kernels: Sequence[Params]) -> list[Params]:
    """Puts the kernels that won the nearest shapes of the tables in use before all others.

    The others are shuffled, as a list is in the order of its tiles and only its head is timed.
    """

    def distance(row: Row) -> float:
        sizes = zip("MNK", (gemm.shape.m, gemm.shape.n, gemm.shape.k), strict=True)
        return sum(abs(math.log(int(row.cells[name]) / size)) for name, size in sizes)

    rows = installation.tables_in_use(TABLE_KINDS[gemm.table]).rows
    ours = sorted((row for row in rows if row.cells.get("libtype") == LIBTYPE), key=distance)
    nearest = {row.cells["kernelName"]: distance(row) for row in reversed(ours)}
    shuffled = random.Random(0).sample(list(kernels), len(kernels))
    return sorted(shuffled, key=lambda kernel: nearest.get(str(kernel["kernelName"]), math.inf))
