"""AITER's tuned tables, and its profile files."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from rocmtune.core.backends import token_ranges
from rocmtune.core.backends.aiter import triton_export
from rocmtune.core.backends.aiter.tables import (
    activation_lines,
    cells,
    lookup,
    sources,
    table,
    table_merge,
)
from rocmtune.core.backends.aiter.tables.kinds import DEVICE_COLUMNS, FAMILIES, TableKind
from rocmtune.core.backends.aiter.tables.table import Row, Table
from rocmtune.core.backends.export import Deployment, Pick, file_at, plain_name
from rocmtune.core.errors import InputError
from rocmtune.core.session import layer_moves
from rocmtune.core.session.records import Trial
from rocmtune.core.session.state import Session

_TILES_ALONE = "aiter_triton"
CONSUMERS = ("aiter", "aiter_moe", _TILES_ALONE)
_TRITON_ROW = {"solidx": 0, "splitK": 0, "kernelName": "auto"}


def tables(session: Session, picks: Sequence[Pick], output: Path) -> Deployment:
    deployment = Deployment(
        warnings=layer_moves.decide(session, [p.standing for p in picks]).doubts
    )
    # A layer's tiles are in one file, whether a row leads to them or the stack calls the kernel.
    tiles, left_out = triton_export.tiles(picks, file_at(output, "table.csv").parent)
    for family, its_picks, path in _by_family(picks, output, ""):
        if os.pathsep in str(path):
            raise InputError(f"AITER would split {path} at its {os.pathsep!r}; choose another path")
        winners = [p for p in its_picks if p.winner and p not in left_out]
        rows = {}
        for pick in winners:
            assert pick.winner is not None
            row = _row(family, pick, _cells_of(pick, pick.winner), pick.time_us_of(pick.winner))
            rows[row.key(family)] = row
        in_use = _tables_in_use(session, family, its_picks, path, deployment)
        for pick in its_picks:
            if pick not in winners and _is_captured(family, pick, list(rows.values()), in_use):
                _hold_back(family, pick, rows, deployment)
        ours = Table(path, _columns(family), list(rows.values()), [family])
        merged = table_merge.merge(sources.Tables([ours], [family]), in_use)
        loaded = [*rows.values(), *(row for each in in_use for row in each.rows)]
        for pick in winners:
            gets_it = _gets_the_row_of(pick, family, loaded)
            deployment.reach[pick.target.id] = token_ranges.to_check(pick, its_picks, gets_it)
        built_in = its_picks[0].discovery.facts.get("built_in", "")
        needs = activation_lines.Needs(merged.modules, built_in, _hipblaslt_of(winners, deployment))
        files, lines = activation_lines.activation(family, path, needs, [t.path for t in in_use])
        deployment.include(Deployment({path: merged.text, **files}, lines))
    # Where a row leads to the tiles, only the counts that get the row get them.
    tiles.reach |= deployment.reach
    deployment.include(tiles)
    return deployment


def _gets_the_row_of(pick: Pick, family: TableKind, rows: Sequence[Row]) -> Callable[[int], bool]:
    key, size = pick.discovery.facts["key"], lookup.size_column(family)
    width = "N" if "N" in key else "inter_dim"

    @functools.cache
    def index() -> lookup.Index:
        return lookup.Index((row for row in rows if row.cells[width] == key[width]), family)

    def gets_it(count: int) -> bool:
        if int(key[size]) not in lookup.sizes_tried(family, count, int(key.get("N", 0))):
            return False
        return any(hit.row.cells[size] == key[size] for hit in index().hits(key | {size: count}))

    return gets_it


def _hipblaslt_of(winners: Sequence[Pick], deployment: Deployment) -> dict[str, str] | None:
    """The build of hipBLASLt that the winners' solution numbers belong to."""
    builds = [
        pick.discovery.facts.get("hipblaslt")
        for pick in winners
        if pick.winner and pick.winner.provider == "hipblaslt"
    ]
    if builds and not any(builds):
        deployment.warnings.append(
            "the session does not say which hipBLASLt it ran, and another build gives the same "
            "solution numbers to other kernels; use this table only where you tuned it"
        )
    return next(filter(None, builds), None)


def profiles(session: Session, picks: Sequence[Pick], output: Path) -> Deployment:
    """Every candidate that ran, with -1 as the time of one that failed, as AITER's tuners write."""
    deployment = Deployment()
    for family, its_picks, path in _by_family(picks, output, "profile_"):
        rows = [
            _row(family, pick, _cells_of(pick, trial), _profiled_us(trial))
            for pick in its_picks
            for trial in session.trials_of(pick.target)
            if trial.state in ("complete", "failed") and not trial.is_baseline
        ]
        deployment.files[path] = table.as_text(_columns(family), [row.cells for row in rows])
    return deployment


