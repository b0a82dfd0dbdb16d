"""Carries out a timing job inside a worker: check, estimate, then interleaved samples."""

import contextlib
import functools
import importlib
import os
import random
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from rocmtune.core.measure import buffers, sampling, schedule
from rocmtune.core.measure.accuracy import WrongResultError
from rocmtune.core.measure.buffers import BenchmarkBuffers
from rocmtune.core.measure.contracts import OCCUPIED_GPU, CandidateError, Failure, Workload
from rocmtune.core.measure.jobs import Candidate, Heartbeat, JobResult, Report, TimingJob
from rocmtune.core.measure.stopwatch import Stopwatch
from rocmtune.core.measure.timers import Call, Timer, shared_timer
from rocmtune.core.session.records import Device, Environment
from rocmtune.core.session.settings import BUILT_IN_STACK, Settings
from rocmtune.core.workers import long_calls
from rocmtune.core.workers.process import describe_exception

_WORKBENCHES_KEPT = 8
_GIB = 1 << 30

_workbenches: OrderedDict[tuple[Workload, int], BenchmarkBuffers] = OrderedDict()
_trials_run_here: set[int] = set()


def run(job: TimingJob, heartbeat: Heartbeat) -> JobResult:
    """Raises for what is the shape's fault, and reports what is a candidate's."""
    phases = Stopwatch()
    with phases.spent("making inputs"):
        timer = timer_for(job.settings, job.environment, job.devices[0])
        if job.warm_up:
            with long_calls.keep_alive(heartbeat, job.settings.library_timeout_s):
                job.warm_up()
        try:
            bench = _workbench_for(job, timer)
        except Exception as error:
            if not _is_out_of_memory(error):
                raise
            raise CandidateError("memory", _failure_of(error, timer).text) from None
    result = _Heat(job, timer, bench, heartbeat, phases).run()
    out_of_memory = any(r.failure and r.failure.kind == "memory" for r in result.reports)
    if out_of_memory and len(_workbenches) > 1:
        # What we kept of other shapes must not be the reason that a candidate fails.
        _workbenches.clear()
        return run(job, heartbeat)
    return result


def timer_for(settings: Settings, environment: Environment, device: Device) -> Timer:
    """Also makes the device current."""
    if environment.stack != BUILT_IN_STACK:
        # They would keep TunableOp on for baselines too, and have it write to the user's file.
        for variable in [name for name in os.environ if name.startswith("PYTORCH_TUNABLEOP_")]:
            os.unsetenv(variable)
    if "triton" in environment.toolchain and environment.stack == BUILT_IN_STACK:
        _ready_triton()
    name = "cpu" if environment.kind == "cpu" else f"cuda:{device.index}"
    return shared_timer(name, buffers.rotation_bytes(settings, environment))


@functools.cache
def _ready_triton() -> None:
    """Its first use hashes its library and runs a C compiler, which the baselines can hide."""

    def work() -> None:
        with contextlib.suppress(Exception):  # A real fault shows again in the first candidate.
            importlib.import_module("triton.runtime").driver.active  # noqa: B018
            importlib.import_module("rocmtune.core.measure.triton_ready")

    threading.Thread(target=work, daemon=True).start()


def _workbench_for(job: TimingJob, timer: Timer) -> BenchmarkBuffers:
    copies = buffers.input_copies(job.workload, job.settings, job.environment)
    key = job.workload, copies
    if key not in _workbenches:
        needed = buffers.bytes_needed(job.workload, copies)
        while _workbenches and (
            len(_workbenches) >= _WORKBENCHES_KEPT or 2 * needed > timer.free_bytes()
        ):
            _workbenches.popitem(last=False)
        free = timer.free_bytes()
        if needed > free:
            would_fit = needed <= free + timer.foreign_bytes()
            raise CandidateError(
                "memory",
                f"out of memory: this shape needs {needed / _GIB:,.1f} GiB for its inputs, output "
                f"and reference, and {free / _GIB:,.1f} GiB are free"
                + (_occupation(timer) if would_fit else ""),
            )
        _workbenches[key] = BenchmarkBuffers(job.workload, timer.device, copies, job.settings.seed)
    _workbenches.move_to_end(key)
    return _workbenches[key]


