"""Follows a session in the foreground until its engine leaves."""

import shlex
import signal
import time
from pathlib import Path

from rocmtune.cli.running import say
from rocmtune.core.engine import client
from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.formats.display import duration_text
from rocmtune.core.session import store
from rocmtune.core.session.ranking import Standings
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import summarise

_POLL_S = 0.25
_PROGRESS_EVERY_S = 10


def follow(folder: Path, first_new_event: int) -> Session:
    """Raises unless the session finishes. Ctrl-C and SIGTERM stop it; a hang-up leaves it be."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        session = _report_progress(folder, first_new_event)
    except KeyboardInterrupt:
        client.stop(folder)
        raise RocmtuneError("interrupted; the same command carries on") from None

    run = session.run
    if run.refusal:
        raise InputError(run.refusal)
    if run.ending == "failed":
        raise RocmtuneError(f"the engine failed; see {folder / client.LOG_NAME}")
    if run.ending is None:
        raise RocmtuneError("the engine was killed; the same command carries on")
    if run.ending != "finished":
        raise RocmtuneError("the session was stopped before it finished")
    return session


def _report_progress(folder: Path, next_event: int) -> Session:
    session = store.load(folder)
    standings = Standings(session)
    said_at = time.monotonic()
    if session.state == "paused":
        say(f"the session is paused; `rocmtune resume {shlex.quote(str(folder))}` carries on")
    while True:
        for event in session.events:
            if event.id >= next_event:
                say(event.text if event.level == "info" else f"warning: {event.text}")
                next_event = event.id + 1
        if session.engine_pid is None:
            return session
        if session.state == "running" and time.monotonic() - said_at > _PROGRESS_EVERY_S:
            said_at = time.monotonic()
            summary = summarise(session, standings)
            say(f"[{duration_text(session.run.elapsed_s)}] {summary.progress_text()}")
        time.sleep(_POLL_S)
        store.refresh(session)
