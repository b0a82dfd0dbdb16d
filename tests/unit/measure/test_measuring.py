"""The accuracy check, the schedule and the timer, in this process."""

import functools
import itertools
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.sessions import CPU, amd_environment

from rocmtune.core.errors import InputError
from rocmtune.core.hardware import identity
from rocmtune.core.kernels.gemm.torch_providers import CpuGemm, VendorGemm
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.measure import buffers, cpu_waits, schedule, timers
from rocmtune.core.measure.contracts import Kernel, WrongResultError
from rocmtune.core.measure.runner import Candidate, TimingJob
from rocmtune.core.session.settings import Settings

GEMM = Gemm(8, 48, 64, "bf16", bias=True)
trial_ids = itertools.count(1)


@pytest.fixture(autouse=True)
def idle_machine(monkeypatch):
    """These tests count runs, and a disturbed pair would be run again."""
    monkeypatch.setattr(cpu_waits.WaitCounters, "waited_since_us", lambda self, before: 0.0)


def check(gemm, *kernels):
    bench = buffers.BenchmarkBuffers(gemm, torch.device("cpu"), copies=1, seed=0)
    for kernel in kernels:
        workspace = bench.workspace_for(kernel)
        error = bench.check(
            bench.calls(kernel, workspace, 1)[0], workspace, Settings().tolerance_eps
        )
    return error


def vendor(gemm):
    return VendorGemm().bind(gemm, {}, CPU)


def time_together(stage, candidates, environment=CPU, **settings):
    job = TimingJob(
        GEMM, stage, candidates, Settings(warmup_ms=0, **settings), environment, CPU.devices, 9
    )
    return job.run(lambda: None).reports


def recording(log, label=None):
    def run(inputs, out, workspace):
        log.append(label or inputs[1].data_ptr())
        vendor(GEMM).run(inputs, out, workspace)

    return Candidate(next(trial_ids), lambda: Kernel(run))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("shape", [(1, 1, 1, True), (5, 37, 130, True), (16, 64, 512, False)])
def test_there_are_24_cpu_candidates_and_all_are_right(shape, dtype):
    gemm = Gemm(*shape[:3], dtype, shape[3])
    here = replace(identity.inspect("cpu")[0], compute_units=1)
    candidates = list(CpuGemm().space(gemm, here))
    errors = [check(gemm, CpuGemm().bind(gemm, params, here)) for params in candidates]
    assert len(errors) >= 24
    assert max(errors) <= torch.finfo(gemm.output_dtype).eps


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_kernel_that_skips_a_sliver_of_a_long_k_in_one_tile_is_caught(dtype):
    gemm = Gemm(32, 256, 28672, dtype, bias=False)

    def run(inputs, out, workspace):
        x, weight = (tensor.float() for tensor in inputs)
        out.copy_(x @ weight.t())
        out[:16, :16] = x[:16, :-32] @ weight[:16, :-32].t()

    with pytest.raises(WrongResultError, match="of 8192 elements are wrong") as raised:
        check(gemm, Kernel(run))
    assert raised.value.error > 0.03


def test_a_forgotten_bias_is_caught():
    with pytest.raises(WrongResultError, match="above the tolerance"):
        check(GEMM, vendor(replace(GEMM, bias=False)))


def test_an_earlier_answer_does_not_hide_a_missing_write():
    with pytest.raises(WrongResultError, match=r"384 of 384 .* never written"):
        check(GEMM, vendor(GEMM), Kernel(lambda inputs, out, workspace: None))


def test_cold_runs_never_share_an_input_and_warm_ones_do():
    large_cache = replace(CPU, cache_bytes=1 << 20)
    cold, warm = [], []
    (report,) = time_together("coarse", (recording(cold),), large_cache, bundle=6)
    time_together("coarse", (recording(warm),), large_cache, bundle=6, cache="warm")
    assert (len(set(cold[-6:])), len(set(warm))) == (6, 1)
    assert report.conditions == {
        "timer": "wall clock",
        "cache": "cold",
        "bundle": 6,
        "placements": 1,
    }


def test_rotation_on_mi300_goes_past_the_infinity_cache():
    gemm, mi300 = Gemm(1, 4096, 4096, "bf16", bias=False), amd_environment()
    copies = buffers.input_copies(gemm, Settings(), mi300)
    assert 4 * (256 << 20) <= copies * gemm.input_bytes < 5 * (256 << 20)


def test_exact_bundle_and_run_counts_are_honoured():
    log = []
    (report,) = time_together("precise", (recording(log),), bundle=7, runs=33)
    assert (report.bundle, len(report.samples)) == (7, 33)
    assert len(log) == report.executions <= schedule.lifetime_budget(Settings(runs=33), 7)


