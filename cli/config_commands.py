"""The commands of `rocmtune configs`, which work on AITER's tuned tables."""

import re
from collections import Counter
from pathlib import Path

import click

from rocmtune.cli import options
from rocmtune.cli.running import say, warn
from rocmtune.core.backends.aiter.tables import (
    cells,
    checks,
    misses,
    sources,
    table,
    table_activation,
    table_merge,
)
from rocmtune.core.backends.aiter.tables.kinds import (
    DEVICE_COLUMNS,
    GFX_BY_CU_COUNT,
    TABLE_KINDS,
    TableKind,
)
from rocmtune.core.backends.aiter.tables.lookup import Index, size_column, sizes_tried
from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.hardware.parts import PARTS
from rocmtune.core.io.csv_table import as_csv
from rocmtune.core.io.display import counted, printable
from rocmtune.core.io.files import make_folder
from rocmtune.core.session.outputs import CSV, save

_family_option = click.option(
    "--family",
    "kind",
    type=click.Choice(list(TABLE_KINDS)),
    callback=lambda _context, _option, name: TABLE_KINDS.get(name),
    help="Where the files do not tell; with no file, the tables that AITER would load.",
)
_gpu_option = click.option("--gpu", type=options.PART, help="The part that the tables are for.")
_output_option = click.option(
    "-o", "--output", type=click.Path(path_type=Path), metavar="OUT", help="[standard output]"
)


@click.group()
def configs() -> None:
    """Merge, check, compare and query AITER's tuned tables. A FILE may join several by `:`."""


@configs.command(short_help="Merge tables, keeping the fastest measured row of each key.")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@_output_option
@_family_option
@click.option("--with-shipped", is_flag=True, help="Keep the installed AITER's own rows too.")
def merge(
    files: tuple[str, ...], output: Path | None, kind: TableKind | None, with_shipped: bool
) -> None:
    """One table with the fastest measured row of each key. The inputs stay as they are."""
    given = sources.read_tables(files, kind)
    if with_shipped and len(given.kinds) > 1:
        raise InputError(f"give --family: {' or '.join(each.name for each in given.kinds)}")
    paths = sources.shipped_paths(given.kind) if with_shipped else []
    shipped = [table.read_table(path, given.kind) for path in paths]
    merged = table_merge.merge(given, shipped)
    inputs = [each.path for each in (*given.tables, *shipped)]
    needs = table_activation.Needs(merged.modules)
    loading = table_activation.activation(given.kind, output or Path("-"), needs, inputs)
    scripts, lines = loading.files, loading.lines
    if len(given.kinds) > 1:
        names = " or ".join(each.name for each in given.kinds)
        scripts, lines = {}, [f"# merge again with --family {names}, which have other variables"]
    is_file = _put(merged.text, output, inputs)
    for path, text in scripts.items() if is_file else ():
        warn(save(path, text))
    rows = counted(len(merged.rows), "row")
    say(f"{rows}; {merged.dropped} with the key of a better one were left out")
    if merged.wrong:
        say(
            f"warning: {counted(len(merged.wrong), 'row')} gave mostly wrong results, such as "
            f"{merged.wrong[0].place}; such a row is left out"
        )
    if unsound := [row for row in merged.rows if checks.why_it_cannot_dispatch(row, given.kind)]:
        say(f"warning: {len(unsound)} cannot dispatch, such as {unsound[0].place}")
    for finding in checks.missing_keys(given):
        say(f"warning: {finding.place}: {finding.text}")
    if is_file and output:
        say("AITER loads it after:")
        click.echo("\n".join(lines))
        if not with_shipped:
            say("warning: that variable drops AITER's own rows; --with-shipped keeps them")


@configs.command(short_help="Find duplicate rows, and rows that AITER would miss or refuse.")
@click.argument("files", nargs=-1, metavar="[FILE...]")
@_family_option
@_gpu_option
def check(files: tuple[str, ...], kind: TableKind | None, gpu: str | None) -> None:
    """Find duplicates, wrong devices, and rows that AITER would miss or cannot run."""
    found = sources.read_tables(files, kind)
    device = _device(gpu)
    findings = checks.check(found, (device["gfx"], int(device["cu_num"])) if device else None)
    for finding in findings:
        click.echo(printable(f"{finding.place}: {finding.level}: {finding.text}"))
    counts = Counter(finding.level for finding in findings)
    unmeasured = sum(row.time_us is None for row in found.rows)
    summary = (
        f"{len(found.rows)} rows of {' or '.join(each.name for each in found.kinds)}, "
        f"{unmeasured} unmeasured: "
        + ", ".join(counted(counts[level], level) for level in ("error", "warning"))
    )
    if counts["error"]:
        raise RocmtuneError(summary)
    say(summary)


@configs.command(short_help="List the rows that differ between two tables.")
@click.argument("old")
@click.argument("new")
@_family_option
def diff(old: str, new: str, kind: TableKind | None) -> None:
    """Print as CSV the keys that were added, removed, given another kernel, or retimed."""
    text, changes = table_merge.difference_csv(
        *(sources.read_tables([name], kind) for name in (old, new))
    )
    click.echo(text, nl=False)
    say(
        ", ".join(f"{count} {change}" for change, count in Counter(changes).items())
        or "no difference"
    )


