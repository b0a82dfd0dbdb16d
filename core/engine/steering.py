"""Starts, steers and stops a session from outside its engine, for the commands and the console."""

import contextlib
import time
from pathlib import Path

from rocmtune.core.client import engine_process
from rocmtune.core.client.commands import Batch, Control, Edit, Extend, Retry, Stop, StoreCommand
from rocmtune.core.client.delivery import deliver, refuse_if_read_only, spawn_engine
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.session import database, lock, places, store
from rocmtune.core.session.lock import WriterLock
from rocmtune.core.tuning.modes import mode_of

_POLL_S = 0.05


def start(folder: Path, request: Extend | None = None) -> str:
    """Starts a detached engine, or hands the request to the one that is running."""
    wanted = request or Extend()
    # Imported here, as `controls` is, since watching a session needs neither.
    from rocmtune.core.engine import notifications

    notifications.channels()  # Raises for a bad address, while someone is still there to read it.
    session = store.load(folder)
    mode_of(session).check_can_run(session)
    message = deliver(folder, wanted, without_engine=lambda: spawn_engine(folder, wanted))
    places.remember(folder)
    return message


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

    message = deliver(folder, command, without_engine=apply_here)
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
        remark = f"; still paused, until resumed by number: {paused}" if paused else ""
        return start(folder) + remark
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
    message = deliver(folder, Stop(), without_engine=lambda: "no engine is running")
    deadline = time.monotonic() + engine_process.PATIENCE_S
    while lock.engine_pid(folder) is not None:
        if time.monotonic() > deadline:
            raise RocmtuneError(f"the engine has not stopped in {engine_process.PATIENCE_S} s")
        time.sleep(_POLL_S)
    return message


def awaits_confirmation(folder: Path) -> bool:
    """Returns whether a control has left a finished session with something to measure."""
    session = store.load(folder)
    return session.state == "finished" and mode_of(session).has_unconfirmed_choice(session)
