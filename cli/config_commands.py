"""`rocmtune configs`: AITER's tuned tables."""

import re
from collections import Counter
from pathlib import Path

import click

from rocmtune.cli import value_types
from rocmtune.cli.running import say, warn
from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.formats.aiter import (
    activating,
    cells,
    checking,
    difference,
    merging,
    misses,
    sources,
    table,
)
from rocmtune.core.formats.aiter.families import DEVICE_COLUMNS, FAMILIES, GFX_BY_CU_COUNT, Family
from rocmtune.core.formats.aiter.lookup import Index, size_column, sizes_tried
from rocmtune.core.formats.csv_table import as_csv
from rocmtune.core.formats.display import printable
from rocmtune.core.formats.files import CSV, make_folder, save
from rocmtune.core.hardware.parts import PARTS

_family_option = click.option(
    "--family",
    type=click.Choice(list(FAMILIES)),
    callback=lambda _context, _option, name: FAMILIES.get(name),
    help="Where the files do not tell; with no file, the tables that AITER would load.",
)
_gpu_option = click.option("--gpu", type=value_types.PART, help="The part that the tables are for.")
_output_option = click.option(
    "-o", "--output", type=click.Path(path_type=Path), metavar="OUT", help="[standard output]"
)


@click.group()
def configs() -> None:
    """Merge, check, compare and query AITER's tuned tables. A FILE may join several by `:`."""


@configs.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@_output_option
@_family_option
@click.option("--with-shipped", is_flag=True, help="Keep the installed AITER's own rows too.")
def merge(
    files: tuple[str, ...], output: Path | None, family: Family | None, with_shipped: bool
) -> None:
    """One table with the fastest measured row of each key. The inputs stay as they are."""
    given = sources.read_tables(files, family)
    if with_shipped and len(given.families) > 1:
        raise InputError(f"give --family: {' or '.join(each.name for each in given.families)}")
    paths = sources.shipped_paths(given.family) if with_shipped else []
    shipped = [table.read_table(path, given.family) for path in paths]
    merged = merging.merge(given, shipped)
    inputs = [each.path for each in (*given.tables, *shipped)]
    needs = activating.Needs(merged.modules)
    scripts, lines = activating.activation(given.family, output or Path("-"), needs, inputs)
    if len(given.families) > 1:
        names = " or ".join(each.name for each in given.families)
        scripts, lines = {}, [f"# merge again with --family {names}, which have other variables"]
    is_file = _put(merged.text, output, inputs)
    for path, text in scripts.items() if is_file else ():
        warn(save(path, text))
    say(f"{len(merged.rows)} rows; {merged.dropped} with the key of a better one were left out")
    if merged.wrong:
        say(
            f"warning: {len(merged.wrong)} row(s) gave mostly wrong results and were left out, "
            f"such as {merged.wrong[0].place}"
        )
    if unsound := [
        row for row in merged.rows if checking.why_it_cannot_dispatch(row, given.family)
    ]:
        say(f"warning: {len(unsound)} cannot dispatch, such as {unsound[0].place}")
    for finding in checking.missing_keys(given):
        say(f"warning: {finding.place}: {finding.text}")
    if is_file and output:
        say("AITER loads it after:")
        click.echo("\n".join(lines))
        if not with_shipped:
            say("warning: that variable drops AITER's own rows; --with-shipped keeps them")


@configs.command()
@click.argument("files", nargs=-1, metavar="[FILE...]")
@_family_option
@_gpu_option
def check(files: tuple[str, ...], family: Family | None, gpu: str | None) -> None:
    """Find duplicates, wrong devices, and rows that AITER would miss or cannot run."""
    found = sources.read_tables(files, family)
    device = _device(gpu)
    findings = checking.check(found, (device["gfx"], int(device["cu_num"])) if device else None)
    for finding in findings:
        click.echo(printable(f"{finding.place}: {finding.level}: {finding.text}"))
    counts = Counter(finding.level for finding in findings)
    unmeasured = sum(row.time_us is None for row in found.rows)
    summary = (
        f"{len(found.rows)} rows of {' or '.join(each.name for each in found.families)}, "
        f"{unmeasured} unmeasured: {counts['error']} error(s), {counts['warning']} warning(s)"
    )
    if counts["error"]:
        raise RocmtuneError(summary)
    say(summary)


