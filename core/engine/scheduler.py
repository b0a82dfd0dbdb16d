"""Decides which target's step runs on which devices.

A few targets are open at once, so that one's binaries compile while another's are timed. A target
stays on the devices that it started on, and has one job at a time.
"""

import math
import time
from collections import Counter
from dataclasses import dataclass, replace

from rocmtune.core.engine import planner, queue_order
from rocmtune.core.engine.candidates import Candidates
from rocmtune.core.engine.discovering import Discoveries
from rocmtune.core.engine.disturbances import Disturbances
from rocmtune.core.engine.executor import Devices, Lease, LocalExecutor
from rocmtune.core.engine.planner import Plan, Step
from rocmtune.core.engine.recorder import Recorder
from rocmtune.core.engine.time_budget import TimeBudget
from rocmtune.core.errors import InputError
from rocmtune.core.measure.child import Child, Done
from rocmtune.core.measure.compile_pool import CompilePool
from rocmtune.core.measure.jobs import Job, JobResult
from rocmtune.core.session.records import Device, Environment, Target
from rocmtune.core.session.store import Writer

_MOST_OPEN_TARGETS_PER_DEVICE = 6


@dataclass(frozen=True)
class _Running:
    target: Target
    step: Step


class Scheduler:
    def __init__(
        self,
        writer: Writer,
        environment: Environment,
        executor: LocalExecutor,
        disturbances: Disturbances,
    ) -> None:
        self._disturbances = disturbances
        self._writer = writer
        self._session = session = writer.session
        self._executor = executor
        self._pool = CompilePool(session.settings, len(executor.devices))
        self._recorder = Recorder(writer)
        self._candidates = Candidates(writer, environment, self._pool, self._recorder)
        self._discoveries = Discoveries(writer, environment, self._recorder)
        self._time = TimeBudget(session, len(executor.devices))
        self._running: dict[Lease, _Running] = {}
        self._homes: dict[int, Devices] = {}
        self._charged_until = dict.fromkeys(executor.devices, time.monotonic())
        self._last_tick_at = time.monotonic()
        self._said_to_be_shared: set[Device] = set()
        self._unfinished: list[Target] = []
        self.reconsider()

    @property
    def children(self) -> list[Child]:
        return [*self._executor.children, *self._pool.children]

    @property
    def own_pids(self) -> set[int]:
        return {child.pid for child in self._executor.children}

    @property
    def has_work(self) -> bool:
        return bool(self._unfinished or self._running) or self._disturbances.awaits_a_reading

    def reconsider(self) -> None:
        """To be called after every command, which may have opened or closed any work."""
        session = self._session
        self._candidates.forget()
        self._unfinished = queue_order.in_order(
            session, [t for t in session.targets.values() if not t.pruned]
        )
        for lease, running in self._running.items():
            if not self._is_still_wanted(running):
                self._executor.cancel(lease)

    def tick(self) -> bool:
        """Records what has ended and starts what can. True if there is more to do at once."""
        self._keep_time()
        self._collect()
        if self._session.run.paused:
            if not self._running:
                self._executor.locks.close()
            return False
        self._time.share_among(self._unfinished)
        plans = self._open_plans()
        self._dispatch(plans)
        self._pool.start_waiting()
        # Last, so that the sampler thinks while the devices work; and one at a time, so that a
        # device which comes free meanwhile does not wait for many.
        proposed = any(self._candidates.propose(target) for target, _ in plans)
        return proposed or any(target.failure for target, _ in plans)

    def wind_down(self) -> bool:
        """A worker is simply killed, so there is nothing to wait for."""
        return False

    def close(self) -> None:
        self._executor.close()
        self._pool.close()
        for lease, running in self._running.items():
            self._recorder.record(running.target, running.step, lease.devices, Done(None))
        self._running.clear()

    def _is_still_wanted(self, running: _Running) -> bool:
        session, target = self._session, running.target
        return not (
            session.run.paused
            or target.paused
            or target.pruned
            or any(
                trial.paused or (session.is_pruned(trial) and not trial.is_baseline)
                for trial in running.step.trials
            )
        )

    def _keep_time(self) -> None:
        now = time.monotonic()
        if self._session.run.paused:
            self._charged_until = dict.fromkeys(self._charged_until, now)
        else:
            self._session.run.elapsed_s += now - self._last_tick_at
        self._last_tick_at = now

    def _collect(self) -> None:
        self._pool.collect()
        for lease, ending in self._executor.collect():
            running = self._running.pop(lease)
            target, now = running.target, time.monotonic()
            # The wait for a compiler before the job is this target's time too.
            for device in lease.devices:
                target.spent_s += now - self._charged_until[device]
                self._charged_until[device] = now
            result = ending.value if isinstance(ending, Done) else None
            if isinstance(result, JobResult) and result.wall_s_per_sample:
                self._time.note_sample_cost(target, result.wall_s_per_sample)
            with self._writer.transaction():
                if running.step is planner.DISCOVERY:
                    self._discoveries.record(target, ending)
                    ending = Done(None)
                taken = self._recorder.record(target, running.step, lease.devices, ending)
                queue_order.reassess(self._session, target)
                self._writer.save(target)
                # A stopwatch may start processes, which cannot be told from a stranger's.
                is_watched = taken and not self._candidates.family_of(target).stopwatch
                self._disturbances.note_end(lease.devices, taken if is_watched else [])
            self._candidates.learn(target)
            self._unfinished = queue_order.in_order(self._session, self._unfinished)

    @property
    def _open_per_device(self) -> int:
        """Enough targets that their waiting candidates keep the compile pool busy."""
        if not self._candidates.need_compiling:
            return 1
        lookahead = self._session.settings.lookahead * len(self._executor.devices)
        return min(1 + math.ceil(2 * self._pool.size / lookahead), _MOST_OPEN_TARGETS_PER_DEVICE)

    def _open_plans(self) -> list[tuple[Target, Plan]]:
        plans: list[tuple[Target, Plan]] = []
        at_rest = set()
        busy = {running.target.id for running in self._running.values()}
        for target in self._unfinished:
            if len(plans) >= self._open_per_device * len(self._executor.devices):
                break
            plan = Plan(target.state) if target.id in busy else self._plan(target)
            if plan.state != target.state:
                target.state = plan.state
                self._writer.save(target)
            if plan.state in planner.AT_REST and target.id not in busy:
                at_rest.add(target.id)
                self._candidates.close_search(target)
            else:
                plans.append((target, plan))
        if at_rest:
            self._unfinished = [target for target in self._unfinished if target.id not in at_rest]
        return plans

    def _plan(self, target: Target) -> Plan:
        if target.failure:
            return Plan("failed")
        try:
            if target.device_count > len(self._executor.devices):
                raise InputError(
                    f"it needs {target.device_count} devices, and the session has "
                    f"{len(self._executor.devices)}"
                )
            if not target.search_ended_by:
                self._discoveries.close_if_nothing_to_tune(target)
            if not target.search_ended_by and not target.paused:
                self._end_search_if_due(target)
            if self._discoveries.is_due(target):
                return Plan("held") if target.paused else Plan("queued", (planner.DISCOVERY,))
            self._candidates.add_baseline(target)
            plan = planner.plan(
                self._session,
                target,
                can_propose=self._candidates.can_propose(target),
                is_hurried=self._time.is_hurried(target),
            )
            compiled = [step for step in plan.steps if self._candidates.is_compiled(target, step)]
        except InputError as error:
            self._recorder.fail_target(target, str(error))
            return Plan("failed")
        return Plan("failed") if target.failure else replace(plan, steps=tuple(compiled))

    def _end_search_if_due(self, target: Target) -> None:
        if note := queue_order.saturation_note(self._session, target):
            target.search_ended_by = "roof"
            self._writer.log(note)
        elif self._time.must_stop_searching(target):
            target.search_ended_by = "time"
        else:
            return
        skipped = [t for t in planner.waiting_trials(self._session, target) if not t.pinned]
        for trial in skipped:
            trial.state = "skipped"
        self._writer.save(target, *skipped)

    def _dispatch(self, plans: list[tuple[Target, Plan]]) -> None:
        residents = Counter(d for target, _ in plans for d in self._homes.get(target.id, ()))
        for target, plan in plans:
            if not plan.steps:
                continue
            choices = self._homes.get(target.id) or [
                device
                for device in sorted(self._executor.devices, key=lambda d: residents[d])
                if residents[device] < self._open_per_device or target.device_count > 1
            ]
            quiet = [device for device in choices if self._disturbances.is_quiet(device)]
            if lease := self._executor.lease(quiet, target.device_count):
                if target.id not in self._homes:
                    self._homes[target.id] = lease.devices
                    residents.update(lease.devices)
                self._start(target, plan.steps[0], lease)
            elif target.device_count > 1:
                # Or smaller jobs would take each device as it came free, and this one never run.
                break
        for device in self._executor.locks.refused - self._said_to_be_shared:
            self._said_to_be_shared.add(device)
            self._writer.log(f"another session is using GPU {device.index}; waiting", "warning")

    def _start(self, target: Target, step: Step, lease: Lease) -> None:
        suspects = [trial for trial in step.trials if trial.id in self._recorder.suspects]
        if suspects and step.stage == "precise":
            step = replace(step, trials=(suspects[0],))
        settings = self._session.settings
        if self._time.is_hurried(target):
            settings = settings.model_copy(update={"confirm_samples": 1})
        job: Job
        if step is planner.DISCOVERY:
            job = self._discoveries.job_for(target, lease.devices[0])
        else:
            job = self._candidates.job_for(target, step, lease.devices, settings)
        self._executor.submit(lease, job, settings)
        self._running[lease] = _Running(target, step)
        self._disturbances.note_start(lease.devices)
        starting = [trial for trial in step.trials if trial.is_pending]
        for trial in starting:
            trial.state = "running"
        if target.state == "queued":
            target.state = "searching"
        self._writer.save(target, *starting)
