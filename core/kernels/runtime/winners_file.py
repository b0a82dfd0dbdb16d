"""This module reads a `best` export back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Json, TypeAdapter, ValidationError, model_validator

from rocmtune.core.errors import InputError
from rocmtune.core.io.csv_table import CsvReader, commonest_delimiter, lines_in
from rocmtune.core.io.files import read_text
from rocmtune.core.kernels import registry
from rocmtune.core.session.records import Params
from rocmtune.core.session.state import API_BACKEND

FORMAT_VERSION = 1
"""This is the version of every CSV export, which each row states."""
WINNERS_VARIABLE = "ROCMTUNE_WINNERS"
_BOOLEAN = TypeAdapter(bool)
_NOT_OF_EVERY_FAMILY = ("M", "N", "K", "B", "E", "topk", "H", "HKV", "bias", "causal", "consumer")


class Winner(BaseModel, extra="allow"):
    """A winner is one row of a `best` export. The columns without a field here are kept as text."""

    trial: int
    family: str
    M: int | None = None
    N: int | None = None
    K: int | None = None
    B: int | None = None
    E: int | None = None
    topk: int | None = None
    H: int | None = None
    HKV: int | None = None
    dtype: str
    causal: bool = False
    consumer: str = API_BACKEND
    bias: bool = False
    definition: str = ""
    shape: str = ""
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

    @model_validator(mode="after")
    def _check_sizes(self) -> "Winner":
        for name in registry.sizes(self.family):
            if self._cell(name) in (None, ""):
                raise ValueError(f"{name} is missing")
            if not str(self._cell(name)).removeprefix("-").isdecimal():
                raise ValueError(f"{name} is not a whole number")
        return self

    def _cell(self, name: str) -> Any:
        """Returns a field, or else the text of a column that only some other family has."""
        return getattr(self, _SPELLINGS.get(name.lower(), name.lower()), None)

    @property
    def spec(self) -> Params:
        """Returns the spec of the winner's target, whose family must be one that has sizes."""
        family = registry.family(self.family)
        spec: Params = {name: int(self._cell(name)) for name in family.sizes}
        for name, default in family.options.items():
            value = default if self._cell(name) in (None, "") else self._cell(name)
            spec[name] = _BOOLEAN.validate_python(value) if isinstance(default, bool) else value
        return spec | {"dtype": self.dtype}

    @property
    def replaces_baseline(self) -> bool:
        """Returns whether the Python API should run it. A stack's winners are for that stack."""
        is_chosen = not self.is_baseline and (self.pinned or self.verdict == "faster")
        return is_chosen and self.consumer == API_BACKEND


_SPELLINGS = {name.lower(): name for name in Winner.model_fields}


@dataclass(frozen=True)
class WinnerRow:
    """This is a winner with its file and line, for messages."""

    place: str
    winner: Winner


def read_winners(path: Path, text: str | None = None) -> list[WinnerRow]:
    """Reads a `best` CSV, whose text may be given. Rows without a result are left out."""
    text = read_text(path) if text is None else text
    # A spreadsheet may have saved it again with its own separator, or with a title above it.
    reader = CsvReader(path, lines_in(text), _header_delimiter)
    table = (cells for _, cells in reader.rows(with_header=True, strict=False))
    names = [name.strip().lower() for name in next(table, [])]
    columns = [_SPELLINGS.get(name, name) for name in names]
    if not {"challenger", "format_version"} <= set(columns):
        raise InputError(f"{path} was not written by `rocmtune export --format best`")
    rows = []
    try:
        for cells in filter(any, table):
            row = dict.fromkeys(columns, "") | dict(zip(columns, cells, strict=False))
            place = reader.place
            if row["format_version"].removesuffix(".0") != str(FORMAT_VERSION):
                raise InputError(
                    f"{place}: format_version is {row['format_version']!r}, "
                    f"and this rocmtune reads {FORMAT_VERSION}"
                )
            if row.get("trial") != "":
                filled = {n: v for n, v in row.items() if v or n not in _NOT_OF_EVERY_FAMILY}
                rows.append(WinnerRow(place, Winner.model_validate(filled)))
    except ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join([*map(str, problem["loc"][:1]), problem["msg"]])
        raise InputError(f"{reader.place}: {cause}") from None
    return rows


def _header_delimiter(line: str) -> str | None:
    return commonest_delimiter(line) if "format_version" in line.lower() else None
