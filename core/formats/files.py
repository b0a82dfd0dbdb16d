"""Reading a user's text file, and writing one so that no reader sees half of it."""

import contextlib
import gzip
import io
import itertools
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

from rocmtune.core.errors import InputError

LARGEST_INPUT_BYTES = 32 << 20
_LARGEST_TOML_BYTES = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot read it: {cause}") from error


def unpacked(file: io.BufferedReader) -> io.BufferedReader | gzip.GzipFile:
    return gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file


def read_text(path: Path, most_bytes: int = LARGEST_INPUT_BYTES, *, unpack: bool = False) -> str:
    """With `unpack` it may be gzipped, and the limit is on what it holds."""
    with reading(path) as file:
        data = (unpacked(file) if unpack else file).read(most_bytes + 1)
    if len(data) > most_bytes:
        raise InputError(f"{path}: larger than the limit of {most_bytes >> 20} MiB")
    # Text that is valid UTF-8 is UTF-8; a short line of it can score better as cp1252.
    with contextlib.suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return data.decode("utf-8-sig")
    # The threshold is about prose; a table of numbers and commas would count as noise.
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=10).best()
    if match is None or "\0" in str(match) or data.startswith((b"PK\3\4", _GZIP_MAGIC)):
        raise InputError(
            f"{path}: not a text file; save a spreadsheet as CSV, or unpack an archive"
        )
    return str(match).removeprefix("\ufeff")


def read_toml(path: Path, format_version: int) -> dict[str, Any]:
    """Its tables, less the `format` key."""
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


def write_atomically(path: Path, text: str) -> None:
    try:
        if path.exists() and not path.is_file():
            path.write_text(text, encoding="utf-8")  # A pipe or device cannot be replaced.
            return
        _replace(path.resolve(), text)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {path}: {error.strerror}") from None


def numbered(path: Path, before: str, after: str = "") -> Path:
    """Its name with the lowest number that is free, as `table.csv.1.bak`."""
    names = (path.with_name(f"{path.name}{before}{number}{after}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def back_up(path: Path, *, unless_it_is: str) -> Path | None:
    try:
        if not path.is_file() or path.read_bytes() == unless_it_is.encode():
            return None
        return Path(shutil.copy2(path, numbered(path, ".", ".bak")))
    except OSError as error:
        raise InputError(f"cannot keep a copy of {path}: {error.strerror}") from error


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".rocmtune-{uuid.uuid4().hex}")
    try:
        with draft.open("x", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
