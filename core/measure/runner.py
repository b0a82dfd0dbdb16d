"""The timing job checks some candidates, estimates their times, and samples them in turn.

The engine builds these jobs, so torch and the modules that need it are imported only in a worker.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import random
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rocmtune.core.measure import sampling, schedule, triton_launches
from rocmtune.core.measure.contracts import OCCUPIED_GPU, Kernel, Workload, WrongResultError
from rocmtune.core.measure.results import JobResult, Report, Stopwatch
from rocmtune.core.session.records import Device, Environment, Stage
from rocmtune.core.session.settings import BUILT_IN_STACK, Settings
from rocmtune.core.workers.jobs import Binary, CandidateError, Failure, Heartbeat, keep_alive
from rocmtune.core.workers.process import describe_exception

if TYPE_CHECKING:
    from rocmtune.core.measure.buffers import BenchmarkBuffers
    from rocmtune.core.measure.timers import Call, Timer

_SHAPES_KEPT = 8
_GIB = 1 << 30

_kept_buffers: OrderedDict[tuple[Workload, int], BenchmarkBuffers] = OrderedDict()
_trials_run_here: set[int] = set()


@dataclass(frozen=True)
class Candidate:
    """A candidate is one trial in a timing job, with what earlier jobs found out about it."""

    trial_id: int
    bind: Callable[[], Kernel]
    bundle: int | None = None
    time_us: float | None = None
    """This is its time so far, or None if it has yet to be checked."""
    spent: int = 0
    """This is how many times it has run, which counts against its budget."""
    may_be_uncompiled: bool = False
    """If true, any Triton kernel that it needs is reported, and not compiled in the worker."""


@dataclass(frozen=True)
class TimingJob:
    """This job times its candidates in alternation, on one device."""

    workload: Workload
    stage: Stage
    candidates: tuple[Candidate, ...]
    settings: Settings
    environment: Environment
    devices: tuple[Device, ...]
    fewest_pairs: int = 0
    repeat: int = 0
    warm_up: Callable[[], object] | None = None
    """This imports or compiles what may take a new worker longer than a candidate is allowed."""

    def run(self, heartbeat: Heartbeat) -> JobResult:
        return _run(self, heartbeat)


def _run(job: TimingJob, heartbeat: Heartbeat) -> JobResult:
    """Runs the job. A fault of the shape's is raised, and a candidate's goes into its report."""
    stopwatch = Stopwatch()
    with stopwatch.spent("making inputs"):
        timer = timer_for(job.settings, job.environment, job.devices[0])
        if job.warm_up:
            with keep_alive(heartbeat, job.settings.library_timeout_s):
                job.warm_up()
        try:
            buffers = _buffers_for(job, timer)
        except Exception as error:
            if not _is_out_of_memory(error):
                raise
            raise CandidateError("memory", _failure_of(error, timer).text) from None
    result = _Timing(job, timer, buffers, heartbeat, stopwatch).run()
    out_of_memory = any(r.failure and r.failure.kind == "memory" for r in result.reports)
    if out_of_memory and len(_kept_buffers) > 1:
        # What we kept of other shapes must not be the reason that a candidate fails.
        _kept_buffers.clear()
        return _run(job, heartbeat)
    return result


def timer_for(settings: Settings, environment: Environment, device: Device) -> Timer:
    """Returns this process's timer for the device, and makes the device current."""
    from rocmtune.core.measure import buffers
    from rocmtune.core.measure.timers import shared_timer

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
    """Starts Triton's first use in a thread, while the baselines are timed.

    That use is slow, as it hashes Triton's library and runs a C compiler.
    """

    def work() -> None:
        with contextlib.suppress(Exception):  # A real fault shows again in the first candidate.
            importlib.import_module("triton.runtime").driver.active  # noqa: B018
            importlib.import_module("rocmtune.core.measure.triton_ready")

    threading.Thread(target=work, daemon=True).start()


