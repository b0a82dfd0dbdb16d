"""Times the stack's own layer as a process has it set up, one sample to a job.

A stack reads its tables once, so an export and what runs today need a process each. The caller
alternates between the two.
"""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass

from rocmtune.core.backends.aiter import fused_moe, installation
from rocmtune.core.kernels import registry
from rocmtune.core.measure import schedule
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.session.settings import Settings
from rocmtune.core.workers.jobs import Heartbeat

PLACEMENTS = 4
"""Each process has its tensors elsewhere, and that alone can change a kernel's time."""

_Sample = tuple[float, float]
_prepared: dict[str, Callable[[int], _Sample]] = {}


@dataclass(frozen=True)
class LayerSampleJob:
    family: str
    spec: Params
    token_count: int
    bundle: int
    environment: Environment
    settings: Settings
    turn: int = 0

    def run(self, heartbeat: Heartbeat) -> _Sample:
        """The time of one call, and how much of it may have been spent waiting for a CPU, in µs.

        Raises if the layer gives a wrong result.
        """
        key = json.dumps([self.family, self.spec, self.token_count])
        if key not in _prepared:
            _prepared.clear()
            _prepared[key] = self._sampler()
        return _prepared[key](self.turn)

    def _sampler(self) -> Callable[[int], _Sample]:
        from rocmtune.core.measure import buffers, runner

        settings, environment = self.settings, self.environment
        timer = runner.timer_for(settings, environment, environment.devices[0])
        if self.family == fused_moe.CONSUMER:
            installation.use_the_tables_of(environment.stack)
            key = json.loads(str(self.spec["key"])) | {"token": str(self.token_count)}
            operator_time_us = functools.partial(fused_moe.operator_time_us, key, {})
            return lambda turn: (operator_time_us(), 0.0)

        workload = registry.workload(self.family, self.spec | {"M": self.token_count})
        baseline = registry.family(self.family).baseline
        baseline.warm_up(workload)
        kernel = baseline.bind(workload, {}, environment)
        copies = buffers.input_copies(workload, settings, environment)
        bench = buffers.BenchmarkBuffers(workload, timer.device, copies, settings.seed)
        bench.check_alone(kernel, settings.tolerance_eps)
        replays = [
            timer.bundled(each.calls(kernel, each.workspace_for(kernel), self.bundle))
            for each in (bench, *bench.elsewhere(PLACEMENTS - 1, timer.free_bytes()))
        ]

        def sample(turn: int) -> _Sample:
            replay = replays[turn % len(replays)]
            timer.wake(settings.warmup_ms)
            timer.sample_us(replay)  # The other process has had the device since the last one.
            elapsed_us = schedule.checked(timer.sample_us(replay))
            return elapsed_us / self.bundle, timer.waited_us / self.bundle

        return sample
