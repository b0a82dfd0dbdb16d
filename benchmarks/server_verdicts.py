"""How often a server's confirmation reports a gain that is not there, and how many pairs it takes.

    python -m benchmarks.server_verdicts ../shared/data/serving/nightly_repeats.csv

Nothing here is a measurement. A launch's speed is its true speed times noise, which is made up or
drawn from a CSV of nightly runs. The sequential test is compared with a test in fixed rounds.
"""

import csv
import itertools
import math
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from rocmtune.core.session.records import Launch, LoadResult
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.session.settings import Settings
from rocmtune.core.session.traffic import Traffic
from rocmtune.core.tuning.server import server_verdict
from rocmtune.core.tuning.server.sequential import FIRST_LOOK, SequentialTest, t_quantile

Noise = Callable[[random.Random], Iterator[float]]
"""A noise gives the factor of each launch of one session."""
Pairs = Iterator[tuple[float, float]]
Confirmation = Callable[[Pairs, int], tuple[bool, int]]
"""A confirmation says whether it has proven a gain, and in how many pairs."""

SETTINGS = Settings()
_TRAFFIC = Traffic(input_tokens=1, output_tokens=1, loads=(1,))
RUN = ServerRun(framework="vllm", model="modelled", command=(), traffic=_TRAFFIC)
GAINS = (0.0, 0.03, 0.05, 0.1, 0.2, 0.35, 1.0)
_ROUND_PAIRS, _ROUNDS = 5, 2


def log_normal(relative_sd: float) -> Noise:
    return lambda luck: (luck.lognormvariate(0, relative_sd) for _ in itertools.count())


def with_slow_launches(luck: random.Random) -> Iterator[float]:
    return (factor * (0.7 if luck.random() < 0.1 else 1) for factor in log_normal(0.01)(luck))


def nightly(path: Path) -> dict[str, Noise]:
    """Returns each sweep's noise at a random load, with its nights drawn freely or in order."""
    sweeps: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with path.open(encoding="utf-8", newline="") as file:
        for row in sorted(csv.DictReader(file), key=lambda row: row["date"]):
            name = row["model"].rpartition("/")[2]
            sweeps[name][row["concurrency"]].append(float(row["output_tok_s"]))

    def noise(series: list[list[float]], *, is_in_order: bool) -> Noise:
        def factors(luck: random.Random) -> Iterator[float]:
            nights = luck.choice(series)
            if is_in_order:
                return itertools.islice(itertools.cycle(nights), luck.randrange(len(nights)), None)
            return (luck.choice(nights) for _ in itertools.count())

        return factors

    return {
        f"{name}, nights {how}": noise(list(by_load.values()), is_in_order=how == "in order")
        for name, by_load in sweeps.items()
        for how in ("drawn freely", "in order")
    }


def pairs_of(factors: Iterator[float], gain: float) -> Pairs:
    """Yields the trial's speed and the baseline's, launched in the order AB, BA, AB."""
    for index in itertools.count():
        first, second = next(factors), next(factors)
        ours, theirs = (first, second) if index % 2 else (second, first)
        yield ours * (1 + gain), theirs


def sequential(pairs: Pairs, judged_before: int) -> tuple[bool, int]:
    test = SequentialTest.of(SETTINGS, judged_before)
    sides: tuple[list[Launch], list[Launch]] = [], []
    while True:
        for side, speed in zip(sides, next(pairs), strict=True):
            results = [LoadResult(1, {RUN.objective: speed})]
            side.append(Launch(trial_id=0, stage="confirm", results=results))
        if len(sides[0]) >= FIRST_LOOK:
            verdict = server_verdict.judge(RUN, *sides, test)
            if not server_verdict.deserves_another_pair(verdict, test):
                return verdict.outcome == "faster", verdict.pairs


def in_rounds(pairs: Pairs, judged_before: int) -> tuple[bool, int]:
    """Judges five pairs, and five more if half of the interval then expected clears the margin."""
    share = 1 - (1 - SETTINGS.confidence) / _ROUNDS * 0.5**judged_before / 2
    bars = [t_quantile(share, n) / math.sqrt(n) for n in (_ROUND_PAIRS, 2 * _ROUND_PAIRS)]
    logs: list[float] = []
    for bar in bars:
        logs += [math.log(ours / theirs) for ours, theirs in itertools.islice(pairs, _ROUND_PAIRS)]
        lead, spread = statistics.fmean(logs) - math.log1p(SETTINGS.margin), statistics.stdev(logs)
        if lead > bar * spread:
            return True, len(logs)
        if lead <= bars[-1] * spread / 2:
            break
    return False, len(logs)


def false_gains(confirm: Confirmation, noise: Noise, gain: float, sessions: int) -> float:
    """Returns the share of sessions that prove any of their finalists, if all are confirmed."""
    luck, count = random.Random(0), 0
    for _ in range(sessions):
        factors, finalists = noise(luck), range(SETTINGS.server_finalists)
        count += any(confirm(pairs_of(factors, gain), before)[0] for before in finalists)
    return count / sessions


def cost(confirm: Confirmation, noise: Noise, gain: float, sessions: int) -> tuple[float, float]:
    """Returns the share of confirmations that prove the gain, and the mean number of pairs."""
    ends = [confirm(pairs_of(noise(random.Random(seed)), gain), 0) for seed in range(sessions)]
    return statistics.fmean(end[0] for end in ends), statistics.fmean(end[1] for end in ends)


def main(paths: list[Path]) -> None:
    noises = {f"log-normal, {sd:.0%}": log_normal(sd) for sd in (0.01, 0.05)}
    noises["1%, and a launch in ten 30% slow"] = with_slow_launches
    for path in paths:
        noises |= nightly(path)
    print("Of 4,000 sessions, false gains in rounds and in sequence: no gain; one at the margin")
    for name, noise in noises.items():
        shares = [
            false_gains(confirm, noise, gain, 4000)
            for gain in (0, SETTINGS.margin)
            for confirm in (in_rounds, sequential)
        ]
        print(name, *(f"{share:.1%}" for share in shares), sep=" | ", flush=True)
    print("Of 1,000 confirmations, the mean pairs and the share proven, in rounds and in sequence")
    for name in (each for each in noises if "log-normal" in each or "freely" in each):
        for gain in GAINS:
            costs = [cost(confirm, noises[name], gain, 1000) for confirm in (in_rounds, sequential)]
            print(name, f"{gain:.0%}", *(f"{n:.1f} ({p:.0%})" for p, n in costs), sep=" | ")


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])
