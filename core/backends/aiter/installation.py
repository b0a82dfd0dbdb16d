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

from rocmtune.core.backends.aiter.tables import sources
from rocmtune.core.backends.aiter.tables.kinds import FAMILIES, TableKind
from rocmtune.core.backends.aiter.tables.lookup import Hit, Index
from rocmtune.core.backends.discovery_context import DiscoveryContext
from rocmtune.core.session.records import Discovery


def module(name: str = "") -> Any:
    return importlib.import_module(f"aiter.{name}" if name else "aiter")


@functools.cache
def use_the_tables_of(stack: str) -> None:
    """Lays SGLang's own rows over AITER's tables, as its server does before the first lookup.

    SGLang does that by setting AITER's variables, and leaves alone any that is set already.
    """
    if stack != "sglang":
        return
    try:
        tables = importlib.import_module("sglang.srt.utils.aiter_tuned_tables")
    except ModuleNotFoundError:
        return  # Earlier releases have no rows of their own.
    is_on = importlib.import_module("sglang.srt.utils.aiter").use_aiter()
    # A model can bring more rows, for shapes of its own. An export must not drop those either.
    of_models = sorted(Path(str(tables.__file__)).parents[1].glob("models/**/*bf16_tuned_gemm.csv"))
    if is_on and of_models and FAMILIES["bf16"].variable not in os.environ:
        tables.install_intree_table(tables.GEMM_BF16, tuple(map(str, of_models)))
    tables.install_aiter_tuned_tables()


def gfx_of_the_gpu() -> str:
    """Not `get_gfx`, which names the last of GPU_ARCHS; that is all that older releases have."""
    chip = module("jit.utils.chip_info")
    return str(getattr(chip, "get_gfx_runtime", chip.get_gfx)())


def device_cells(family: TableKind) -> dict[str, str]:
    """The device as that family's lookup names it, which AITER's variables can override."""
    # The bf16 lookup has used either function, under one name.
    bf16_lookups = getattr(module("tuned_gemm"), "get_gfx", None) if family.name == "bf16" else None
    gfx = str(bf16_lookups()) if bf16_lookups else gfx_of_the_gpu()
    return {"gfx": gfx, "cu_num": str(module("jit.utils.chip_info").get_cu_num())}


@contextlib.contextmanager
def log_lines() -> Iterator[list[str]]:
    """Gives a list that, after the block, holds what AITER logged in it, whatever its level."""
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
    """Their names, by the number that the tuning entry takes."""
    listed = runpy.run_path(str(source_path(file)))[variable]
    return {number: kernel.name for number, kernel in listed.items()}


def asm_kernels(file: str) -> list[dict[str, str]]:
    """With the columns in lower case and without `_`, as their spelling differs between lists."""
    path = Path(module("jit.core").get_asm_dir()).with_name(gfx_of_the_gpu()) / file
    if not path.is_file():
        return []
    with path.open(newline="") as lines:
        rows = list(csv.DictReader(lines))
    return [{name.lower().replace("_", ""): cell for name, cell in row.items()} for row in rows]


@functools.cache
def _loaded(family: TableKind) -> tuple[Index, str]:
    found = sources.read_tables([], family)
    return Index(found.rows, family), sources.digest_of([table.path for table in found.tables])


def row_today(family: TableKind, key: Mapping[str, str]) -> Hit | None:
    return next(iter(_loaded(family)[0].hits(key)), None)


def discovery_of(
    inquiry: DiscoveryContext, consumer: str, family: TableKind, key: dict[str, str]
) -> Discovery:
    """What every family's has, before any candidate is listed."""
    use_the_tables_of(inquiry.environment.stack)
    hit = row_today(family, key)
    facts = {
        "family": family.name,
        "key": key,
        "base": os.environ.get(family.variable, ""),
        "built_in": os.environ.get("AITER_JIT_DIR", ""),
        "digest": _loaded(family)[1],
        "today": hit.row.cells if hit else None,
    }
    if facts["base"] and not inquiry.environment.stack_setup.get(family.variable):
        # The stack made this table, in a temporary folder that an export cannot count on.
        facts["base_copy"] = name = f"{family.stem}.{_loaded(family)[1]}.csv"
        inquiry.files[name] = Path(os.environ[family.variable]).read_bytes()
    is_exact = hit is not None and hit.how == "exact" and not hit.row.has_failed
    is_tuned = is_exact and not inquiry.settings.retune
    note = f"{hit.row.place} has it" if hit and is_tuned else None
    return Discovery(consumer=consumer, facts=facts, is_tuned=is_tuned, note=note)
