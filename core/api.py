"""The public Python API. Everything else in the package may change between releases."""

import os
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.formats.winners import read_winners
from rocmtune.core.kernels.gemm.dispatch import TunedLinear

__all__ = ["InputError", "load_linear"]


def load_linear(path: str | os.PathLike[str]) -> TunedLinear:
    """A function like `torch.nn.functional.linear`, from a `best` CSV or a session folder.

    It runs the confirmed wins and the pins, each on exactly the shape and the kind of device that
    it was tuned for. Every other call goes to torch.
    """
    return TunedLinear(read_winners(Path(path)))
