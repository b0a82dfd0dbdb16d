"""Which file holds each table, and the modules that CK rows are compiled into.

A "module" is a list of the kernels' names that it was built with.
"""

import csv
import functools
import json
import logging
import os
import types
from pathlib import Path

from aiter.jit.utils.chip_info import get_cu_num, get_gfx, get_gfx_runtime
from native_kernels import padded_m

AITER_ROOT_DIR = str(Path(__file__).parents[2])
AITER_CSRC_DIR = f"{AITER_ROOT_DIR}/csrc"
STEMS = {
    "AITER_CONFIG_GEMM_BF16": "bf16_tuned_gemm",
    "AITER_CONFIG_GEMM_A8W8": "a8w8_tuned_gemm",
    "AITER_CONFIG_GEMM_A8W8_BPRESHUFFLE": "a8w8_bpreshuffle_tuned_gemm",
    "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE": "a8w8_blockscale_tuned_gemm",
    "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE": "a8w8_blockscale_bpreshuffle_tuned_gemm",
    "AITER_CONFIG_GEMM_A4W4": "a4w4_blockscale_tuned_gemm",
    "AITER_CONFIG_A8W8_BATCHED_GEMM": "a8w8_tuned_batched_gemm",
    "AITER_CONFIG_BF16_BATCHED_GEMM": "bf16_tuned_batched_gemm",
    "AITER_CONFIG_FMOE": "tuned_fmoe",
}
logger = logging.getLogger("aiter")


class AITER_CONFIG:
    @functools.cache  # noqa: B019
    def get_config_file(self, variable):
        return os.environ.get(variable) or f"{AITER_ROOT_DIR}/aiter/configs/{STEMS[variable]}.csv"

    def __getattr__(self, name):
        return self.get_config_file(name.removesuffix("_FILE"))


AITER_CONFIGS = AITER_CONFIG()


def get_asm_dir():
    return f"{AITER_ROOT_DIR}/hsa/{get_gfx()}"


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def find_row(path, m, n, k, gfx=None, **others):
    key = {"gfx": gfx or get_gfx_runtime(), "cu_num": get_cu_num(), "N": n, "K": k, **others}
    shape = f"shape is {'B:%d, ' % others['B'] if 'B' in others else ''}M:{m}, N:{n}, K:{k}"  # noqa: UP031
    for padded in [m] if "B" in others else [m, padded_m(m, n, k, 0), padded_m(m, n, k, 1)]:
        for row in rows_of(path):
            if all(row[name] == str(value) for name, value in (key | {"M": padded}).items()):
                logger.info(f"{shape}, found padded_M: {padded}, N:{n}, K:{k} is tuned in {path}")
                return row
    logger.info(f"{shape}, not found tuned config in {path}, will use default config!")
    return None


def get_module(md_name):
    """Opus's module is built from a list of numbers in the build folder, and not from a table."""
    folder = Path(os.environ.get("AITER_JIT_DIR") or Path(__file__).parent)
    path, listed = folder / f"{md_name}.so", folder / "build/compiled_kids_opus.json"
    if not path.exists():
        path.write_text(
            json.dumps([200, *(json.loads(listed.read_text()) if listed.exists() else [])])
        )
        with Path(AITER_ROOT_DIR, "builds.log").open("a") as log:
            log.write(f"{md_name}\n")
    return types.SimpleNamespace(KIDS=json.loads(path.read_text()))


def kernels_in(module, table):
    """Builds the module from the table if the folder in use lacks it."""
    path = Path(os.environ.get("AITER_JIT_DIR") or Path(__file__).parent) / f"{module}.so"
    if os.environ.get("AITER_REBUILD") or not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(json.dumps([row["kernelName"] for row in rows_of(table)]))
        with Path(AITER_ROOT_DIR, "builds.log").open("a") as log:
            log.write(f"{module}\n")
    return json.loads(path.read_text())
