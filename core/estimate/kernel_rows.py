"""Kernel timings on their way into the performance database, and out of it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rocmtune.core.backends.aiter.tables import moe_list, table
from rocmtune.core.errors import InputError
from rocmtune.core.estimate import operations, system
from rocmtune.core.estimate.database import KernelRow
from rocmtune.core.estimate.kernel_model import Surfaces
from rocmtune.core.estimate.operations import Op
from rocmtune.core.estimate.system import System
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.gemm.shape import BLOCK_SCALES, GemmShape, dtype_named
from rocmtune.core.session import store
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.session.state import Session

AITER_TABLES = "aiter tables"
TORCH = "torch"


def hardware_of(environment: Environment) -> str:
    kind = "CPU " * (environment.kind == "cpu")
    return system.name_of(environment) or f"{kind}{environment.name}/{environment.compute_units}"


def of_session(session: Session) -> list[KernelRow]:
    """Its baselines, which are what the stack runs. A server's weights are never in the cache."""
    environment, rows = session.run.environment, []
    if environment is None or session.settings.cache != "cold":
        return []
    for target in session.targets.values():
        trial, op = session.baseline_of(target), operations.op_of(target.family, target.spec)
        if op and trial and trial.state == "complete" and not trial.is_disturbed:
            is_the_stacks = target.id in session.discoveries
            versions = environment.toolchain | (environment.stack_setup if is_the_stacks else {})
            rows.append(
                _row(
                    op,
                    trial.metrics["time_us"],
                    hardware_of(environment),
                    environment.stack if is_the_stacks else TORCH,
                    ", ".join(f"{name} {value}" for name, value in sorted(versions.items())),
                    session.folder,
                )
            )
    return [replace(row, taken_at=session.run.created_at + session.run.elapsed_s) for row in rows]


def of_aiter_table(path: Path, only: System | None = None) -> list[KernelRow]:
    """The fastest of each shape. With `only`, the rows of that GPU's kind count as its own."""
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
        _row(op, time_us, hardware, AITER_TABLES, "", path)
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
    target = GemmShape(m, n, k, dtype, False, batch, BLOCK_SCALES * has_blocks).target("")
    return target.family, target.spec


def _row(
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
    """From rows that are newest first. Each stack counts with its latest software only, and the
    framework's own timings come before AITER's tables, and those before any others."""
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
