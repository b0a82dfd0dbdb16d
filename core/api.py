"""This module is the public Python API. Everything else may change between releases."""

import json
import os
import warnings
from pathlib import Path

from rocmtune.core.backends.aiter.tables.sources import paths_in
from rocmtune.core.errors import InputError
from rocmtune.core.kernels.custom.definitions import CompiledFunction, TimedCommand, Tunable
from rocmtune.core.kernels.runtime.tuned_kernels import TunedKernels, TunedLinear
from rocmtune.core.kernels.runtime.winners import Winners
from rocmtune.core.kernels.runtime.winners_file import WINNERS_VARIABLE, WinnerRow, read_winners
from rocmtune.core.session import database, store
from rocmtune.core.session.records import Params, canonical
from rocmtune.core.session.settings import Value
from rocmtune.core.session.state import API_BACKEND
from rocmtune.core.tuning.kernels.csv_exports import best_csv

__all__ = [
    "CompiledFunction",
    "InputError",
    "TimedCommand",
    "Tunable",
    "load_config",
    "load_kernels",
    "load_linear",
]


def load_linear(path: str | os.PathLike[str] | None = None, *, pad_m: bool = False) -> TunedLinear:
    """Returns a function like `torch.nn.functional.linear`, from a `best` CSV or a session folder.

    It runs the confirmed wins and the pins, each on exactly the shape and the kind of device that
    it was tuned for. Every other call goes to torch. With `pad_m`, a GEMM also takes the winner of
    the M that AITER would pad it to. Paths may be joined with `:`, and the last one wins. With no
    path, it takes those of $ROCMTUNE_WINNERS, as `optimize` and its bundles set it.
    """
    return TunedLinear(Winners(_rows_in(path), pad_m=pad_m))


def load_kernels(
    path: str | os.PathLike[str] | None = None, *, pad_m: bool = False
) -> TunedKernels:
    """Returns an object that runs the winners of every built-in family.

    Its functions are `linear`, `scaled_linear`, `batched_linear`, `rms_norm`, `softmax`,
    `fused_moe` and `attention`. The arguments mean what they mean to `load_linear`.
    """
    return TunedKernels(Winners(_rows_in(path), pad_m=pad_m))


def load_config(path: str | os.PathLike[str], name: str, /, **shape: Value) -> Params | None:
    """Returns the confirmed or pinned configuration of your `Tunable` or `TimedCommand` at a shape.

    None means that the baseline stays, or that this shape was not tuned.
    """
    winners = [row.winner for row in _rows_in(path) if row.winner.definition == name]
    if not winners:
        raise InputError(f"{path} holds no result for {name}")
    if all(json.loads(winner.shape).keys() != shape.keys() for winner in winners):
        raise InputError(f"{name} was tuned at shapes such as {winners[0].shape}")
    at_shape = [winner for winner in winners if winner.shape == canonical(shape)]
    return at_shape[-1].params if at_shape and at_shape[-1].replaces_baseline else None


def _rows_in(path: str | os.PathLike[str] | None) -> list[WinnerRow]:
    if path is None:
        return _rows_in(named) if (named := os.environ.get(WINNERS_VARIABLE)) else []
    paths = paths_in([os.fspath(path)]) or [Path(path)]
    rows = [row for each in paths for row in _read(each)]
    if rows and all(row.winner.consumer != API_BACKEND for row in rows):
        warnings.warn(
            f"{path} was tuned on a stack's own kernels, which `rocmtune export --format stack` "
            "hands to it; tune with --stack builtin for this API",
            stacklevel=3,
        )
    return rows


def _read(path: Path) -> list[WinnerRow]:
    """Reads a `best` CSV, or what a session folder would export as one."""
    return read_winners(path, best_csv(store.load(path)) if database.is_session(path) else None)
