"""One row of the table of export formats, to which each mode gives its own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.io.display import counted
from rocmtune.core.session.outputs import CSV, FileKind, check_output
from rocmtune.core.session.state import Session

SCRIPT, PLAN, PLAN_SCRIPT, BUNDLE = "script", "plan", "plan-script", "bundle"
PATCH = "patch"


@dataclass(frozen=True)
class Written:
    """These are the files that an export has written, and what its user should know of them."""

    paths: list[Path]
    warnings: list[str]
    activation: list[str] = field(default_factory=list)
    """These lines make the stack load the export."""

    @property
    def text(self) -> str:
        if (more := len(self.paths) - 1) == 1:
            return f"wrote {self.paths[0]} and {self.paths[1]}"
        return f"wrote {self.paths[0]}" + (f" and {counted(more, 'more file')}" if more else "")


@dataclass(frozen=True)
class OutputFormat:
    """An output format is one value of `rocmtune export --format`. It has `text` or `write`."""

    name: str
    file_name: str
    """The console writes to this name unless it is given another."""
    kind: FileKind
    text: Callable[[Session, int | None], str] | None = None
    """This returns the export of a format that is one text, given the trial that was asked for."""
    write: Callable[[Session, Path], Written] | None = None
    """This writes a format that cannot be printed. It refuses a session that lacks the format."""
    takes_a_trial: bool = False
    lacking_it: str | None = None
    """This describes a session without the format, where the mode's usual words do not fit."""
    warnings: Callable[[Session, int | None], list[str]] = lambda session, trial_id: []


def csv_format(name: str, text: Callable[[Session], str]) -> OutputFormat:
    return OutputFormat(name, f"{name}.csv", CSV, lambda session, _: text(session))


_MARKS_OF_AN_EXPORT = (b"format_version", b"# rocmtune launch script")


def names_of_inputs(session: Session) -> list[str]:
    """Returns the names of a session's inputs, with the script that its server came from."""
    target = session.server_target
    origin = target.server.origin if target and target.server else None
    return [*session.run.inputs, *([origin.name] if origin else [])]


def free_name(session: Session, usual: str) -> str:
    """Returns an export's usual file name, or another if one of the inputs has that."""
    return f"tuned-{usual}" if usual in names_of_inputs(session) else usual


def check_export_path(session: Session, path: Path, text: str) -> None:
    """Refuses a path at which the text would replace a store, or one of the session's inputs.

    A session keeps only its inputs' names, so a file of such a name is taken for the input,
    unless it is an export.
    """
    check_output(path)
    if path.name in names_of_inputs(session) and path.is_file():
        present = path.read_bytes()
        if not any(mark in present for mark in _MARKS_OF_AN_EXPORT) and present != text.encode():
            raise InputError(f"{path} is an input of this session, and is not overwritten")
