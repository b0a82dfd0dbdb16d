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
from rocmtune.cli.overview import GroupByTask
from rocmtune.core import __version__


@click.group(
    cls=GroupByTask,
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
    """Tune LLM servers and GPU kernels on AMD GPUs, and prove each gain.

    To tune a server, run `init` and then `optimize`. `rocmtune-tui` does the same in a live
    console. `rocmtune COMMAND --help` explains a command.
    """


def main() -> NoReturn:
    running.run(rocmtune)
