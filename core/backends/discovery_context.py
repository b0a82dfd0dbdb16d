"""What a discovery works with, inside a worker."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from rocmtune.core.measure.contracts import Kernel, Workload
from rocmtune.core.session.records import Environment, Target, Trial
from rocmtune.core.session.settings import Settings
from rocmtune.core.workers.jobs import Heartbeat, keep_alive

if TYPE_CHECKING:
    from torch import Tensor

    from rocmtune.core.measure.timers import Call, Timer


class NothingToLoadError(Exception):
    """The stack reads no table for this target. The message says why."""


@dataclass(frozen=True)
class DiscoveryContext:
    target: Target
    settings: Settings
    environment: Environment
    timer: Timer
    heartbeat: Heartbeat
    journal: Path
    """Outlives a worker, so that a discovery goes on past a kernel that kills one."""
    profiled: list[Trial] = field(default_factory=list)
    """Gathers the trials that a library's own tuner has timed."""
    warnings: list[str] = field(default_factory=list)
    """Gathers what the operator should hear of once, such as a provider that cannot be used."""
    files: dict[str, bytes] = field(default_factory=dict)
    """Gathers, by name, the files that the session's folder must keep for an export."""

    def patiently(self) -> AbstractContextManager[None]:
        return keep_alive(self.heartbeat, self.settings.library_timeout_s)

    def inputs_of(self, workload: Workload) -> list[Tensor]:
        import torch

        return workload.make_inputs(torch.Generator(self.timer.device).manual_seed(0))

    def started(self, workload: Workload, kernel: Kernel, inputs: list[Tensor]) -> Call:
        """A call of the kernel, made once. That may build a library, but the GPU must not hang."""
        import torch

        packed = kernel.packed(inputs)
        out = inputs[0].new_empty(workload.output_shape, dtype=workload.output_dtype)
        workspace = out.new_empty(kernel.workspace_floats, dtype=torch.float32)
        with self.patiently():
            kernel.run(packed, out, workspace)
        self.timer.synchronize()
        return lambda: kernel.run(packed, out, workspace)
