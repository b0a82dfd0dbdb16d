"""The commands that predict how a model will serve."""

import json
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from rocmtune.cli import options
from rocmtune.cli.running import say, warn
from rocmtune.core.errors import InputError
from rocmtune.core.estimate import results_table, speculation, system
from rocmtune.core.estimate.deployment import FRAMEWORKS, Demand
from rocmtune.core.hardware import host, stacks
from rocmtune.core.io.display import counted, printable
from rocmtune.core.measure import probe_runner
from rocmtune.core.planning import exports
from rocmtune.core.planning.modelled_server import demand_of
from rocmtune.core.planning.plan import PlanRequest, plan
from rocmtune.core.reports import export_formats
from rocmtune.core.session.outputs import CSV, JSON, SHELL_SCRIPT, check_output, save
from rocmtune.core.tuning.output_format import PLAN, PLAN_SCRIPT
from rocmtune.core.tuning.server.forecast_view import forecast_text

_FILE = click.Path(dir_okay=False, path_type=Path)
_USUAL_TOKENS = 1024
_TOKENS = click.IntRange(1, 1 << 24)


@click.command(name="plan")
@click.option("--model", required=True, help="A Hugging Face id, a config.json, or its folder.")
@options.system_option
@click.option("--gpus", type=click.IntRange(1, 1024), default=8, help="[8]")
@click.option("--traffic", type=_FILE, metavar="FILE", help="Chats, a log of requests or a trace.")
@click.option("--isl", type=_TOKENS, help="Mean tokens in a prompt [1024].")
@click.option("--osl", type=_TOKENS, help="Mean tokens in a reply [1024].")
@click.option("--prefix-hit-rate", type=options.SHARE, help="Cached share of the prompts [0].")
@click.option("--ttft", type=options.POSITIVE, metavar="MS", help="Limit on the mean TTFT.")
@click.option("--tpot", type=options.POSITIVE, metavar="MS", help="Limit on the mean TPOT.")
@click.option(
    "--framework",
    type=click.Choice(list(FRAMEWORKS), case_sensitive=False),
    help="[the one that is installed, else vllm]",
)
@options.weights_option
@click.option("--kv", type=click.Choice(["bf16", "fp8"]), help="KV cache [bf16].")
@click.option(
    "--draft-tokens",
    type=options.DEPTHS,
    help="Depths of speculation, with 0 for none [0,1,2,3 if there are layers that draft].",
)
@click.option("--draft-model", metavar="MODEL", help="An EAGLE-3 head that drafts for the model.")
@click.option(
    "--acceptance",
    type=options.SHARE,
    help="Share of drafted tokens that is accepted, at the deepest of --draft-tokens.",
)
@click.option("--steady", is_flag=True, help="Leave a benchmark's opening burst out of TTFT.")
@options.mode_option
@options.database_option
@click.option("-o", "--output", type=_FILE, metavar="FILE", help="Write all points as CSV.")
@click.option("--script", type=_FILE, metavar="FILE", help="Write an option's launch script.")
@click.option("--option", "number", type=int, metavar="N", help="Whose script or run file [1].")
@click.option("--run-file", type=_FILE, metavar="FILE", help="Write a run file of the leaders.")
@click.option("--json", "as_json", is_flag=True, help="Print all points, for scripts.")
@click.option("--table", "as_table", is_flag=True, help="Print the options; open no console.")
def make_plan(**values: Any) -> None:
    """Estimate every layout of a model, and show the Pareto front. It needs no GPU."""
    limits = {f"{name}_mean_ms": values[name] for name in ("ttft", "tpot") if values[name]}
    installed = stacks.detect()
    request = PlanRequest(
        values["model"],
        values["system"] or _this_system(),
        values["gpus"],
        _demand(values),
        values["framework"] or (installed if installed in FRAMEWORKS else "vllm"),
        limits,
        values["weights"],
        values["kv"],
        values["mode"],
        values["database"],
        values["draft_tokens"],
        values["draft_model"],
        values["traffic"],
    )
    if values["number"] is not None and not (values["script"] or values["run_file"]):
        raise InputError("--option chooses the option of --script or --run-file")
    files = [values[name].resolve() for name in ("output", "script", "run_file") if values[name]]
    if len(set(files)) < len(files):
        raise InputError("-o, --script and --run-file each need a file of their own")
    for name, kind in (("output", CSV), ("script", SHELL_SCRIPT)):
        if values[name]:
            check_output(values[name], kind, [values["traffic"]] if values["traffic"] else [])
    forecast = plan(request)
    is_headless = any(values[n] for n in ("output", "script", "run_file", "as_json", "as_table"))
    if not is_headless and sys.stdin.isatty() and sys.stdout.isatty():
        from rocmtune.tui import preferences
        from rocmtune.tui.app import Console

        Console(plan=(forecast, request), preferences=preferences.load()).run()
    if values["as_json"]:
        report = {"subject": forecast.subject, "notes": forecast.notes}
        click.echo(json.dumps(report | {"points": exports.rows_of(forecast)}, indent=2))
    elif str(values["output"]) == "-":
        click.echo(exports.as_table(forecast), nl=False)
    else:
        click.echo(printable(forecast_text(forecast)))
    for name, path in (
        (PLAN, values["output"]),
        (PLAN_SCRIPT, values["script"]),
    ):
        if path and str(path) != "-":
            written = export_formats.write_forecast(forecast, name, path, values["number"])
            warn(written.warnings)
            say(written.text)
    if path := values["run_file"]:
        warn(exports.write_run_file(request, forecast, path, values["number"]))
        say(f"wrote {path}; measure its leaders on the node: rocmtune-tui {shlex.quote(str(path))}")


