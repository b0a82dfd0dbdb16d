"""The commands that fill the performance database, and look into it."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from rocmtune.cli import foreground, options, requests
from rocmtune.cli.running import say
from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.estimate import collection, database, operations
from rocmtune.core.estimate.collection import Collection
from rocmtune.core.estimate.database import DatabaseRow, KernelRow, ServingRow
from rocmtune.core.estimate.deployment import FRAMEWORKS
from rocmtune.core.estimate.estimator import Estimator
from rocmtune.core.estimate.system import system_named
from rocmtune.core.inputs.kernel_names import targets_named
from rocmtune.core.io.csv_table import as_csv
from rocmtune.core.io.display import as_table, counted
from rocmtune.core.planning import perfdb_import
from rocmtune.core.session import store


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option("--tp", type=options.COUNTS, default="1", help="Tensor parallel sizes [1].")
@click.option("--ep", is_flag=True, help="Also the shapes of expert parallelism.")
@click.option("--tokens", type=options.COUNTS, help="Tokens in a step [1,2,4,...,16384].")
@click.option("--contexts", type=options.COUNTS, help="Tokens attended to [256,512,...,16384].")
@click.option("--only", multiple=True, type=click.Choice(collection.KINDS), help="May be repeated.")
@options.weights_option
@options.stack_option
@options.place_options
@options.set_option
@options.console_option
def collect(models: tuple[str, ...], **values: Any) -> None:
    """Time the kernels that MODEL needs, for the estimator. The same command carries on."""
    wanted = Collection(
        values["tp"],
        values["tokens"] or collection.TOKENS,
        values["contexts"] or collection.CONTEXTS,
        values["only"] or collection.KINDS,
        values["weights"],
        values["ep"],
    )
    overrides = dict(values["settings"]) | requests.to_overrides(values, ("device", "stack"))
    request = TuneRequest(models, values["session"], overrides=overrides, collection=wanted)
    session = foreground.run(request, in_the_console=values["console"])
    if not any(trial.state == "complete" for trial in session.trials.values()):
        raise RocmtuneError("nothing could be timed")


@click.group()
def perfdb() -> None:
    """Work on the performance database, which the estimator reads."""


@perfdb.command(name="import")
@click.argument(
    "paths", nargs=-1, required=True, metavar="PATH...", type=click.Path(path_type=Path)
)
@options.models_option(required=False)
@options.system_option
@options.new_database_option
def import_paths(paths: tuple[Path, ...], models: Path | None, **values: Any) -> None:
    """Add AITER's tuned tables, sessions, or a CSV of serving results."""
    only = system_named(values["system"]) if values["system"] else None
    found = [perfdb_import.rows_in(path, models, only) for path in paths]
    database.add(values["database"] or database.usual_path(), [r for rows in found for r in rows])
    for path, rows in zip(paths, found, strict=True):
        hardware = ", ".join(dict.fromkeys(row.hardware for row in rows))
        say(f"{path}: {counted(len(rows), 'result')} of {hardware}")


@perfdb.command(short_help="Count the results, by hardware, software and source.", name="list")
@options.database_option
def list_contents(**values: Any) -> None:
    """Count what it holds, by hardware, software and source."""
    path = values["database"] or database.usual_path()
    rows: list[DatabaseRow] = [*database.read(path, KernelRow), *database.read(path, ServingRow)]
    counts = Counter(
        (row.hardware, row.stack, getattr(row, "family", "serving"), row.software, row.source)
        for row in rows
    )
    header = ["rows", "hardware", "stack", "of", "software", "source"]
    say(f"{path}: {counted(len(rows), 'result')}")
    lines = [[str(count), *key] for key, count in sorted(counts.items())]
    click.echo("\n".join(as_table([header, *lines])))


@perfdb.command()
@click.argument("source", type=click.Path(path_type=Path))
@options.database_option
def forget(source: Path, **values: Any) -> None:
    """Remove what came from one file or session."""
    path = values["database"] or database.usual_path()
    if not (count := database.forget(path, store.storable(str(source.resolve())))):
        raise InputError(f"nothing came from {source}; `rocmtune perfdb list` names the sources")
    say(f"removed {counted(count, 'result')}")


@perfdb.command(short_help="Show a kernel's predicted time, and where that comes from.")
@click.argument("kernels", nargs=-1, required=True, metavar="gemm:M=1,64,N=4096,K=4096...")
@options.system_option
@click.option("--framework", type=click.Choice(list(FRAMEWORKS)), default="vllm", help="[vllm]")
@options.mode_option
@options.database_option
def query(kernels: tuple[str, ...], system: str | None, framework: str, **values: Any) -> None:
    """Print the kernel model's time for each kernel, and where that comes from, as CSV."""
    if system is None:
        raise InputError("name the GPU with --system, such as mi300x")
    arguments = system_named(system), FRAMEWORKS[framework], values["mode"], values["database"]
    model, rows = Estimator(*arguments).simulator.kernels, []
    for target in (target for name in kernels for target in targets_named(name)):
        op = operations.op_of(target.family, target.spec)
        assert op is not None
        time_us, origin, surface = model.time_of(op)
        row = {"kernel": op.name, "time_us": time_us, "origin": origin}
        rows.append(row | {"timings_of": surface and surface.stack, "bound_us": model.bound_us(op)})
    click.echo(as_csv([], rows), nl=False)


COMMANDS = [collect, perfdb]
