"""How the commands and the console start an engine and steer a session."""

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from rocmtune.core.client import channel, engine_process
from rocmtune.core.client.commands import (
    COMMANDS,
    REPLIES,
    Batch,
    Command,
    Control,
    Edit,
    Extend,
    Retry,
    Stop,
    StoreCommand,
)
from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.hardware import stacks
from rocmtune.core.session import access, database, lock, places, points, ranking, store
from rocmtune.core.session.lock import WriterLock
from rocmtune.core.workers.lifeline import kill_group_at_end_of_file
from rocmtune.core.workers.process import python_command, python_environment

LOG_NAME = "engine.log"
READ_ONLY_VARIABLE = "ROCMTUNE_READONLY"
_POLL_S = 0.05
_REACH_TIMEOUT_S = 15


def is_read_only() -> bool:
    return os.environ.get(READ_ONLY_VARIABLE, "0") not in ("", "0")


def refuse_if_read_only() -> None:
    if is_read_only():
        raise InputError(
            f"this is read-only (--readonly, or ${READ_ONLY_VARIABLE}), so nothing is changed"
        )


def start(folder: Path, request: Extend | None = None) -> str:
    """Starts a detached engine, or hands the request to the one that is running."""
    wanted = request or Extend()
    # Imported here, as `controls` is, since watching a session needs neither.
    from rocmtune.core.engine import notifications

    notifications.channels()  # Raises for a bad address, while someone is still there to read it.
    target = store.load(folder).server_target
    if target and not points.has_command(target):
        raise InputError(f"{folder} holds imported results only, so there is nothing to launch")
    message = _deliver(folder, wanted, without_engine=lambda: _spawn_engine(folder, wanted))
    places.remember(folder)
    return message


@contextlib.contextmanager
def tied_engine(folder: Path, request: Extend, variables: Mapping[str, str]) -> Iterator[None]:
    """An engine that ends with this block, or with this process, however that ends."""
    lifeline, held = os.pipe()
    try:
        _deliver(folder, request, lambda: _spawn_engine(folder, request, variables, lifeline))
        yield
    finally:
        os.close(held)
        os.close(lifeline)


def send(folder: Path, command: StoreCommand) -> str:
    """Has the engine carry out the command, or does so here if there is none."""

    def apply_here() -> str | None:
        if command == Control("pause"):
            return "nothing to pause: no engine is running"
        held = WriterLock.acquire(folder, wait_s=_POLL_S)
        if held is None:
            return None
        with contextlib.closing(held), contextlib.closing(store.Writer(folder)) as writer:
            from rocmtune.core.engine import controls

            return controls.carry_out(writer, command)

    message = _deliver(folder, command, without_engine=apply_here)
    # An engine that left because only paused work remained has work again.
    run = store.load(folder).run
    first = command.controls[0] if isinstance(command, Batch) else command
    if run.ending == "held" and isinstance(first, Control) and first.verb == "resume":
        return f"{message}; {start(folder)}"
    if isinstance(command, Edit | Retry) and lock.engine_pid(folder) is None:
        return f"{message}; it runs when the session is resumed"
    return message


def resume(folder: Path) -> str:
    """Lifts the session's pause, and starts an engine if there is none."""
    session = store.load(folder)
    if session.engine_pid is None and not session.run.paused:
        paused = session.paused_work()
        return start(folder) + (f"; still paused, until resumed by number: {paused}" * bool(paused))
    message = send(folder, Control("resume"))
    return message if lock.engine_pid(folder) else f"{message}; {start(folder)}"


def stop(folder: Path) -> str:
    """Returns once the engine and its workers are gone, even if the engine is frozen or hangs."""
    refuse_if_read_only()
    database.require_session(folder)
    if engine := engine_process.engine_of(folder):
        if engine_process.end(engine):
            return "stopped the session"
        return (
            f"killed the engine, which had not stopped in {engine_process.PATIENCE_S} s; "
            "no finished trial is lost"
        )
    # An engine in another container cannot be signalled from here, but it may share the socket.
    message = _deliver(folder, Stop(), without_engine=lambda: "no engine is running")
    deadline = time.monotonic() + engine_process.PATIENCE_S
    while lock.engine_pid(folder) is not None:
        if time.monotonic() > deadline:
            raise RocmtuneError(f"the engine has not stopped in {engine_process.PATIENCE_S} s")
        time.sleep(_POLL_S)
    return message


def awaits_confirmation(folder: Path) -> bool:
    """Whether a control has left a finished session with something to measure."""
    session = store.load(folder)
    return (
        session.state == "finished"
        and not session.phases
        and any(
            ranking.leaderboard_of(session, target).outcome == "unconfirmed"
            or any(t.is_pending and (t.by_operator or t.retries) for t in session.trials_of(target))
            for target in session.targets.values()
            if not target.pruned and not target.failure
        )
    )


def _deliver(folder: Path, command: Command, without_engine: Callable[[], str | None]) -> str:
    """An engine can start or leave between any two steps, so each is simply tried again."""
    refuse_if_read_only()
    database.require_session(folder)
    deadline = time.monotonic() + _REACH_TIMEOUT_S
    while time.monotonic() < deadline:
        if lock.engine_pid(folder) is None:
            if (message := without_engine()) is not None:
                return message
        elif (engine := engine_process.engine_of(folder)) and engine_process.is_frozen(engine):
            raise RocmtuneError(
                f"the engine of {folder} is frozen; `kill -CONT {engine.pid}` wakes it, and "
                "`rocmtune stop` ends it"
            )
        elif reply := channel.ask(folder, command):
            return reply.unwrap()
        time.sleep(_POLL_S)
    raise RocmtuneError(
        f"cannot reach the process that holds {folder}; only the user who started it can steer "
        "it, from the same host and container"
    )


def _spawn_engine(
    folder: Path,
    request: Extend,
    variables: Mapping[str, str] | None = None,
    lifeline: int | None = None,
) -> str | None:
    try:
        with contextlib.suppress(FileExistsError):
            (folder / LOG_NAME).touch(access.file_mode_of(folder), exist_ok=False)
        log = (folder / LOG_NAME).open("ab")
    except OSError as error:
        raise InputError(f"cannot write to the session {folder}: {error.strerror}") from error
    with log:
        engine = subprocess.Popen(
            [*python_command(engine_process.ENGINE_MODULE), str(folder.resolve())],
            cwd="/",
            env=variables or stacks.with_absolute_paths(python_environment()),
            pass_fds=() if lifeline is None else (lifeline,),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
    if lifeline is not None:
        kill_group_at_end_of_file(lifeline, engine.pid)
    # The answer ends with the engine's standard output, long before the engine does.
    assert engine.stdin is not None and engine.stdout is not None
    with contextlib.suppress(BrokenPipeError), engine.stdin:
        engine.stdin.write(COMMANDS.dump_json(request))
    with engine.stdout:
        line = engine.stdout.readline()
    if line:
        threading.Thread(target=engine.wait, name="engine reaper", daemon=True).start()
        return REPLIES.validate_json(line).unwrap()
    if engine.wait() != 0:
        raise RocmtuneError(f"the engine did not start; see {folder / LOG_NAME}")
    return None
