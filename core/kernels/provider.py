"""The interfaces that a kernel family and a provider of its candidates implement."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from rocmtune.core.kernels.space import Space
from rocmtune.core.measure import triton_binary
from rocmtune.core.measure.contracts import Kernel, Workload
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.workers.jobs import Binary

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