def _buffers_for(job: TimingJob, timer: Timer) -> BenchmarkBuffers:
    from rocmtune.core.measure import buffers

    copies = buffers.input_copies(job.workload, job.settings, job.environment)
    key = job.workload, copies
    if key not in _kept_buffers:
        needed = buffers.bytes_needed(job.workload, copies)
        while _kept_buffers and (
            len(_kept_buffers) >= _SHAPES_KEPT or 2 * needed > timer.free_bytes()
        ):
            _kept_buffers.popitem(last=False)
        free = timer.free_bytes()
        if needed > free:
            would_fit = needed <= free + timer.foreign_bytes()
            raise CandidateError(
                "memory",
                f"out of memory: this shape needs {needed / _GIB:,.1f} GiB for its inputs, output "
                f"and reference, and {free / _GIB:,.1f} GiB are free"
                + (_occupation(timer) if would_fit else ""),
            )
        _kept_buffers[key] = buffers.BenchmarkBuffers(
            job.workload, timer.device, copies, job.settings.seed
        )
    _kept_buffers.move_to_end(key)
    return _kept_buffers[key]


class _DeviceLostError(Exception):
    """A candidate has left the device unusable for this process."""

    pass


@dataclass
class _Prepared:
    """A prepared candidate has been checked, and is ready to be sampled."""

    report: Report
    plan: schedule.Schedule
    replays: list[Call]
    """There is one replay for each placement of the tensors."""


