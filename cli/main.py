"""The `rocmtune` command, which gathers each group of commands."""

from typing import NoReturn

import click

from rocmtune.cli import (
    bench_command,
    config_commands,
    doctor_command,
    knob_commands,
    optimize_commands,
    options,
    perfdb_commands,
    plan_commands,
    report_commands,
    roofline_commands,
    running,
    server_commands,
    session_commands,
    tune_commands,
)
from rocmtune.core import __version__


@click.group(
    context_settings=options.CONTEXT,
    commands=[
        *tune_commands.COMMANDS,
        *session_commands.COMMANDS,
        *report_commands.COMMANDS,
        *roofline_commands.COMMANDS,
        *server_commands.COMMANDS,
        bench_command.bench,
        *knob_commands.COMMANDS,
        *optimize_commands.COMMANDS,
        *plan_commands.COMMANDS,
        *perfdb_commands.COMMANDS,
        config_commands.configs,
        doctor_command.doctor,
    ],
)
@click.version_option(__version__, prog_name="rocmtune")
def rocmtune() -> None:
    """Tune GPU kernels and servers without the console; `rocmtune-tui` shows them live."""


def main() -> NoReturn:
    running.run(rocmtune)
