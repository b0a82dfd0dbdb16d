"""The jobs that try an export in a new process: is each winner loaded, right, and not slower?"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rocmtune.core.backends.activation import Step
from rocmtune.core.backends.backend import LoadCheck
from rocmtune.core.backends.registry import backend, backends
from rocmtune.core.io.display import first_line
from rocmtune.core.kernels import registry
from rocmtune.core.measure import schedule
from rocmtune.core.session.records import Discovery, Environment, Params, Target, Trial
from rocmtune.core.session.settings import Settings
from rocmtune.core.workers.jobs import CandidateError, Heartbeat
from rocmtune.core.workers.process import describe_exception

if TYPE_CHECKING:
    import torch

PLACEMENTS = 4
"""A layer is timed with its tensors at this many addresses. Each process has them elsewhere, and
that alone can change a kernel's time."""

_Sample = tuple[float, float]
_samplers: dict[str, Callable[[int], _Sample]] = {}


@dataclass(frozen=True)
class ExportedWinner:
    """An exported winner is a trial that the stack must now run for its target."""

    target: Target
    discovery: Discovery | None
    winner: Trial


@dataclass(frozen=True)
class LoadCheckJob:
    """This job takes an export's steps in its worker, and checks that the stack runs each winner.

    The steps stay in effect for the worker's later jobs.
    """

    winners: Sequence[ExportedWinner]
    steps: Sequence[Step]
    environment: Environment
    settings: Settings

    def run(self, heartbeat: Heartbeat) -> dict[int, float | str]:
        """Returns, by trial id, each winner's error against the reference, or what went wrong."""
        for each_backend in backends().values():
            os.environ.update(each_backend.load_check_variables)
        for step in self.steps:
            step.apply()
        found: dict[int, float | str] = {}
        for each in self.winners:
            heartbeat()
            try:
                found[each.winner.id] = self._error_of(each)
            except CandidateError as error:
                found[each.winner.id] = str(error)
            except Exception as error:
                found[each.winner.id] = first_line(describe_exception(error))
        return found

    def _error_of(self, each: ExportedWinner) -> float:
        name, spec = registry.routed(each.target, each.discovery)
        return backend(name).check_loaded(
            LoadCheck(
                spec, each.winner, self.steps, self.environment, self.settings, self._device()
            )
        )

    def _device(self) -> torch.device:
        import torch

        if self.environment.kind == "cpu":
            return torch.device("cpu")
        torch.cuda.set_device(self.environment.devices[0].index)
        return torch.device("cuda", self.environment.devices[0].index)


@dataclass(frozen=True)
class LayerSampleJob:
    """This job takes one sample of the stack's own layer, as its worker has the stack set up.

    A stack reads its tables once, so an export and what runs today need a worker each. The caller
    alternates between the two.
    """

    backend: str
    spec: Params
    token_count: int
    bundle: int
    environment: Environment
    settings: Settings
    turn: int = 0

    def run(self, heartbeat: Heartbeat) -> _Sample:
        """Returns the time of one call, and how much of it may have been a wait for a CPU, in µs.

        Raises CandidateError if the layer gives a wrong result.
        """
        key = json.dumps([self.backend, self.spec, self.token_count])
        if key not in _samplers:
            _samplers.clear()
            _samplers[key] = self._make_sampler()
        return _samplers[key](self.turn)

    def _make_sampler(self) -> Callable[[int], _Sample]:
        from rocmtune.core.measure import buffers, runner

        settings, environment, family = (
            self.settings,
            self.environment,
            registry.family(self.backend),
        )
        timer = runner.timer_for(settings, environment, environment.devices[0])
        if family.workload is None:
            time_us = functools.partial(
                backend(self.backend).time_operator_us,
                *(self.spec, self.token_count, environment.stack),
            )
            return lambda turn: (time_us(), 0.0)

        workload = family.workload(self.spec | {"M": self.token_count})
        family.baseline.warm_up(workload)
        kernel = family.baseline.bind(workload, {}, environment)
        copies = buffers.input_copies(workload, settings, environment)
        first = buffers.BenchmarkBuffers(workload, timer.device, copies, settings.seed)
        first.check_alone(kernel, settings.tolerance_eps)
        replays = [
            timer.bundled(each.calls(kernel, each.workspace_for(kernel), self.bundle))
            for each in (first, *first.elsewhere(PLACEMENTS - 1, timer.free_bytes()))
        ]

        def sample(turn: int) -> _Sample:
            replay = replays[turn % len(replays)]
            timer.wake(settings.warmup_ms)
            timer.sample_us(replay)  # The other process has had the device since the last one.
            elapsed_us = schedule.checked(timer.sample_us(replay))
            return elapsed_us / self.bundle, timer.waited_us / self.bundle

        return sample
