"""The public Python API. Everything else in the package may change between releases."""

import os
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.formats.winners import read_winners
from rocmtune.core.kernels.custom.definitions import TimedCommand, Tunable
from rocmtune.core.kernels.gemm.dispatch import TunedLinear
from rocmtune.core.kernels.tuned_kernels import TunedKernels
from rocmtune.core.session.records import Params, Value, canonical

__all__ = ["InputError", "TimedCommand", "Tunable", "load_config", "load_kernels", "load_linear"]


def load_linear(path: str | os.PathLike[str]) -> TunedLinear:
    """A function like `torch.nn.functional.linear`, from a `best` CSV or a session folder.

    It runs the confirmed wins and the pins, each on exactly the shape and the kind of device that
    it was tuned for. Every other call goes to torch.
    """
    return TunedLinear(read_winners(Path(path)))


def load_kernels(path: str | os.PathLike[str]) -> TunedKernels:
    """Likewise for every built-in family: an object with `linear`, `scaled_linear`,
    `batched_linear`, `rms_norm`, `softmax` and `fused_moe`."""
    return TunedKernels(read_winners(Path(path)))


def load_config(path: str | os.PathLike[str], name: str, /, **shape: Value) -> Params | None:
    """The confirmed or pinned configuration of your own `Tunable` or `TimedCommand` at this shape.

    None means that the baseline stays.
    """
    for row in reversed(read_winners(Path(path))):
        if (row.winner.definition, row.winner.shape) == (name, canonical(shape)):
            return row.winner.params if row.winner.replaces_baseline else None
    return None
