"""A model on one kind of GPU under one framework, at any layout and load."""

from dataclasses import dataclass, replace

from rocmtune.core.estimate.architecture import Architecture
from rocmtune.core.estimate.deployment import Demand, Framework, Layout
from rocmtune.core.estimate.kernel_model import KernelModel
from rocmtune.core.estimate.queueing import Flow, flow_of
from rocmtune.core.estimate.replica import Replica

METRICS = ("output_tok_s", "tpot_mean_ms", "ttft_mean_ms")
"""What is predicted, in the order of every triple of figures."""


@dataclass(frozen=True)
class Case:
    model: Architecture
    system: str
    framework: Framework
    layout: Layout
    demand: Demand

    @property
    def pair(self) -> tuple[str, str]:
        return self.system, self.framework.name


@dataclass(frozen=True)
class Observation:
    case: Case
    measured: tuple[float | None, ...]
    sweep: str
    """Observations of one sweep share a launch, so they are left out of a fit together."""


class Simulator:
    def __init__(self, kernels: KernelModel) -> None:
        self.kernels = kernels
        self._replicas: dict[tuple[Architecture, str, Layout], Replica] = {}

    def flow(self, case: Case) -> Flow:
        layout = case.layout
        servers = layout.dp, layout.prefill.dp if layout.prefill else 0
        return flow_of(*self.replicas(case), case.demand, servers)

    def figures(self, case: Case) -> tuple[float, float, float]:
        flow = self.flow(case)
        return flow.output_tok_s, flow.tpot_ms, flow.ttft_ms

    def replicas(self, case: Case) -> tuple[Replica, Replica | None]:
        """One that decodes, and one that only takes prompts if there are such."""
        layout = case.layout
        if layout.prefill is None:
            return self._replica(case, layout), None
        decoder = self._replica(case, replace(layout, dp=1, prefill=None))
        return decoder, self._replica(case, replace(layout.prefill, dp=1))

    def _replica(self, case: Case, layout: Layout) -> Replica:
        key = case.model, case.framework.name, layout
        if key not in self._replicas:
            self._replicas[key] = Replica(case.model, self.kernels, case.framework, layout)
        return self._replicas[key]
