"""Lists the kinds of file that commands write, and refuses paths that they must not write to.

Every command and console key that writes to a path of the user's calls `save` or `check_output`, so
that no output can replace a session's store or one of the command's inputs.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.io import files
from rocmtune.core.session import database, lock

_STORE_FILE = re.compile(rf"{re.escape(database.FILE_NAME)}(-\w+)?|{re.escape(lock.FILE_NAME)}")


@dataclass(frozen=True)
class FileKind:
    """A kind of output, with the endings that say so in a file's name."""

    title: str
    suffixes: tuple[str, ...]

    def fits(self, path: Path) -> bool:
        """Returns False if the name promises another kind, which `.txt` never does."""
        suffix = path.suffix.lower()
        return suffix in self.suffixes or suffix not in _TELLING_SUFFIXES

    def check_name(self, path: Path) -> None:
        """Refuses a name that promises another kind, such as `best.csv` for a shell script."""
        if not self.fits(path) and not os.path.isdir(path):  # noqa: PTH112
            fix = f"end the name in {self.suffixes[0]}" if self.suffixes else "leave that out"
            raise InputError(f"{path}: this is {self.title}, not a {path.suffix} file; {fix}")


CSV = FileKind("a CSV table", (".csv",))
SHELL_SCRIPT = FileKind("a shell script", (".sh", ".bash"))
PATCH_FILE = FileKind("a patch", (".patch", ".diff"))
HTML = FileKind("an HTML page", (".html", ".htm"))
MARKDOWN = FileKind("Markdown", (".md", ".markdown"))
JSON = FileKind("JSON", (".json",))
TRACE = FileKind("a trace in JSON", (".json", ".gz"))
SQLITE = FileKind("an SQLite database", (".db", ".sqlite", ".sqlite3"))
FOLDER = FileKind("a folder", ())
_TELLING_SUFFIXES = {
    *(s for kind in (CSV, SHELL_SCRIPT, HTML, MARKDOWN, TRACE, SQLITE) for s in kind.suffixes),
    *(".tsv", ".xls", ".xlsx", ".ods", ".parquet", ".jsonl", ".toml", ".yaml", ".yml", ".xml"),
    *(".py", ".pdf", ".png", ".svg", ".zip", ".tar", ".tgz"),
}


def save(
    path: Path, text: str, kind: FileKind | None = None, inputs: Iterable[Path] = ()
) -> list[str]:
    """Writes a file that the user has named, and returns a note if another had to make way.

    A name that belies `kind` is refused, as is a path that is one of the command's `inputs`.
    A shell script is made executable.
    """
    check_output(path, kind, inputs)
    notes = files.write_with_backup(path, text)
    if kind is SHELL_SCRIPT and path.is_file():
        with files.writing(path):
            files.make_executable(path)
    return notes


def check_output(path: Path, kind: FileKind | None = None, inputs: Iterable[Path] = ()) -> None:
    """Refuses what `save` would, so that a command can do so before its work."""
    with files.writing(path):
        real = Path(os.path.realpath(path))
        if database.is_session(real.parent) and _STORE_FILE.fullmatch(real.name):
            raise InputError(f"{path} is part of a session, and is not overwritten")
        if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
            raise InputError(f"{path} is one of the inputs, and is not overwritten")
        if path.is_dir() and kind is not FOLDER:
            raise InputError(f"cannot write {path}: it is a folder; name a file")
        if kind:
            kind.check_name(path)
