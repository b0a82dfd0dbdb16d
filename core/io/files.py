"""Reads a user's text files, and writes files without destroying any of theirs.

`write_with_backup`, `save_draft` and `save_folder` follow one rule. What already has the right
content is left alone. Anything else that is there is kept beside it as `NAME.1.bak`, `NAME.2.bak`
and so on, and the returned note tells the user so. No reader ever sees half of a file.
"""

import contextlib
import filecmp
import gzip
import io
import itertools
import os
import re
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import webencodings

from rocmtune.core.errors import InputError

LARGEST_INPUT_BYTES = 32 << 20
_LARGEST_TOML_BYTES = 1 << 20
_LOG_PIECE_BYTES = 1 << 20
_NOT_TEXT = "not a text file in UTF-8; save a spreadsheet as CSV UTF-8, or unpack an archive"
_GZIP_MAGIC = b"\x1f\x8b"


@contextlib.contextmanager
def reading(path: Path) -> Iterator[io.BufferedReader]:
    """Opens a file as bytes, and turns a failure to read it into an InputError that names it."""
    try:
        with path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot read it: {cause}") from error


def unpacked(file: io.BufferedReader) -> io.BufferedReader | gzip.GzipFile:
    """Returns the file itself, or its decompressed content if it is gzipped."""
    return gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file


def read_text(path: Path, most_bytes: int = LARGEST_INPUT_BYTES, *, unpack: bool = False) -> str:
    """Returns a file's text, and refuses one of more than `most_bytes`.

    With `unpack` the file may be gzipped, and the limit applies to what it holds.
    """
    with reading(path) as file:
        data = (unpacked(file) if unpack else file).read(most_bytes + 1)
    if len(data) > most_bytes:
        raise InputError(f"{path}: larger than the limit of {most_bytes >> 20} MiB")
    return "".join(decoded([data], path))


def decoded(pieces: Iterable[bytes], path: Path) -> Iterator[str]:
    """Decodes UTF-8, or the UTF-16 that a byte order mark declares.

    No other encoding is guessed at, because a wrong guess would change prompts and names unseen.
    """
    line = 1
    try:
        for text in webencodings.iter_decode(pieces, "utf-8", errors="strict")[0]:
            if "\0" in text:
                raise InputError(f"{path}: {_NOT_TEXT}")
            line += _line_ends(text)
            yield text
    except UnicodeDecodeError as error:
        if error.encoding == "utf-8" and b"\0" in error.object:
            raise InputError(f"{path}: {_NOT_TEXT}") from None
        line += _line_ends(error.object[: error.start].decode(error.encoding))
        raise InputError(
            f"{path}, line {line}: not valid {error.encoding.upper()} ({error.reason}); save the "
            "file as UTF-8, or convert it with `iconv -f ITS_ENCODING -t UTF-8`"
        ) from None


def log_lines(file: io.BufferedReader | gzip.GzipFile) -> Iterator[str]:
    """Yields the lines of a log in UTF-8, or in the UTF-16 that a byte order mark declares.

    Many programs write to one log at once, so a damaged character is replaced and not refused. A
    very long line comes in parts.
    """
    pieces, rest = iter(lambda: file.read(_LOG_PIECE_BYTES), b""), ""
    for text in webencodings.iter_decode(pieces, "utf-8", errors="replace")[0]:
        *lines, rest = (rest + text).split("\n")
        yield from lines
        if len(rest) > _LOG_PIECE_BYTES:
            yield rest
            rest = ""
    yield rest


def _line_ends(text: str) -> int:
    return text.count("\n") or text.count("\r")


def read_toml(path: Path, format_version: int) -> dict[str, Any]:
    """Returns a TOML file's tables, after checking and removing its `format` key."""
    import tomlkit

    text = read_text(path, _LARGEST_TOML_BYTES)
    try:
        tables = tomlkit.parse(text.replace("\r\n", "\n").replace("\r", "\n")).unwrap()
    except (tomlkit.exceptions.TOMLKitError, RecursionError) as error:
        line = f", line {error.line}" if hasattr(error, "line") else ""
        cause = re.sub(r" at line \d+ col \d+$", "", str(error))
        raise InputError(f"{path}{line}: not valid TOML: {cause}") from None
    if (version := tables.pop("format", format_version)) != format_version:
        start = re.search(r"^[ \t]*format\b", text, re.MULTILINE)
        number = text.count("\n", 0, start.start() if start else 0) + 1
        raise InputError(
            f"{path}, line {number}: format = {version!r}, "
            f"and this rocmtune reads format {format_version}"
        )
    return tables