@pytest.mark.parametrize("budget_samples", [None, 13, 16])
def test_real_runs_over_both_stages_stay_within_the_lifetime_budget(budget_samples):
    log = []
    candidate = recording(log)
    (coarse,) = time_together("coarse", (candidate,), budget_samples=budget_samples)
    finalist = replace(
        candidate, bundle=coarse.bundle, time_us=coarse.metrics["time_us"], spent=coarse.executions
    )
    (precise,) = time_together("precise", (finalist,), budget_samples=budget_samples)
    assert len(log) == coarse.executions + precise.executions
    assert len(log) <= 1 + (budget_samples or 20) * coarse.bundle
    assert len(precise.samples) > len(coarse.samples)


@given(st.floats(0.5, 1e7), st.integers(1, 30), st.integers(1, 8), st.none() | st.integers(1, 99))
def test_no_valid_settings_overspend_the_budget(time_us, fewest, coarse_most, runs):
    counts = {"coarse_min_samples": 1, "coarse_max_samples": coarse_most}
    settings = Settings(precise_min_samples=fewest, precise_max_samples=30, runs=runs, **counts)
    bundle = schedule.bundle_for(settings, time_us)
    spent = 4  # the check, two estimates, and a first call in a replaced worker
    for stage in ("coarse", "precise"):
        spent += schedule.plan(settings, stage, bundle, time_us, spent).executions
    assert spent <= schedule.lifetime_budget(settings, bundle)


def test_fast_candidates_get_larger_bundles_and_slow_ones_fewer_samples():
    settings = Settings()
    assert [schedule.bundle_for(settings, us) for us in (1, 10, 400, 1e5)] == [128, 50, 2, 1]
    assert schedule.plan(settings, "precise", 50, 10, spent=203).samples == 14
    assert schedule.plan(settings, "precise", 1, 1e5, spent=4) == schedule.Schedule(1, 0, 5)


def test_a_confirmation_alternates_with_one_bundle_size():
    log = []
    pair = replace(recording(log, "a"), time_us=5000.0), replace(recording(log, "b"), time_us=900.0)
    first, second = time_together("confirm", pair)
    rounds = [tuple(log[i : i + 2]) for i in range(len(log) - 80, len(log), 2)]
    assert set(rounds) == {("a", "b"), ("b", "a")}
    assert (first.bundle, len(first.samples)) == (second.bundle, len(second.samples)) == (1, 40)


def test_each_placement_of_a_confirmation_has_its_own_inputs_output_and_workspace():
    places = set()

    def run(inputs, out, workspace):
        places.add(tuple(tensor.data_ptr() for tensor in (*inputs, out, workspace)))
        vendor(GEMM).run(inputs, out, workspace)

    candidate = Candidate(next(trial_ids), lambda: Kernel(run, workspace_floats=8), time_us=900.0)
    (report,) = time_together("confirm", (candidate,), placements=5)
    assert report.placements == 5
    assert [len(set(addresses)) for addresses in zip(*places, strict=True)] == [5] * 5


def test_the_warm_up_goes_by_time():
    assert schedule.warmups_for(5.0) > schedule.warmups_for(50_000.0)
    log = []
    pair = (
        replace(recording(log, "a"), time_us=1000.0),
        replace(recording(log, "b"), time_us=1000.0),
    )
    runs = []
    for warmup_ms in (0, 100):
        settings = Settings(warmup_ms=warmup_ms, placements=1)
        TimingJob(GEMM, "confirm", pair, settings, CPU, CPU.devices, 9).run(lambda: None)
        runs.append(log.count("a"))
        log.clear()
    assert runs[1] - runs[0] >= 45


@pytest.mark.parametrize("reading", [0.0, -3.0, math.nan, math.inf])
def test_a_broken_timer_fails_the_trial(monkeypatch, reading):
    monkeypatch.setattr(timers.WallClockTimer, "_elapsed_us", lambda self, call: reading)
    (report,) = time_together("coarse", (Candidate(0, functools.partial(vendor, GEMM)),))
    assert "the timer gave" in report.failure.text
    assert not report.samples


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"finalist": 3}, "did you mean finalists"),
        ({"bundle": "0"}, "bundle=0: input should be greater than or equal to 1"),
        ({"runs": "2.5"}, "runs=2.5: input should be a valid integer"),
        ({"margin": "nan"}, "margin=nan"),
        ({"device": "gpu"}, "should be auto, cpu, or GPU numbers"),
        ({"precise_min_samples": 30}, "precise_min_samples is above precise_max_samples"),
        ({"runs": 50, "budget_samples": 20}, "cannot hold .* which need 58"),
    ],
)
def test_constants_are_validated(overrides, message):
    with pytest.raises(InputError, match=message):
        Settings().overridden(overrides)