def _demand(values: dict[str, Any]) -> Demand:
    acceptance, depth = values["acceptance"], max(values["draft_tokens"] or (0,))
    if acceptance is not None and not depth:
        raise InputError("--acceptance needs --draft-tokens, the depth at which it was measured")
    if not values["traffic"]:
        demand = Demand(values["isl"] or _USUAL_TOKENS, values["osl"] or _USUAL_TOKENS, 1)
    elif values["isl"]:
        raise InputError("--traffic gives the prompts' lengths, so leave out --isl")
    else:
        # This imports NumPy, which the other commands start without.
        from rocmtune.core.serving.traffic import summary

        shape = summary.shape_of_file(
            values["traffic"], values["osl"] or summary.USUAL_OUTPUT_TOKENS
        )
        demand = demand_of(shape)
    hit_rate = values["prefix_hit_rate"]
    return replace(
        demand,
        requests_per_stream=None if values["steady"] else demand.requests_per_stream,
        prefix_hit_rate=demand.prefix_hit_rate if hit_rate is None else hit_rate,
        draft_chance=None if acceptance is None else speculation.chance_of(acceptance, depth),
    )


def _this_system() -> str:
    if name := system.name_of(probe_runner.detect("auto")) if host.gpu_count() else None:
        return name
    raise InputError(f"this machine has no GPU to model; give --system {'|'.join(system.NAMES)}")


@click.command()
@click.option("--batch", "rows", type=_FILE, required=True, metavar="ROWS.csv")
@options.models_option(required=True)
@options.mode_option
@options.database_option
def estimate(rows: Path, models: Path, mode: Any, database: Path | None) -> None:
    """Print a CSV of serving settings again, with each row's estimates."""
    text, warnings = results_table.estimated_table(rows, models, mode, database)
    click.echo(text, nl=False)
    warn(warnings)


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="RESULTS.csv...", type=_FILE)
@options.models_option(required=True)
@click.option("--credit", required=True, help="Whose measurements these are.")
@click.option("-o", "--output", type=_FILE, required=True, metavar="FILE")
def calibrate(files: tuple[Path, ...], models: Path, credit: str, output: Path) -> None:
    """Fit the calibration that rocmtune ships. `perfdb import` adds your own results to it."""
    from rocmtune.core.estimate import fit, results_table

    def report(what: str, errors: Any) -> None:
        shares = " / ".join(f"{error:.1%}" for error in fit.mean_absolute_errors(errors))
        say(f"with {what} left out, throughput / TPOT / TTFT are off by {shares}")

    check_output(output, JSON, files)
    observations = [
        each for path in files for each in results_table.read_observations(path, models)
    ]
    found = fit.calibrate(observations, credit, report)
    warn(save(output, found.model_dump_json(indent=1) + "\n", JSON))
    if unused := sum(each.case.assumes_acceptance for each in observations):
        warn([f"left out {counted(unused, 'row')} with draft tokens and no acceptance"])
    say(f"wrote {output}, from {len(observations) - unused} rows")


COMMANDS = [make_plan, estimate, calibrate]
