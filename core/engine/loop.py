"""The engine, which is one thread that takes commands, drives a runner and writes the store."""

import contextlib
import select
import time
from collections.abc import Sequence
from dataclasses import replace

from rocmtune.core.client.channel import Listener
from rocmtune.core.client.commands import Command, CommandReply, Extend, Stop
from rocmtune.core.engine import controls, resume
from rocmtune.core.engine.device_setup import DeviceSetup, StoppedError
from rocmtune.core.engine.notifications import Notifier
from rocmtune.core.engine.telemetry_recorder import TelemetryRecorder
from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.estimate import database
from rocmtune.core.hardware import host
from rocmtune.core.io.display import counted
from rocmtune.core.planning import perfdb_import
from rocmtune.core.session import access, places
from rocmtune.core.session.records import Environment
from rocmtune.core.session.store import Writer
from rocmtune.core.session.summary import hardware_text, stack_text
from rocmtune.core.tuning.mode import RunContext, Runner
from rocmtune.core.tuning.modes import mode_of
from rocmtune.core.workers.process import HERE, JobProcess, describe_exception

_TICK_S = 0.1
_SAVE_CLOCK_EVERY_S = 1.0
_NO_MEASURED_ROOF = "this GPU has no measured roof, so tables stand in; see `rocmtune probe`"


class Engine:
    """An engine is the only writer of a running session, whichever mode that has."""

    def __init__(self, writer: Writer, listener: Listener, request: Extend) -> None:
        self._writer = writer
        self._session = writer.session
        self._mode = mode_of(writer.session)
        self._listener = listener
        self._settings = resume.settings_with(writer.session, request.overrides)
        resume.check_request(writer.session, request, self._settings)
        if self._settings.ray:
            resume.check_cluster(self._settings)
        else:
            resume.check_stack_setup(writer.session)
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
        """Works until the session has finished or is stopped, and stores how it ended."""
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
                text = run.failure if is_explained else f"the engine failed: {run.failure}"
                self._writer.log(text, "error")
            raise
        finally:
            self._writer.save(run)
            self._notifier.close()

    def _tune(self, cleanup: contextlib.ExitStack) -> None:
        mode = self._mode
        if not mode.needs_devices(self._settings):
            self._accept_requests()
            mode.run_without_devices(self._writer)
            return
        setup = DeviceSetup(
            self._session, self._settings, cleanup, self._wait, lambda: self._is_stopping
        )
        try:
            found = setup.for_kernels() if mode.times_kernels else setup.for_a_server()
        except StoppedError:
            self._record_ending()
            return
        environment = found.environment
        self._accept_environment(environment, found.warnings)
        telemetry = TelemetryRecorder(
            self._writer, environment, list(found.first_workers) or [HERE]
        )
        cleanup.callback(telemetry.close)
        if mode.times_kernels and telemetry.lacks_a_measured_roof:
            self._writer.log(_NO_MEASURED_ROOF)
        runner = mode.make_runner(
            RunContext(
                self._writer, environment, telemetry.interference, found.first_workers, found.pool
            )
        )
        cleanup.callback(runner.close)
        self._drive(runner, telemetry)
        mode.after_run(self._writer)
        self._add_to_the_database()
        self._record_ending()

    def _drive(self, runner: Runner, telemetry: TelemetryRecorder) -> None:
        start_up_s = host.process_age_s()
        saved_at = time.monotonic()
        while not self._is_stopping:
            if runner.only_awaits_a_reading:
                telemetry.hurry()
            has_flagged = telemetry.poll(runner.own_pids)
            if self._has_new_commands or has_flagged:
                self._has_new_commands = False
                runner.reconsider()
            has_more_now = runner.tick()
            if not runner.has_work and not self._session.run.paused:
                break
            if time.monotonic() - saved_at > _SAVE_CLOCK_EVERY_S:
                saved_at = time.monotonic()
                self._writer.save(self._session.run)
                self._notifier.poll()
                access.follow_the_store(self._session.folder)
            self._wait(runner.children + telemetry.children, 0 if has_more_now else _TICK_S)
        while runner.wind_down():
            telemetry.poll(runner.own_pids)
            self._wait(telemetry.children, _TICK_S)
        if text := runner.account_text(start_up_s):
            self._writer.log(text)

    def _accept_requests(self) -> None:
        for request in self._early_requests or ():
            resume.extend(self._writer, request)
        self._early_requests = None

    def _add_to_the_database(self) -> None:
        """Adds the results to the performance database. If that fails, the session has them."""
        path = database.usual_path()
        try:
            if rows := perfdb_import.rows_of_session(self._session):
                database.add(path, rows)
                if self._session.settings.collect:
                    self._writer.log(f"stored {counted(len(rows), 'timing')} in {path}")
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
            warnings += self._mode.start_warnings(self._session, environment)
            toolchain = ", ".join(f"{k} {v}" for k, v in environment.toolchain.items())
            text = f"tuning on {hardware_text(environment)}{stack_text(environment)}"
            self._writer.log(f"{text} ({toolchain})" if toolchain else text)
            for warning in filter(None, [*warnings, places.storage_warning(self._session.folder)]):
                self._writer.log(warning, "warning")

    def _wait(self, children: Sequence[JobProcess], timeout_s: float) -> None:
        """Sleeps until a process reports or a command arrives, and carries out the commands."""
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
        resume.check_request(self._session, request, settings, is_running=True)
        if self._mode.needs_devices(settings) != self._mode.needs_devices(self._settings):
            raise InputError("the session is running; stop it before changing --evaluation")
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
        session, run = self._session, self._session.run
        if self._is_stopping:
            # Whoever starts it again means it to run.
            run.ending, run.paused = "stopped", False
            self._writer.log("stopped; the same command carries on")
        elif self._mode.has_only_paused_work(session):
            run.ending = "held"
            self._writer.log(f"stopped, as only paused work is left: {session.paused_work()}")
        else:
            run.ending = "finished"
            for text, level in self._mode.closing_remarks(session):
                self._writer.log(text, level)
            self._writer.log(f"finished: {self._mode.view(session).outcome()}")
