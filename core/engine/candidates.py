"""Keeps each open target supplied with candidates, has them compiled, and makes their jobs."""

import functools
from collections.abc import Sequence

from rocmtune.core.engine import planner
from rocmtune.core.engine.executor import Devices
from rocmtune.core.engine.planner import Step
from rocmtune.core.engine.recorder import Recorder, alpha_of
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.custom import timed_command
from rocmtune.core.measure.compile_pool import CompilePool
from rocmtune.core.measure.contracts import Binary, Workload
from rocmtune.core.measure.jobs import Entrant, Job, TimingJob
from rocmtune.core.search import verdict
from rocmtune.core.search.study import TargetSearch
from rocmtune.core.session.records import Environment, Stage, Target, Trial
from rocmtune.core.session.settings import Settings
from rocmtune.core.session.store import Writer

# With nothing to compile, proposing further ahead only keeps results from the sampler.
_LOOKAHEAD_WITHOUT_COMPILING = 2


def _workload_of(target: Target) -> Workload:
    return registry.workload(target.family, target.spec)


class Candidates:
    def __init__(
        self, writer: Writer, environment: Environment, pool: CompilePool, recorder: Recorder
    ) -> None:
        self._writer = writer
        self._session = writer.session
        self._environment = environment
        self._pool = pool
        self._recorder = recorder
        self._searches: dict[int, TargetSearch] = {}
        self._binaries: dict[int, Sequence[Binary]] = {}
        self.need_compiling = False

    def forget(self, target: Target | None = None) -> None:
        """Drops one target's search, or all. Each is rebuilt from the records when next needed."""
        if target is None:
            self._searches.clear()
        else:
            self._searches.pop(target.id, None)
            for trial in self._session.trials_of(target):
                self._binaries.pop(trial.id, None)

    def can_propose(self, target: Target) -> bool:
        has_budget = planner.trials_left(self._session, target) != 0
        return has_budget and not self._search(target).is_exhausted

    def add_baseline(self, target: Target) -> None:
        _workload_of(target)  # Raises for a target that cannot be tuned.
        if self._session.baseline_of(target) is None and not target.search_ended_by:
            provider = registry.family(target.family).baseline.name
            trial = Trial(target_id=target.id, provider=provider, params={}, is_baseline=True)
            self._writer.save(trial)

    def propose(self, target: Target) -> bool:
        """Adds one candidate if the target is short of them, and says whether anything changed."""
        lookahead = self._session.settings.lookahead
        if not self.need_compiling:
            lookahead = min(lookahead, _LOOKAHEAD_WITHOUT_COMPILING)
        baseline = self._session.baseline_of(target)
        if (
            baseline is None
            or baseline.state != "complete"
            or len(planner.waiting_trials(self._session, target)) >= lookahead
            or not self.can_propose(target)
        ):
            return False
        if trial := self._search(target).propose():
            self._writer.save(trial)
        return True

    def is_compiled(self, target: Target, step: Step) -> bool:
        """Starts what is missing, and fails the trials whose binaries could not be built."""
        return all([self._trial_is_compiled(target, trial) for trial in step.trials])  # noqa: C419

    def job_for(self, target: Target, step: Step, devices: Devices, settings: Settings) -> Job:
        pairs = verdict.fewest_pairs(alpha_of(self._session))
        if target.family == timed_command.FAMILY:
            entrants = {trial.id: trial.params for trial in step.trials}
            return timed_command.CommandJob(
                target.spec,
                step.stage,
                entrants,
                settings,
                self._environment,
                devices,
                pairs,
                step.repeat,
            )
        return TimingJob(
            _workload_of(target),
            step.stage,
            tuple(self._entrant(target, trial, step.stage) for trial in step.trials),
            settings,
            self._environment,
            devices,
            pairs,
            step.repeat,
        )

    def _entrant(self, target: Target, trial: Trial, stage: Stage) -> Entrant:
        provider = registry.provider(target.family, trial.provider)
        bind = functools.partial(
            provider.bind, _workload_of(target), trial.params, self._environment
        )
        spent = 0 if stage in trial.disturbed else trial.executions
        return Entrant(trial.id, bind, trial.bundle, trial.metrics.get("time_us"), spent)

    def _trial_is_compiled(self, target: Target, trial: Trial) -> bool:
        if trial.id not in self._binaries:
            provider = registry.provider(target.family, trial.provider)
            needed = provider.binaries(_workload_of(target), trial.params, self._environment)
            self._binaries[trial.id] = needed
            self._pool.request(needed)
            self.need_compiling |= bool(needed)
        binaries = self._binaries[trial.id]
        if failure := next(filter(None, map(self._pool.failure_of, binaries)), None):
            self._recorder.fail_trial(target, trial, failure)
            return False
        is_ready = all(map(self._pool.has_ended, binaries))
        if trial.state == ("compiling" if is_ready else "queued"):
            trial.state = "queued" if is_ready else "compiling"
            self._writer.save(trial)
        return is_ready

    def _search(self, target: Target) -> TargetSearch:
        if target.id not in self._searches:
            spaces = registry.spaces(target.family, target.spec, self._environment)
            self._searches[target.id] = TargetSearch(self._session, target, spaces)
        return self._searches[target.id]
