"""`rocmtune replay`."""

import json
import statistics
from pathlib import Path

import click

from rocmtune.cli import options, value_types
from rocmtune.core.inputs.landscape import read_landscape
from rocmtune.core.io.display import as_table, printable, time_text
from rocmtune.core.session.records import describe
from rocmtune.core.session.settings import DEFAULT_TRIALS, Settings


@click.command()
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
    "--gpu", type=value_types.PART, help="The part that it is from, if its name does not say."
)
@click.option("--json", "as_json", is_flag=True, help="For scripts.")
def replay(
    landscape: Path, trials: int, seed: int, sampler: str | None, gpu: str | None, as_json: bool
) -> None:
    """Run the search over recorded times: a CSV of them, or a Kernel Tuner cache."""
    # Imported here so that other commands start without Optuna.
    from rocmtune.core.tuning.kernels import replay as replaying

    chosen = {"trials": trials, "seed": seed} | ({"sampler": sampler} if sampler else {})
    found = replaying.replay(read_landscape(landscape), Settings().overridden(chosen), gpu)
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
