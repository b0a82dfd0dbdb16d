"""What a kernel family and its providers hand to the measuring code."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from rocmtune.core.session.records import FailureKind

if TYPE_CHECKING:
    import torch

OCCUPIED_GPU = "the GPU is occupied"
"""In a failure's text, this says that the candidate would have had room but for other processes."""


class Workload(Protocol):
    """One shape of one family. It is hashable, and is sent to the worker by pickle.

    One that reads only part of its inputs also has `read_bytes`; one whose result allows no
    error, `is_exact`; and one that rounds more coarsely on the way than its output, `least_eps`.
    """

    @property
    def input_bytes(self) -> int: ...

    @property
    def output_shape(self) -> tuple[int, ...]: ...

    @property
    def output_dtype(self) -> torch.dtype: ...

    def make_inputs(self, generator: torch.Generator) -> list[torch.Tensor]:
        """Random inputs on the generator's device."""

    def reference(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """The result in fp32, from arithmetic that shares nothing with the candidates."""


@dataclass(frozen=True)
class Kernel:
    """A candidate that is ready to run."""

    run: Callable[[Sequence[torch.Tensor], torch.Tensor, torch.Tensor], object]
    """Takes the inputs, the output to fill, and the fp32 workspace."""
    workspace_floats: int = 0
    prepack: Mapping[int, Callable[[torch.Tensor], torch.Tensor]] = field(default_factory=dict)
    """By input position: a change to a weight that is made once, and so is not timed."""
    returns_outputs: bool = False
    """It returns new tensors, as torch's own functions do. A copy into the output is not timed."""
    checked_form: Kernel | None = None
    """Is checked in its place, if it works in place and so gives another result on each run."""

    def packed(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [self.prepack[i](t) if i in self.prepack else t for i, t in enumerate(inputs)]


class CompiledArtifact(ABC):
    """What was compiled on one node, on its way to another."""

    @abstractmethod
    def unpack(self) -> None: ...


class Binary(Protocol):
    """Something to compile ahead, without a GPU. Equal binaries are compiled once.

    One that can be taken to another node also has `parcel`, which returns a `CompiledArtifact`.
    """

    def build(self) -> None: ...


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    text: str


class CandidateError(Exception):
    """A failure whose kind is known, and whose message needs no traceback."""

    def __init__(self, kind: FailureKind, text: str) -> None:
        super().__init__(text)
        self.failure = Failure(kind, text)
