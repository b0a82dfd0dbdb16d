"""Starts a session, and stays with it until its engine ends."""

import shlex
from collections.abc import Callable

import click

from rocmtune.cli.follow import follow
from rocmtune.cli.running import say
from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine.launch import launch
from rocmtune.core.io.display import printable
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.modes import view_of


def run(
    request: TuneRequest,
    *,
    in_the_console: bool,
    after_the_console: Callable[[Session], None] | None = None,
) -> Session:
    if in_the_console:
        from rocmtune.cli.console import show

        show(request, afterwards=after_the_console)
    launched = launch(request)
    for note in launched.notes:
        say(f"warning: {note}")
    say(f"session: {launched.folder}; rocmtune-tui {shlex.quote(str(launched.folder))} shows it")
    session = follow(launched.folder, launched.first_new_event)
    click.echo(printable(view_of(session).status_text()))
    return session
