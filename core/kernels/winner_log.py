"""Says, under AITER_LOG_TUNED_CONFIG, which shapes our own dispatch has a winner for.

A 16-bit GEMM's miss has the form of AITER's, so that `rocmtune configs harvest` reads both.
"""

import functools
import logging
import os

from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.kernels.tensors import TORCH_DTYPE_NAMES
from rocmtune.core.kernels.winners_file import WinnerRow
from rocmtune.core.measure.contracts import Workload
from rocmtune.core.session.records import describe


def log_lookup(workload: Workload, row: WinnerRow | None) -> None:
    if os.environ.get("AITER_LOG_TUNED_CONFIG", "0") in ("", "0"):
        return
    if row is None:
        outcome = "not found tuned config in rocmtune, will use default config!"
    else:
        winner = row.winner
        outcome = (
            f"is tuned as M:{winner.M} in {row.place}: {winner.provider} {describe(winner.params)}"
        )
    _logger().info("shape is %s, %s", _shape_text(workload), outcome)


def _shape_text(workload: Workload) -> str:
    if not isinstance(workload, Gemm) or workload.is_scaled or workload.batch > 1:
        return repr(workload)
    dtype = f"'torch.{TORCH_DTYPE_NAMES[workload.dtype]}'"
    sizes = f"M:{workload.m}, N:{workload.n}, K:{workload.k}"
    return f"{sizes} dtype={dtype} otype={dtype} bias={workload.bias}"


@functools.cache
def _logger() -> logging.Logger:
    logger = logging.getLogger("rocmtune.dispatch")
    logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[rocmtune] %(message)s"))
        logger.addHandler(handler)
    return logger
