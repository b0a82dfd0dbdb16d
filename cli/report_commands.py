"""The commands that present sessions to others."""

from pathlib import Path

import click

from rocmtune.cli.running import say, warn
from rocmtune.core.errors import InputError
from rocmtune.core.io.csv_table import as_csv
from rocmtune.core.io.display import as_table, printable
from rocmtune.core.reports import comparison, export_formats
from rocmtune.core.session import store

_FOLDER = click.Path(path_type=Path)


@click.command()
@click.argument("folder", metavar="DIR", type=_FOLDER)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="One .html or .md file; - prints the summary [report.html and report.md].",
)
def report(folder: Path, output: Path | None) -> None:
    """Write a session as one HTML page, and as a Markdown summary for a pull request."""
    session = store.load(folder)
    if str(output) == "-":
        click.echo(export_formats.text_of(session, "markdown"), nl=False)
        return
    for path in [output] if output else [Path("report.html"), Path("report.md")]:
        name = {".html": "html", ".htm": "html", ".md": "markdown"}.get(path.suffix.lower())
        if name is None:
            raise InputError(f"{path}: a report's name ends in .html or .md")
        written = export_formats.write(session, name, path)
        warn(written.warnings)
        say(written.text)


@click.command()
@click.argument("first", metavar="A", type=_FOLDER)
@click.argument("second", metavar="B", type=_FOLDER)
@click.option("--csv", "is_csv", is_flag=True, help="For scripts.")
def compare(first: Path, second: Path, is_csv: bool) -> None:
    """Set two sessions side by side, such as before and after an upgrade."""
    found = comparison.compare(store.load(first), store.load(second))
    if is_csv:
        click.echo(as_csv([], found.records), nl=False)
        return
    table = as_table([comparison.HEADER, *(pair.cells for pair in found.pairs)])
    click.echo(printable("\n".join([*table, "", *found.headline, *found.differences])))


COMMANDS = [report, compare]
