"""AITER's fused MoE, whose many kernels and layouts only its tuner script knows.

The script's profile gives the trials. The finalists and the baseline are then timed in alternation
by the script's own benchmark of the whole operator, which also checks the result. The operator
makes its own key and may discard a row, so its log must show that it ran what was meant.
"""

import contextlib
import functools
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from rocmtune.core.backends import stack_layers
from rocmtune.core.backends.aiter import installation
from rocmtune.core.backends.aiter.installation import FROM_THE_LOG
from rocmtune.core.backends.aiter.tables import lookup, misses, moe_list, table
from rocmtune.core.backends.aiter.tables.kinds import DEVICE_COLUMNS, MOE_RESULTS, TABLE_KINDS
from rocmtune.core.backends.backend import DiscoveryContext, NothingToLoadError
from rocmtune.core.hardware.host import visible_devices
from rocmtune.core.io.display import first_line
from rocmtune.core.measure.reported_times import ReportedTimesJob
from rocmtune.core.session.records import Discovery, Params, Trial, canonical
from rocmtune.core.workers.jobs import CandidateError, Heartbeat, keep_alive

PROVIDER = "tuner"
SCRIPT = "ck_gemm_moe_2stages_codegen/gemm_moe_tune.py"
FLYDSL_FLAG = "--mxfp4-flydsl"
_KIND = TABLE_KINDS["fmoe"]
_NAMES = ("kernelName1", "kernelName2")
_NUMBERS = ("block_m", "ksplit", "run_1stage", "xbf16", "flat")
_OUTPUT_SHOWN = 1500
_CHOICE = "[fused_moe] using "
_FP4 = "torch.float4_e2m1fn_x2"


def discover(context: DiscoveryContext, backend_name: str) -> Discovery:
    """Returns the layer's row today, and adds the trials of AITER's tuner to the context."""
    cells = moe_list.key_cells(context.target.spec)
    if cells is None:
        raise NothingToLoadError(
            f"AITER's key depends on how the stack pads and fuses the experts; {FROM_THE_LOG}"
        )
    [padded] = lookup.sizes_tried(_KIND, int(cells["token"]), 0)
    with context.keep_alive():
        key = installation.device_cells(_KIND) | cells | {"token": str(padded)}
        found = installation.discovery_of(context, backend_name, _KIND, key)
        if found.is_tuned:
            return found
        _require_a_true_benchmark(key)
        timed = list(map(_trial_of, _profile_of(context, key)))
        timed += _flydsl_pair(context, key, timed)
    trials = {canonical(trial.params): trial for trial in reversed(timed)}
    context.profiled.extend(reversed(trials.values()))
    found.spec, found.note = {"key": json.dumps(key)}, f"AITER's tuner timed {len(trials)} kernels"
    return found


def _require_a_true_benchmark(key: dict[str, str]) -> None:
    """Refuses a key that the benchmark cannot run as a server does, before an hour of tuning."""
    if key["q_dtype_w"] == _FP4 != key["q_dtype_a"] and key["act_type"].endswith("Swiglu"):
        raise NothingToLoadError(
            "a server runs gpt-oss's MXFP4 experts with a bias and with padding, which AITER's "
            "key does not record and its benchmark cannot apply, so a gain there might not be real"
        )
    try:
        operator_time_us(key, {})
    except CandidateError as error:
        raise NothingToLoadError(f"AITER's benchmark cannot time this layer: {error}") from None


def _list_of(key: dict[str, str]) -> str:
    """Returns the key as a list of shapes for the tuner script.

    The script evaluates these cells as Python, and a session or a list can be anybody's, so any
    cell that is not a plain name is refused.
    """
    for name in _KIND.shape:
        if not re.fullmatch(r"\w+(\.\w+)?", key[name]):
            raise CandidateError("error", f"{name} is {key[name]!r}, which is no value of AITER's")
    return table.as_text(_KIND.shape, [key])


