"""The commands that tune, show what would be tuned, and replay a search."""

import json
import statistics
from pathlib import Path
from typing import Any

import click

from rocmtune.cli import options, requests, server_commands
from rocmtune.cli.foreground import follow
from rocmtune.cli.progress_bar import progress_bar
from rocmtune.cli.running import say, warn
from rocmtune.core.engine.launch import launch
from rocmtune.core.inputs.landscape import read_landscape
from rocmtune.core.io.display import as_table, printable, time_text
from rocmtune.core.profiles.work import read_work
from rocmtune.core.session import store
from rocmtune.core.session.records import describe
from rocmtune.core.session.settings import DEFAULT_TRIALS, Settings
from rocmtune.core.tuning.kernels import csv_exports
from rocmtune.core.tuning.kernels.start import options_for
from rocmtune.core.tuning.modes import view_of


@click.command()
@options.tune_options
@options.dry_run_option
def tune(**values: Any) -> None:
    """Tune to the end, in the foreground. The same command carries on.

    INPUT is a trace; a list of shapes, such as AITER's or TunableOp's; a model's config.json or
    Hugging Face id; a kernel such as softmax:M=64,N=4096; a Python file of your own kernels;
    `demo`; or a server's run file.
    """
    request = requests.to_request(values)
    if server_commands.is_a_dry_run(values):
        server_commands.show_plan(request, values["gpu"] or values["system"], values["start_s"])
        return
    with progress_bar():
        launched = launch(request)
    warn(launched.notes)
    say(f"session: {launched.folder}")
    session = store.load(launched.folder)
    if session.profile and not session.server_target:
        say("\n".join(session.profile.notes))
    session = follow(launched.folder, launched.first_new_event)
    view = view_of(session)
    click.echo(printable(view.status_text()))
    if advice := view.next_step():
        say(advice)


@click.command()
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...", type=click.Path())
@options.input_options
@click.option("--model", help="The model that a trace is of.")
@options.trace_options
def shapes(**values: Any) -> None:
    """Print the distinct targets of the inputs as CSV."""
    stack = Settings(stack=values["stack"] or "auto")
    with progress_bar():
        found = read_work(
            requests.to_inputs(values),
            options_for(requests.to_input_options(values), stack),
            requests.to_trace_options(values, values["model"]),
        )
    warn(found.notes)
    if found.profile:
        say("\n".join(found.profile.notes))
    click.echo(csv_exports.shapes_csv(found.targets), nl=False)


@click.command()
def settings() -> None:
    """List what `--set NAME=VALUE` can override, with the defaults."""
    for name, field in Settings.model_fields.items():
        default = "none" if field.default is None else field.default
        click.echo(f"{f'{name}={default}':<26} {field.description}")


@click.command(name="replay")
@click.argument("landscape", type=click.Path(path_type=Path))
@click.option(
    "--trials",
    type=click.IntRange(min=1),
    default=DEFAULT_TRIALS,
    help=f"Distinct candidates per shape [{DEFAULT_TRIALS}].",
)
@click.option("--seed", type=int, default=0, help="[0]")
@options.sampler_option
@click.option(
    "--gpu", type=options.PART, help="The part that it is from, if its name does not say."
)
@click.option("--json", "as_json", is_flag=True, help="For scripts.")
def replay_search(
    landscape: Path, trials: int, seed: int, sampler: str | None, gpu: str | None, as_json: bool
) -> None:
    """Run the search over recorded times: a CSV of them, or a Kernel Tuner cache."""
    # Imported here so that other commands start without Optuna.
    from rocmtune.core.tuning.kernels.replay import replay

    chosen = {"trials": trials, "seed": seed} | ({"sampler": sampler} if sampler else {})
    found = replay(read_landscape(landscape), Settings().overridden(chosen), gpu)
    if as_json:
        rows = [{**vars(each), "ratio": each.ratio, "origin": "replayed"} for each in found]
        click.echo(json.dumps(rows, indent=2))
        return
    lines = [
        (
            "x".join(map(str, each.shape or ())) or "all",
            str(each.trials),
            time_text(each.time_us),
            f"{each.ratio:.3f}" if each.ratio else "N/A",
            describe(each.best or {}),
        )
        for each in found
    ]
    header = "shape", "trials", "replayed", "of the best", "configuration"
    click.echo(printable("\n".join(as_table([header, *lines]))))
    if len(found) > 1 and (ratios := [each.ratio for each in found if each.ratio]):
        click.echo(f"\ngeometric mean {statistics.geometric_mean(ratios):.3f}")


COMMANDS = [tune, shapes, settings, replay_search]
