"""The engine: one thread that takes commands, drives the scheduler and writes the store."""

import contextlib
import select
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from rocmtune.core.client.channel import Listener
from rocmtune.core.client.commands import Command, CommandReply, Extend, Stop
from rocmtune.core.engine import controls, resume
from rocmtune.core.engine.device_setup import DeviceSetup, StoppedError
from rocmtune.core.engine.notifications import Notifier
from rocmtune.core.engine.telemetry_recorder import TelemetryRecorder
from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.estimate import database
from rocmtune.core.hardware import host
from rocmtune.core.planning import perfdb_import
from rocmtune.core.session import access, places, ranking
from rocmtune.core.session.records import Environment
from rocmtune.core.session.store import Writer
from rocmtune.core.session.summary import hardware_text, stack_text, summarise
from rocmtune.core.tuning.kernels import discovery
from rocmtune.core.tuning.optimize import bundle_copy, wording
from rocmtune.core.tuning.server import forecasts
from rocmtune.core.tuning.server.descriptions import outcome_text
from rocmtune.core.workers.executor import Executor
from rocmtune.core.workers.process import HERE, JobProcess, describe_exception

_TICK_S = 0.1
_SAVE_CLOCK_EVERY_S = 1.0


class _Scheduler(Protocol):
    @property
    def children(self) -> list[JobProcess]: ...
    @property
    def own_pids(self) -> set[int]: ...
    @property
    def has_work(self) -> bool: ...
    @property
    def only_awaits_a_reading(self) -> bool: ...
    def account_text(self, start_up_s: float) -> str | None: ...
    def reconsider(self) -> None: ...
    def tick(self) -> bool: ...
    def wind_down(self) -> bool: ...
    def close(self) -> None: ...


