"""These are the interfaces through which a family and its providers hand over a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from rocmtune.core.workers.jobs import CandidateError

if TYPE_CHECKING:
    import torch

OCCUPIED_GPU = "the GPU is occupied"
"""In a failure's text, this says that the candidate would have had room but for other processes."""
# Sums in fp32 differ by many of its epsilons when only their order does.
_FP32_SUM_EPS = 2.0**-15


class Workload(Protocol):
    """A workload is one shape of one family, with its test data and its reference.

    It must be hashable, and it is sent to a worker by pickle. An implementation inherits from this
    class to get the defaults of `read_bytes`, `is_exact` and `least_eps`.
    """

    @property
    def input_bytes(self) -> int:
        """Returns the size of one copy of the inputs."""

    @property
    def read_bytes(self) -> int:
        """Returns how much of the inputs one call reads, which is all of them by default."""
        return self.input_bytes

    @property
    def output_shape(self) -> tuple[int, ...]: ...

    @property
    def output_dtype(self) -> torch.dtype: ...

    @property
    def is_exact(self) -> bool:
        """Returns whether a result must equal the reference, as indices must."""
        return False

    @property
    def least_eps(self) -> float:
        """Returns the smallest epsilon to judge a result by, however fine the output's dtype is.

        A workload that rounds more coarsely on the way than in its output returns a larger one.
        """
        return _FP32_SUM_EPS

    def make_inputs(self, generator: torch.Generator) -> list[torch.Tensor]:
        """Returns random inputs on the generator's device."""

    def reference(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns the result in fp32, from arithmetic that shares nothing with the candidates."""


@dataclass(frozen=True)
class Kernel:
    """A kernel is a candidate that is ready to run."""

    run: Callable[[Sequence[torch.Tensor], torch.Tensor, torch.Tensor], object]
    """This function takes the inputs, the output to fill, and the fp32 workspace."""
    workspace_floats: int = 0
    prepack: Mapping[int, Callable[[torch.Tensor], torch.Tensor]] = field(default_factory=dict)
    """These functions change a weight once, untimed. The key is the weight's place in the inputs.
    """
    returns_outputs: bool = False
    """The kernel returns new tensors, as torch does. Copying them into the output is not timed."""
    checked_form: Kernel | None = None
    """This one is checked instead, if the kernel works in place and so differs from run to run."""

    def packed(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the inputs with `prepack` applied."""
        return [self.prepack[i](t) if i in self.prepack else t for i, t in enumerate(inputs)]


class WrongResultError(CandidateError):
    """This error says that a kernel failed its check, and holds its error if that is finite."""

    def __init__(self, text: str, error: float = math.nan) -> None:
        super().__init__("wrong", text)
        self.error = error if math.isfinite(error) else None
