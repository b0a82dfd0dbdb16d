"""The commands that profile a running deployment, and take it to a verified one."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from rocmtune.cli import foreground, options, requests
from rocmtune.cli.running import say, warn
from rocmtune.cli.server_commands import is_a_dry_run, show_plan
from rocmtune.core.client.commands import Steer
from rocmtune.core.engine import steering
from rocmtune.core.errors import InputError
from rocmtune.core.profiles import recording
from rocmtune.core.reports import export_formats
from rocmtune.core.serving.run_file import is_run_file
from rocmtune.core.session import store
from rocmtune.core.session.optimization import PHASES, VERIFYING, PhaseName
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.modes import view_of
from rocmtune.core.tuning.optimize import bundle
from rocmtune.core.tuning.output_format import BUNDLE


@click.command()
@options.phase_options
@options.budget_options
@options.stack_option
@options.evaluation_options
@options.change_options
@options.dry_run_option
def optimize(**values: Any) -> None:
    """Tune a server's settings and kernels, verify each change, and write a bundle.

    RUN.toml is from `rocmtune init`. The same command carries on.
    """
    _run_phases(PHASES, values)


@click.command()
@options.phase_options
@options.time_option
@options.change_options
def verify(**values: Any) -> None:
    """Run a server with and without some changes, and keep those that gain and do no harm."""
    _run_phases(VERIFYING, values)


def _run_phases(phases: Sequence[PhaseName], values: dict[str, Any]) -> None:
    request = replace(requests.to_phase_request(values), phases=phases)
    if output := values.get("output"):
        bundle.check_the_place(output)
        request = replace(request, bundle_output=str(output.absolute()))
    if is_a_dry_run(values):
        show_plan(request, values["system"], values["start_s"])
        return
    afterwards = partial(_report_the_copy, output=output) if output else None
    session = foreground.run(
        request, in_the_console=values["console"], after_the_console=afterwards
    )
    if afterwards:
        afterwards(session)
    elif advice := view_of(session).next_step():
        say(advice)


def _report_the_copy(session: Session, output: Path) -> None:
    if "verify" in session.phases and session.phases["verify"].is_open:
        say(f"the bundle will be written to {output} when the session finishes")
        return
    # The engine has normally written it. If that failed, this fails the command with the cause.
    warn(export_formats.write(session, BUNDLE, output).warnings)
    say(f"the bundle is {output}; its README.md says how to use it")


@click.command()
@options.session_argument
@click.argument("phase", type=click.Choice(PHASES), required=False, metavar="[PHASE]")
def skip(folder: Path, phase: PhaseName | None) -> None:
    """Leave out a phase of `optimize`, or end the one under way with what it has found."""
    say(steering.send(folder, Steer("skip", phase)))


@click.command()
@options.session_argument
@click.argument("phase", type=click.Choice(PHASES), metavar="PHASE")
def redo(folder: Path, phase: PhaseName) -> None:
    """Run a phase that was skipped or has ended, and those after it."""
    say(steering.send(folder, Steer("redo", phase)))
    if store.peek(folder).engine_pid is None:
        say(f"`rocmtune optimize {shlex.quote(str(folder))}` carries on; --time gives it more time")


@click.command(name="profile", context_settings=options.CONTEXT)
@click.argument("inputs", nargs=1, metavar="RUN.toml", type=click.Path())
@options.server_session_options
@options.time_option
def _profile_a_server(inputs: str, **values: Any) -> None:
    """Launch a server, record it at its highest load, and list the shapes that it has untuned."""
    _run_phases(["profile"], values | {"inputs": [inputs], "command": None})


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument(
    "command",
    nargs=-1,
    required=True,
    metavar="RUN.toml [OPTIONS] | -- python SCRIPT [ARGUMENT...]",
)
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="[trace.json.gz]"
)
@click.option("--skip", type=click.IntRange(min=0), default=0, help="Steps to let pass first.")
@click.option("--steps", type=click.IntRange(min=1), help="Steps to record [the whole program].")
def profile(command: tuple[str, ...], output: Path | None, skip: int, steps: int | None) -> None:
    """Record a trace of a server, or of a Python program, where each call of its model is a step.

    `rocmtune profile RUN.toml --help` lists a server's options.
    """
    if is_run_file(command[0]):
        if output or skip or steps:
            raise InputError("-o, --skip and --steps are a program's; a server takes --session DIR")
        _profile_a_server.main(command, "rocmtune profile")
    output = output or Path("trace.json.gz")
    warn(recording.record(command, output, skip, steps))
    say(f"wrote {output}; rank its kernels: rocmtune queue {shlex.quote(str(output))}")


COMMANDS = [optimize, verify, profile, skip, redo]