@configs.command()
@click.argument("old")
@click.argument("new")
@_family_option
def diff(old: str, new: str, family: Family | None) -> None:
    """Print as CSV the keys that were added, removed, given another kernel, or retimed."""
    text, changes = difference.as_table(
        *(sources.read_tables([name], family) for name in (old, new))
    )
    click.echo(text, nl=False)
    say(", ".join(f"{count} {kind}" for kind, count in Counter(changes).items()) or "no difference")


@configs.command()
@click.argument("words", nargs=-1, required=True, metavar="[FILE...] SHAPE...")
@_family_option
@_gpu_option
def lookup(words: tuple[str, ...], family: Family | None, gpu: str | None) -> None:
    """Print as CSV the row that AITER would take.

    SHAPE is MxNxK, or COLUMN=VALUE such as bias=True or token=48. A column that is left out may
    have any value.
    """
    is_shape = re.compile(r"\d+([x,]\d+){2,3}|\w+=.*").fullmatch
    found = sources.read_tables([word for word in words if not is_shape(word)], family)
    shape = _device(gpu) | _shape(list(filter(is_shape, words)), found.family)
    hits = Index(found.rows, found.family).hits(shape)
    rows = [{"how": hit.how, "source": hit.row.place, **hit.row.cells} for hit in hits]
    click.echo(
        as_csv(["how", "source"], [{n: _typed(v) for n, v in row.items()} for row in rows]),
        nl=False,
    )
    if not hits:
        size = size_column(found.family)
        tried = sizes_tried(found.family, int(shape[size]), int(shape.get("N", 0)))
        say(f"no row at {size} = {' or '.join(map(str, tried))}, so AITER runs its default")
    if found.family.name in ("a8w8", "bf16_batched"):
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
    family: Family | None,
    gpu: str | None,
    tuned: tuple[str, ...],
) -> None:
    """Write the shapes that a server's log reports as untuned. OUT may be a folder."""
    found, notes = misses.harvest(logs, family)
    for note in notes:
        say(f"warning: {note}")
    if not found:
        which = f" of {family.name}" if family else "; AITER logs them at level INFO"
        raise InputError(f"{logs[0]}: it reports no untuned shape{which}")
    covering = [table.read_table(path, family) for path in sources.paths_in(tuned)]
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
        rows = [row for t in covering if each in t.families for row in t.rows]
        left = misses.still_untuned(shapes, each, rows, _device(gpu))
        path = output / each.untuned_name if output and is_folder else output
        _put(misses.as_list(left, each, path), path, [*logs, *(t.path for t in covering)])
        say(f"{each.name}: {len(left)} shape(s); {len(shapes) - len(left)} already tuned")


def _put(text: str, output: Path | None, inputs: list[Path]) -> bool:
    """True if it went to a file."""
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


def _shape(words: list[str], family: Family) -> dict[str, str]:
    shape, known = {}, (*DEVICE_COLUMNS, *family.shape)
    for word in words:
        name, equals, value = word.partition("=")
        sizes = re.split("[x,]", word)
        pairs = [(name, value)] if equals else zip("BMNK"[-len(sizes) :], sizes, strict=True)
        for name, value in pairs:
            column = cells.column_named(name)
            if column not in known:
                raise InputError(
                    f"{family.name} has no {name} in its key; it has {', '.join(known)}"
                )
            shape[column] = cells.canonical(column, value)
    needed = [name for name in known if name in ("M", "N", "K", "token")]
    if missing := [name for name in needed if name not in shape]:
        raise InputError(f"the shape needs {', '.join(missing)}, as in {missing[0]}=48")
    return shape


def _typed(text: str) -> object:
    """So that a negative number is not taken for a formula."""
    return int(text) if re.fullmatch(r"-\d+", text) else text