def _flydsl_pair(
    context: DiscoveryContext, key: dict[str, str], profile: list[Trial]
) -> list[Trial]:
    """Returns the best of the MXFP4 FlyDSL pairs, which the script tunes only in a mode of its own.

    That mode times a whole layer, and the profile only its two GEMMs. So the pair's time is the
    profile's best, scaled by how the two compare as whole operators.
    """
    is_a4w4 = key["q_dtype_a"] == key["q_dtype_w"] == _FP4 and key["q_type"].endswith("per_1x32")
    if not is_a4w4 or (key["use_g1u1"], key["doweight_stage1"]) != ("1", "0"):
        return []
    try:
        pair = _trial_of(_profile_of(context, key, FLYDSL_FLAG)[0])
        pair_us = operator_time_us(key, pair.params)
    except CandidateError as error:
        cause = first_line(str(error))
        context.warnings.append(f"AITER's MXFP4 FlyDSL kernels are left out: {cause}")
        return []
    # If none of the profile's best runs as an operator, the pair takes their place.
    time_us = profile[0].metrics["time_us"]
    for trial in profile[: context.settings.finalists + 1]:
        with contextlib.suppress(CandidateError):
            time_us = trial.metrics["time_us"] * pair_us / operator_time_us(key, trial.params)
            break
    pair.origin, pair.results = "modelled", {"coarse": {"time_us": time_us}}
    return [pair]


def _profile_of(context: DiscoveryContext, key: dict[str, str], *flags: str) -> list[table.Row]:
    """Runs the tuner script, and returns the rows that it timed, fastest first."""
    env = dict(os.environ)
    if context.environment.kind != "cpu":
        env |= visible_devices([context.timer.device.index], context.environment.kind)
    with tempfile.TemporaryDirectory() as name, _package_log_restored():
        untuned, tuned, profile = (Path(name) / f"{n}.csv" for n in ("in", "out", "profile"))
        untuned.write_text(_list_of(key))
        command = [sys.executable, installation.source_path(SCRIPT), "--mp", "1", *flags]
        command += ["-i", untuned, "-o", tuned, "-o2", profile]
        ran = subprocess.run(
            list(map(str, command)), cwd=name, env=env, capture_output=True, errors="replace"
        )
        # It can fail after writing the profile, as it does where the package is read-only.
        written = tuned if FLYDSL_FLAG in flags else profile  # That mode writes only its winner.
        rows = table.read_table(written, _KIND).rows if written.exists() else []
    if timed := [row for row in rows if row.time_us]:
        return sorted(timed, key=lambda row: row.time_us or 0)
    output = (ran.stdout + ran.stderr).strip()[-_OUTPUT_SHOWN:]
    cause = output.rpartition("\n")[2] or f"status {ran.returncode}"
    raise CandidateError("error", f"AITER's tuner timed no kernel ({cause})\n{output}")


@contextlib.contextmanager
def _package_log_restored() -> Iterator[None]:
    """Restores the file inside the installed package to which the script appends every timing."""
    log = Path(installation.module("jit.core").AITER_ROOT_DIR) / "aiter/configs/profile_fmoe.csv"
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
class OperatorTimer:
    """This timer takes its samples with the tuner script's benchmark of the whole operator."""

    spec: Params

    def time_us(self, params: Params, job: ReportedTimesJob, heartbeat: Heartbeat) -> float:
        from rocmtune.core.measure.runner import timer_for

        heartbeat()
        timer_for(job.settings, job.environment, job.devices[0])
        with keep_alive(heartbeat, job.settings.library_timeout_s):
            stack_layers.use_the_tables_of(job.environment.stack)
            return operator_time_us(json.loads(str(self.spec["key"])), params)


