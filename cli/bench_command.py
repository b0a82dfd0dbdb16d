"""The command that measures a server which is already running."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rocmtune.cli import options
from rocmtune.cli.progress_bar import progress_bar
from rocmtune.cli.running import say, warn
from rocmtune.core.io.display import as_table, counted, duration_text, number_text, printable
from rocmtune.core.io.progress import Task
from rocmtune.core.serving import run_file
from rocmtune.core.serving.knobs.bottlenecks import bottlenecks_of
from rocmtune.core.serving.load.load_warnings import rates_text
from rocmtune.core.serving.traffic import load_table
from rocmtune.core.session.outputs import CSV, check_output, save
from rocmtune.core.session.server_run import metric_label
from rocmtune.core.session.traffic import Traffic

if TYPE_CHECKING:
    from rocmtune.core.serving.bench import Bench

_COUNT = click.IntRange(min=1)
_SHOWN = (
    *("output_tok_s", "tok_s_per_user", "ttft_mean_ms", "ttft_p99_ms"),
    *("tpot_mean_ms", "tpot_p99_ms"),
)


@click.command()
@click.option("--url", required=True, help="The server, such as http://localhost:8000.")
@click.option("--model", help="The model to ask for [the first that the server lists].")
@click.option("--gpus", type=_COUNT, default=1, help="Its GPUs, for figures per GPU [1].")
@click.option("--requests", type=_COUNT, help="Send the first N requests or conversations.")
@click.option("--sample", is_flag=True, help="Send the short sample that a trial would get.")
@options.load_options
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Write the results as CSV.")
@click.option("--json", "as_json", is_flag=True, help="Print the results, for scripts.")
def bench(output: Path | None, as_json: bool, **values: Any) -> None:
    """Measure a server that is already running.

    Without a list of loads, a trace keeps its own times, and anything else gets 16 streams. With
    --ttft or --tpot, it finds the highest load within them. A key goes in $ROCMTUNE_API_KEY.
    """
    from rocmtune.core.serving.bench import BenchRequest, connect

    flags = {name: values[name] for name in (*load_table.FLAGS, "ttft", "tpot")}
    tables = run_file.tables_of_flags(flags)
    tables["load"] = load_table.for_a_new_file(tables.get("load", {}))
    is_to_a_file = output is not None and str(output) != "-"
    if output and is_to_a_file:
        inputs = [Path(values[name]) for name in ("traffic", "prompts") if values[name]]
        check_output(output, CSV, inputs)
    server = {name: values[name] for name in ("model", "gpus", "requests")}
    found = connect(BenchRequest(values["url"], tables, is_a_sample=values["sample"], **server))
    traffic = found.run.traffic
    say(f"{found.endpoint.model} at {found.endpoint.url}: {traffic.text}")
    try:
        with _progress_of(traffic) as progress:
            found.measure(progress)
    finally:
        # A sweep that fails or is interrupted at a high load keeps the loads before it.
        warn(found.warnings.values())
        if found.results:
            _print(found, as_json=as_json, as_csv=bool(output) and not is_to_a_file)
        if found.results and output and is_to_a_file:
            warn(save(output, found.as_csv(), CSV))
            say(f"wrote {output}")


@contextlib.contextmanager
def _progress_of(traffic: Traffic) -> Iterator[Callable[[float, int, int], None]]:
    """Gives a line as each load begins, and on a terminal a bar as well."""
    tasks: dict[float, Task] = {}
    # The load generator forks.
    with progress_bar(moves_by_itself=False) as bar:

        def show(load: float, done: int, total: int) -> None:
            at = traffic.load_text(load)
            if load not in tasks:
                tasks[load] = Task("")
                span = f", over about {duration_text(total / load)}" if traffic.is_open_loop else ""
                bar.say(f"sending {counted(total, 'request')} at {at}{span}")
            task = tasks[load]
            task.text, task.done, task.total = (
                f"At {at}: {done:,} of {total:,} requests",
                done,
                total,
            )
            bar.show(task)

        yield show


def _print(found: "Bench", *, as_json: bool, as_csv: bool) -> None:
    if as_json:
        loads = [found.row_of(point) for point in found.points]
        report = {"model": found.endpoint.model, **found.row_of(found.best), "loads": loads}
        click.echo(json.dumps(report | {"warnings": [*found.warnings.values()]}, indent=2))
    elif as_csv:
        click.echo(found.as_csv(), nl=False)
    else:
        click.echo(printable("\n".join(_lines_of(found))))


def _lines_of(found: "Bench") -> list[str]:
    run, best = found.run, found.best
    shown = list(dict.fromkeys([*_SHOWN, *run.limits_ms]))
    rows = [["load", "requests", *map(metric_label, shown), ""]]
    for point in found.points:
        figures = [number_text(point.metrics.get(metric)) for metric in shown]
        counts = run.traffic.load_text(point.load), f"{point.metrics['requests']:.0f}"
        rows.append([*counts, *figures, "" if point.meets_limits else "past the limits"])
    inputs, outputs = (best.metrics[f"{side}_tokens_mean"] for side in ("input", "output"))
    facts = [f"{inputs:.0f} tokens in and {outputs:.0f} out on average", *rates_text(best.metrics)]
    at = run.traffic.load_text(best.load)
    lines = [*as_table(rows), f"At {at}: {', '.join(facts)}."]
    if findings := bottlenecks_of(run.traffic, best.metrics).findings:
        lines.append(f"What limits it there: {'; '.join(each.text for each in findings)}.")
    if run.limits_ms and best.meets_limits:
        lines.append(f"The most throughput with {run.limits_text} is at {at}.")
    elif run.limits_ms:
        lines.append(f"No load that was tried has {run.limits_text}.")
    return lines
