"""This module reads a CSV of serving runs, and writes it again with an estimate for each row."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.estimate.architecture import WEIGHT_DTYPES, Architecture
from rocmtune.core.estimate.deployment import Demand, Layout, framework_named
from rocmtune.core.estimate.estimator import Estimator, origins_text
from rocmtune.core.estimate.kernel_model import LookupMode, NoDataError
from rocmtune.core.estimate.replica import DoesNotFitError
from rocmtune.core.estimate.simulator import METRICS, Case, Observation
from rocmtune.core.estimate.speculation import MOST_DRAFT_TOKENS, chance_of
from rocmtune.core.estimate.system import system_named
from rocmtune.core.inputs.detection import read_model
from rocmtune.core.inputs.shape_list import BOOLEANS
from rocmtune.core.io.csv_table import (
    COMMENT,
    DELIMITERS,
    CsvReader,
    as_csv,
    commonest_delimiter,
    lines_in,
)
from rocmtune.core.io.files import read_text
from rocmtune.core.kernels.gemm.shape import dtype_named

_NEEDED = ("model_config", "gpu", "framework", "tp", "isl", "osl", "concurrency")
_LARGEST = 1e9
_FIGURES = dict(zip(("est_output_tok_s", "est_tpot_ms", "est_ttft_ms"), METRICS, strict=True))
_ENDS = ("low", "high")
_ESTIMATE_COLUMNS = [
    *_FIGURES,
    *(f"{column}_{end}" for column in _FIGURES for end in _ENDS),
    *("est_origin", "est_unvalidated", "est_note"),
]


@dataclass(frozen=True)
class ResultRow:
    """A row holds the settings of one run, and its results if it has been measured."""

    place: str
    cells: dict[str, str]
    """The cells are as they were written, under the header's own spelling."""
    case: Case
    measured: tuple[float | None, ...]
    sweep: str


def is_results_table(text: str) -> bool:
    return any(_header_delimiter(line) for line in text.splitlines()[:20])


def read_rows(path: Path, models: Path) -> tuple[list[str], list[ResultRow]]:
    """Returns the header and the rows. `models` holds the folder that each `model_config` names."""
    if not models.is_dir():
        raise InputError(f"--models {models}: there is no such folder")
    header, rows = None, []
    known: dict[tuple[str, str | None], Architecture] = {}
    for place, values, has_decimal_commas in _records(path):
        try:
            if header is None:
                header = _checked_header(values)
            elif list(map(_column, values)) != list(map(_column, header)):
                if any(value.strip() for value in values[len(header) :]):
                    raise InputError(f"{len(values)} values under {len(header)} columns")
                if len(values) < len(header):
                    raise InputError(f"only {len(values)} values under {len(header)} columns")
                written = dict(zip(header, values, strict=False))
                cells = _Cells(
                    {_column(n): v.strip() for n, v in written.items()}, has_decimal_commas
                )
                case = _case(cells, models, known)
                measured = tuple(cells.optional(metric) for metric in METRICS)
                sweep = cells.text("sweep_id") or repr((case.model.outline, case.pair, case.layout))
                rows.append(ResultRow(place, written, case, measured, sweep))
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
    if header is None:
        raise InputError(f"{path} has no header with the columns {', '.join(_NEEDED)}")
    return header, rows


def read_observations(path: Path, models: Path) -> list[Observation]:
    """Returns the rows that have a result. Raises `InputError` if none has."""
    rows = [row for row in read_rows(path, models)[1] if any(row.measured)]
    if not rows:
        raise InputError(f"{path} has no result in any of {', '.join(METRICS)}")
    return [Observation(row.case, row.measured, row.sweep) for row in rows]


def _column(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _header_delimiter(line: str) -> str | None:
    """Returns the line's delimiter if it is the header of such a table, and otherwise None."""
    names = {_column(name.strip(' "')) for name in re.split(f"[{DELIMITERS}]", line)}
    return commonest_delimiter(line) if len(names & set(_NEEDED)) > 2 else None


def _records(path: Path) -> Iterator[tuple[str, list[str], bool]]:
    """Yields each row's place and cells, and whether its numbers may have decimal commas."""
    reader = CsvReader(path, lines_in(read_text(path)), _header_delimiter)
    for _, values in reader.rows(with_header=True):
        is_comment = values and COMMENT.match(values[0]) and not any(values[len(_NEEDED) :])
        if any(value.strip() for value in values) and not is_comment:
            yield reader.place, values, reader.delimiter != ","


def _checked_header(values: list[str]) -> list[str]:
    while not values[-1].strip():
        values.pop()
    names = list(map(_column, values))
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"the column {twice} appears twice")
    if missing := [name for name in _NEEDED if name not in names]:
        raise InputError(f"there is no {missing[0]} column")
    return values