def operator_time_us(key: dict[str, str], params: Params, expected: Params | None = None) -> float:
    """Returns the operator's time with the row of `params`, or without any, with the tables in use.

    Raises CandidateError unless the operator ran the kernels of `expected`, or else of `params`.
    """
    tuner, device = _tuner()
    with tempfile.TemporaryDirectory() as name:
        untuned, tuned = Path(name) / "in.csv", Path(name) / "out.csv"
        untuned.write_text(_list_of(key))
        row = dict.fromkeys(MOE_RESULTS, "0") | key | {n: str(v) for n, v in params.items()}
        tuned.write_text(table.as_text([*key, *MOE_RESULTS], [row]))
        tuner.untunedf = tuner.get_untuned_gemm_list(str(untuned))
        with (
            _reading(tuned if params else None),
            _in_the_servers_gate_mode(key),
            installation.log_lines() as lines,
            device,
        ):
            [result] = tuner.run_config(tuner.parser.parse_args([]))
    choices = [line for line in lines if _CHOICE in line]
    status = str(result["status"])
    if choices or status == "ok":
        _require_the_row(choices, key, expected or params)
    if status != "ok" or not result["e2e_us"] > 0:
        raise CandidateError("wrong" if status.startswith("mismatch") else "error", status)
    return float(result["e2e_us"])


def _require_the_row(choices: list[str], key: dict[str, str], params: Params) -> None:
    if not choices:
        raise CandidateError("error", "the operator did not log which kernels it ran")
    looked_up = misses.moe_fields(choices[-1].rpartition(" for (")[2].rpartition(")")[0])
    if looked_up["q_dtype_a"] != key["q_dtype_a"]:
        raise CandidateError(
            "error",
            f"the operator looked up activations of {looked_up['q_dtype_a']}, not of "
            f"{key['q_dtype_a']}; export the server's variables, such as AITER_BF16_FP8_MOE_BOUND",
        )
    # Later releases log a kernel that does the whole layer without the name of its column.
    if any(repr(params[name]) not in choices[-1] for name in _NAMES if params.get(name)):
        raise CandidateError("error", f"the operator did not run this row: {choices[-1].strip()}")


@contextlib.contextmanager
def _in_the_servers_gate_mode(key: dict[str, str]) -> Iterator[None]:
    """Runs the operator in the gate mode that a server uses for this key.

    The benchmark never passes a gate mode, and the operator reaches some keys in only one.
    """
    activations, is_mx = key["q_dtype_a"], key["q_type"].endswith("per_1x32")
    is_a16w4 = key["q_dtype_w"] == _FP4 != activations and "Situ" not in key["act_type"]
    if not is_mx or not (is_a16w4 or "float8" in activations):
        yield
        return
    operators = installation.module("fused_moe")
    interleaved = functools.partial(operators.fused_moe, gate_mode="interleave")
    with mock.patch.object(operators, "fused_moe", interleaved):
        yield


@functools.cache
def _tuner() -> tuple[Any, Any]:
    """Returns the script's tuner, and the default device that its methods count on."""
    import torch

    script = installation.source_path(SCRIPT)
    sys.path.insert(0, str(script.parent))
    try:
        kind = runpy.run_path(str(script))["FmoeTuner"]
        tuner = kind("fmoeTuner", [*DEVICE_COLUMNS, *_KIND.shape], list(MOE_RESULTS), "")
        # Later revisions make the GPU the default only when they are run as a program.
        has_gpu = torch.cuda.is_available()
        return tuner, torch.device("cuda") if has_gpu else torch.get_default_device()
    finally:
        # Loading it sets that for the whole process, where later targets make tensors on the CPU.
        torch.set_default_device(None)


@contextlib.contextmanager
def _reading(path: Path | None) -> Iterator[None]:
    """Makes AITER read that table, or the usual ones if it is None.

    The script's own way to switch tables would also rebuild every module.
    """
    usual = os.environ.get(_KIND.variable)
    if path:
        os.environ[_KIND.variable] = str(path)
    installation.module("jit.core").AITER_CONFIGS.get_config_file.cache_clear()
    _tuner()[0]._clear_op_caches()
    try:
        yield
    finally:
        os.environ.pop(_KIND.variable, None)
        os.environ.update({} if usual is None else {_KIND.variable: usual})
