"""This module samples several candidates in alternation, and sets disturbed samples aside."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rocmtune.core.measure import schedule
from rocmtune.core.measure.cpu_waits import CPU_CONTENTION
from rocmtune.core.measure.results import Report
from rocmtune.core.session.records import Stage

# The share of a sample that may have been spent waiting for a CPU. The search only ranks.
_MOST_WAITING = {"coarse": 0.25, "precise": 0.25, "confirm": 0.1}
# A confirmation gives up once it has lost this many pairs, and this many more for each one kept.
_PAIRS_LOST_AT_FIRST = 8
_PAIRS_LOST_FOR_EACH_KEPT = 4
# Those pairs may take only milliseconds, so it pauses before it gives up, for a burst to pass.
_PAUSES_S = (0.1, 0.3, 0.6, 1.0)


@dataclass(frozen=True)
class Sample:
    """A sample is one timing of a candidate, divided by the number of runs in it."""

    time_us: float
    waited_us: float = 0.0
    """This is how much of that time may have been spent waiting for a CPU."""


@dataclass(frozen=True)
class Series:
    """A series says which samples to take of one candidate, and how."""

    report: Report
    warmups: int
    samples: int
    take: Callable[[int], Sample | None]
    """This takes the sample of a turn, and warm-ups have negative turns.

    It returns None if the candidate failed, having put the failure in the report.
    """


def take_in_turns(stage: Stage, all_series: Sequence[Series], order: random.Random) -> None:
    """Fills in the reports. Each turn runs every candidate once, in a new order, so that drift
    favours none.

    In a confirmation, a turn with a disturbed sample is taken again. If too many are, it ends
    there and flags both sides. The other stages have a budget of runs, so they keep every sample,
    and flag a candidate whose median is a disturbed one.
    """

    def is_disturbed(time_us: float, waited_us: float) -> bool:
        return waited_us > _MOST_WAITING[stage] * time_us

    turn, turns_lost = -max(each.warmups for each in all_series), 0
    has_given_up, pauses_s = False, iter(_PAUSES_S)
    while turn < max(each.samples for each in all_series) and not has_given_up:
        taken = [
            (each.report, sample)
            for each in order.sample(all_series, len(all_series))
            if not each.report.failure and -each.warmups <= turn < each.samples
            if (sample := each.take(turn))
        ]
        is_spoilt = any(is_disturbed(sample.time_us, sample.waited_us) for _, sample in taken)
        if stage == "confirm" and turn >= 0 and is_spoilt:
            turns_lost += 1
            allowed = _PAIRS_LOST_AT_FIRST + _PAIRS_LOST_FOR_EACH_KEPT * turn
            has_given_up = turns_lost > allowed
            if not has_given_up:
                if 2 * turns_lost > allowed:
                    time.sleep(next(pauses_s, 0.0))
                continue
        for report, sample in taken if turn >= 0 else ():
            report.samples.append(sample.time_us)
            report.waits_us.append(sample.waited_us)
        turn += 1

    for report in (each.report for each in all_series if not each.report.failure):
        report.metrics |= schedule.summarise(report.samples)
        disturbed = sum(map(is_disturbed, report.samples, report.waits_us))
        if has_given_up or 2 * disturbed > len(report.samples):
            report.disturbance = CPU_CONTENTION
