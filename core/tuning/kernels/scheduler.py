"""Keeps the devices supplied with the active targets' steps, and records what comes back."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from rocmtune.core.backends.registry import triton_modules
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import counted
from rocmtune.core.measure.results import JobResult
from rocmtune.core.session.records import Device, Environment, Target
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.clock import Clock
from rocmtune.core.tuning.interference import InterferenceMonitor
from rocmtune.core.tuning.kernels import inert_parameters, planner, queue_order, repeats
from rocmtune.core.tuning.kernels.active_targets import ActiveTarget, ActiveTargets
from rocmtune.core.tuning.kernels.candidates import Candidates
from rocmtune.core.tuning.kernels.discovery import Discoveries
from rocmtune.core.tuning.kernels.placement import Placement
from rocmtune.core.tuning.kernels.planner import TimingStep
from rocmtune.core.tuning.kernels.recorder import TrialRecorder
from rocmtune.core.tuning.kernels.time_budget import TimeAccount, TimeBudget
from rocmtune.core.workers import build_locks
from rocmtune.core.workers.compile_pool import CompilePool
from rocmtune.core.workers.executor import Devices, Executor, Lease
from rocmtune.core.workers.jobs import Job
from rocmtune.core.workers.process import Died, Done, Ending, JobProcess

_MOST_ACTIVE_TARGETS_PER_DEVICE = 6
# With samples this short, the engine's turn between two jobs would rival the jobs themselves.
_QUICK_BELOW_S_PER_DEVICE = 0.005
_MOST_IN_A_BATCH = 4
_DEVICES_PER_TOP_UP = 8
_LONGEST_TOP_UP_S = 0.03
# Of the engine's own time. Beyond it, its devices would wait for the sampler.
_MOST_TIME_FOR_PROPOSING = 0.25


@dataclass(frozen=True)
class _Running:
    target: Target
    step: TimingStep


class KernelScheduler:
    """The kernel scheduler is the runner of a kernel session. It times jobs on every device."""

    def __init__(
        self,
        writer: Writer,
        environment: Environment,
        executor: Executor,
        interference: InterferenceMonitor,
        pool: CompilePool | None = None,
    ) -> None:
        self._interference = interference
        self._writer = writer
        self._session = session = writer.session
        self._executor = executor
        self._is_on_gpus, self._stack = environment.kind != "cpu", environment.stack
        self._has_triton = "triton" in environment.toolchain
        self._spared: set[Device] = set()
        self._under_way: set[Device] = set()
        self._pool = pool or CompilePool(session.settings, executor.device_counts)
        self._recorder = recorder = TrialRecorder(writer)
        self._candidates = Candidates(writer, environment, self._pool, recorder)
        self._discoveries = Discoveries(writer, environment, recorder)
        self._time = TimeBudget(session)
        self._queue = ActiveTargets(
            writer, self._candidates, self._discoveries, recorder, self._time
        )
        self._placement = Placement(executor)
        self.account = TimeAccount()
        self._running: dict[Lease, _Running] = {}
        self._charged_until = dict.fromkeys(executor.devices, time.monotonic())
        self._clock = Clock(writer.session)
        self._said_to_be_shared: set[Device] = set()
        self._confirmed_at: dict[int, float] = {}
        if session.trials:
            # The last engine may have been killed together with its builds.
            self._release_build_locks(session.targets.values())
            recorder.requeue_what_the_machine_spoilt()
        self.reconsider()

    @property
    def children(self) -> list[JobProcess]:
        return [*self._executor.children, *self._pool.children]

    @property
    def own_pids(self) -> set[int]:
        return {worker.pid for worker in self._executor.children}

    @property
    def has_work(self) -> bool:
        return bool(self._queue.unfinished or self._running) or self._interference.awaits_a_reading

    @property
    def only_awaits_a_reading(self) -> bool:
        return self.has_work and not (self._queue.unfinished or self._running)

    def account_text(self, start_up_s: float) -> str | None:
        beside = {"compiling": self._pool.busy_s, "fitting": self._candidates.fitting_s}
        self.account.beside.seconds |= beside
        return self.account.text(start_up_s)

    def reconsider(self) -> None:
        """Plans afresh after a command, which may have opened or closed any work."""
        self._candidates.forget()
        self._queue.requeue_all()
        for lease, running in self._running.items():
            if not self._is_still_wanted(running):
                self._executor.cancel(lease)

    def tick(self) -> bool:
        """Records what has ended, starts what can, and returns whether more can be done at once."""
        self._keep_time()
        with_news = self._collect()
        self._stop_if_broken_down()
        device_count = len(self._executor.devices)
        if self._session.run.paused:
            self.account.note(0, 0)
            if not self._running:
                self._executor.locks.close()
            return False
        self._time.share_among(self._queue.unfinished, device_count)
        running: dict[int, list[TimingStep]] = defaultdict(list)
        for each in self._running.values():
            running[each.target.id].append(each.step)
        widest = max(self._executor.device_counts.values())
        active_targets = self._queue.first(self._open_per_device * device_count, running, widest)
        self._stop_if_broken_down()
        self._dispatch(active_targets)
        if self._is_on_gpus:
            self._queue_next_jobs(active_targets)
        self._pool.start_waiting()
        is_compiling = any(active.is_compiling for active in active_targets)
        self.account.note(device_count, len(self._executor.free_devices) * is_compiling)
        # Last, so that the sampler thinks while the devices work.
        with self.account.beside.spent("proposing"):
            for target in with_news:
                self._candidates.learn(target)
            return self._top_up(active_targets)

    def wind_down(self) -> bool:
        """Gives the warnings that need all results. It waits for nothing, as workers are killed."""
        if not self.has_work:
            said = {event.text for event in self._session.events}
            for warning in inert_parameters.warnings_about(self._session):
                if warning not in said:
                    self._writer.log(warning, "warning")
        return False

    def close(self) -> None:
        self._executor.close()
        self._pool.close()
        for lease, running in self._running.items():
            self._recorder.record(running.target, running.step, lease.devices, Done(None))
        self._running.clear()

    def _stop_if_broken_down(self) -> None:
        if self._recorder.breakdown:
            raise RocmtuneError(self._recorder.breakdown.diagnosis)

    def _release_build_locks(self, targets: Iterable[Target]) -> None:
        """Removes the locks of killed builds, also beside the users' own files."""
        folders = {Path(str(t.spec["_file"])).parent for t in targets if "_file" in t.spec}
        for path in build_locks.release_build_locks(self._session.run.created_at, folders=folders):
            self._writer.log(f"removed {path}, the lock of a build that was killed")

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
        self._clock.tick()
        if self._session.run.paused:
            self._charged_until = dict.fromkeys(self._charged_until, time.monotonic())

    def _collect(self) -> list[Target]:
        self._pool.collect()
        targets = []
        if ended := self._executor.collect():
            with self.account.beside.spent("storing"), self._writer.transaction():
                targets = [self._record(lease, ending) for lease, ending in ended]
            self._queue.reorder()
        for node in self._executor.drop_lost_nodes():
            self._placement.forget_lost_homes()
            if not self._executor.devices:
                raise RocmtuneError(
                    f"the last node is lost ({node.loss}); the same command carries on"
                )
            self._writer.log(
                f"node {node.name} is lost ({node.loss}); what it was timing runs again on the "
                f"{counted(len(self._executor.devices), 'remaining device')}",
                "warning",
            )
        return targets

    def _record(self, lease: Lease, ending: Ending) -> Target:
        running = self._running.pop(lease)
        target, now = running.target, time.monotonic()
        self._charge(running, lease.devices, now)
        if isinstance(ending, Done) and isinstance(result := ending.value, JobResult):
            self.account.in_jobs.add(result.phases_s)
            for report in (each for each in result.reports if each.uncompiled):
                self._candidates.compile_for(report.trial_id, report.uncompiled)
            if result.wall_s_per_sample:
                self._time.note_sample_cost(target, result.wall_s_per_sample)
        if running.step is planner.DISCOVERY:
            self.account.in_jobs.add({"discovering": now - lease.taken_at})
            self._discoveries.record(target, ending)
            ending = Done(None)
        if isinstance(ending, Died):
            self._release_build_locks([target])
        taken = self._recorder.record(target, running.step, lease.devices, ending)
        if taken and running.step.stage == "confirm":
            self._confirmed_at[target.id] = now
        queue_order.reassess(self._session, target)
        self._writer.save(target)
        starts_programs = bool(taken and self._candidates.family_of(target).external_timer)
        self._interference.note_end(lease.devices, taken, may_look_foreign=starts_programs)
        if self._has_a_job_on(lease.devices):
            self._interference.note_start(lease.devices)
        return target

    def _charge(self, running: _Running, devices: Devices, now: float) -> None:
        """Charges a target with its job, and with the wait for a compiler before that.

        Until a device has timed its first rival, imports and cold caches take most of its time.
        That is charged to no one, or it could use up the share of the target that ranks first.
        """
        for device in devices:
            if device in self._under_way:
                running.target.spent_s += now - self._charged_until[device]
            self._charged_until[device] = now
        if any(not trial.is_baseline for trial in running.step.trials):
            self._under_way.update(devices)

    @property
    def _open_per_device(self) -> int:
        """Returns how many targets it takes for their candidates to keep the compilers busy."""
        if not self._candidates.need_compiling:
            return 1
        lookahead = self._session.settings.lookahead * len(self._executor.devices)
        return min(1 + math.ceil(2 * self._pool.size / lookahead), _MOST_ACTIVE_TARGETS_PER_DEVICE)

    def _top_up(self, active_targets: list[ActiveTarget]) -> bool:
        """Proposes for only a few targets, so that a device which comes free does not wait long."""
        device_count = len(self._executor.devices)
        searching = [each for each in active_targets if each.target.state == "searching"]
        devices_each = math.ceil(device_count / max(1, len(searching)))
        is_dear = self.account.share_beside("proposing") > _MOST_TIME_FOR_PROPOSING
        is_hurried = is_dear and device_count > 1
        wanted = left = math.ceil(device_count / _DEVICES_PER_TOP_UP)
        deadline = time.monotonic() + _LONGEST_TOP_UP_S
        for active in sorted(searching, key=lambda each: bool(each.ready or each.is_compiling)):
            if left and not active.has_enough_candidates:
                active.has_enough_candidates = True
                if self._candidates.top_up(active.target, devices_each, is_hurried=is_hurried):
                    active.basis = None
                    left = left - 1 if time.monotonic() < deadline else 0
        return left < wanted or any(active.basis is None for active in active_targets)

    def _dispatch(self, active_targets: list[ActiveTarget]) -> None:
        free = list(filter(self._interference.is_quiet, self._executor.free_devices))
        if not free:
            return
        self._placement.count_residents(active.target for active in active_targets)
        is_crowded = len(active_targets) >= len(self._executor.devices)
        most_residents = self._open_per_device

        def start(active: ActiveTarget, lease: Lease | None) -> bool:
            if lease:
                free[:] = [device for device in free if device not in lease.devices]
                step = self._recorder.control_for(active.target, lease.devices[0])
                step = step or self._take_step(active, may_batch=is_crowded)
                self._start(active.target, step, lease)
            return lease is not None

        for active in active_targets:
            if free and active.ready:
                target, step = active.target, active.ready[0]
                lease = self._placement.at_home(target, step, free, most_residents)
                if not start(active, lease) and target.device_count > 1:
                    # Or smaller jobs would take each device as it came free, and this never run.
                    free.clear()
        for active in active_targets:
            while free and active.ready:
                lease = self._placement.anywhere(active.target, active.ready[0], free)
                if not start(active, lease):
                    break
        for device in self._executor.locks.refused - self._said_to_be_shared:
            self._said_to_be_shared.add(device)
            self._writer.log(f"another session is using GPU {device.index}; waiting", "warning")

    def _queue_next_jobs(self, active_targets: list[ActiveTarget]) -> None:
        """Has a GPU's next short job wait in its worker, so that it starts while the engine works.

        It is another target's, so no search proposes more without its results. A target that has to
        wait for a free device is not overtaken, or that device might never come free.
        """
        for lease, running in list(self._running.items()):
            device = lease.devices[0]
            if not (self._is_quick(running.target) and self._interference.is_quiet(device)):
                continue
            waiting = (
                each
                for each in active_targets
                if each.ready and each.target is not running.target
                if self._placement.may_need(each.target, device)
            )
            if (active := next(waiting, None)) is None:
                continue
            target, step = active.target, active.ready[0]
            is_held_back = self._is_a_repeat(step) or self._recorder.control_for(target, device)
            if self._is_quick(target) and not is_held_back:
                settings = self._session.settings
                if turn := self._placement.next_turn(target, step, device, settings):
                    self._start(target, self._take_step(active, may_batch=True), turn)

    def _has_a_job_on(self, devices: Devices) -> bool:
        return any(lease.devices == devices for lease in self._running)

    def _is_quick(self, target: Target) -> bool:
        quick_s = _QUICK_BELOW_S_PER_DEVICE * len(self._executor.devices)
        return self._time.sample_cost_s(target) < quick_s

    def _is_a_repeat(self, step: TimingStep) -> bool:
        """Returns whether a step confirms a small gain again, which takes a new process."""
        is_a_confirmation = step.stage == "confirm"
        return is_a_confirmation and repeats.is_due(self._session.verdicts.get(step.trials[0].id))

    def _take_step(self, active: ActiveTarget, *, may_batch: bool) -> TimingStep:
        """Takes a target's next step, and leaves it only those that may run beside that one."""
        step, *others = active.ready
        suspects = self._recorder.suspects
        active.ready = [s for s in others if s.stage == step.stage == "coarse"]
        if alone := [trial for trial in step.trials if trial.id in suspects]:
            return step if step.stage == "confirm" else replace(step, trials=(alone[0],))
        is_quick = self._is_quick(active.target)
        while self._is_on_gpus and may_batch and is_quick and len(step.trials) < _MOST_IN_A_BATCH:
            if not active.ready or active.ready[0].trials[0].id in suspects:
                break
            step = replace(step, trials=step.trials + active.ready.pop(0).trials)
        return step

    def _start(self, target: Target, step: TimingStep, lease: Lease) -> None:
        settings = self._session.settings
        if self._time.is_hurried(target):
            settings = settings.model_copy(update={"confirm_samples": 1})
        devices = tuple(device.as_its_node_has_it for device in lease.devices)
        job: Job
        if step is planner.DISCOVERY:
            job = self._discoveries.job_for(target, devices[0])
        else:
            job = self._candidates.job_for(target, step, devices, settings)
        started_after = -math.inf
        if self._is_a_repeat(step):
            started_after = self._confirmed_at.get(target.id, -math.inf)
        self._executor.submit(lease, job, settings, started_after=started_after)
        if self._is_on_gpus and step.stage == "precise" and lease.devices[0] not in self._spared:
            # A small gain must repeat in a new process, whose imports would keep the GPU waiting.
            self._spared.add(lease.devices[0])
            families = {each.family for each in self._session.targets.values()}
            modules = triton_modules(families, self._stack)
            if self._has_triton:
                modules.append("rocmtune.core.measure.triton_ready")
            self._executor.start_a_spare(lease.devices[0], settings, modules)
        # A job that waits in its worker starts when the one before it is recorded.
        if not self._has_a_job_on(lease.devices):
            self._interference.note_start(lease.devices)
        self._running[lease] = _Running(target, step)
        starting = [trial for trial in step.trials if trial.is_pending]
        for trial in starting:
            trial.state = "running"
        if target.state == "queued":
            target.state = "searching"
        self._writer.save(target, *starting)
