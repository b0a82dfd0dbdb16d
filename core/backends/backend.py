"""The interface of a backend, which is a library whose kernels are tuned and exported."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from rocmtune.core.backends.activation import Step
from rocmtune.core.backends.export import Export, ExportFormat, TargetResult
from rocmtune.core.errors import InputError
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.family import Family
from rocmtune.core.measure.contracts import Kernel, Workload
from rocmtune.core.session.records import Discovery, Environment, Params, Target, Trial
from rocmtune.core.session.settings import BUILT_IN_STACK, Settings
from rocmtune.core.workers.jobs import CandidateError, Heartbeat, keep_alive

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from rocmtune.core.measure.timers import Call, Timer

LogPattern = list[str]
"""A line of a log matches a pattern if it holds each of these fragments."""

_F = TypeVar("_F", bound="Facts")


class NothingToLoadError(Exception):
    """The stack reads no table for this target. The message says why."""


class Facts(BaseModel):
    """Facts are what a discovery stores so that an export can be written without a GPU.

    Each backend that needs any declares them in a subclass.
    """

    model_config = ConfigDict(defer_build=True)

    @classmethod
    def of(cls: type[_F], discovery: Discovery) -> _F:
        """Returns a discovery's facts, and raises InputError if they do not fit this model."""
        try:
            return cls.model_validate(discovery.facts)
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))
            raise InputError(
                f"the session's facts about target {discovery.target_id} are damaged "
                f"({place}: {problem['msg']})"
            ) from None

    def stored(self) -> dict[str, Any]:
        """Returns the value of `Discovery.facts`, which holds only the fields that were set."""
        return self.model_dump(exclude_unset=True)


@dataclass(frozen=True)
class Availability:
    """An availability is one row of `doctor`: a provider, and whether it can run here."""

    subject: str
    provider: str
    why_not: str | None
    """This is the reason that it cannot run, or None if it can."""
    stack: str = BUILT_IN_STACK
    sample: str | None = None
    """The self-test tunes this input, which is a kernel's name or a file's."""
    sample_text: str | None = None
    """If the sample is a file, this is its text."""
    needs_aiter: bool = False
    """The stack reaches the provider only with its switch for AITER on."""


def why_no_triton(environment: Environment) -> str | None:
    """Returns the reason that Triton kernels cannot run here, or None if they can."""
    if environment.kind == "cpu":
        return "it needs a GPU"
    return None if "triton" in environment.toolchain else "Triton is not installed"


@dataclass(frozen=True)
class DiscoveryContext:
    """The context holds what a discovery works with inside a worker, and collects its outputs."""

    target: Target
    settings: Settings
    environment: Environment
    timer: Timer
    heartbeat: Heartbeat
    journal: Path
    """This file outlives the worker, so that a discovery goes on past a kernel that kills it."""
    route_spec: Params = field(default_factory=dict)
    """For a routed GEMM, this says how the one that the stack runs differs from the target's."""
    profiled: list[Trial] = field(default_factory=list)
    """This collects the trials that a library's own tuner has timed."""
    warnings: list[str] = field(default_factory=list)
    """This collects what the operator is told once, such as that a provider cannot be used."""
    files: dict[str, bytes] = field(default_factory=dict)
    """This collects, by name, the files that the session's folder must keep for an export."""

    def keep_alive(self) -> AbstractContextManager[None]:
        """Returns a context in which a slow import or build is not taken for a hang."""
        return keep_alive(self.heartbeat, self.settings.library_timeout_s)

    def inputs_of(self, workload: Workload) -> list[Tensor]:
        """Returns a set of inputs for the workload, on the device that is being tuned."""
        import torch

        return workload.make_inputs(torch.Generator(self.timer.device).manual_seed(0))

    def run_once(self, workload: Workload, kernel: Kernel, inputs: list[Tensor]) -> Call:
        """Runs the kernel once, and returns a function that runs it again.

        The first call may take as long as a library's build, but its work on the GPU must not hang.
        """
        import torch

        packed = kernel.packed(inputs)
        out = inputs[0].new_empty(workload.output_shape, dtype=workload.output_dtype)
        workspace = out.new_empty(kernel.workspace_floats, dtype=torch.float32)
        with self.keep_alive():
            kernel.run(packed, out, workspace)
        self.timer.synchronize()
        return lambda: kernel.run(packed, out, workspace)