def write_with_backup(path: Path, text: str) -> list[str]:
    """Writes a file, and returns a note if an earlier one was kept beside it as a backup."""
    with writing(path):
        if path.exists() and not path.is_file():
            path.write_text(text, encoding="utf-8")  # A pipe or device cannot be replaced.
            return []
        with drafting(path) as draft:
            _write_to_disk(draft, text)
            return save_draft(draft, path)


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yields a free path beside `path` for a new file or folder, and removes what is left there."""
    with writing(path):
        real = Path(os.path.realpath(path))
        holder = tempfile.TemporaryDirectory(prefix=".rocmtune-", dir=real.parent)
    with holder as folder:
        yield Path(folder, path.name or real.name)


def save_draft(draft: Path, path: Path) -> list[str]:
    """Moves a finished file from `drafting` into place, keeping any other as a backup."""
    with writing(path):
        real = Path(os.path.realpath(path))
        if real.exists() and not real.is_file():
            with draft.open("rb") as source, path.open("wb") as device:
                shutil.copyfileobj(source, device)
            return []
        if real.exists():
            if _is_copy(real, draft):
                return []
            shutil.copymode(real, draft)
            if real.stat().st_size:
                return _swap_in(draft, real)
        draft.replace(real)
    return []


def save_folder(draft: Path, path: Path) -> list[str]:
    """Moves a finished folder from `drafting` into place, keeping any other as a backup.

    A folder that already holds all of the draft is left alone, with whatever was added to it.
    """
    with writing(path):
        real = Path(os.path.realpath(path))
        drafted = [file for file in draft.rglob("*") if file.is_file()]
        if all(_is_copy(real / file.relative_to(draft), file) for file in drafted):
            return []
        if not real.exists():
            draft.rename(real)
        elif any(real.iterdir()):
            return _swap_in(draft, real)
        else:
            # An empty folder may be a mount point or someone's working folder, so it stays.
            shutil.copytree(draft, real, dirs_exist_ok=True)
    return []


def write_atomically(path: Path, text: str) -> None:
    """Replaces a file that is rocmtune's own, such as a cache. No backup is kept."""
    with writing(path), drafting(path) as draft:
        _write_to_disk(draft, text)
        draft.replace(path)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {path}: {error.strerror}") from None


def make_executable(path: Path) -> None:
    """Lets those who may read the file run it."""
    mode = stat.S_IMODE(path.stat().st_mode)
    if (wanted := mode | (mode & 0o444) >> 2) != mode:
        path.chmod(wanted)


def numbered(path: Path, before: str, after: str = "") -> Path:
    """Returns the first numbered name beside `path` that is free, such as `table.csv.1.bak`."""
    names = (path.with_name(f"{path.name}{before}{number}{after}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _swap_in(draft: Path, path: Path) -> list[str]:
    """Renames what is at `path` to a backup, and puts the draft in its place."""
    is_folder = draft.is_dir()
    while True:
        backup = numbered(path, ".", ".bak")
        # The name is reserved first, or two commands could choose the same one.
        with contextlib.suppress(FileExistsError):
            backup.mkdir() if is_folder else backup.touch(exist_ok=False)
            break
    try:
        path.replace(backup)
    except OSError:
        backup.rmdir() if is_folder else backup.unlink()
        raise
    draft.replace(path)
    return [f"the earlier {path.name} is kept as {backup}"]


def _is_copy(path: Path, original: Path) -> bool:
    return path.is_file() and filecmp.cmp(path, original, shallow=False)


def _write_to_disk(path: Path, text: str) -> None:
    with path.open("x", encoding="utf-8", newline="") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError into an InputError that says why the path cannot be written."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
