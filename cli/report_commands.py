"""The commands that export a session, report on it, and compare it with another."""

from pathlib import Path

import click

from rocmtune.cli import options
from rocmtune.cli.running import say, warn
from rocmtune.core.errors import InputError
from rocmtune.core.io.csv_table import as_csv
from rocmtune.core.io.display import as_table, printable
from rocmtune.core.reports import comparison, export_formats
from rocmtune.core.session import store
from rocmtune.core.tuning.kernels import export_check

_FOLDER = click.Path(path_type=Path)


@click.command()
@options.session_argument
@click.option(
    "--format",
    "format_name",
    type=options.LateChoice(export_formats.format_names),
    help="A row per target, trial or sample; the Pareto front; a server's points, script or plan; "
    "the files that your stack loads, all (stack) or of one kind; the bundle of `optimize`; "
    "a report; or Optuna's storage [best, unless the name of -o says otherwise].",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="PATH",
    help="A file, or a folder for a stack's files [standard output].",
)
@click.option(
    "--trial", type=int, metavar="ID", help="Whose script [the proven winner, else the baseline]."
)
@click.option(
    "--check/--no-check",
    default=True,
    help="Try a stack's tables in a new process first, and leave out a winner that fails [check].",
)
def export(
    folder: Path, format_name: str | None, output: Path | None, trial: int | None, check: bool
) -> None:
    """Write a session's results as CSV, as the files that a stack loads, or as a launch script."""
    session = store.load(folder)
    format_name = format_name or export_formats.format_for(session, output or Path(), "best")
    if output is None or str(output) == "-":
        click.echo(export_formats.text_of(session, format_name, trial), nl=False)
        warnings = export_formats.warnings_of(session, format_name, trial)
    else:
        doubts = export_check.hold_back_failures(session, format_name, say) if check else []
        written = export_formats.write(session, format_name, output, trial)
        say(f"{written.text}; to load it:" if written.activation else written.text)
        click.echo("".join(f"{line}\n" for line in written.activation), nl=False)
        warnings = [*doubts, *written.warnings]
    warn(warnings)
    if session.state != "finished":
        say(f"warning: the session is {session.state}, so these results are not final")


@click.command()
@options.session_argument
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


COMMANDS = [export, report, compare]