@dataclass(frozen=True)
class _Cells:
    values: dict[str, str]
    has_decimal_commas: bool

    def text(self, name: str) -> str:
        if name in _NEEDED and not self.values[name]:
            raise InputError(f"{name} is missing")
        return self.values.get(name, "")

    def optional(self, name: str, most: float = _LARGEST, least: str = "above 0") -> float | None:
        text = self.text(name)
        if text.lower() in ("", "default", "nan", "none", "na", "n/a") and name not in _NEEDED:
            return None
        digits = text.replace(",", ".") if self.has_decimal_commas else text
        if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", digits):
            digits = digits.replace(",", "")
        try:
            value = float(digits)
        except ValueError:
            value = math.nan
        if not 0 < value <= most:
            wanted = f"a plain number {least} and at most {most:g}"
            raise InputError(f"{name} is {text[:40]!r}, and must be {wanted}")
        return value

    def optional_or_zero(self, name: str, most: float) -> float | None:
        if re.fullmatch(r"0+([.,]0*)?%?", self.text(name)):
            return 0.0
        return self.optional(name, most, "of at least 0")

    def share(self, name: str) -> float | None:
        """Returns a share from 0 to 1, which may be written as a percentage."""
        if not (text := self.text(name)).endswith("%"):
            return self.optional_or_zero(name, 1)
        percent = replace(self, values={name: text[:-1].strip()}).optional_or_zero(name, 100)
        return percent and percent / 100

    def count(self, name: str) -> int | None:
        value = self.optional(name)
        # 8.000 may be eight, or eight thousand.
        if value and (value % 1 or re.fullmatch(r"\d{1,3}[.,]000", self.text(name))):
            raise InputError(f"{name} is {self.text(name)!r}; write a whole number in plain digits")
        return int(value) if value else None

    def flag(self, name: str, otherwise: bool) -> bool:
        if not (text := self.text(name)):
            return otherwise
        if text.lower() not in BOOLEANS:
            raise InputError(f"{name} is {text[:40]!r}, which is neither yes nor no")
        return BOOLEANS[text.lower()]

    def dtype(self, name: str, allowed: tuple[str, ...]) -> str | None:
        if (text := self.text(name)).lower() in ("", "auto"):
            return None
        if (dtype := dtype_named(text)) not in allowed:
            raise InputError(f"{name} is {text[:40]!r}, and not one of {', '.join(allowed)}")
        return dtype


def _case(cells: _Cells, models: Path, known: dict[tuple[str, str | None], Architecture]) -> Case:
    key = cells.text("model_config"), cells.dtype("weight_dtype", WEIGHT_DTYPES)
    if key not in known:
        known[key] = Architecture(read_model(str(models.absolute() / key[0])), key[1])
    tp, pp = cells.count("tp") or 1, cells.count("pp") or 1
    gpus = cells.count("num_gpus") or tp * pp * (cells.count("dp") or 1)
    dp = cells.count("dp") or gpus // (tp * pp)
    if tp * pp * dp != gpus:
        replicas = f"dp={dp}" if cells.count("dp") else "whole replicas"
        raise InputError(f"num_gpus is {gpus}, which tp={tp}, pp={pp} and {replicas} do not make")
    has_drafts = cells.optional_or_zero("draft_tokens", MOST_DRAFT_TOKENS)
    depth = (cells.count("draft_tokens") or 0) if has_drafts else 0
    acceptance = cells.share("acceptance")
    layout = Layout(
        tp,
        pp,
        dp,
        cells.flag("ep", False) if not cells.text("ep").isdecimal() else int(cells.text("ep")) > 1,
        cells.count("max_batched_tokens"),
        cells.count("max_seqs"),
        cells.optional("gpu_mem_util", 1),
        cells.dtype("kv_dtype", ("bf16", "fp16", "fp8")) or "bf16",
        dp_attention=cells.flag("dp_attention", False),
        draft_tokens=depth,
    )
    spread = 1 - (cells.optional("range_ratio", 1) or 1)
    isl, osl, streams = (cells.count(name) or 1 for name in ("isl", "osl", "concurrency"))
    demand = Demand(
        max(1, isl * (1 - spread / 2)),
        max(1, osl * (1 - spread / 2)),
        streams,
        length_spread=spread,
        is_cold=not cells.flag("warmed_up", True),
        prefix_hit_rate=cells.share("prefix_hit_rate") or 0.0,
        draft_chance=chance_of(acceptance, depth) if depth and acceptance is not None else None,
    )
    system = system_named(cells.text("gpu"), with_probe=False).name
    return Case(known[key], system, framework_named(cells.text("framework")), layout, demand)


def estimated_table(
    path: Path, models: Path, mode: LookupMode, database: Path | None
) -> tuple[str, list[str]]:
    """Returns the table with its estimates as CSV, and a warning for each row that has none."""

    @functools.cache
    def estimator_for(gpu: str, framework: str) -> Estimator:
        return Estimator(system_named(gpu), framework_named(framework), mode, database)

    header, rows = read_rows(path, models)
    written, warnings = [], []
    for row in rows:
        cells: dict[str, object] = {**row.cells, **dict.fromkeys(_ESTIMATE_COLUMNS)}
        estimator = estimator_for(*row.case.pair)
        try:
            cells |= _estimate_cells(estimator, row.case)
        except (DoesNotFitError, NoDataError) as error:
            cells["est_note"] = str(error)
            warnings.append(f"{row.place}: {error}")
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from None
        written.append(cells)
    return as_csv([*header, *_ESTIMATE_COLUMNS], written), warnings


def _estimate_cells(estimator: Estimator, case: Case) -> dict[str, object]:
    metrics, trust = estimator.metrics(case), estimator.trust(case)
    cells: dict[str, object] = {}
    for column, metric in _FIGURES.items():
        cells[column] = metrics[metric]
        for end, factor in zip(_ENDS, trust.band.get(metric, ()), strict=False):
            cells[f"{column}_{end}"] = metrics[metric] * factor
    cells["est_origin"] = f"modelled; kernel times: {origins_text(trust.origins)}"
    if depth := case.layout.draft_tokens:
        cells["est_note"] = estimator.acceptance_text(case, depth)
    return cells | {"est_unvalidated": ", ".join(trust.unvalidated)}