@configs.command(short_help="Show the row that AITER would take for a shape.")
@click.argument("words", nargs=-1, required=True, metavar="[FILE...] SHAPE...")
@_family_option
@_gpu_option
def lookup(words: tuple[str, ...], kind: TableKind | None, gpu: str | None) -> None:
    """Print as CSV the row that AITER would take.

    SHAPE is MxNxK, or COLUMN=VALUE such as bias=True or token=48. A column that is left out may
    have any value.
    """
    is_shape = re.compile(r"\d+([x,]\d+){2,3}|\w+=.*").fullmatch
    found = sources.read_tables([word for word in words if not is_shape(word)], kind)
    shape = _device(gpu) | _shape(list(filter(is_shape, words)), found.kind)
    hits = Index(found.rows, found.kind).hits(shape)
    rows = [{"how": hit.how, "source": hit.row.place, **hit.row.cells} for hit in hits]
    click.echo(
        as_csv(["how", "source"], [{n: _typed(v) for n, v in row.items()} for row in rows]),
        nl=False,
    )
    if not hits:
        size = size_column(found.kind)
        tried = sizes_tried(found.kind, int(shape[size]), int(shape.get("N", 0)))
        say(f"no row at {size} = {' or '.join(map(str, tried))}, so AITER runs its default")
    if found.kind.name in ("a8w8", "bf16_batched"):
        say("warning: this family's compiled table pads M in its own way, so another row may run")


@configs.command()
@click.argument("logs", nargs=-1, required=True, metavar="LOG...", type=click.Path(path_type=Path))
@click.option("-o", "--output", "output_name", metavar="OUT", help="[standard output]")
@_family_option
@_gpu_option
@click.option("--tuned", multiple=True, metavar="FILE", help="Leave out what this table covers.")
def harvest(
    logs: tuple[Path, ...],
    output_name: str | None,
    kind: TableKind | None,
    gpu: str | None,
    tuned: tuple[str, ...],
) -> None:
    """Write the shapes that a server's log reports as untuned. OUT may be a folder."""
    found, notes = misses.harvest(logs, kind)
    for note in notes:
        say(f"warning: {note}")
    if not found:
        which = f" of {kind.name}" if kind else "; AITER logs them at level INFO"
        raise InputError(f"{logs[0]}: it reports no untuned shape{which}")
    covering = [table.read_table(path, kind) for path in sources.paths_in(tuned)]
    output = Path(output_name) if output_name else None
    has_a_slash = (output_name or "").endswith("/")
    if output and (has_a_slash or (len(found) > 1 and not output.suffix and output_name != "-")):
        make_folder(output)
    is_folder = output is not None and output.is_dir()
    if len(found) > 1 and not is_folder:
        listed = ", ".join(f"{len(shapes)} of {each.name}" for each, shapes in found.items())
        raise InputError(
            f"there are shapes of several families ({listed}); give --family, or a folder to -o"
        )
    for each, shapes in found.items():
        rows = [row for t in covering if each in t.kinds for row in t.rows]
        left = misses.still_untuned(shapes, each, rows, _device(gpu))
        path = output / each.untuned_name if output and is_folder else output
        _put(misses.as_list(left, each, path), path, [*logs, *(t.path for t in covering)])
        say(f"{each.name}: {counted(len(left), 'shape')}; {len(shapes) - len(left)} already tuned")


def _put(text: str, output: Path | None, inputs: list[Path]) -> bool:
    """Writes the text to the output, and returns whether that was a file."""
    if output is None or str(output) == "-":
        click.echo(text, nl=False)
        return False
    warn(save(output, text, CSV, inputs))
    say(f"wrote {output}")
    return True


def _device(gpu: str | None) -> dict[str, str]:
    if gpu is None:
        return {}
    count = PARTS[gpu].compute_units
    if count not in GFX_BY_CU_COUNT:
        raise InputError(f"AITER does not run on {PARTS[gpu].name}")
    return {"gfx": GFX_BY_CU_COUNT[count], "cu_num": str(count)}


def _shape(words: list[str], kind: TableKind) -> dict[str, str]:
    shape, known = {}, (*DEVICE_COLUMNS, *kind.shape)
    for word in words:
        name, equals, value = word.partition("=")
        sizes = re.split("[x,]", word)
        pairs = [(name, value)] if equals else zip("BMNK"[-len(sizes) :], sizes, strict=True)
        for name, value in pairs:
            column = cells.column_named(name)
            if column not in known:
                raise InputError(f"{kind.name} has no {name} in its key; it has {', '.join(known)}")
            shape[column] = cells.canonical(column, value)
    needed = [name for name in known if name in ("M", "N", "K", "token")]
    if missing := [name for name in needed if name not in shape]:
        raise InputError(f"the shape needs {', '.join(missing)}, as in {missing[0]}=48")
    return shape


def _typed(text: str) -> object:
    """Returns a negative number as an int, so that it is not escaped as a formula."""
    return int(text) if re.fullmatch(r"-\d+", text) else text
