"""The interfaces that a kernel family and a provider of its candidates implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from rocmtune.core.kernels.space import Space
from rocmtune.core.measure import triton_binary
from rocmtune.core.measure.contracts import Binary, Kernel, Workload
from rocmtune.core.measure.reported_times import ExternalTimer
from rocmtune.core.session.records import Environment, Params

W = TypeVar("W", bound=Workload)


class Provider(ABC, Generic[W]):
    """Instances are sent to workers by pickle. Only `bind` may import torch."""

    name: str
    revision: int
    """Part of the session's fingerprint; raised whenever a candidate's timing may change."""

    @abstractmethod
    def space(self, workload: W, environment: Environment) -> Space | None:
        """None where it has nothing to offer."""

    def binaries(self, workload: W, params: Params, environment: Environment) -> Sequence[Binary]:
        """What to compile before the candidate runs."""
        return []

    def warm_up(self, workload: W) -> None:
        """Of a baseline: what a new worker must import or compile first, however long it takes."""
        return

    @abstractmethod
    def bind(self, workload: W, params: Params, environment: Environment) -> Kernel: ...


class TritonProvider(Provider[W]):
    name = "triton"

    def __init__(self, load: triton_binary.Loader = triton_binary.load) -> None:
        """Tests pass a loader that runs Triton's interpreter."""
        self._load = load


class ListedProvider(Provider[W]):
    """Its candidates are those that the target's discovery listed."""

    revision = 1

    def space(self, workload: W, environment: Environment) -> None:
        return None


@dataclass
class Family:
    name: str
    workload: Callable[[Params], Workload] | None
    """Builds the workload of a target's spec; raises InputError for one that it cannot tune.
    None where a stopwatch times trials that a library's tuner gives, or only the baseline."""
    baseline: Provider[Any]
    """What runs today. Its candidate has no parameters."""
    providers: list[Provider[Any]] = field(default_factory=list)
    stopwatch: Callable[[Params], ExternalTimer] | None = None
    """From a target's spec, where something other than our timer takes the samples."""

    @property
    def all_providers(self) -> dict[str, Provider[Any]]:
        return {provider.name: provider for provider in (self.baseline, *self.providers)}
