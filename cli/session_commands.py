"""The commands that show and steer an existing session."""

import json
import shlex
from pathlib import Path

import click

from rocmtune.cli import options
from rocmtune.cli.foreground import watch
from rocmtune.cli.running import say, warn
from rocmtune.core.client.commands import Control, Retry, Undo
from rocmtune.core.client.delivery import refuse_if_read_only
from rocmtune.core.engine import steering
from rocmtune.core.errors import InputError
from rocmtune.core.io.display import printable
from rocmtune.core.session import access, database, store
from rocmtune.core.session.records import Verb
from rocmtune.core.tuning.modes import view_of


@click.command(name="status")
@options.session_argument
@click.option("--json", "as_json", is_flag=True, help="For scripts.")
@click.option("--watch", "is_watching", is_flag=True, help="Keep showing it until its engine ends.")
def show_status(folder: Path, as_json: bool, is_watching: bool) -> None:
    """Show a session's state, and the verdict on each target."""
    session = store.load(folder)
    if is_watching:
        watch(session, as_json=as_json)
    elif as_json:
        click.echo(json.dumps(view_of(session).status_json(), indent=2))
    else:
        click.echo(printable(view_of(session).status_text()))


@click.command()
@options.session_argument
def stop(folder: Path) -> None:
    """End the engine and its workers. `tune` or `resume` carries on."""
    say(steering.stop(folder))


@click.command()
@options.session_argument
@click.option("--group", metavar="NAME", help="Only with this group [every user of this machine].")
def share(folder: Path, group: str | None) -> None:
    """Let other users watch and export a session. They can never change it."""
    refuse_if_read_only()
    database.require_session(folder)
    closed = access.share(folder, group)
    readers = f"the group {group}" if group else "every user of this machine"
    say(f"{readers} can read it: rocmtune-tui --readonly {shlex.quote(str(folder.resolve()))}")
    if closed:
        warn([f"they cannot enter {closed}; open that folder to them, or move the session"])


@click.command()
@options.session_argument
def unshare(folder: Path) -> None:
    """Make a session readable by its owner alone, as a new one is."""
    refuse_if_read_only()
    database.require_session(folder)
    access.unshare(folder)
    say("only its owner can read it")


@click.command()
@options.session_argument
def undo(folder: Path) -> None:
    """Take back the last pause, resume, prune or pin."""
    say(steering.send(folder, Undo()))


@click.command()
@options.session_argument
@click.argument("trial", type=int)
def retry(folder: Path, trial: int) -> None:
    """Run a failed trial again."""
    say(steering.send(folder, Retry(trial)))


def _control_command(verb: Verb, summary: str) -> click.Command:
    @click.command(name=verb, help=summary)
    @options.session_argument
    @click.argument("trial", required=False)
    @click.option("--target", type=int, metavar="ID", help="A target, by its id in `status`.")
    def control(folder: Path, trial: str | None, target: int | None) -> None:
        command = _control(verb, trial, target)
        is_resume = command == Control("resume")
        say(steering.resume(folder) if is_resume else steering.send(folder, command))
        if verb in ("pin", "prune", "unpin", "unprune") and steering.awaits_confirmation(folder):
            say(f"`rocmtune resume {shlex.quote(str(folder))}` times and confirms the new choice")

    return control


def _control(verb: Verb, subject: str | None, target: int | None) -> Control:
    if subject is None:
        if target is None and verb not in ("pause", "resume"):
            raise InputError(f"name what to {verb}: a trial's number, or --target ID")
        return Control(verb, target_id=target)
    if verb in ("prune", "unprune") and any(symbol in subject for symbol in "=<>"):
        return Control(verb, rule=subject, target_id=target)
    if not subject.isdecimal() or len(subject) > 18:
        raise InputError(f"{subject!r} is not a trial's number; `rocmtune export` lists them")
    if target is not None:
        raise InputError("give a trial or --target, not both")
    return Control(verb, trial_id=int(subject))


COMMANDS = [
    show_status,
    stop,
    share,
    unshare,
    undo,
    retry,
    _control_command("pause", "Hold the session, a trial or a target."),
    _control_command("resume", "Carry on with the session, a trial or a target."),
    _control_command("prune", "Drop a trial, a target, or a region such as block_m=16."),
    _control_command("unprune", "Restore a pruned trial, target or region."),
    _control_command("pin", "Export a trial in place of the winner, or tune a target first."),
    _control_command("unpin", "Take a pin off a trial or a target."),
]
