"""The `rocmtune` command."""

import json
import shlex
from pathlib import Path
from typing import Any, NoReturn

import click

from rocmtune.cli import (
    config_commands,
    doctor_command,
    optimize_commands,
    options,
    perfdb_commands,
    plan_commands,
    profile_command,
    replay_command,
    report_commands,
    requests,
    roofline_commands,
    running,
    server_commands,
    value_types,
)
from rocmtune.cli.follow import follow, watch
from rocmtune.cli.running import say, warn
from rocmtune.core import __version__
from rocmtune.core.client.commands import Control, Retry, Undo
from rocmtune.core.client.delivery import refuse_if_read_only
from rocmtune.core.engine import steering
from rocmtune.core.engine.launch import launch
from rocmtune.core.errors import InputError
from rocmtune.core.io.display import printable
from rocmtune.core.profiles.work import read_work
from rocmtune.core.reports import export_formats
from rocmtune.core.session import access, database, store
from rocmtune.core.session.records import Verb
from rocmtune.core.session.settings import Settings
from rocmtune.core.tuning.kernels import csv_exports, export_check
from rocmtune.core.tuning.kernels.start import options_for
from rocmtune.core.tuning.modes import view_of

_session_argument = click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))


@click.group(context_settings=options.CONTEXT)
@click.version_option(__version__, prog_name="rocmtune")
def rocmtune() -> None:
    """Tune GPU kernels and servers without the console; `rocmtune-tui` shows them live."""


@rocmtune.command()
@options.tune_options
@options.dry_run_option
def tune(**values: Any) -> None:
    """Tune to the end, in the foreground. The same command carries on.

    INPUT is a trace; a list of shapes, such as AITER's or TunableOp's; a model's config.json or
    Hugging Face id; a kernel such as softmax:M=64,N=4096; a Python file of your own kernels;
    `demo`; or a server's run file.
    """
    request = requests.to_request(values)
    if values["dry_run"]:
        server_commands.show_plan(request, values["gpu"])
        return
    launched = launch(request)
    warn(launched.notes)
    say(f"session: {launched.folder}")
    if profile := store.load(launched.folder).profile:
        say("\n".join(profile.notes))
    session = follow(launched.folder, launched.first_new_event)
    view = view_of(session)
    click.echo(printable(view.status_text()))
    if advice := view.next_step():
        say(advice)


@rocmtune.command()
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...", type=click.Path())
@options.input_options
@options.trace_options
def shapes(**values: Any) -> None:
    """Print the distinct targets of the inputs as CSV."""
    found = read_work(
        requests.to_inputs(values),
        options_for(requests.to_input_options(values), Settings(stack=values["stack"] or "auto")),
        requests.to_trace_options(values),
    )
    warn(found.notes)
    click.echo(csv_exports.shapes_csv(found.targets), nl=False)


@rocmtune.command(name="status")
@_session_argument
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


@rocmtune.command()
@_session_argument
@click.option(
    "--format",
    "format_name",
    type=value_types.LateChoice(export_formats.format_names),
    help="A row per target, trial or sample; the Pareto front; a server's points, script or plan; "
    "the files that your stack loads, all (stack) or of one kind; the bundle of `optimize`; "
    "a report; or Optuna's storage [best, unless the name of -o says otherwise].",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="PATH",
    help="A file, or a folder for a stack's files [standard output].",
)
@click.option(
    "--trial", type=int, metavar="ID", help="Whose script [the proven winner, else the baseline]."
)
@click.option(
    "--check/--no-check",
    default=True,
    help="Try a stack's tables in a new process first, and leave out a winner that fails [check].",
)
def export(
    folder: Path, format_name: str | None, output: Path | None, trial: int | None, check: bool
) -> None:
    """Write a session's results as CSV, as the files that a stack loads, or as a launch script."""
    session = store.load(folder)
    format_name = format_name or export_formats.format_for(session, output or Path(), "best")
    if output is None or str(output) == "-":
        click.echo(export_formats.text_of(session, format_name, trial), nl=False)
        warnings = export_formats.warnings_of(session, format_name, trial)
    else:
        doubts = export_check.hold_back_failures(session, format_name, say) if check else []
        written = export_formats.write(session, format_name, output, trial)
        say(written.text + "; to load it:" * bool(written.activation))
        click.echo("".join(f"{line}\n" for line in written.activation), nl=False)
        warnings = [*doubts, *written.warnings]
    warn(warnings)
    if session.state != "finished":
        say(f"warning: the session is {session.state}, so these results are not final")


@rocmtune.command()
@_session_argument
def stop(folder: Path) -> None:
    """End the engine and its workers. `tune` or `resume` carries on."""
    say(steering.stop(folder))


@rocmtune.command()
@_session_argument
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


@rocmtune.command()
@_session_argument
def unshare(folder: Path) -> None:
    """Make a session readable by its owner alone, as a new one is."""
    refuse_if_read_only()
    database.require_session(folder)
    access.unshare(folder)
    say("only its owner can read it")


@rocmtune.command()
@_session_argument
def undo(folder: Path) -> None:
    """Take back the last pause, resume, prune or pin."""
    say(steering.send(folder, Undo()))


@rocmtune.command()
@_session_argument
@click.argument("trial", type=int)
def retry(folder: Path, trial: int) -> None:
    """Run a failed trial again."""
    say(steering.send(folder, Retry(trial)))


@rocmtune.command()
def settings() -> None:
    """List what `--set NAME=VALUE` can override, with the defaults."""
    for name, field in Settings.model_fields.items():
        default = "none" if field.default is None else field.default
        click.echo(f"{f'{name}={default}':<26} {field.description}")


def _add_control(verb: Verb, summary: str) -> None:
    @rocmtune.command(name=verb, help=summary)
    @_session_argument
    @click.argument("trial", required=False)
    @click.option("--target", type=int, metavar="ID", help="A target, by its id in `status`.")
    def control(folder: Path, trial: str | None, target: int | None) -> None:
        command = _control(verb, trial, target)
        is_resume = command == Control("resume")
        say(steering.resume(folder) if is_resume else steering.send(folder, command))
        if verb in ("pin", "prune", "unpin", "unprune") and steering.awaits_confirmation(folder):
            say(f"`rocmtune resume {shlex.quote(str(folder))}` times and confirms the new choice")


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


_add_control("pause", "Hold the session, a trial or a target.")
_add_control("resume", "Carry on with the session, a trial or a target.")
_add_control("prune", "Drop a trial, a target, or a region such as block_m=16.")
_add_control("unprune", "Restore a pruned trial, target or region.")
_add_control("pin", "Export a trial in place of the winner, or tune a target first.")
_add_control("unpin", "Take a pin off a trial or a target.")

for _command in (
    *roofline_commands.COMMANDS,
    *server_commands.COMMANDS,
    *optimize_commands.COMMANDS,
    *plan_commands.COMMANDS,
    *report_commands.COMMANDS,
    *perfdb_commands.COMMANDS,
    config_commands.configs,
    doctor_command.doctor,
    profile_command.profile,
    replay_command.replay,
):
    rocmtune.add_command(_command)


def main() -> NoReturn:
    running.run(rocmtune)
