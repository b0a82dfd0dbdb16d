"""`rocmtune profile`, of a Python program or of a server."""

import shlex
from pathlib import Path
from typing import Any

import click

from rocmtune.cli import optimize_commands, options
from rocmtune.cli.running import say, warn
from rocmtune.core.errors import InputError
from rocmtune.core.profiles import recording
from rocmtune.core.serving.run_file import is_run_file


@click.command(name="profile", context_settings=options.CONTEXT)
@click.argument("inputs", nargs=1, metavar="RUN.toml", type=click.Path())
@options.server_session_options
@options.time_option
def _profile_a_server(inputs: str, **values: Any) -> None:
    """Launch a server, record it at its highest load, and list the shapes that it has untuned."""
    optimize_commands.run_phases(["profile"], values | {"inputs": [inputs], "command": None})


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
