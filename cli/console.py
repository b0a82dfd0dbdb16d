"""The `rocmtune-tui` command."""

import gc
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import click

from rocmtune import sample_sessions, themes
from rocmtune.cli import options, requests, running
from rocmtune.cli.running import say, warn
from rocmtune.core import __version__
from rocmtune.core.client.delivery import READ_ONLY_VARIABLE
from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine.launch import launch
from rocmtune.core.errors import InputError
from rocmtune.core.session import database, places, store
from rocmtune.core.session.state import Session
from rocmtune.tui import preferences
from rocmtune.tui.app import Console
from rocmtune.tui.preferences import Preferences
from rocmtune.tui.screens.base import Play
from rocmtune.tui.screens.loading import is_slow_to_read

# Fewer than other commands allow, since a key waits for a collection to end.
_OBJECTS_BETWEEN_COLLECTIONS = 10_000


@click.command(name="rocmtune-tui", context_settings=options.CONTEXT)
@options.tune_options
@click.option(
    "--theme", metavar="NAME|FILE", help=f"{', '.join(themes.THEMES)}, or a .toml file [dark]."
)
@click.option("--ascii", "is_ascii", is_flag=True, help="Draw with ASCII characters only.")
@click.option(
    "--refresh",
    type=click.FloatRange(0.1, 3600),
    metavar="SECONDS",
    help="Between updates [0.5 to 3, by the terminal's size].",
)
@click.option("--readonly", is_flag=True, help="Watch a session; start and change nothing.")
@click.option("--play", is_flag=True, help="Play a session back from its start, as a recording.")
@click.version_option(__version__, prog_name="rocmtune-tui")
def console(**values: Any) -> None:
    """Tune in a live console, attach to a session, or (with no arguments) browse.

    INPUT is a profiler trace, a CSV of GEMM shapes, a model's config.json or Hugging Face id,
    `demo`, or a server's run file. Tuning goes on if the terminal is lost, and the same command
    attaches again.
    """
    if values["readonly"]:
        os.environ[READ_ONLY_VARIABLE] = "1"
    wanted = preferences.load(values["theme"], values["refresh"], is_ascii=values["is_ascii"])
    (_play if values["play"] else show)(requests.to_request(values), wanted)


def _play(request: TuneRequest, wanted: Preferences) -> NoReturn:
    folder = request.named_session
    if folder is None and len(request.inputs) == 1:
        database.require_session(Path(request.inputs[0]))
    if folder is None:
        raise InputError("--play needs one session's folder; `rocmtune-tui` lists the samples")
    if request.overrides:
        raise InputError("--play shows what was recorded, so it takes no tuning options")
    if not _has_a_terminal():
        raise InputError("the console needs a terminal; `rocmtune status` prints a session")
    app = Console(Play(folder), preferences=wanted)
    _run(app)
    sys.exit(app.return_code)


def _has_a_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def _run(app: Console) -> Path | None:
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    folder = app.run()
    if app.failure:
        raise app.failure
    return folder


def show(
    request: TuneRequest,
    wanted: Preferences | None = None,
    afterwards: Callable[[Session], None] | None = None,
) -> NoReturn:
    """Opens the console on a request. When that closes, `afterwards` is given the session."""
    wanted = wanted or preferences.load()
    if not _has_a_terminal():
        from rocmtune.core.profiles.work import read_work
        from rocmtune.core.tuning.server.start import read_server_request

        # A bad input is the more useful thing to report.
        if not read_server_request(request) and not request.named_session:
            read_work(request.inputs, request.input_options, request.trace_options)
        raise InputError("the console needs a terminal; `rocmtune tune` runs without one")
    first, notes = _open(request)
    session = store.peek(first) if first else None
    earlier_refusal = session.run.refusal if session and session.engine_pid is None else None
    source = store.load(first) if first and not is_slow_to_read(first) else first
    app = Console(source, notes, defaults=request, preferences=wanted)
    folder = _run(app)
    warn(notes)
    if folder and database.is_session(folder):
        shown = store.peek(folder)
        if shown.run.refusal and shown.run.refusal != earlier_refusal:
            raise InputError(shown.run.refusal)
        state = shown.state
        say(f"the session is {state}; open it again with: rocmtune-tui {shlex.quote(str(folder))}")
    if afterwards and first:
        afterwards(store.load(first))
    sys.exit(app.return_code)


def _open(request: TuneRequest) -> tuple[Path | None, list[str]]:
    folder = request.named_session
    if folder is None and not request.inputs and not request.server_tables:
        return None, []
    if folder:
        copy = sample_sessions.working_copy(folder)
        if not request.overrides and not request.phases:
            # Looking at a session starts nothing; `p` does.
            store.peek(copy)
            places.remember(copy)
            return copy, []
        if copy != folder:
            request = replace(request, inputs=[], session=copy)
    launched = launch(request)
    return launched.folder, launched.notes


def main() -> NoReturn:
    running.run(console)
