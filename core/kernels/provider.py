"""The interfaces that a kernel family and a provider of its candidates implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from rocmtune.core.kernels.space import Space
from rocmtune.core.measure import triton_binary
from rocmtune.core.measure.contracts import Binary, Kernel, Workload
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

    @abstractmethod
    def bind(self, workload: W, params: Params, environment: Environment) -> Kernel: ...


class TritonProvider(Provider[W]):
    name = "triton"

    def __init__(self, load: triton_binary.Loader = triton_binary.load) -> None:
        """Tests pass a loader that runs Triton's interpreter."""
        self._load = load


@dataclass
class Family:
    name: str
    workload: Callable[[Params], Workload]
    """Builds the workload of a target's spec; raises InputError for one that it cannot tune."""
    baseline: Provider[Any]
    """What runs today. Its candidate has no parameters."""
    providers: list[Provider[Any]] = field(default_factory=list)

    @property
    def all_providers(self) -> dict[str, Provider[Any]]:
        return {provider.name: provider for provider in (self.baseline, *self.providers)}
