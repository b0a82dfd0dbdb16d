"""The AITER that this process has: its device, its folders, and the rows that it loads today."""

import contextlib
import csv
import functools
import importlib
import logging
import logging.handlers
import os
import runpy
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from rocmtune.core.backends import stack_layers
from rocmtune.core.backends.aiter.tables import sources
from rocmtune.core.backends.aiter.tables.kinds import TableKind
from rocmtune.core.backends.aiter.tables.lookup import Hit, Index
from rocmtune.core.backends.backend import DiscoveryContext, Facts
from rocmtune.core.session.records import Discovery

FROM_THE_LOG = "take the shapes from its log, with `rocmtune configs harvest LOG -o FOLDER/`"


class TileFile(BaseModel):
    """This is the file that a Triton GEMM of AITER's looks for to get one layer's tiles."""

    family: str = "GEMM-A16W16"
    """Sessions of release 0.1 name no family, as they have only this one."""
    path: str
    today: dict[str, Any]
    """These are the buckets of M that AITER reads for the layer today."""


class TileFacts(Facts):
    """These are the facts of a GEMM whose Triton tiles are tuned."""

    triton: TileFile


class TableFacts(Facts):
    """These are the facts of a target that one of AITER's CSV tables holds."""

    family: str
    """This names the kind of table."""
    key: dict[str, str]
    """These are the cells by which AITER looks the target up."""
    base: str
    """This is the value of the table's variable, or empty where AITER's own tables were in use."""
    built_in: str = ""
    """This is the value that AITER_JIT_DIR had."""
    digest: str | None = None
    """This is the digest of the tables that were in use."""
    today: dict[str, str] | None
    """These are the cells of the row that runs the target today, if one can name its kernel."""
    base_copy: str | None = None
    """This names the session's copy of a table that the stack had made in a temporary folder."""
    triton: TileFile | None = None
    hipblaslt_names: dict[str, str] = Field(default_factory=dict)
    """These are the kernels' names, by hipBLASLt's solution number."""
    hipblaslt: dict[str, str] | None = None
    """This identifies the build of hipBLASLt that those numbers belong to."""


def module(name: str = "") -> Any:
    """Imports and returns one of AITER's modules, or the package itself."""
    return importlib.import_module(f"aiter.{name}" if name else "aiter")


def gfx_of_the_gpu() -> str:
    """Returns the GPU's architecture.

    `get_gfx` names the last of GPU_ARCHS instead, so it is used only in older releases, which have
    nothing else.
    """
    chip = module("jit.utils.chip_info")
    return str(getattr(chip, "get_gfx_runtime", chip.get_gfx)())


def device_cells(kind: TableKind) -> dict[str, str]:
    """Returns the device as that table's lookup names it, which AITER's variables can override."""
    # The bf16 lookup has used either function, under one name.
    bf16_lookups = getattr(module("tuned_gemm"), "get_gfx", None) if kind.name == "bf16" else None
    gfx = str(bf16_lookups()) if bf16_lookups else gfx_of_the_gpu()
    return {"gfx": gfx, "cu_num": str(module("jit.utils.chip_info").get_cu_num())}


@contextlib.contextmanager
def log_lines() -> Iterator[list[str]]:
    """Yields a list that, after the block, holds what AITER logged in it, whatever its level."""
    logger, handler = logging.getLogger("aiter"), logging.handlers.BufferingHandler(sys.maxsize)
    level = logger.level
    lines: list[str] = []
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        lines += [record.getMessage() for record in handler.buffer]


def source_path(name: str) -> Path:
    return Path(module("jit.core").AITER_CSRC_DIR) / name


@functools.cache
def ck_kernels(file: str, variable: str) -> dict[int, str]:
    """Returns the names of the CK kernels in a list, by the number that the tuning entry takes."""
    listed = runpy.run_path(str(source_path(file)))[variable]
    return {number: kernel.name for number, kernel in listed.items()}


def asm_kernels(file: str) -> list[dict[str, str]]:
    """Returns the rows of a list of asm kernels for this GPU.

    The columns are put in lower case and without `_`, as their spelling differs between lists.
    """
    path = Path(module("jit.core").get_asm_dir()).with_name(gfx_of_the_gpu()) / file
    if not path.is_file():
        return []
    with path.open(newline="") as lines:
        rows = list(csv.DictReader(lines))
    return [{name.lower().replace("_", ""): cell for name, cell in row.items()} for row in rows]


@functools.cache
def tables_in_use(kind: TableKind) -> sources.Tables:
    """Returns the tables of that kind which AITER loads in this process."""
    return sources.read_tables([], kind)


@functools.cache
def _loaded(kind: TableKind) -> tuple[Index, str]:
    found = tables_in_use(kind)
    return Index(found.rows, kind), sources.digest_of([table.path for table in found.tables])


def row_today(kind: TableKind, key: Mapping[str, str]) -> Hit | None:
    """Returns the row that AITER takes for the key from the tables in use, if it finds one."""
    return next(iter(_loaded(kind)[0].hits(key)), None)


def discovery_of(
    context: DiscoveryContext, backend_name: str, kind: TableKind, key: dict[str, str]
) -> Discovery:
    """Returns what the discovery of any table's target holds before candidates are listed."""
    stack_layers.use_the_tables_of(context.environment.stack)
    hit, digest = row_today(kind, key), _loaded(kind)[1]
    facts = TableFacts(
        family=kind.name,
        key=key,
        base=os.environ.get(kind.variable, ""),
        built_in=os.environ.get("AITER_JIT_DIR", ""),
        digest=digest,
        today=hit.row.cells if hit else None,
    )
    if facts.base and not context.environment.stack_setup.get(kind.variable):
        # The stack made this table, in a temporary folder that an export cannot count on.
        facts.base_copy = f"{kind.stem}.{digest}.csv"
        context.files[facts.base_copy] = Path(facts.base).read_bytes()
    is_exact = hit is not None and hit.how == "exact" and not hit.row.has_failed
    is_tuned = is_exact and not context.settings.retune
    note = f"{hit.row.place} has it" if hit and is_tuned else None
    return Discovery(consumer=backend_name, facts=facts.stored(), is_tuned=is_tuned, note=note)
