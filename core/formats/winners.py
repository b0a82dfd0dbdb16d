"""Reads a `best` export back."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Json, ValidationError

from rocmtune.core.errors import InputError
from rocmtune.core.formats.exports import FORMAT_VERSION, best_csv
from rocmtune.core.formats.files import read_text
from rocmtune.core.session import database, store
from rocmtune.core.session.records import Params


class Winner(BaseModel):
    family: str
    M: int
    N: int
    K: int
    dtype: str
    bias: bool
    provider: str
    params: Json[Params]
    pinned: bool
    is_baseline: bool
    verdict: str
    device: str
    arch: str
    compute_units: int
    toolchain: Json[dict[str, str]]
    kernel_revisions: Json[dict[str, int]]

    @property
    def replaces_baseline(self) -> bool:
        return not self.is_baseline and (self.pinned or self.verdict == "faster")


@dataclass(frozen=True)
class WinnerRow:
    place: str
    winner: Winner


def read_winners(path: Path) -> list[WinnerRow]:
    """From a `best` CSV, or straight from a session folder. Rows without a result are left out."""
    text = best_csv(store.load(path)) if database.is_session(path) else read_text(path)
    # A spreadsheet may have saved it again with its own separator.
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.DictReader(io.StringIO(text, newline=None), delimiter=delimiter, restval="")
    rows = []
    try:
        if not {"challenger", "format_version"} <= set(reader.fieldnames or ()):
            raise InputError(f"{path} was not written by `rocmtune export --format best`")
        for row in reader:
            place = f"{path}, line {reader.line_num}"
            if not any(row.values()):
                continue
            if row["format_version"] != str(FORMAT_VERSION):
                raise InputError(
                    f"{place}: format_version is {row['format_version']!r}, "
                    f"and this rocmtune reads {FORMAT_VERSION}"
                )
            if row.get("trial") != "":
                rows.append(WinnerRow(place, Winner.model_validate(row)))
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{problem['loc'][0]}: {problem['msg']}"
        raise InputError(f"{path}, line {reader.line_num}: {cause}") from None
    return rows
