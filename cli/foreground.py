"""Starts or watches a session, and stays with it until its engine leaves."""

import contextlib
import json
import math
import shlex
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

import click

from rocmtune.cli.progress_bar import ProgressBar, clock_text, progress_bar
from rocmtune.cli.running import say, warn
from rocmtune.core.client.delivery import LOG_NAME
from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine import steering
from rocmtune.core.engine.launch import launch
from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.io.display import first_line, printable
from rocmtune.core.io.progress import Task
from rocmtune.core.session import store
from rocmtune.core.session.records import Event
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.modes import mode_of, view_of
from rocmtune.core.tuning.view import View

_POLL_S = 0.15
_BAR_EVERY_S = 0.5
_WATCH_S = 1.0


def follow(folder: Path, first_new_event: int) -> Session:
    """Prints the session's events until its engine leaves, and raises unless it has finished.

    Ctrl-C and SIGTERM stop the session. A hang-up leaves it running.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        with progress_bar() as bar:
            session = _report_progress(folder, first_new_event, bar)
    except KeyboardInterrupt:
        steering.stop(folder)
        raise RocmtuneError("interrupted; the same command carries on") from None

    run = session.run
    if run.refusal:
        raise InputError(run.refusal)
    if run.ending == "failed":
        cause = first_line(run.failure)
        is_the_whole_cause = cause == run.failure
        raise RocmtuneError(
            cause if is_the_whole_cause else f"the engine failed: {cause}; see {folder / LOG_NAME}"
        )
    if run.ending is None:
        raise RocmtuneError("the engine was killed; the same command carries on")
    if run.ending != "finished":
        raise RocmtuneError("the session was stopped before it finished")
    return session


def watch(session: Session, *, as_json: bool) -> None:
    """Shows the status until the engine leaves. Ctrl-C leaves the session running.

    A terminal is redrawn every second, and a pipe gets a status whenever a record changes.
    """
    is_screen, shown = sys.stdout.isatty() and not as_json, None
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            changes: list[object] = [
                session.state,
                *map(session.change_count, session.targets.values()),
            ]
            changes += [(each.state, each.activity) for each in session.phases.values()]
            if is_screen:
                click.clear()
            if is_screen or changes != shown:
                view = view_of(session)
                text = json.dumps(view.status_json()) if as_json else f"{view.status_text()}\n"
                click.echo(printable(text))
                shown = changes
            if session.engine_pid is None:
                return
            time.sleep(_WATCH_S)
            store.refresh(session)


def _is_the_final_error(session: Session, event: Event) -> bool:
    """Returns whether the command will fail with this event's text, which needs no warning."""
    return event.level == "error" and event.text == session.run.failure


def _report_progress(folder: Path, next_event: int, bar: ProgressBar) -> Session:
    session = store.load(folder)
    view, task = view_of(session), Task("")
    said_at, shown_at = time.monotonic(), -math.inf
    every_s = mode_of(session).progress_every_s
    if session.state == "paused":
        say(f"the session is paused; `rocmtune resume {shlex.quote(str(folder))}` carries on")
    while True:
        for event in session.events:
            if event.id >= next_event:
                next_event = event.id + 1
                if not _is_the_final_error(session, event):
                    bar.say(event.text if event.level == "info" else f"warning: {event.text}")
        if session.engine_pid is None:
            return session
        if bar.is_shown:
            if time.monotonic() - shown_at > _BAR_EVERY_S:
                shown_at = time.monotonic()
                _show_on(bar, task, view)
        elif session.state == "running" and time.monotonic() - said_at > every_s:
            said_at = time.monotonic()
            say(f"[{view.clock_text()}] {view.activity()}")
        time.sleep(_POLL_S)
        store.refresh(session)


def _show_on(bar: ProgressBar, task: Task, view: View) -> None:
    """Fills the bar by the time, where the time left is known, and otherwise by ended phases."""
    session, left_s = view.session, view.left_s()
    elapsed_s, phases = session.run.elapsed_s, list(session.phases.values())
    task.text = "Paused" if session.state == "paused" else view.activity()
    task.done, task.total = 0, None
    if left_s is not None:
        task.done, task.total = elapsed_s, elapsed_s + left_s
    elif len(phases) > 1:
        task.done, task.total = sum(not phase.is_open for phase in phases), len(phases)
    limit_s = session.settings.time_s
    is_a_limit = limit_s is not None and left_s == max(0.0, limit_s - elapsed_s)
    bar.show(task, clock_text(elapsed_s, left_s, is_a_limit=is_a_limit))


def run(
    request: TuneRequest,
    *,
    in_the_console: bool,
    after_the_console: Callable[[Session], None] | None = None,
) -> Session:
    """Launches the request and returns its finished session. With the console, it never returns."""
    if in_the_console:
        from rocmtune.cli.console import show

        show(request, afterwards=after_the_console)
    launched = launch(request)
    warn(launched.notes)
    say(f"session: {launched.folder}; rocmtune-tui {shlex.quote(str(launched.folder))} shows it")
    session = follow(launched.folder, launched.first_new_event)
    click.echo(printable(view_of(session).status_text()))
    return session
