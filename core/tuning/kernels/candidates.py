"""Keeps each active target supplied with candidates, has them compiled, and makes their jobs."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from rocmtune.core.io.display import counted
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.provider import Provider
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Workload
from rocmtune.core.measure.reported_times import ReportedTimesJob
from rocmtune.core.measure.runner import Candidate, TimingJob
from rocmtune.core.search import verdict
from rocmtune.core.search.surrogate import SurrogateCache
from rocmtune.core.session import ranking
from rocmtune.core.session.records import Environment, Params, Stage, Target, Trial
from rocmtune.core.session.settings import Settings
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.kernels import planner, warm_start
from rocmtune.core.tuning.kernels.planner import TimingStep
from rocmtune.core.tuning.kernels.recorder import TrialRecorder, alpha_of
from rocmtune.core.tuning.kernels.study import TargetSearch
from rocmtune.core.workers.compile_pool import CompilePool, JobWithArtifacts
from rocmtune.core.workers.executor import Devices
from rocmtune.core.workers.jobs import Binary, Job

# With nothing to compile, proposing further ahead only keeps results from the sampler.
_LOOKAHEAD_WITHOUT_COMPILING = 2


class Candidates:
    """This supply holds each active target's search, and the binaries that its trials need."""

    def __init__(
        self, writer: Writer, environment: Environment, pool: CompilePool, recorder: TrialRecorder
    ) -> None:
        self._writer = writer
        self._session = writer.session
        # Every job carries it, and a cluster's list of devices would outweigh the rest.
        self._environment = replace(environment, devices=environment.devices[:1])
        self._pool = pool
        self._recorder = recorder
        self._searches: dict[int, TargetSearch] = {}
        self._binaries: dict[int, Sequence[Binary]] = {}
        self._surrogates = SurrogateCache(self._session.settings.seed, in_background=True)
        self.need_compiling = False
        if self._session.settings.sampler == "model" and (
            count := warm_start.recall(self._surrogates, self._session, environment)
        ):
            writer.log(f"the search starts from {counted(count, 'result')} of earlier sessions")

    @property
    def binaries_ended(self) -> int:
        return self._pool.ended_count

    @property
    def fitting_s(self) -> float:
        return self._surrogates.fitting_s

    def learn(self, target: Target) -> None:
        if target.id in self._searches:
            self._searches[target.id].learn()

    def close_search(self, target: Target) -> None:
        """Drops a target's search, and stores how much each parameter of its leader mattered."""
        leader = ranking.leaderboard_of(self._session, target).challenger
        search = self._searches.get(target.id)
        self.learn(target)
        if leader and search and (found := search.importance(leader.provider)):
            target.importance = found
            self._writer.save(target)
        self.forget(target)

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
        if self._session.baseline_of(target) is None and not target.search_ended_by:
            self._search(target)  # Raises for a target that cannot be tuned.
            provider = self.family_of(target).baseline.name
            trial = Trial(target_id=target.id, provider=provider, params={}, is_baseline=True)
            self._writer.save(trial)

    def top_up(self, target: Target, devices: int, *, is_hurried: bool) -> bool:
        """Adds candidates if a target has too few for its devices, and returns whether it tried."""
        lookahead = self._session.settings.lookahead
        if not self.need_compiling:
            lookahead = min(lookahead, _LOOKAHEAD_WITHOUT_COMPILING)
        waiting = planner.waiting_trials(self._session, target)
        if self.need_compiling:
            waiting = [trial for trial in waiting if trial.state != "running"]
        missing = lookahead + devices - 1 - len(waiting)
        baseline = self._session.baseline_of(target)
        # Several at once cost the sampler hardly more than one.
        if missing < lookahead / 2 or baseline is None or baseline.state != "complete":
            return False
        has_tried = False
        with self._writer.transaction():
            while missing and self.can_propose(target):
                has_tried, missing = True, missing - 1
                if trial := self._search(target).propose(is_hurried=is_hurried):
                    self._writer.save(trial)
        return has_tried

    def is_compiled(self, target: Target, step: TimingStep) -> bool:
        """Returns whether a step's binaries are ready.

        It also starts the missing ones, and fails the trials whose binaries could not be built.
        """
        return all([self._trial_is_compiled(target, trial) for trial in step.trials])  # noqa: C419

    def compile_for(self, trial_id: int, binaries: Sequence[Binary]) -> None:
        """Has the pool build what a trial's first run has asked for. The trial waits for that."""
        self._binaries[trial_id] = binaries
        self._pool.request(binaries)

    def family_of(self, target: Target) -> Family:
        return registry.family(self._routed(target)[0])

    def job_for(
        self, target: Target, step: TimingStep, devices: Devices, settings: Settings
    ) -> Job:
        """Returns the job that times a compiled step on these devices."""
        family = self.family_of(target)
        pairs = verdict.fewest_pairs(alpha_of(self._session))
        conditions = settings, self._environment, devices, pairs, step.repeat
        if family.external_timer:
            stopwatch = family.external_timer(self._routed(target)[1])
            by_trial = {trial.id: trial.params for trial in step.trials}
            return ReportedTimesJob(stopwatch, step.stage, by_trial, *conditions)
        workload = self._workload_of(target)
        candidates = tuple(self._candidate(target, trial, step.stage) for trial in step.trials)
        has_one = type(family.baseline).warm_up is not Provider.warm_up
        warm_up = functools.partial(family.baseline.warm_up, workload) if has_one else None
        job = TimingJob(workload, step.stage, candidates, *conditions, warm_up)
        binaries = [binary for trial in step.trials for binary in self._binaries.get(trial.id, ())]
        artifacts = self._pool.artifacts_of(binaries)
        return JobWithArtifacts(job, artifacts) if artifacts else job

    def _routed(self, target: Target) -> tuple[str, Params]:
        return registry.routed(target, self._session.discoveries.get(target.id))

    def _workload_of(self, target: Target) -> Workload:
        return registry.workload(*self._routed(target))

    def _candidate(self, target: Target, trial: Trial, stage: Stage) -> Candidate:
        provider = registry.provider(self._routed(target)[0], trial.provider)
        bind = functools.partial(
            provider.bind, self._workload_of(target), trial.params, self._environment
        )
        spent = 0 if stage in trial.disturbed else trial.executions
        is_new = stage != "confirm" and not (trial.results or self._binaries.get(trial.id))
        time_us = trial.metrics.get("time_us")
        return Candidate(
            trial.id, bind, trial.bundle, time_us, spent, provider.compiles_at_launch and is_new
        )

    def _trial_is_compiled(self, target: Target, trial: Trial) -> bool:
        if self.family_of(target).external_timer:
            return True
        if trial.id not in self._binaries:
            provider = registry.provider(self._routed(target)[0], trial.provider)
            needed = provider.binaries(self._workload_of(target), trial.params, self._environment)
            self._binaries[trial.id] = needed
            self._pool.request(needed)
            self.need_compiling |= bool(needed) or provider.compiles_at_launch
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
            found = self._session.discoveries.get(target.id)
            spaces = {n: Space.of_list(p) for n, p in (found.listed if found else {}).items() if p}
            spaces |= registry.spaces(*self._routed(target), self._environment)
            self._searches[target.id] = TargetSearch(
                self._session, target, spaces, self._surrogates
            )
        return self._searches[target.id]
