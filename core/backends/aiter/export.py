"""The exports to AITER: its tuned tables with any tiles, and its profile files."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from rocmtune.core.backends.aiter import tile_export, tile_families, triton_gemm
from rocmtune.core.backends.aiter.installation import TableFacts
from rocmtune.core.backends.aiter.tables import (
    cells,
    lookup,
    sources,
    table,
    table_activation,
    table_merge,
)
from rocmtune.core.backends.aiter.tables.kinds import DEVICE_COLUMNS, TABLE_KINDS, TableKind
from rocmtune.core.backends.aiter.tables.table import Row, TunedTable
from rocmtune.core.backends.export import (
    Export,
    ExportFormat,
    TargetResult,
    file_at,
    nearby_counts,
    plain_name,
)
from rocmtune.core.errors import InputError
from rocmtune.core.session import layer_moves
from rocmtune.core.session.records import Trial
from rocmtune.core.session.state import Session

TILES_BACKEND = "aiter_triton"
"""This backend's targets have tiles and no row, as the stack calls the Triton kernel itself."""


def export_tables(session: Session, results: Sequence[TargetResult], output: Path) -> Export:
    """Returns a table of each kind, with the winners' rows laid over the rows in use today."""
    export = Export(warnings=layer_moves.decide(session, [r.leaderboard for r in results]).doubts)
    environment, folder = session.run.environment, file_at(output, "table.csv").parent
    assert environment is not None
    # A layer has one set of tiles, whether a row leads to them or the stack calls the kernel.
    tiles, left_out = tile_export.export_of(environment, results, folder)
    for kind, its_results, path in _by_kind(results, output, ""):
        if os.pathsep in str(path):
            raise InputError(f"AITER would split {path} at its {os.pathsep!r}; choose another path")
        winners = [r for r in its_results if r.winner and r not in left_out]
        rows = {}
        for result in winners:
            assert result.winner is not None
            kernel = _kernel_cells(result, result.winner)
            row = _row(kind, result, kernel, result.time_us_of(result.winner))
            rows[row.key(kind)] = row
        in_use = _tables_in_use(session, kind, its_results, path, export)
        for result in its_results:
            if result not in winners and _is_captured(kind, result, list(rows.values()), in_use):
                _hold_back(kind, result, rows, export)
        ours = TunedTable(path, _columns(kind), list(rows.values()), [kind])
        merged = table_merge.merge(sources.Tables([ours], [kind]), in_use)
        loaded = [*rows.values(), *(row for each in in_use for row in each.rows)]
        for result in winners:
            export.nearby_counts[result.target.id] = nearby_counts(
                result, its_results, _gets_the_row_of(result, kind, loaded), token_count_of
            )
        built_in = _facts(its_results[0]).built_in
        needs = table_activation.Needs(merged.modules, built_in, _hipblaslt_of(winners, export))
        export.files[path] = merged.text
        export.include(table_activation.activation(kind, path, needs, [t.path for t in in_use]))
    # Where a row leads to the tiles, only the counts that get the row get them.
    tiles.nearby_counts |= export.nearby_counts
    export.include(tiles)
    return export


def export_profiles(session: Session, results: Sequence[TargetResult], output: Path) -> Export:
    """Returns every candidate that ran, as AITER's tuners list them. A failure's time is -1."""
    export = Export()
    for kind, its_results, path in _by_kind(results, output, "profile_"):
        rows = [
            _row(kind, result, _kernel_cells(result, trial), _profiled_us(trial))
            for result in its_results
            for trial in session.trials_of(result.target)
            if trial.state in ("complete", "failed") and not trial.is_baseline
        ]
        export.files[path] = table.as_text(_columns(kind), [row.cells for row in rows])
    return export


def _prepare_tables(folder: Path) -> None:
    for path in sorted(folder.glob("*.csv")):
        table_activation.prepare(path)


FORMATS = (
    ExportFormat("aiter", export_tables, is_checked=True, prepare=_prepare_tables, position=10),
    ExportFormat("aiter-profile", export_profiles, is_loadable=False, position=90),
)


def token_count_of(result: TargetResult) -> int:
    """Returns the token count in a target's row. A MoE layer's has been padded."""
    return int(_facts(result).key.get("token") or result.target.spec["M"])


def _facts(result: TargetResult) -> TableFacts:
    return TableFacts.of(result.discovery)


def _gets_the_row_of(
    result: TargetResult, kind: TableKind, rows: Sequence[Row]
) -> Callable[[int], bool]:
    """Returns a function that says whether AITER takes the winner's row at a token count."""
    key, size = _facts(result).key, lookup.size_column(kind)
    width = "N" if "N" in key else "inter_dim"

    @functools.cache
    def index() -> lookup.Index:
        return lookup.Index((row for row in rows if row.cells[width] == key[width]), kind)

    def gets_row(count: int) -> bool:
        if int(key[size]) not in lookup.sizes_tried(kind, count, int(key.get("N", 0))):
            return False
        hits = index().hits(key | {size: str(count)})
        return any(hit.row.cells[size] == key[size] for hit in hits)

    return gets_row


