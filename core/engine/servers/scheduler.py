"""Runs a server target's steps, one launch at a time: two servers on a node disturb each other."""

import time
from collections.abc import Sequence

from rocmtune.core.engine.disturbances import Disturbances
from rocmtune.core.engine.executor import GpuLocks
from rocmtune.core.engine.planner import AT_REST
from rocmtune.core.engine.servers import preparation
from rocmtune.core.engine.servers.launcher import Launcher
from rocmtune.core.engine.servers.lifecycle import Steps
from rocmtune.core.engine.servers.planner import (
    EndSearchStep,
    JudgeStep,
    LaunchStep,
    Planner,
    ProposeStep,
)
from rocmtune.core.engine.servers.recorder import LaunchRecorder
from rocmtune.core.errors import InputError
from rocmtune.core.measure.child import JobProcess
from rocmtune.core.measure.jobs import Cancelled
from rocmtune.core.search import server_study
from rocmtune.core.serving import space
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.help_text import Help
from rocmtune.core.session import points
from rocmtune.core.session.records import Device, Environment, Target, Trial
from rocmtune.core.session.store import Writer

_FIND_PROCESSES_EVERY_S = 0.5


class ServerScheduler:
    def __init__(
        self, writer: Writer, environment: Environment, target: Target, disturbances: Disturbances
    ) -> None:
        self._writer, self._session, self._target = writer, writer.session, target
        self._devices = environment.devices
        self._disturbances = disturbances
        self._recorder = LaunchRecorder(writer)
        self._locks = GpuLocks()
        self._help: Help | None = None
        self._is_settled = False
        self._can_propose = True
        self._is_at_rest = False
        self._launcher: Launcher | None = None
        self._steps: Steps[None] | None = self._prepare()
        self._pids: set[int] = set()
        self._last_tick_at = self._pids_found_at = time.monotonic()

    @property
    def children(self) -> list[JobProcess]:
        server = self._launcher and self._launcher.server
        return [server.client] if server and server.client else []

    @property
    def own_pids(self) -> set[int]:
        server = self._launcher and self._launcher.server
        if server and time.monotonic() - self._pids_found_at > _FIND_PROCESSES_EVERY_S:
            self._pids, self._pids_found_at = server.process.pids(), time.monotonic()
        return self._pids

    @property
    def has_work(self) -> bool:
        return self._steps is not None or not self._is_at_rest

    def account_text(self, start_up_s: float) -> None:
        """Each launch records its own times."""

    def reconsider(self) -> None:
        self._can_propose, self._is_at_rest = True, False
        if self._launcher and not self._is_still_wanted(self._launcher.step):
            self._cancel()

    def wind_down(self) -> bool:
        """Ends the server in good order. True until that is done."""
        if self._launcher is None:
            return False
        self._launcher.is_stopping = True
        self._cancel()
        self._advance()
        return self._launcher is not None

    def tick(self) -> bool:
        now = time.monotonic()
        if not self._session.run.paused:
            self._session.run.elapsed_s += now - self._last_tick_at
            self._target.spent_s += now - self._last_tick_at
        self._last_tick_at = now
        self._advance()
        if self._launcher and self._is_overdue(self._launcher):
            self._cancel()
            self._recorder.end_search(self._target, EndSearchStep("time"))
        if self._steps is not None:
            return False
        if self._session.run.paused:
            self._locks.close()
            return False
        return not self._is_at_rest and self._take_next_step()

    def close(self) -> None:
        if self._steps is not None:
            self._steps.close()
        self._locks.close()

    def _prepare(self) -> Steps[None]:
        command = ServerCommand(points.server_of(self._target))
        if command.adapter.help_flags and command.run.check_flags:
            self._writer.log(f"checking the flags against the installed {command.adapter.title}")
        self._help = yield from preparation.read_help(self._session, command)

    def _advance(self, error: BaseException | None = None) -> None:
        try:
            if self._steps is not None:
                next(self._steps) if error is None else self._steps.throw(error)
        except StopIteration:
            if self._launcher:
                self._disturbances.note_end(self._launcher.devices, [])
            self._steps = self._launcher = None

    def _cancel(self) -> None:
        if self._launcher and not self._launcher.is_ending:
            self._advance(Cancelled())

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
        """True if there is more to do at once."""
        target = self._target
        if not self._is_settled or points.server_of(target).searched is None:
            preparation.settle(self._writer, target, self._help)
            self._is_settled = True
        state, step = Planner(self._session, target).plan(can_propose=self._can_propose)
        if target.failure:
            state, step = "failed", None
        elif (target.paused or target.pruned) and state not in AT_REST:
            state, step = "held", None
        if state != target.state:
            target.state = state
            self._writer.save(target)
        match step:
            case None:
                self._is_at_rest = True
            case LaunchStep():
                return self._launch(step)
            case JudgeStep():
                self._recorder.judge(target, step)
            case ProposeStep():
                self._propose()
            case EndSearchStep():
                self._recorder.end_search(target, step)
        return step is not None

    def _propose(self) -> None:
        trial = server_study.propose(self._session, self._target, len(self._devices))
        if trial is None:
            self._can_propose = False
            return
        self._writer.save(trial)
        if trial.reason:
            self._writer.log(f"trial {trial.id} is {trial.reason}")

    def _launch(self, step: LaunchStep) -> bool:
        command = ServerCommand(points.server_of(self._target))
        if self._is_refused(command, step.trial):
            return True
        devices = self._devices[: command.gpus_needed(step.trial.params)]
        if self._are_free(devices):
            self._launcher = Launcher(self._writer, self._recorder, self._target, step, devices)
            self._steps = self._launcher.run()
            self._disturbances.note_start(devices)
            self._advance()
        return False

    def _is_refused(self, command: ServerCommand, trial: Trial) -> bool:
        """For the operator's own trials, and those of a session that has lost GPUs."""
        try:
            if reason := space.why_invalid(command, trial.params, len(self._devices)):
                raise InputError(reason)
            if self._help:
                space.check_against(
                    self._help, command, list(command.changes(trial.params).items())
                )
        except InputError as error:
            if not trial.is_pending:
                raise InputError(f"trial {trial.id} can no longer be launched: {error}") from None
            trial.state, trial.failure_kind, trial.failure = "failed", "error", str(error)
            self._writer.save(trial)
            self._writer.log(f"trial {trial.id} is not launched: {error}", "warning")
            return True
        return False

    def _are_free(self, devices: Sequence[Device]) -> bool:
        for device in devices:
            if not self._locks.take(device):
                # Or two sessions could each hold what the other waits for.
                self._locks.close()
                text = f"another session is using GPU {device.index}; waiting"
                self._recorder.warn_once(text, text)
                return False
        return all(map(self._disturbances.is_quiet, devices))
