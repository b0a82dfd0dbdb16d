"""The Opus kernels of the bf16 and a8w8_blockscale_bpreshuffle tables.

AITER's module holds only the kernels that its own tables name, and its tuners rebuild that module
inside the installed package. Here candidates run from a module with every kernel, built elsewhere.
"""

import contextlib
import fcntl
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from rocmtune.core.backends.aiter import installation
from rocmtune.core.backends.aiter.tables import prepare_script
from rocmtune.core.backends.aiter.tables.prepare_script import OPUS_MODULE
from rocmtune.core.backends.aiter.tables.table_activation import JIT_VARIABLE
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.session import places
from rocmtune.core.session.records import Params

LIBTYPE = "opus"
ARCHITECTURES = {"bf16": ("gfx942", "gfx950"), "a8w8_blockscale_bpreshuffle": ("gfx942",)}
"""By table, these are the architectures that have Opus kernels for it."""
_FOLDER = "opus_gemm"
_BUILD = "import sys, opus_gemm_tune; opus_gemm_tune._ensure_kids_compiled(sys.argv[1:])"
# Every kernel's tiles divide this size, so AITER lists them all for it.
_ALIGNED = 4096


def offers(gemm: StackGemm, cu_count: int) -> list[Params]:
    """Returns the kernels that AITER's tuners would time, after building them if need be."""
    if installation.gfx_of_the_gpu() not in ARCHITECTURES.get(gemm.table, ()):
        return []
    found = list(_of_bf16(gemm, cu_count) if gemm.table == "bf16" else _of_fp8(gemm))
    if found:
        _full_module()
    return found


def _source(name: str) -> Any:
    if (folder := str(installation.source_path(_FOLDER))) not in sys.path:
        sys.path.append(folder)
    return importlib.import_module(name)


def _of_bf16(gemm: StackGemm, cu_count: int) -> Iterator[Params]:
    if gemm.shape.dtype != "bf16" or gemm.is_preshuffled:
        return
    # Without this module, AITER would run torch for such a row.
    installation.module("ops.opus.gemm_op_a16w16")
    tuner, lists = _source("opus_gemm_tune"), _source("opus_gemm_common")
    m, n, k, bias = gemm.shape.m, gemm.shape.n, gemm.shape.k, gemm.shape.bias
    for number in sorted(tuner.candidate_kids_for_shape(m, n, k, bias, cu_count)):
        kernel = lists.kernels_list[number]
        if tuner.kid_rejects_shape(kernel, m, n, k) or tuner.kid_rejects_bias(kernel, bias):
            continue
        can_split = number in lists.SPLITK_KIDS
        for split in tuner.candidate_splitK(m, n, k, 1, cu_count, kernel) if can_split else [0]:
            yield {"solidx": number, "splitK": split, "kernelName": kernel.name}


def _of_fp8(gemm: StackGemm) -> Iterator[Params]:
    m, n, k = gemm.shape.m, gemm.shape.n, gemm.shape.k
    for number, kernel in _source("opus_gemm_common").gfx942_a8w8_kernels_list.items():
        if n % kernel.B_N == k % kernel.B_K == 0 and (kernel.has_oob or m % kernel.B_M == 0):
            yield {"kernelId": number, "splitK": 0, "kernelName": kernel.name}


@contextlib.contextmanager
def with_every_kernel() -> Iterator[None]:
    """Makes AITER's calls of Opus in the block go to the module that has every kernel."""
    core, full = installation.module("jit.core"), _full_module()
    usual = core.get_module
    with mock.patch.object(core, "get_module", lambda n: full if n == OPUS_MODULE else usual(n)):
        yield


def _full_module() -> Any:
    if isinstance(found := _module_or_why_not(), str):
        raise RuntimeError(found)
    return found


@functools.cache
def _module_or_why_not() -> Any:
    """Returns the module, or else a reason, so that a failed build is tried only once."""
    stamp = prepare_script.stamp_of_aiter(
        installation.source_path(f"{_FOLDER}/opus_gemm_common.py")
    )
    folder = places.data_folder() / "aiter-opus" / f"{installation.gfx_of_the_gpu()}-{stamp[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            if cause := _failure_to_build(folder):
                return f"AITER could not build them in {folder}: {cause}"
            (folder / "built").touch()
    # Under a name of its own, it loads beside the installed module, which the baseline runs.
    spec = importlib.machinery.PathFinder.find_spec(f"every_kernel.{OPUS_MODULE}", [str(folder)])
    if spec is None or spec.loader is None:
        return f"{folder} has no {OPUS_MODULE}; remove that folder"
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _failure_to_build(folder: Path) -> str | None:
    # A build that was killed leaves its locks, and a list that says its kernels are there.
    shutil.rmtree(folder / "build", ignore_errors=True)
    (folder / f"{OPUS_MODULE}.stamp").touch()
    prepare_script.link_the_prebuilt_modules(folder, os.environ.get(JIT_VARIABLE, ""))
    cu_count = installation.module("jit.utils.chip_info").get_cu_num()
    numbers = {
        *_source("opus_gemm_tune").candidate_kids_for_shape(
            _ALIGNED, _ALIGNED, _ALIGNED, False, cu_count
        ),
        *_source("opus_gemm_common").gfx942_a8w8_kernels_list,
    }
    ran = subprocess.run(
        [sys.executable, "-c", _BUILD, *map(str, sorted(numbers))],
        cwd=installation.source_path(_FOLDER),
        env=os.environ | {JIT_VARIABLE: str(folder)},
        capture_output=True,
        errors="replace",
    )
    (folder / "build.log").write_text(ran.stdout + ran.stderr)
    cause = ran.stderr.strip().rpartition("\n")[2] or f"status {ran.returncode}"
    return cause if ran.returncode else None