class Engine:
    def __init__(self, writer: Writer, listener: Listener, request: Extend) -> None:
        self._writer = writer
        self._session = writer.session
        self._listener = listener
        self._settings = resume.settings_with(writer.session, request.overrides)
        resume.check_targets(writer.session, request)
        resume.check_cluster(writer.session, self._settings)
        if not self._settings.ray:
            resume.check_stack_setup(writer.session)
        resume.check_purpose(writer.session, self._settings)
        self._notifier = Notifier(writer)
        # Held back until the hardware is known to match, so that a refusal changes nothing.
        self._early_requests: list[Extend] | None = [request]
        self._has_new_commands = False
        self._is_stopping = False
        run = self._session.run
        self._was_finished = run.ending == "finished"
        run.ending = run.failure = run.refusal = None
        writer.save(run)

    def stop(self) -> None:
        self._is_stopping = True

    def run(self) -> None:
        run = self._session.run
        try:
            with contextlib.ExitStack() as cleanup:
                self._tune(cleanup)
        except InputError as error:
            run.ending, run.refusal = "finished" if self._was_finished else "stopped", str(error)
        except Exception as error:
            is_explained = isinstance(error, RocmtuneError)
            run.ending = "failed"
            run.failure = str(error) if is_explained else describe_exception(error)
            with self._writer.transaction():
                self._writer.save(run)
                self._writer.log("the engine failed: " * (not is_explained) + run.failure, "error")
            raise
        finally:
            self._writer.save(run)
            self._notifier.close()

    def _tune(self, cleanup: contextlib.ExitStack) -> None:
        target = self._session.server_target
        if target and self._settings.evaluation == "model":
            self._accept_requests()
            forecasts.forecast_alone(self._writer, target)
            return
        equipper = DeviceSetup(
            self._session, self._settings, cleanup, self._wait, lambda: self._is_stopping
        )
        try:
            found = equipper.for_a_server() if target else equipper.for_kernels()
        except StoppedError:
            self._record_ending()
            return
        environment = found.environment
        self._accept_environment(environment, found.warnings)
        watcher = TelemetryRecorder(self._writer, environment, list(found.first_workers) or [HERE])
        cleanup.callback(watcher.close)
        # Imported late, so that the first worker starts before Optuna is imported.
        scheduler: _Scheduler
        if target and self._session.phases:
            from rocmtune.core.tuning.optimize.scheduler import PhaseScheduler

            scheduler = PhaseScheduler(self._writer, environment, target, watcher.disturbances)
        elif target:
            from rocmtune.core.tuning.server.scheduler import ServerScheduler

            scheduler = ServerScheduler(self._writer, environment, target, watcher.disturbances)
        else:
            from rocmtune.core.tuning.kernels.scheduler import KernelScheduler

            executor = Executor(environment.devices, found.first_workers)
            scheduler = KernelScheduler(
                self._writer, environment, executor, watcher.disturbances, found.pool
            )
        cleanup.callback(scheduler.close)

        start_up_s = host.process_age_s()
        saved_at = time.monotonic()
        while not self._is_stopping:
            if scheduler.only_awaits_a_reading:
                watcher.hurry()
            has_flagged = watcher.poll(scheduler.own_pids)
            if self._has_new_commands or has_flagged:
                self._has_new_commands = False
                scheduler.reconsider()
            has_more_now = scheduler.tick()
            if not scheduler.has_work and not self._session.run.paused:
                break
            if time.monotonic() - saved_at > _SAVE_CLOCK_EVERY_S:
                saved_at = time.monotonic()
                self._writer.save(self._session.run)
                self._notifier.poll()
                access.follow_the_store(self._session.folder)
            self._wait(scheduler.children + watcher.children, 0 if has_more_now else _TICK_S)
        while scheduler.wind_down():
            watcher.poll(scheduler.own_pids)
            self._wait(watcher.children, _TICK_S)
        if text := scheduler.account_text(start_up_s):
            self._writer.log(text)
        bundle_copy.copy_the_bundle(self._writer)
        self._feed_the_database()
        self._record_ending()

    def _accept_requests(self) -> None:
        for request in self._early_requests or ():
            resume.extend(self._writer, request)
        self._early_requests = None

    def _feed_the_database(self) -> None:
        """The session keeps its own results, so a failure here loses nothing."""
        path = database.usual_path()
        try:
            if rows := perfdb_import.rows_of_session(self._session):
                database.add(path, rows)
                if self._session.settings.collect:
                    self._writer.log(f"{len(rows)} timing(s) are in {path}")
        except (RocmtuneError, OSError) as error:
            self._writer.log(
                f"{error}; `rocmtune perfdb import` adds this session later", "warning"
            )

    def _accept_environment(self, environment: Environment, warnings: list[str]) -> None:
        resume.check_environment(self._session, environment)

        with self._writer.transaction():
            self._session.run.environment = environment
            self._accept_requests()
            resume.requeue_interrupted_work(self._writer)
            warnings += discovery.unloadable_work(self._session, environment.stack)
            toolchain = ", ".join(f"{k} {v}" for k, v in environment.toolchain.items())
            self._writer.log(
                f"tuning on {hardware_text(environment)}{stack_text(environment)}"
                + f" ({toolchain})" * bool(toolchain)
            )
            for warning in filter(None, [*warnings, places.storage_warning(self._session.folder)]):
                self._writer.log(warning, "warning")

    def _wait(self, children: Sequence[JobProcess], timeout_s: float) -> None:
        watched = select.poll()
        watched.register(self._listener, select.POLLIN)
        for descriptor in {child.fileno() for child in children}:
            watched.register(descriptor, select.POLLIN)
        watched.poll(timeout_s * 1000)
        self._listener.serve_waiting(self._handle)

    def _handle(self, command: Command) -> CommandReply:
        self._has_new_commands = True
        try:
            match command:
                case Stop():
                    self.stop()
                    return CommandReply("stopped the session")
                case Extend():
                    self._extend(command)
                    return CommandReply("joined the running engine")
                case _:
                    return CommandReply(controls.carry_out(self._writer, command))
        except InputError as error:
            return CommandReply(str(error), error.exit_code)

    def _extend(self, request: Extend) -> None:
        device = request.overrides.get("device", "auto")
        if device not in ("auto", self._settings.device, self._devices_in_use()):
            raise InputError(
                f"the session is running with --device {self._settings.device}; "
                "stop it before choosing another"
            )
        if request.overrides.get("ray", self._settings.ray) != self._settings.ray:
            raise InputError("the session is running; stop it before changing --ray")
        environment, stack = self._session.run.environment, request.overrides.get("stack", "auto")
        if stack not in ("auto", self._settings.stack, environment and environment.stack):
            raise InputError(
                "the session is running for another --stack; give --session a new folder"
            )
        overrides = {name: value for name, value in request.overrides.items() if name != "device"}
        settings = resume.settings_with(self._session, overrides)
        resume.check_purpose(self._session, settings)
        if (settings.evaluation == "model") != (self._settings.evaluation == "model"):
            raise InputError("the session is running; stop it before changing --evaluation")
        resume.check_targets(self._session, request, is_running=True)
        if self._early_requests is None:
            resume.extend(self._writer, replace(request, overrides=overrides))
        else:
            self._early_requests.append(replace(request, overrides=overrides))

    def _devices_in_use(self) -> str | None:
        environment = self._session.run.environment
        if environment is None:
            return None
        if environment.kind == "cpu":
            return "cpu"
        return ",".join(str(device.index) for device in environment.devices)

    def _record_ending(self) -> None:
        run, summary = self._session.run, summarise(self._session)
        if self._is_stopping:
            # Whoever starts it again means it to run.
            run.ending, run.paused = "stopped", False
            self._writer.log("stopped; the same command carries on")
        elif self._session.phases:
            run.ending = "finished"
            self._writer.log(f"finished: {wording.outcome_text(self._session)}")
        elif summary.targets_ended < summary.targets:
            run.ending = "held"
            self._writer.log(f"stopped, as only paused work is left: {self._session.paused_work()}")
        elif server := self._session.server_target:
            run.ending = "finished"
            outcome = outcome_text(self._session, ranking.leaderboard_of(self._session, server))
            self._writer.log(f"finished: {outcome}")
        else:
            run.ending = "finished"
            targets = self._session.targets.values()
            if cut := sum(target.search_ended_by == "time" for target in targets):
                skipped = sum(t.search_ended_by == "time" and t.state == "skipped" for t in targets)
                self._writer.log(
                    f"time ended the search of {cut} target(s), {skipped} of them before it began; "
                    "only a larger --time goes further",
                    "warning" if skipped else "info",
                )
            tuned = sum(found.is_tuned for found in self._session.discoveries.values())
            if tuned and not self._session.settings.collect:
                self._writer.log(
                    f"{tuned} target(s) are in the stack's tables already; --retune tunes them too"
                )
            self._writer.log(f"finished: {summary.verdict_text()}")
