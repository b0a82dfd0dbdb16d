"""Runs a server target's steps, and searches with as many servers as fit on disjoint GPUs."""

from rocmtune.core.errors import InputError
from rocmtune.core.planning.guide import Guide
from rocmtune.core.serving import drop_in, space
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.help_text import Help
from rocmtune.core.session import points
from rocmtune.core.session.records import Device, Environment, Target, Trial
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.clock import Clock
from rocmtune.core.tuning.interference import InterferenceMonitor
from rocmtune.core.tuning.kernels.planner import AT_REST, trials_left, waiting_trials
from rocmtune.core.tuning.server import forecasts, live_trials, preparation, study
from rocmtune.core.tuning.server.launcher import Launcher
from rocmtune.core.tuning.server.lifecycle import Steps
from rocmtune.core.tuning.server.live_search import LiveSearch
from rocmtune.core.tuning.server.live_trials import Host
from rocmtune.core.tuning.server.planner import (
    EndSearchStep,
    JudgeStep,
    LaunchStep,
    Planner,
    ProposeStep,
    TrimStep,
)
from rocmtune.core.tuning.server.pool import ServerPool
from rocmtune.core.tuning.server.recorder import LaunchRecorder
from rocmtune.core.workers.jobs import Cancelled
from rocmtune.core.workers.process import JobProcess

_ENDED = object()


