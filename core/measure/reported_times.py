"""A job whose samples are times that something else reports, such as a user's command."""

import random
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from rocmtune.core.measure import schedule
from rocmtune.core.measure.contracts import CandidateError
from rocmtune.core.measure.jobs import Heartbeat, JobResult, Report
from rocmtune.core.session.records import Device, Environment, Params, Stage
from rocmtune.core.session.settings import Settings


class Stopwatch(Protocol):
    def time_us(self, params: Params, job: "ReportedTimesJob", heartbeat: Heartbeat) -> float:
        """One sample. Raises CandidateError if there is none."""


@dataclass(frozen=True)
class ReportedTimesJob:
    stopwatch: Stopwatch
    stage: Stage
    entrants: Mapping[int, Params]
    """By trial; the baseline's are empty."""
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
        reports = [Report(trial_id, conditions={"timer": "its own"}) for trial_id in self.entrants]
        order, started_at = random.Random(self.settings.seed), time.monotonic()
        for _ in range(counts[self.stage]):
            for report in order.sample(reports, len(reports)):
                try:
                    if not report.failure:
                        report.executions += 1
                        params = self.entrants[report.trial_id]
                        report.samples.append(self.stopwatch.time_us(params, self, heartbeat))
                except CandidateError as error:
                    report.failure = error.failure
        for report in reports:
            report.metrics = schedule.summarise(report.samples) if report.samples else {}
        runs = sum(report.executions for report in reports)
        wall_s = time.monotonic() - started_at
        return JobResult(reports, wall_s / runs, phases_s={"timing": wall_s})