def _hipblaslt_of(winners: Sequence[TargetResult], export: Export) -> dict[str, str] | None:
    """Returns the build of hipBLASLt that the winners' solution numbers belong to."""
    builds = [_facts(r).hipblaslt for r in winners if r.winner and r.winner.provider == "hipblaslt"]
    if builds and not any(builds):
        export.warnings.append(
            "the session does not say which hipBLASLt it ran, and another build gives the same "
            "solution numbers to other kernels; use this table only where you tuned it"
        )
    return next(filter(None, builds), None)


def _profiled_us(trial: Trial) -> float:
    return trial.metrics.get("time_us", -1) if trial.state == "complete" else -1


def _by_kind(
    results: Sequence[TargetResult], output: Path, prefix: str
) -> list[tuple[TableKind, list[TargetResult], Path]]:
    groups: dict[TableKind, list[TargetResult]] = defaultdict(list)
    for result in results:
        if result.discovery.consumer != TILES_BACKEND:
            groups[TABLE_KINDS[_facts(result).family]].append(result)
    found = [(k, its, file_at(output, f"{prefix}{k.stem}.csv")) for k, its in groups.items()]
    if len({path for _, _, path in found}) < len(found):
        names = " and ".join(kind.name for kind in groups)
        raise InputError(f"AITER keeps {names} in separate tables; give a folder as the output")
    return found


def _tables_in_use(
    session: Session, kind: TableKind, results: Sequence[TargetResult], output: Path, export: Export
) -> list[TunedTable]:
    """Returns the tables whose rows the export must keep, as AITER's variable drops all others.

    They are those that the baseline was timed with and, over them, the rows that the output holds
    already for other shapes.
    """
    facts = _facts(results[0])
    try:
        base = session.folder / plain_name(facts.base_copy) if facts.base_copy else facts.base
        paths = sources.paths_in([str(base)]) or sources.shipped_paths(kind)
        found = [table.read_table(path, kind) for path in paths]
    except InputError as error:
        raise InputError(
            f"{error}; the export keeps the rows in use today, so run it beside your stack"
        ) from None
    if output in paths:
        return found
    if facts.digest not in (None, sources.digest_of(paths)):
        export.warnings.append(
            f"the {kind.name} tables in use have changed since the tuning; today's rows are kept"
        )
    if not output.is_file():
        return found
    earlier = table.read_table(output, kind)
    ours = {Row(_facts(result).key, "").key(kind) for result in results}
    earlier.rows = [row for row in earlier.rows if row.key(kind) not in ours]
    kept = {row.key(kind) for row in earlier.rows}
    for each in found:
        each.rows = [row for row in each.rows if row.key(kind) not in kept]
    return [*found, earlier]


def _columns(kind: TableKind) -> list[str]:
    return [*DEVICE_COLUMNS, *kind.shape, *kind.results]


def _kernel_cells(result: TargetResult, trial: Trial) -> dict[str, object]:
    is_tiled = trial.provider == triton_gemm.PROVIDER
    kernel = tile_families.ROW_CELLS.get(_facts(result).family, {}) if is_tiled else trial.params
    found: dict[str, object] = {"libtype": trial.provider, **kernel}
    if trial.provider == "hipblaslt":
        found["kernelName"] = _facts(result).hipblaslt_names.get(str(trial.params["solidx"]), "")
    return found


def _row(
    kind: TableKind, result: TargetResult, kernel: Mapping[str, object], time_us: float
) -> Row:
    found = {name: "" if name.startswith("kernelName") else "0" for name in kind.results}
    found |= {name: str(value) for name, value in kernel.items() if name in found}
    found |= {"us": f"{time_us:.4f}".rstrip("0").rstrip("."), "tflops": "0", "bw": "0"}
    if (cost := result.target.cost) and time_us > 0:
        found["tflops"] = f"{cost.flops / time_us / 1e6:.2f}"
        found["bw"] = f"{cost.bytes / time_us / 1e3:.2f}"
    found = {**_facts(result).key, **found}
    return Row(
        {name: cells.canonical(name, text) for name, text in found.items()}, result.target.name
    )


def _is_captured(
    kind: TableKind, result: TargetResult, ours: list[Row], in_use: Sequence[TunedTable]
) -> bool:
    """Returns whether a measured shape that did not win would be padded up to a winner's row."""
    key = _facts(result).key
    if not result.leaderboard.measured or not lookup.Index(ours, kind).hits(key):
        return False
    rows = [*ours, *(row for each in in_use for row in each.rows)]
    return any(hit.row in ours and hit.how != "exact" for hit in lookup.Index(rows, kind).hits(key))


def _hold_back(
    kind: TableKind, result: TargetResult, rows: dict[tuple[str, ...], Row], export: Export
) -> None:
    """Gives a captured shape a row with today's kernel, or warns if no row can name that."""
    if today := _facts(result).today:
        row = _row(kind, result, today, result.time_us_of(result.leaderboard.baseline))
        rows[row.key(kind)] = row
    else:
        export.warnings.append(
            f"{result.target.name} has no win of its own, and AITER pads it up to another shape's "
            "row; no row can name the default that it runs today"
        )