@dataclass(frozen=True)
class LoadCheck:
    """A load check describes one winner to a new process in which its export is active."""

    spec: Params
    """This is the target's spec, with what its discovery added."""
    winner: Trial
    steps: Sequence[Step]
    environment: Environment
    settings: Settings
    device: torch.device


def require_loaded(is_loaded: bool) -> None:
    """Raises CandidateError unless the stack was seen to take the winner from the export."""
    if not is_loaded:
        raise CandidateError("error", "a new process did not take the winner from the export")


class Backend(ABC):
    """A backend finds out how a library runs a target, offers it rivals, and exports the winners.

    Importing or creating one must import neither torch nor its library. Only `applies`,
    `discover` and the methods that check an export run in a worker, where they may.
    """

    name: ClassVar[str]
    """Sessions store this as a discovery's `consumer`, and the backend's family has it too."""
    export_formats: ClassVar[Sequence[ExportFormat]] = ()
    """Its winners are written in these formats, which several backends may share."""
    facts_model: ClassVar[type[Facts]] = Facts
    """Its discoveries' facts are checked against this model before anything is exported."""
    matches_exact_shapes: ClassVar[bool] = False
    """If true, a winner runs only at the shape where it was confirmed, and is not timed again."""
    log_patterns_by_variable: ClassVar[Mapping[str, LogPattern]] = {}
    """By the start of a variable that names a table, this is what is logged on a use of it."""
    audit_variables: ClassVar[Params] = {}
    """A server logs those lines only with these variables set."""
    triton_modules: ClassVar[Mapping[str, str]] = {}
    """By stack, this is a module whose Triton kernels it tunes. The pool imports that ahead."""
    load_check_variables: ClassVar[Mapping[str, str]] = {}
    """These variables are set before the library is imported by a worker that checks an export."""

    @abstractmethod
    def make_family(self) -> Family:
        """Returns a new family of the backend's name, whose baseline is what runs today."""

    @abstractmethod
    def availability(self, environment: Environment) -> Iterable[Availability]:
        """Returns the backend's rows of `doctor`."""

    def serves(self, family: str, stack: str) -> bool:
        """Returns whether the stack may run targets of that family on this backend."""
        return False

    def applies(self, context: DiscoveryContext) -> bool:
        """Returns whether the stack, as it is set up, gives a target that is served to it."""
        return True

    def discover(self, context: DiscoveryContext) -> Discovery:
        """Returns how the stack runs the target today, and what it could load instead.

        The result's `consumer` is the backend's name. Raises NothingToLoadError if the stack would
        load no winner for the target.
        """
        raise NotImplementedError(f"{self.name} serves {context.target.family} without a discovery")

    def token_count(self, result: TargetResult) -> int:
        """Returns the token count under which a target's winner is exported."""
        return int(result.target.spec["M"])

    def log_patterns(self, result: TargetResult, export: Export) -> list[LogPattern]:
        """Returns what a server logs when it runs the target's winner from that export."""
        return []

    def why_not_checkable(self, discovery: Discovery) -> str | None:
        """Returns a reason that this process must not try the target's export, if there is one."""
        return None

    def check_loaded(self, check: LoadCheck) -> float:
        """Runs the target as the stack would with the export active, and returns its error.

        Raises CandidateError if the result is wrong, or if the stack did not run the winner.
        """
        from rocmtune.core.measure.buffers import BenchmarkBuffers

        workload = registry.workload(self.name, check.spec)
        registry.family(self.name).baseline.warm_up(workload)
        kernel = self.stack_kernel(workload, check)
        buffers = BenchmarkBuffers(workload, check.device, 1, 1)
        error = buffers.check_alone(kernel, check.settings.tolerance_eps)
        require_loaded(self.is_loaded(workload, check))
        return error

    def stack_kernel(self, workload: Any, check: LoadCheck) -> Kernel:
        """Returns the stack's own call, which must now lead to the winner. It is the baseline."""
        return registry.family(self.name).baseline.bind(workload, {}, check.environment)

    def is_loaded(self, workload: Any, check: LoadCheck) -> bool:
        """Returns whether the call that has just run took the winner from the export."""
        return False

    def time_operator_us(self, spec: Params, token_count: int, stack: str) -> float:
        """Times one call with the tables in use. Only a family without a workload needs this."""
        raise NotImplementedError(f"{self.name} has neither a workload nor a benchmark of its own")