class _Timing:
    """A timing is one run of a `TimingJob`."""

    def __init__(
        self,
        job: TimingJob,
        timer: Timer,
        buffers: BenchmarkBuffers,
        heartbeat: Heartbeat,
        stopwatch: Stopwatch,
    ) -> None:
        self._stopwatch = stopwatch
        self._buffers = buffers
        self._job = job
        self._settings = job.settings
        self._timer = timer
        self._heartbeat = heartbeat
        self._reports = [Report(candidate.trial_id) for candidate in job.candidates]
        self._elsewhere: list[BenchmarkBuffers] = []
        if job.stage == "confirm":
            pairs = self._plan_confirmation(time_us=job.settings.sample_us).samples
            usual = 1 if job.environment.kind == "cpu" else schedule.placements_for(pairs)
            with stopwatch.spent("making inputs"):
                more = (job.settings.placements or usual) - 1
                self._elsewhere = buffers.elsewhere(more, timer.free_bytes())

    def run(self) -> JobResult:
        try:
            prepared = []
            for candidate, report in zip(self._job.candidates, self._reports, strict=True):
                with self._blaming(report):
                    if candidate.may_be_uncompiled:
                        report.uncompiled = self._uncompiled_kernels_of(candidate)
                    if not report.uncompiled:
                        prepared.append(self._prepare(candidate, report))
            with self._stopwatch.spent("confirming" if self._job.stage == "confirm" else "timing"):
                wall_s_per_sample = self._sample(prepared)
        except _DeviceLostError:
            # The others' timings are cut short, so they are left to be taken again.
            return JobResult([r for r in self._reports if r.failure], device_is_lost=True)
        return JobResult(self._reports, wall_s_per_sample, phases_s=self._stopwatch.seconds)

    def _uncompiled_kernels_of(self, candidate: Candidate) -> list[Binary]:
        with self._stopwatch.spent("loading kernels"):
            kernel = candidate.bind()
            (call,) = self._buffers.calls(kernel, self._buffers.workspace_for(kernel), 1)
            with triton_launches.noting_launches() as noted:
                try:
                    call()
                except Exception:
                    if not noted:  # Otherwise a launch that was skipped may be the cause.
                        raise
        return list(noted)

    def _prepare(self, candidate: Candidate, report: Report) -> _Prepared:
        buffers = self._buffers
        with self._stopwatch.spent("loading kernels"):
            kernel = candidate.bind()
        workspace = buffers.workspace_for(kernel)
        report.metrics["workspace_bytes"] = float(workspace.nbytes)

        @self._stopwatch.spent("checking")
        def check(call: Call) -> float:
            if kernel.checked_form:
                return buffers.check_alone(kernel.checked_form, self._settings.tolerance_eps)
            return buffers.check(call, workspace, self._settings.tolerance_eps, self._heartbeat)

        time_us = candidate.time_us
        if time_us is None:
            (call,) = buffers.calls(kernel, workspace, 1)
            report.error = check(call)
            with self._stopwatch.spent("timing"):
                estimates_us = self._estimate(call)
            time_us = min(estimates_us)
            report.executions = 1 + len(estimates_us)
        elif candidate.trial_id not in _trials_run_here:
            # A library's first call in a process allocates and loads code, which a capture forbids.
            buffers.calls(kernel, workspace, 1)[0]()
            report.executions = 1
        _trials_run_here.add(candidate.trial_id)

        plan = self._plan(candidate, time_us, candidate.spent + report.executions)
        with self._stopwatch.spent("capturing graphs"):
            replay = self._timer.bundled(buffers.calls(kernel, workspace, plan.bundle))
        if self._job.stage == "confirm":
            # Catches what only shows when runs follow each other, or under a graph.
            report.error = check(replay)
        with self._stopwatch.spent("capturing graphs"):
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
        return _Prepared(report, plan, replays)

    def _estimate(self, call: Call) -> list[float]:
        """Returns one or two rough times, taken through a graph on a device that is awake.

        The host's share of a plain launch would make the bundle too small, and the timer's own few
        microseconds would then count against this candidate.
        """
        self._heartbeat()
        self._timer.wake(self._settings.warmup_ms)
        replay = self._timer.bundled([call])
        first_us = schedule.checked(self._timer.sample_us(replay))
        if not schedule.warmups_for(first_us):
            return [first_us]
        return [first_us, schedule.checked(self._timer.sample_us(replay))]

    def _plan(self, candidate: Candidate, time_us: float, spent: int) -> schedule.Schedule:
        job = self._job
        if job.stage == "confirm":
            return self._plan_confirmation(time_us)
        bundle = candidate.bundle or schedule.bundle_for(job.settings, time_us)
        return schedule.plan(job.settings, job.stage, bundle, time_us, spent)

    def _plan_confirmation(self, time_us: float) -> schedule.Schedule:
        """Plans a confirmation, with `time_us` as the time of any candidate that has none yet."""
        job = self._job
        times_us = [candidate.time_us or time_us for candidate in job.candidates]
        return schedule.plan_confirmation(job.settings, times_us, job.fewest_pairs, job.repeat)

    def _sample(self, prepared: list[_Prepared]) -> float | None:
        """Takes every candidate's samples, and returns the wall time that one sample cost."""
        if not prepared:
            return None
        self._timer.wake(self._settings.warmup_ms)
        started_at, taken = time.monotonic(), 0

        def take(candidate: _Prepared, turn: int) -> sampling.Sample | None:
            nonlocal taken
            with self._blaming(candidate.report):
                replay = candidate.replays[turn % len(candidate.replays)]
                elapsed_us = schedule.checked(self._timer.sample_us(replay))
                taken += 1
            if candidate.report.failure:
                return None
            bundle = candidate.plan.bundle
            return sampling.Sample(elapsed_us / bundle, self._timer.waited_us / bundle)

        series = [
            sampling.Series(r.report, r.plan.warmups, r.plan.samples, functools.partial(take, r))
            for r in prepared
        ]
        order = random.Random(f"{self._settings.seed} {self._reports[0].trial_id}")
        sampling.take_in_turns(self._job.stage, series, order)
        return (time.monotonic() - started_at) / taken if taken else None

    @contextlib.contextmanager
    def _blaming(self, report: Report) -> Iterator[None]:
        """Records any exception as this candidate's failure, and ends the job if the device is
        lost.
        """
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
    """Tells by the message too, since a library that allocates for itself raises RuntimeError."""
    import torch

    messages = ("allocate memory", "error: out of memory", "_ALLOC_FAILED")
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or any(message in str(error) for message in messages)


def _occupation(timer: Timer) -> str:
    """Returns a remark on the memory that other processes hold, or nothing if they hold little."""
    with contextlib.suppress(RuntimeError):  # The device may be lost.
        if foreign := timer.foreign_bytes():
            return f" ({OCCUPIED_GPU}: other processes hold {foreign / _GIB:,.1f} GiB)"
    return ""
