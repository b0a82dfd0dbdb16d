"""Estimates for each row of a table of serving settings."""

import functools
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.estimate import results_table
from rocmtune.core.estimate.deployment import framework_named
from rocmtune.core.estimate.estimator import Estimator, origins_text
from rocmtune.core.estimate.kernel_model import LookupMode, NoDataError
from rocmtune.core.estimate.replica import DoesNotFitError
from rocmtune.core.estimate.simulator import METRICS, Case
from rocmtune.core.estimate.system import system_named
from rocmtune.core.io.csv_table import as_csv

_FIGURES = dict(zip(("est_output_tok_s", "est_tpot_ms", "est_ttft_ms"), METRICS, strict=True))
_ENDS = ("low", "high")
_COLUMNS = [
    *_FIGURES,
    *(f"{column}_{end}" for column in _FIGURES for end in _ENDS),
    *("est_origin", "est_unvalidated", "est_note"),
]


def estimated_table(
    path: Path, models: Path, mode: LookupMode, database: Path | None
) -> tuple[str, list[str]]:
    """With a warning for each row that has no estimate."""

    @functools.cache
    def estimator_for(gpu: str, framework: str) -> Estimator:
        return Estimator(system_named(gpu), framework_named(framework), mode, database)

    header, rows = results_table.read_rows(path, models)
    written, warnings = [], []
    for row in rows:
        cells: dict[str, object] = {**row.cells, **dict.fromkeys(_COLUMNS)}
        estimator = estimator_for(*row.case.pair)
        try:
            cells |= _cells(estimator, row.case)
        except (DoesNotFitError, NoDataError) as error:
            cells["est_note"] = str(error)
            warnings.append(f"{row.place}: {error}")
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from None
        written.append(cells)
    return as_csv([*header, *_COLUMNS], written), warnings


def _cells(estimator: Estimator, case: Case) -> dict[str, object]:
    metrics, trust = estimator.metrics(case), estimator.trust(case)
    cells: dict[str, object] = {}
    for column, metric in _FIGURES.items():
        cells[column] = metrics[metric]
        for end, factor in zip(_ENDS, trust.band.get(metric, ()), strict=False):
            cells[f"{column}_{end}"] = metrics[metric] * factor
    cells["est_origin"] = f"modelled: {origins_text(trust.origins)}"
    return cells | {"est_unvalidated": ", ".join(trust.unvalidated)}