class ServerScheduler:
    """The server scheduler is the runner of a server session, and of `optimize`'s search."""

    only_awaits_a_reading = False

    def __init__(
        self,
        writer: Writer,
        environment: Environment,
        target: Target,
        interference: InterferenceMonitor,
        clock: Clock | None = None,
    ) -> None:
        self._writer, self._session, self._target = writer, writer.session, target
        self._devices = environment.devices
        self.pool = ServerPool(writer, environment.devices, interference)
        self._recorder = LaunchRecorder(writer)
        self._help: Help | None = None
        self._is_settled = False
        self._can_propose = True
        self._is_at_rest = False
        self._may_have_room = True
        self._loners: set[int] = set()
        self._launches: dict[Launcher, Steps[None]] = {}
        self._preparing: Steps[None] | None = self._prepare()
        self._clock = clock or Clock(writer.session)

    @property
    def children(self) -> list[JobProcess]:
        return self.pool.clients

    @property
    def own_pids(self) -> set[int]:
        return self.pool.pids

    @property
    def has_work(self) -> bool:
        return bool(self._preparing or self._launches) or not self._is_at_rest

    def account_text(self, start_up_s: float) -> None:
        """Returns no account, since each launch records its own times."""

    def reconsider(self) -> None:
        self._can_propose, self._is_at_rest, self._may_have_room = True, False, True
        for launcher in list(self._launches):
            if not self._is_still_wanted(launcher.step):
                self._cancel(launcher)

    def wind_down(self) -> bool:
        """Ends the servers in good order, and returns True until that is done."""
        for launcher in list(self._launches):
            launcher.is_stopping = True
            self._cancel(launcher)
            self._advance(launcher)
        return bool(self._launches)

    def tick(self) -> bool:
        self._target.spent_s += self._clock.tick()
        if self._preparing and next(self._preparing, _ENDED) is not _ENDED:
            return False
        self._preparing = None
        for launcher in list(self._launches):
            self._advance(launcher)
        if overdue := list(filter(self._is_overdue, self._launches)):
            for launcher in overdue:
                self._cancel(launcher)
            self._recorder.end_search(self._target, EndSearchStep("time"))
        if self._session.run.paused:
            if not self._launches:
                self.pool.release()
            return False
        if self._launches:
            return self._may_have_room and self._take_a_step_beside()
        return not self._is_at_rest and self._take_next_step()

    def close(self) -> None:
        for steps in filter(None, (self._preparing, *self._launches.values())):
            steps.close()
        self.pool.release()

    def _prepare(self) -> Steps[None]:
        command = ServerCommand(points.server_of(self._target))
        if command.adapter.help_flags and command.run.check_flags:
            self._writer.log(f"checking the flags against the installed {command.adapter.title}")
        self._help = yield from preparation.read_help(self._session, command)

    def _advance(self, launcher: Launcher, error: BaseException | None = None) -> None:
        try:
            if steps := self._launches.get(launcher):
                next(steps) if error is None else steps.throw(error)
        except StopIteration:
            del self._launches[launcher]
            if launcher.must_run_alone:
                self._loners.add(launcher.step.trial.id)
            self._may_have_room = True

    def _cancel(self, launcher: Launcher) -> None:
        if not launcher.is_ending:
            self._advance(launcher, Cancelled())

    def _is_overdue(self, launcher: Launcher) -> bool:
        step = launcher.step
        is_exempt = launcher.is_ending or step.trial.pinned or step.give_up_at_s is None
        return not is_exempt and self._session.run.elapsed_s > (step.give_up_at_s or 0)

    def _is_still_wanted(self, step: LaunchStep) -> bool:
        session, target = self._session, self._target
        return not (session.run.paused or target.paused or target.pruned) and not any(
            trial.paused or (session.is_pruned(trial) and not trial.is_baseline)
            for trial in filter(None, (step.trial, step.rival))
        )

    def _take_next_step(self) -> bool:
        """Takes the planner's next step, and returns whether more can be done at once."""
        target = self._target
        if not self._is_settled or points.server_of(target).searched is None:
            preparation.settle(self._writer, target, self._help)
            self._is_settled = True
            forecasts.check_and_forecast(self._writer, target, len(self._devices))
        state, step = Planner(self._session, target).plan(can_propose=self._can_propose)
        if target.failure:
            state, step = "failed", None
        elif (target.paused or target.pruned) and state not in AT_REST:
            state, step = "held", None
        if state != target.state:
            target.state = state
            self._writer.save(target)
            if state == "done":
                self._recorder.report_idle_settings(target)
        match step:
            case None:
                self._is_at_rest = True
            case LaunchStep():
                return self._launch(step)
            case JudgeStep():
                self._recorder.judge(step)
            case TrimStep():
                self._recorder.trim(target, step)
            case ProposeStep():
                self._propose(self._new_guide())
            case EndSearchStep():
                self._recorder.end_search(target, step)
        return step is not None

    def _take_a_step_beside(self) -> bool:
        """Takes a step beside the running launches, and returns whether more can be done now."""
        target, settings = self._target, self._session.settings
        # Each mutation builds on the result of the last.
        is_alone = settings.strategy == "mutate" or any(
            launcher.step.trial.id in self._loners for launcher in self._launches
        )
        most = 1 if is_alone else settings.side_by_side
        has_room = self.pool.unused_group(1) and len(self._launches) < (most or len(self._devices))
        step = None
        if has_room and not (target.paused or target.pruned or target.failure):
            planner = Planner(self._session, target, [each.step for each in self._launches])
            step = planner.beside(can_propose=self._can_propose)
        if isinstance(step, ProposeStep):
            self._propose(self._new_guide())
            return True
        if isinstance(step, LaunchStep) and step.trial.id not in self._loners:
            return self._launch(step)
        self._may_have_room = False
        return False

    def _next_in(self, host: Host) -> LaunchStep | None:
        """Returns the trial that a running server measures next, or None if it is to end."""
        session, target = self._session, self._target
        self._may_have_room = True
        if session.run.paused or target.paused or target.pruned or target.failure:
            return None
        running = [each.step for each in self._launches]
        planner = Planner(session, target, running)
        step = planner.in_a_running_server(host)
        if isinstance(step, ProposeStep):
            gpus, guide = len(self._devices), self._new_guide()
            is_waiting = any(trial.state == "queued" for trial in waiting_trials(session, target))
            if trial := LiveSearch(session, target, gpus, guide).next_in(host):
                self._queue(trial)
            elif self._can_propose and planner.is_patient and not is_waiting:
                # If the strategy's choice needs a launch, it waits for one.
                self._propose(guide)
            step = Planner(session, target, running).in_a_running_server(host)
        if not isinstance(step, LaunchStep) or self._is_refused(host.command, step.trial):
            return None
        return step

    def _new_guide(self) -> Guide | None:
        """Brings the space and the forecast up to date. A forecast is slow to build."""
        preparation.fit_to_the_baseline(self._writer, self._target, self._help)
        return forecasts.guide_of(self._writer, self._target, len(self._devices))

    def _propose(self, guide: Guide | None) -> None:
        session, target, gpus = self._session, self._target, len(self._devices)
        trial = study.propose(session, target, gpus, guide)
        if trial is None:
            self._can_propose = False
            return
        has_room = (left := trials_left(session, target)) is None or left > 1
        is_live = live_trials.is_in_use(session, ServerCommand(points.server_of(target)))
        is_hosted = any(each.can_take(trial) for each in self._launches)
        search = LiveSearch(session, target, gpus, guide) if is_live and has_room else None
        if search and not is_hosted and (roomiest := search.roomiest_for(trial)):
            self._queue(roomiest)
        self._queue(trial)

    def _queue(self, trial: Trial) -> None:
        self._writer.save(trial)
        if trial.reason:
            self._writer.log(f"trial {trial.id} is {trial.reason}")

    def _launch(self, step: LaunchStep) -> bool:
        command = ServerCommand(points.server_of(self._target))
        if self._is_refused(command, step.trial):
            return True
        count = command.gpus_needed(step.trial.params) or len(self._devices)
        if (devices := self.pool.unused_group(count)) is None:
            self._may_have_room = False
        elif self.pool.lease(devices, self._warn_of_another_session):
            launcher = Launcher(
                self._writer, self._recorder, step, self.pool, devices, self._clock.now
            )
            self._launches[launcher] = launcher.run(self._next_in)
            for each in self._launches:
                each.has_had_neighbours |= len(self._launches) > 1
            self._advance(launcher)
        return False

    def _is_refused(self, command: ServerCommand, trial: Trial) -> bool:
        """Fails a waiting trial that cannot be launched, and returns whether it did.

        That can happen to the operator's own trials, and in a session that has lost GPUs.
        """
        try:
            reason = space.why_invalid(command, trial.params, len(self._devices))
            if reason := reason or drop_in.why_unproven(command, trial.params):
                raise InputError(reason)
            if self._help:
                space.check_against(
                    self._help, command, list(command.applied(trial.params).items())
                )
        except InputError as error:
            if not trial.is_pending:
                raise InputError(f"trial {trial.id} can no longer be launched: {error}") from None
            trial.state, trial.failure_kind, trial.failure = "failed", "error", str(error)
            self._writer.save(trial)
            self._writer.log(f"trial {trial.id} is not launched: {error}", "warning")
            return True
        return False

    def _warn_of_another_session(self, device: Device) -> None:
        text = f"another session is using GPU {device.index}; waiting"
        self._recorder.warn_once(text, text)
