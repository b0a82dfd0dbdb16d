"""Stands in for a worker or a compiler: it takes as long as a landscape says that the job would."""

import csv
import functools
import gzip
import os
import pickle
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocmtune.core.inputs.landscape import read_landscape
from rocmtune.core.kernels.provider import Provider
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure import schedule
from rocmtune.core.measure.results import JobResult, Report
from rocmtune.core.measure.runner import TimingJob
from rocmtune.core.session.records import Environment, Params, canonical
from rocmtune.core.workers.compile_pool import CompileJob
from rocmtune.core.workers.process import Done, Ending

LANDSCAPE_VARIABLE = "RECORDED_LANDSCAPE"
# To check, load and capture one candidate, as measured on an H100.
_OVERHEAD_S = 0.004


@functools.cache
def recorded() -> dict[str, tuple[Params, float, float]]:
    """Returns the first shape's working candidates, with their µs to run and seconds to compile."""
    path = Path(os.environ[LANDSCAPE_VARIABLE])
    with gzip.open(path, "rt") as file:
        compile_s = [float(row["compile_ms"] or 0) / 1000 for row in csv.DictReader(file)]
    entries = next(iter(read_landscape(path).times_us.values()))
    return {
        canonical(params): (params, time_us, seconds)
        for (params, time_us), seconds in zip(entries, compile_s, strict=False)
        if time_us < float("inf")
    }


@functools.cache
def _space() -> Space:
    return Space.of_list([params for params, *_ in recorded().values()], is_ranked=False)


@dataclass(frozen=True)
class RecordedBinary:
    """A binary that is never built. Its key selects the recorded time to compile."""

    key: str

    def build(self) -> None:
        raise AssertionError("only a stand-in is given this")


class RecordedProvider(Provider[Any]):
    """A provider whose candidates are the rows of the landscape."""

    revision = 1

    def __init__(self, name: str) -> None:
        self.name = name

    def space(self, workload: Any, environment: Environment) -> Space:
        return _space()

    def binaries(self, workload: Any, params: Params, environment: Environment) -> list[Any]:
        return [RecordedBinary(canonical(params))] if params else []

    def bind(self, workload: Any, params: Params, environment: Environment) -> Any:
        """Returns the recorded time in µs. The baseline is the landscape's first row."""
        return recorded()[canonical(params) if params else next(iter(recorded()))][1]


def _outcome(job: TimingJob) -> JobResult:
    reports, busy_s = [], 0.0
    times_us: list[Any] = [candidate.bind() for candidate in job.candidates]
    for candidate, time_us in zip(job.candidates, times_us, strict=True):
        bundle, first_runs = schedule.bundle_for(job.settings, time_us), 0
        if candidate.time_us is None:
            first_runs = 2 + schedule.warmups_for(time_us)
        if job.stage == "confirm":
            plan = schedule.plan_confirmation(job.settings, times_us, job.fewest_pairs, job.repeat)
        else:
            plan = schedule.plan(job.settings, job.stage, bundle, time_us, candidate.spent)
        runs, samples = first_runs + plan.executions, [time_us] * plan.samples
        busy_s += _OVERHEAD_S + runs * time_us / 1e6
        reports.append(Report(candidate.trial_id, bundle=bundle, executions=runs, samples=samples))
        reports[-1].metrics = {"time_us": time_us}
    return JobResult(reports, min(times_us) * bundle / 1e6, phases_s={"timing": busy_s})


class Sleeper:
    """A stand-in for a worker process, which answers each job after its recorded time."""

    pid = jobs_run = 0
    is_dead = is_working = False

    def __init__(self, preload: Sequence[str], timeout_s: float, *, niceness: int = 0) -> None:
        self._bell, self._rope = os.pipe()
        self._ending: Ending | None = None
        recorded()

    def fileno(self) -> int:
        return self._bell

    def submit(self, job: Any, timeout_s: float) -> None:
        opened = pickle.loads(getattr(job, "pickled", None) or pickle.dumps(job))
        result, busy_s = None, 0.0
        if isinstance(opened, CompileJob):
            assert isinstance(opened.binary, RecordedBinary)
            busy_s = recorded()[opened.binary.key][2]
        elif isinstance(opened, TimingJob):
            result = _outcome(opened)
            busy_s = result.phases_s["timing"]
        threading.Timer(busy_s, self._end, [result]).start()

    def _end(self, result: JobResult | None) -> None:
        os.write(self._rope, b".")
        self._ending = Done(result)

    def poll(self) -> Ending | None:
        if ending := self._ending:
            self._ending = None
            os.read(self._bell, 1)
        return ending

    def cancel(self) -> bool:
        return False

    def kill(self) -> None:
        self.is_dead = True