class _DeviceLostError(Exception):
    pass


@dataclass
class _Runner:
    report: Report
    plan: schedule.Schedule
    replays: list[Call]
    """One for each placement of the tensors."""


class _Heat:
    def __init__(
        self,
        job: TimingJob,
        timer: Timer,
        bench: BenchmarkBuffers,
        heartbeat: Heartbeat,
        phases: Stopwatch,
    ) -> None:
        self._phases = phases
        self._bench = bench
        self._job = job
        self._settings = job.settings
        self._timer = timer
        self._heartbeat = heartbeat
        self._reports = [Report(entrant.trial_id) for entrant in job.entrants]
        self._elsewhere: list[BenchmarkBuffers] = []
        if job.stage == "confirm":
            pairs = self._plan_confirmation(time_us=job.settings.sample_us).samples
            usual = 1 if job.environment.kind == "cpu" else schedule.placements_for(pairs)
            with phases.spent("making inputs"):
                more = (job.settings.placements or usual) - 1
                self._elsewhere = bench.elsewhere(more, timer.free_bytes())

    def run(self) -> JobResult:
        try:
            runners = []
            for entrant, report in zip(self._job.entrants, self._reports, strict=True):
                with self._blaming(report):
                    runners.append(self._prepare(entrant, report))
            with self._phases.spent("confirming" if self._job.stage == "confirm" else "timing"):
                wall_s_per_sample = self._sample(runners)
        except _DeviceLostError:
            # The others' timings are cut short, so they are left to be taken again.
            return JobResult([r for r in self._reports if r.failure], device_is_lost=True)
        return JobResult(self._reports, wall_s_per_sample, phases_s=self._phases.seconds)

    def _prepare(self, entrant: Candidate, report: Report) -> _Runner:
        bench = self._bench
        with self._phases.spent("loading kernels"):
            kernel = entrant.bind()
        workspace = bench.workspace_for(kernel)
        report.metrics["workspace_bytes"] = float(workspace.nbytes)

        @self._phases.spent("checking")
        def check(call: Call) -> float:
            if kernel.checked_form:
                return bench.check_alone(kernel.checked_form, self._settings.tolerance_eps)
            return bench.check(call, workspace, self._settings.tolerance_eps, self._heartbeat)

        time_us = entrant.time_us
        if time_us is None:
            (call,) = bench.calls(kernel, workspace, 1)
            report.error = check(call)
            with self._phases.spent("timing"):
                estimates_us = self._estimate(call)
            time_us = min(estimates_us)
            report.executions = 1 + len(estimates_us)
        elif entrant.trial_id not in _trials_run_here:
            # A library's first call in a process allocates and loads code, which a capture forbids.
            bench.calls(kernel, workspace, 1)[0]()
            report.executions = 1
        _trials_run_here.add(entrant.trial_id)

        plan = self._plan(entrant, time_us, entrant.spent + report.executions)
        with self._phases.spent("capturing graphs"):
            replay = self._timer.bundled(bench.calls(kernel, workspace, plan.bundle))
        if self._job.stage == "confirm":
            # Catches what only shows when runs follow each other, or under a graph.
            report.error = check(replay)
        with self._phases.spent("capturing graphs"):
            others = (
                other.calls(kernel, other.workspace_for(kernel), plan.bundle)
                for other in self._elsewhere
            )
            replays = [replay, *map(self._timer.bundled, others)]
        if self._elsewhere:
            plan = replace(plan, warmups=max(plan.warmups, len(replays)))
        report.bundle, report.placements = plan.bundle, len(replays)
        report.executions += plan.executions
        report.conditions = {
            "timer": self._timer.name,
            "cache": self._settings.cache,
            "bundle": plan.bundle,
            "placements": len(replays),
        }
        return _Runner(report, plan, replays)

    def _estimate(self, call: Call) -> list[float]:
        """Through a graph, warmed up: the host's share of a plain launch would make the bundle too
        small, and the timer's own few microseconds would then count against this candidate."""
        self._heartbeat()
        self._timer.wake(self._settings.warmup_ms)
        replay = self._timer.bundled([call])
        first_us = schedule.checked(self._timer.sample_us(replay))
        if not schedule.warmups_for(first_us):
            return [first_us]
        return [first_us, schedule.checked(self._timer.sample_us(replay))]

    def _plan(self, entrant: Candidate, time_us: float, spent: int) -> schedule.Schedule:
        job = self._job
        if job.stage == "confirm":
            return self._plan_confirmation(time_us)
        bundle = entrant.bundle or schedule.bundle_for(job.settings, time_us)
        return schedule.plan(job.settings, job.stage, bundle, time_us, spent)

    def _plan_confirmation(self, time_us: float) -> schedule.Schedule:
        """`time_us` stands in for the time of an entrant that has none yet."""
        job = self._job
        times_us = [entrant.time_us or time_us for entrant in job.entrants]
        return schedule.plan_confirmation(job.settings, times_us, job.fewest_pairs, job.repeat)

    def _sample(self, runners: list[_Runner]) -> float | None:
        """Takes every entrant's samples, and returns the wall time that one sample cost."""
        if not runners:
            return None
        self._timer.wake(self._settings.warmup_ms)
        started_at, taken = time.monotonic(), 0

        def take(runner: _Runner, turn: int) -> sampling.Sample | None:
            nonlocal taken
            with self._blaming(runner.report):
                replay = runner.replays[turn % len(runner.replays)]
                elapsed_us = schedule.checked(self._timer.sample_us(replay))
                taken += 1
            if runner.report.failure:
                return None
            bundle = runner.plan.bundle
            return sampling.Sample(elapsed_us / bundle, self._timer.waited_us / bundle)

        series = [
            sampling.Series(r.report, r.plan.warmups, r.plan.samples, functools.partial(take, r))
            for r in runners
        ]
        order = random.Random(f"{self._settings.seed} {self._reports[0].trial_id}")
        sampling.take_in_turns(self._job.stage, series, order)
        return (time.monotonic() - started_at) / taken if taken else None

    @contextlib.contextmanager
    def _blaming(self, report: Report) -> Iterator[None]:
        self._heartbeat()
        try:
            yield
            self._timer.synchronize()
        except Exception as error:
            report.failure = _failure_of(error, self._timer)
            if isinstance(error, WrongResultError):
                report.error = error.error
            try:
                self._timer.sample_us(lambda: None)
            except Exception:
                report.failure = Failure("crash", report.failure.text)
                raise _DeviceLostError from error


def _failure_of(error: Exception, timer: Timer) -> Failure:
    if isinstance(error, CandidateError):
        return error.failure
    if _is_out_of_memory(error):
        return Failure("memory", f"out of memory{_occupation(timer)}: {error}")
    return Failure("error", describe_exception(error))


def _is_out_of_memory(error: Exception) -> bool:
    """Libraries that allocate for themselves raise a plain RuntimeError."""
    signs = ("allocate memory", "error: out of memory", "_ALLOC_FAILED")
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or any(sign in str(error) for sign in signs)


def _occupation(timer: Timer) -> str:
    """A remark on the memory that other processes hold, or nothing if they hold little."""
    with contextlib.suppress(RuntimeError):  # The device may be lost.
        if foreign := timer.foreign_bytes():
            return f" ({OCCUPIED_GPU}: other processes hold {foreign / _GIB:,.1f} GiB)"
    return ""
