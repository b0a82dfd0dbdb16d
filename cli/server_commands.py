"""The commands that describe a server, add to its session, and test the notifications."""

import shlex
from pathlib import Path
from typing import Any

import click

from rocmtune.cli import options, requests
from rocmtune.cli.running import say, warn
from rocmtune.core.client.commands import Edit
from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine import notifications, steering
from rocmtune.core.engine.launch import import_results
from rocmtune.core.engine.preview import outlook_of
from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.hardware.parts import PARTS
from rocmtune.core.io.display import counted, printable
from rocmtune.core.secrets import NOTIFY_VARIABLE
from rocmtune.core.serving import space, template
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.deployments import reader
from rocmtune.core.session.outputs import check_output
from rocmtune.core.tuning.optimize.time_plan import outlook_text
from rocmtune.core.tuning.server.additions import settings_in
from rocmtune.core.tuning.server.start import read_server_request

_PATH = click.Path(path_type=Path)


@click.command()
@click.option("--from-command", "command", metavar="TEXT", help="What you run today, as it is.")
@click.option(
    "--from-file", type=_PATH, metavar="FILE", help="A script, Compose file or Kubernetes manifest."
)
@click.option("--pick", metavar="N|NAME", help="Which server, if it starts several.")
@options.server_options
@options.budget_options
@click.option("--gpu", type=options.PART, help="The part whose default space it shows [mi300x].")
@click.option("-o", "--output", type=_PATH, default="run.toml", metavar="FILE", help="[run.toml]")
def init(
    output: Path, gpu: str | None, from_file: Path | None, pick: str | None, **values: Any
) -> None:
    """Write a commented run file for a server, from your own command, script or manifest."""
    tables = requests.to_server_tables(values)
    text, framework, imported = values["command"], values["framework"], None
    if text and from_file:
        raise InputError("give --from-command or --from-file, not both")
    if from_file:
        check_output(output, inputs=[from_file])
        imported = reader.from_file(from_file, framework, pick)
    elif text:
        imported = reader.from_text(text, framework, pick)
    elif "server" not in tables:
        raise InputError(
            "give --from-command 'vllm serve …', --from-file FILE, or --framework and --model"
        )
    budget = {"time": values["time_s"], "trials": values["trials"], "strategy": values["strategy"]}
    tables["search"] = tables.get("search", {}) | {n: v for n, v in budget.items() if v}
    warn(template.write(output, tables, PARTS.get(gpu or ""), imported))
    say(f"wrote {output}; check its load and limits, then: rocmtune-tui {shlex.quote(str(output))}")


@click.command(name="try", context_settings={"ignore_unknown_options": True})
@options.session_argument
@click.argument("trial", type=int)
@click.argument("settings", nargs=-1, required=True, metavar="NAME=VALUE...")
def try_settings(folder: Path, trial: int, settings: tuple[str, ...]) -> None:
    """Queue a copy of a server trial, with some settings changed."""
    say(steering.send(folder, Edit(trial, settings_in(list(settings)))))


@click.command(name="import")
@click.argument("files", nargs=-1, required=True, metavar="FILE...", type=_PATH)
@click.option(
    "--session", type=_PATH, required=True, metavar="DIR", help="A server's, or a new one."
)
@click.option("--gpus", type=click.IntRange(min=1), help="How many GPUs gave these results [1].")
def import_files(files: tuple[Path, ...], session: Path, gpus: int | None) -> None:
    """Show result files of `vllm bench serve` as points of a session."""
    say(import_results(files, session, gpus or 1))
    if gpus is None:
        say("warning: the files do not say how many GPUs ran; figures per GPU assume --gpus 1")


@click.command()
def notify() -> None:
    """Send a test message to the addresses in $ROCMTUNE_NOTIFY."""
    channels = notifications.channels()
    if channels is None:
        raise InputError(
            f"${NOTIFY_VARIABLE} is not set; give it an address, such as ntfys://topic"
        )
    if not notifications.send(channels, "rocmtune", "Notifications server."):
        raise RocmtuneError("the message was not delivered to every address")
    say(f"sent to {counted(len(channels), 'destination')}")


def is_a_dry_run(values: dict[str, Any]) -> bool:
    if values.get("start_s") is not None and not values["dry_run"]:
        raise InputError("--start-time is for --dry-run; a real run measures the server's start")
    return bool(values.get("dry_run"))


def show_plan(request: TuneRequest, part_name: str | None, start_s: float | None) -> None:
    """Prints the baseline, load, space and budget of a server, for `--dry-run`."""
    server = read_server_request(request)
    if server is None:
        raise InputError(
            "--dry-run shows the plan of a server's run file; `rocmtune status` shows a session, "
            "and `rocmtune shapes` lists kernel targets"
        )
    run = server.config.run
    command, outlook = ServerCommand(run), outlook_of(server, part_name, start_s)
    choices, settled, budget = outlook.choices, outlook.settled, outlook.budget
    fitted = f" on {outlook.machine} (it is fitted to the machine at the start)"
    where = fitted if run.default_space else ""
    warn([*server.config.notes, *outlook.notes])
    lines = [
        f"baseline: {command.deployed({}).as_text()}",
        f"load: {run.traffic.text}",
        f"limits: {run.limits_text or 'none'}",
        *([f"accuracy gate: {run.accuracy.text}"] if run.accuracy else []),
        f"space{where}:{'' if choices else ' empty'}",
        *(f"  {space.describe(command, {name: values})}" for name, values in choices.items()),
        *space.prospects(ServerCommand(settled), outlook.context),
        f"start: {outlook.start.text}",
        outlook_text(settled, budget) if request.phases else budget.text(),
    ]
    click.echo(printable("\n".join(lines)))


COMMANDS = [init, try_settings, import_files, notify]
