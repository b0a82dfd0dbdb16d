"""AITER's fused MoE, whose many kernels and layouts only its tuner script knows.

The script's profile gives the trials. The finalists and the baseline are then timed in alternation
by the script's own benchmark of the whole operator, which also checks the result.
"""

import contextlib
import functools
import json
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocmtune.core.formats.aiter import lookup, moe_list, table
from rocmtune.core.formats.aiter.families import DEVICE_COLUMNS, FAMILIES, MOE_RESULTS
from rocmtune.core.hardware.visibility import visible_devices
from rocmtune.core.kernels.stacks.aiter import installed
from rocmtune.core.kernels.stacks.gemm_routes import FROM_THE_LOG
from rocmtune.core.kernels.stacks.inquiry import Inquiry, NothingToLoadError
from rocmtune.core.measure.contracts import CandidateError
from rocmtune.core.measure.jobs import Heartbeat
from rocmtune.core.measure.patience import patiently
from rocmtune.core.measure.reported_times import ReportedTimesJob
from rocmtune.core.session.records import Discovery, Params, Trial, canonical

CONSUMER = "aiter_moe"
PROVIDER = "tuner"
SCRIPT = "ck_gemm_moe_2stages_codegen/gemm_moe_tune.py"
_FAMILY = FAMILIES["fmoe"]
_NAMES = ("kernelName1", "kernelName2")
_NUMBERS = ("block_m", "ksplit", "run_1stage", "xbf16", "flat")
_OUTPUT_SHOWN = 1500


def discover(inquiry: Inquiry) -> Discovery:
    cells = moe_list.key_cells(inquiry.target.spec)
    if cells is None:
        raise NothingToLoadError(
            f"AITER's key depends on how the stack pads and fuses the experts; {FROM_THE_LOG}"
        )
    [padded] = lookup.sizes_tried(_FAMILY, int(cells["token"]), 0)
    with inquiry.patiently():
        key = installed.device_cells() | cells | {"token": str(padded)}
        found = installed.discovery_of(inquiry, CONSUMER, _FAMILY, key)
        if found.is_tuned:
            return found
        rows = _profile_of(inquiry, key)
    trials = {canonical(trial.params): trial for trial in map(_trial_of, reversed(rows))}
    inquiry.profiled.extend(reversed(trials.values()))
    found.spec, found.note = {"key": json.dumps(key)}, f"AITER's tuner timed {len(trials)} kernels"
    return found


def _profile_of(inquiry: Inquiry, key: dict[str, str]) -> list[table.Row]:
    """The rows that ran, fastest first."""
    env = dict(os.environ)
    if inquiry.environment.kind != "cpu":
        env |= visible_devices([inquiry.timer.device.index], inquiry.environment.kind)
    with tempfile.TemporaryDirectory() as name, _package_log_restored():
        untuned, tuned, profile = (Path(name) / f"{n}.csv" for n in ("in", "out", "profile"))
        untuned.write_text(table.as_text(_FAMILY.shape, [key]))
        command = [sys.executable, installed.source_path(SCRIPT), "--mp", "1"]
        command += ["-i", untuned, "-o", tuned, "-o2", profile]
        ran = subprocess.run(
            list(map(str, command)), cwd=name, env=env, capture_output=True, errors="replace"
        )
        # It can fail after writing the profile, as it does where the package is read-only.
        rows = table.read_table(profile, _FAMILY).rows if profile.exists() else []
    if timed := [row for row in rows if row.time_us]:
        return sorted(timed, key=lambda row: row.time_us or 0)
    output = (ran.stdout + ran.stderr).strip()[-_OUTPUT_SHOWN:]
    cause = output.rpartition("\n")[2] or f"status {ran.returncode}"
    raise CandidateError("error", f"AITER's tuner timed no kernel ({cause})\n{output}")


@contextlib.contextmanager
def _package_log_restored() -> Iterator[None]:
    """The script also appends every timing to a file inside the installed package."""
    log = Path(installed.module("jit.core").AITER_ROOT_DIR) / "aiter/configs/profile_fmoe.csv"
    before = log.read_bytes() if log.exists() else None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if before is None:
                log.unlink()
            else:
                log.write_bytes(before)


def _trial_of(row: table.Row) -> Trial:
    params: Params = {name: int(row.cells.get(name) or 0) for name in _NUMBERS}
    params |= {name: row.cells.get(name, "") for name in _NAMES}
    return Trial(
        target_id=0,
        provider=PROVIDER,
        params=params,
        state="complete",
        origin="imported",
        results={"coarse": {"time_us": row.time_us or 0}},
    )


@dataclass(frozen=True)
class OperatorStopwatch:
    spec: Params

    def time_us(self, params: Params, job: ReportedTimesJob, heartbeat: Heartbeat) -> float:
        from rocmtune.core.measure.runner import timer_for

        heartbeat()
        timer_for(job.settings, job.environment, job.devices[0])
        with patiently(heartbeat, job.settings.library_timeout_s):
            return operator_time_us(json.loads(str(self.spec["key"])), params)


def operator_time_us(key: dict[str, str], params: Params) -> float:
    """With the row that `params` make; if they are empty, with the tables in use."""
    tuner = _tuner()
    with tempfile.TemporaryDirectory() as name:
        untuned, tuned = Path(name) / "in.csv", Path(name) / "out.csv"
        untuned.write_text(table.as_text(_FAMILY.shape, [key]))
        row = dict.fromkeys(MOE_RESULTS, "0") | key | {n: str(v) for n, v in params.items()}
        tuned.write_text(table.as_text([*key, *MOE_RESULTS], [row]))
        tuner.untunedf = tuner.get_untuned_gemm_list(str(untuned))
        with _reading(tuned if params else None):
            [result] = tuner.run_config(tuner.parser.parse_args([]))
    if (status := str(result["status"])) != "ok" or not result["e2e_us"] > 0:
        raise CandidateError("wrong" if status.startswith("mismatch") else "error", status)
    return float(result["e2e_us"])


@functools.cache
def _tuner() -> Any:
    script = installed.source_path(SCRIPT)
    sys.path.insert(0, str(script.parent))
    kind = runpy.run_path(str(script))["FmoeTuner"]
    return kind("fmoeTuner", [*DEVICE_COLUMNS, *_FAMILY.shape], list(MOE_RESULTS), "")


@contextlib.contextmanager
def _reading(path: Path | None) -> Iterator[None]:
    """The script's own switch of tables would also rebuild every module."""
    usual = os.environ.get(_FAMILY.variable)
    if path:
        os.environ[_FAMILY.variable] = str(path)
    installed.module("jit.core").AITER_CONFIGS.get_config_file.cache_clear()
    _tuner()._clear_op_caches()
    try:
        yield
    finally:
        os.environ.pop(_FAMILY.variable, None)
        os.environ.update({} if usual is None else {_FAMILY.variable: usual})
