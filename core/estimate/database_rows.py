"""This module turns measurements into rows of the performance database, and rows back again."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from rocmtune.core.backends.aiter.tables import moe_list, table
from rocmtune.core.errors import InputError
from rocmtune.core.estimate import operations, system
from rocmtune.core.estimate.architecture import architecture_of
from rocmtune.core.estimate.database import KernelRow, ServingRow
from rocmtune.core.estimate.deployment import Demand, Layout, framework_named
from rocmtune.core.estimate.kernel_model import Surfaces
from rocmtune.core.estimate.operations import Op
from rocmtune.core.estimate.simulator import Case, Observation
from rocmtune.core.estimate.system import System
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.gemm.shape import BLOCK_SCALES, GemmShape, dtype_named
from rocmtune.core.session import store
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.session.state import Session

AITER_TABLES = "aiter tables"
TORCH = "torch"
_LAYOUTS, _DEMANDS = TypeAdapter(Layout), TypeAdapter(Demand)


def hardware_of(environment: Environment) -> str:
    """Returns the name under which the database keeps this device's rows."""
    kind = "CPU " if environment.kind == "cpu" else ""
    return system.name_of(environment) or f"{kind}{environment.name}/{environment.compute_units}"


def kernel_rows_of_session(session: Session) -> list[KernelRow]:
    """Returns a row for each baseline of a kernel session, as those are what the stack runs.

    A session with a warm cache gives none, since a server's weights are never in the cache.
    """
    environment, rows = session.run.environment, []
    if environment is None or session.settings.cache != "cold":
        return []
    for target in session.targets.values():
        trial, op = session.baseline_of(target), operations.op_of(target.family, target.spec)
        if op and trial and trial.state == "complete" and not trial.is_disturbed:
            is_the_stacks = target.id in session.discoveries
            versions = environment.toolchain | (environment.stack_setup if is_the_stacks else {})
            rows.append(
                _kernel_row(
                    op,
                    trial.metrics["time_us"],
                    hardware_of(environment),
                    environment.stack if is_the_stacks else TORCH,
                    ", ".join(f"{name} {value}" for name, value in sorted(versions.items())),
                    session.folder,
                )
            )
    return [replace(row, taken_at=session.run.created_at + session.run.elapsed_s) for row in rows]


def kernel_rows_of_aiter_table(path: Path, only: System | None = None) -> list[KernelRow]:
    """Returns a row for the fastest kernel of each shape in one of AITER's tables.

    With `only`, just the rows of that GPU's kind are taken, and they count as its own.
    """
    found, fastest = table.read_table(path), dict[tuple[str, Op], float]()
    for row in found.rows:
        hardware = f"{row.cells['gfx']}/{row.cells['cu_num']}"
        if row.time_us is None or (only and hardware not in only.hardware_keys):
            continue
        if op := operations.op_of(*_shape_of(row, found.kinds[0].name)):
            key = only.name if only else hardware, op
            fastest[key] = min(row.time_us, fastest.get(key, row.time_us))
    if not fastest:
        raise InputError(f"{path} has no timed row" + (f" of {only.part.name}" if only else ""))
    return [
        _kernel_row(op, time_us, hardware, AITER_TABLES, "", path)
        for (hardware, op), time_us in fastest.items()
    ]


def _shape_of(row: table.Row, table_name: str) -> tuple[str, Params]:
    cells = row.cells
    if table_name == "fmoe":
        return "moe", moe_list.spec_of(row)
    has_blocks = "blockscale" in table_name
    implied = {"a4w4": "fp4", "a8w8": "fp8" if has_blocks else "int8"}.get(table_name[:4], "bf16")
    dtype = dtype_named(cells.get("q_dtype_w") or cells.get("dtype") or implied) or "unknown"
    m, n, k, batch = (int(cells.get(name) or 1) for name in "MNKB")
    target = GemmShape(m, n, k, dtype, False, batch, BLOCK_SCALES if has_blocks else "").target("")
    return target.family, target.spec


def _kernel_row(
    op: Op, time_us: float, hardware: str, stack: str, software: str, source: Path
) -> KernelRow:
    return KernelRow(
        hardware=hardware,
        stack=stack,
        software=store.storable(software),
        source=store.storable(str(source.resolve())),
        family=op.family,
        dtype=op.dtype,
        variant=op.variant,
        sizes="x".join(map(str, op.sizes)),
        time_us=time_us,
    )


def op_in(row: KernelRow) -> Op:
    return operations.op(row.family, row.dtype, row.variant, *map(int, row.sizes.split("x")))


def surfaces_of(rows: Sequence[KernelRow], framework: str) -> Surfaces:
    """Returns the surfaces to interpolate over, given rows that are newest first.

    Each stack counts with its latest software only. The framework's own timings come before AITER's
    tables, and those come before any others.
    """
    if not rows:
        return {}
    # scipy takes longer to import than a plan takes to make.
    from rocmtune.core.estimate.interpolation import Surface

    latest: dict[tuple[str, str], str] = {}
    times_us: dict[tuple[str, tuple[str, str, str]], dict[Op, float]] = defaultdict(dict)
    for row in sorted(rows, key=lambda row: (row.stack != framework, row.stack != AITER_TABLES)):
        is_latest = latest.setdefault((row.stack, row.family), row.software) == row.software
        if is_latest and registry.sizes(row.family):
            op = op_in(row)
            times_us[row.stack, op.kind].setdefault(op, row.time_us)
    found = defaultdict(list)
    for (stack, kind), times in times_us.items():
        # Any server calls the same GEMM library as torch does.
        is_served = stack in (framework, AITER_TABLES) or kind[0].endswith("gemm")
        found[kind].append(Surface(times, stack, is_served=is_served))
    return found


def serving_row_of(observation: Observation, software: str, source: Path) -> ServingRow:
    case, (output_tok_s, tpot_ms, ttft_ms) = observation.case, observation.measured
    return ServingRow(
        hardware=case.system,
        stack=case.framework.name,
        software=software,
        source=store.storable(str(source.resolve())),
        model_config=case.model.config.text,
        weights=case.model.weights or "",
        layout=_LAYOUTS.dump_json(case.layout).decode(),
        demand=_DEMANDS.dump_json(case.demand).decode(),
        output_tok_s=output_tok_s,
        tpot_mean_ms=tpot_ms,
        ttft_mean_ms=ttft_ms,
    )


def observations_in(rows: Sequence[ServingRow], framework: str) -> list[Observation]:
    """Returns the results of the framework's latest release, given rows that are newest first."""
    own = [row for row in rows if row.stack == framework]
    return [
        Observation(
            Case(
                architecture_of(row.model_config, row.weights or None),
                row.hardware,
                framework_named(framework),
                _LAYOUTS.validate_json(row.layout),
                _DEMANDS.validate_json(row.demand),
            ),
            (row.output_tok_s, row.tpot_mean_ms, row.ttft_mean_ms),
            row.source,
        )
        for row in own
        if row.software == own[0].software
    ]
