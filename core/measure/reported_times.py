"""This job takes samples that something else has timed, such as a user's command."""

import functools
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from rocmtune.core.measure import cpu_waits, sampling
from rocmtune.core.measure.results import JobResult, Report
from rocmtune.core.session.records import Device, Environment, Params, Stage
from rocmtune.core.session.settings import Settings
from rocmtune.core.workers.jobs import CandidateError, Heartbeat

OWN_TIMER = "its own"
# Starting a program waits about this long on a busy machine, before it begins to time anything.
_START_UP_WAIT_US = 200_000


class ExternalTimer(Protocol):
    """An external timer runs and times a candidate in its own way."""

    def time_us(self, params: Params, job: "ReportedTimesJob", heartbeat: Heartbeat) -> float:
        """Returns one sample, and raises CandidateError if there is none."""


@dataclass(frozen=True)
class ReportedTimesJob:
    """This job samples its candidates in alternation, through an external timer."""

    timer: ExternalTimer
    stage: Stage
    candidates: Mapping[int, Params]
    """These are each trial's parameters, by its id. The baseline's are empty."""
    settings: Settings
    environment: Environment
    devices: tuple[Device, ...]
    fewest_pairs: int
    repeat: int

    def run(self, heartbeat: Heartbeat) -> JobResult:
        counts = {
            "coarse": 1,
            "precise": self.settings.runs or self.settings.precise_min_samples,
            "confirm": self.fewest_pairs * 3**self.repeat,
        }
        reports = [
            Report(trial_id, conditions={"timer": OWN_TIMER}) for trial_id in self.candidates
        ]
        series = [
            sampling.Series(r, 0, counts[self.stage], functools.partial(self._take, r, heartbeat))
            for r in reports
        ]
        started_at = time.monotonic()
        sampling.take_in_turns(self.stage, series, random.Random(self.settings.seed))
        runs = sum(report.executions for report in reports)
        wall_s = time.monotonic() - started_at
        return JobResult(reports, wall_s / runs, phases_s={"timing": wall_s})

    def _take(self, report: Report, heartbeat: Heartbeat, turn: int) -> sampling.Sample | None:
        # A program that times a GPU does so by the GPU's own clock, whatever its threads wait for.
        is_watched = self.stage == "confirm" and self.environment.kind == "cpu"
        waits = cpu_waits.ChildWaits()

        def watch_and_beat() -> None:
            if is_watched:
                waits.look()
            heartbeat()

        report.executions += 1
        try:
            time_us = self.timer.time_us(self.candidates[report.trial_id], self, watch_and_beat)
        except CandidateError as error:
            report.failure = error.failure
            return None
        waited_us, elapsed_us = waits.waited_and_elapsed_us()
        if not is_watched or waited_us < _START_UP_WAIT_US:
            return sampling.Sample(time_us)
        # Which part of its run it timed is unknown, so that part is given its share of the wait.
        return sampling.Sample(time_us, time_us * waited_us / elapsed_us)
