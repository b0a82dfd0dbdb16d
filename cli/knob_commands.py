"""The command that lists a framework's catalogue of knobs."""

import json
import textwrap
from pathlib import Path

import click

from rocmtune.core.io.display import printable
from rocmtune.core.serving.adapters import ADAPTERS
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.knobs.knob import Knob
from rocmtune.core.serving.own_knobs import with_knobs_of
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.session.traffic import Traffic

_FRAMEWORKS = [name for name, adapter in ADAPTERS.items() if adapter.catalogue]
_WIDTH = 80


@click.command()
@click.option(
    "--framework",
    type=click.Choice(_FRAMEWORKS, case_sensitive=False),
    default="vllm",
    help="[vllm]",
)
@click.option(
    "--knobs", "path", type=click.Path(path_type=Path), metavar="FILE", help="Your own additions."
)
@click.option("--json", "as_json", is_flag=True, help="Print every key of each entry, as JSON.")
def knobs(framework: str, path: Path | None, as_json: bool) -> None:
    """List the flags and variables of a server that rocmtune knows, and why it tries them."""
    traffic = Traffic(output_tokens=1, loads=(1,))
    run = ServerRun(framework=framework, model="", command=(), traffic=traffic)
    command = ServerCommand(with_knobs_of(run, path) if path else run)
    catalogue = command.catalogue
    if as_json:
        entries = [
            knob.model_dump()
            | {
                "label": command.label(knob.name),
                "lossy": catalogue.can_be_lossy(knob.name),
                "searched": knob.name in catalogue.searched,
            }
            for knob in catalogue
        ]
        click.echo(json.dumps(entries, indent=2))
        return
    click.echo(printable("\n".join(_text_of(command, knob) for knob in catalogue)))


def _text_of(command: ServerCommand, knob: Knob) -> str:
    label = command.label(knob.name)
    values = (value for case in knob.all_cases for value in case.values)
    shown = ", ".join(dict.fromkeys(command.shown(knob.name, value) for value in values))
    heading = [
        knob.name,
        f" ({label})" if label != knob.name else "",
        f": {shown}" if shown else "",
        "  LOSSY" if command.catalogue.can_be_lossy(knob.name) else "",
        "  LIVE" if knob.cost == "live" else "",
    ]
    why = textwrap.wrap(knob.why, _WIDTH, initial_indent="    ", subsequent_indent="    ")
    return "\n".join(["".join(heading), *why])


COMMANDS = [knobs]