def _profiled_us(trial: Trial) -> float:
    return trial.metrics.get("time_us", -1) if trial.state == "complete" else -1


def _by_family(
    picks: Sequence[Pick], output: Path, prefix: str
) -> list[tuple[TableKind, list[Pick], Path]]:
    groups: dict[TableKind, list[Pick]] = defaultdict(list)
    for pick in picks:
        if pick.discovery.consumer != _TILES_ALONE:
            groups[FAMILIES[pick.discovery.facts["family"]]].append(pick)
    found = [(f, p, file_at(output, f"{prefix}{f.stem}.csv")) for f, p in groups.items()]
    if len({path for _, _, path in found}) < len(found):
        names = " and ".join(family.name for family in groups)
        raise InputError(f"AITER keeps {names} in separate tables; give a folder as the output")
    return found


def _tables_in_use(
    session: Session, family: TableKind, picks: Sequence[Pick], output: Path, deployment: Deployment
) -> list[Table]:
    """Those that the baseline was timed with, since setting AITER's variable drops all others; and
    over them, what the output holds already for other shapes."""
    facts = picks[0].discovery.facts
    try:
        base = (
            session.folder / plain_name(facts["base_copy"])
            if "base_copy" in facts
            else facts["base"]
        )
        paths = sources.paths_in([str(base)]) or sources.shipped_paths(family)
        found = [table.read_table(path, family) for path in paths]
    except InputError as error:
        raise InputError(
            f"{error}; the export keeps the rows in use today, so run it beside your stack"
        ) from None
    if output in paths:
        return found
    if facts.get("digest") not in (None, sources.digest_of(paths)):
        deployment.warnings.append(
            f"the {family.name} tables in use have changed since the tuning; today's rows are kept"
        )
    if not output.is_file():
        return found
    earlier = table.read_table(output, family)
    ours = {Row(pick.discovery.facts["key"], "").key(family) for pick in picks}
    earlier.rows = [row for row in earlier.rows if row.key(family) not in ours]
    kept = {row.key(family) for row in earlier.rows}
    for each in found:
        each.rows = [row for row in each.rows if row.key(family) not in kept]
    return [*found, earlier]


def _columns(family: TableKind) -> list[str]:
    return [*DEVICE_COLUMNS, *family.shape, *family.results]


def _cells_of(pick: Pick, trial: Trial) -> dict[str, object]:
    found = {
        "libtype": trial.provider,
        **(_TRITON_ROW if trial.provider == "triton" else trial.params),
    }
    if trial.provider == "hipblaslt":
        names = pick.discovery.facts.get("hipblaslt_names", {})
        found["kernelName"] = names.get(str(trial.params["solidx"]), "")
    return found


def _row(family: TableKind, pick: Pick, kernel: dict[str, object], time_us: float) -> Row:
    found = {name: "" if name.startswith("kernelName") else "0" for name in family.results}
    found |= {name: str(value) for name, value in kernel.items() if name in found}
    found |= {"us": f"{time_us:.4f}".rstrip("0").rstrip("."), "tflops": "0", "bw": "0"}
    if (cost := pick.target.cost) and time_us > 0:
        found["tflops"] = f"{cost.flops / time_us / 1e6:.2f}"
        found["bw"] = f"{cost.bytes / time_us / 1e3:.2f}"
    found = {**pick.discovery.facts["key"], **found}
    return Row(
        {name: cells.canonical(name, text) for name, text in found.items()}, pick.target.name
    )


def _is_captured(family: TableKind, pick: Pick, ours: list[Row], in_use: Sequence[Table]) -> bool:
    """Whether a shape that was measured, and did not win, would be padded up to a winner's row."""
    key = pick.discovery.facts["key"]
    if not pick.standing.measured or not lookup.Index(ours, family).hits(key):
        return False
    rows = [*ours, *(row for each in in_use for row in each.rows)]
    return any(
        hit.row in ours and hit.how != "exact" for hit in lookup.Index(rows, family).hits(key)
    )


def _hold_back(
    family: TableKind, pick: Pick, rows: dict[tuple[str, ...], Row], deployment: Deployment
) -> None:
    if today := pick.discovery.facts["today"]:
        row = _row(family, pick, today, pick.time_us_of(pick.standing.baseline))
        rows[row.key(family)] = row
    else:
        deployment.warnings.append(
            f"{pick.target.name} has no win of its own, and AITER pads it up to another shape's "
            "row; no row can name the default that it runs today"
        )
