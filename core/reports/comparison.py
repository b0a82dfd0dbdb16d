"""Two sessions side by side, such as before and after an upgrade.

Their timings were not taken in alternation, so every ratio is marked `~` and none is a verdict.
"""

import statistics
from dataclasses import dataclass, replace
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.io.display import number_text, time_text
from rocmtune.core.session import points, ranking
from rocmtune.core.session.ranking import Leaderboard
from rocmtune.core.session.records import Target, describe
from rocmtune.core.session.settings import TIMING_CONDITIONS
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import hardware_text
from rocmtune.core.tuning.server import descriptions

HEADER = ("", "baseline A", "baseline B", "B gains", "best A", "best B", "B gains", "winner")


@dataclass(frozen=True)
class Pair:
    name: str
    baselines: tuple[float | None, float | None]
    bests: tuple[float | None, float | None]
    winners: tuple[str, str]
    is_a_time: bool = True
    is_maximized: bool = False

    def gain(self, values: tuple[float | None, float | None]) -> float | None:
        """Above 1 where B is the better."""
        first, second = values
        if not first or not second:
            return None
        return second / first if self.is_maximized else first / second

    @property
    def cells(self) -> list[str]:
        text_of, cells = time_text if self.is_a_time else number_text, [self.name]
        for values in (self.baselines, self.bests):
            gain = self.gain(values)
            cells += [*map(text_of, values), f"~{gain:.3f}x" if gain else ""]
        first, second = self.winners
        return [*cells, f"the same: {first}" if first == second else f"{first} -> {second}"]


@dataclass(frozen=True)
class Comparison:
    headline: list[str]
    differences: list[str]
    pairs: list[Pair]

    @property
    def records(self) -> list[dict[str, object]]:
        return [
            {
                "name": each.name,
                **dict(zip(("baseline_a", "baseline_b"), each.baselines, strict=True)),
                "baseline_gain": each.gain(each.baselines),
                **dict(zip(("best_a", "best_b"), each.bests, strict=True)),
                "best_gain": each.gain(each.bests),
                **dict(zip(("winner_a", "winner_b"), each.winners, strict=True)),
            }
            for each in self.pairs
        ]


def compare(first: Session, second: Session) -> Comparison:
    differences = _differences(first, second)
    if first.server_target and second.server_target:
        pairs = _of_servers(first, second, differences)
        counted = pairs[:1]
    elif first.server_target or second.server_target:
        raise InputError("one session is of a server and the other of kernels")
    else:
        counted = pairs = _of_kernels(first, second, differences)
    gains = [
        f"~{statistics.geometric_mean(found):.3f}x {label}"
        for label, side in (("as it runs today", "baselines"), ("tuned", "bests"))
        if (found := [gain for e in counted if (gain := e.gain(getattr(e, side)))])
    ]
    if not gains:
        raise InputError(f"{first.folder} and {second.folder} have no result in common")
    named = (
        f"{Path(*s.folder.resolve().parts[-2:])} ({hardware_text(s.run.environment)})"
        for s in (first, second)
    )
    headline = [
        "A is {}, B is {}".format(*named),
        f"B against A: {', '.join(gains)}; not a verdict",
    ]
    return Comparison(headline, differences, pairs)


def _differences(first: Session, second: Session) -> list[str]:
    before, after = first.run.environment, second.run.environment
    found = before.differences(after) if before and after else []
    for name in () if first.server_target else TIMING_CONDITIONS:
        old, new = (getattr(each.settings, name) for each in (first, second))
        found += [f"{name} was {old}, is {new}, so the timings are not alike"] * (old != new)
    return found


def _of_kernels(first: Session, second: Session, differences: list[str]) -> list[Pair]:
    def figures(standing: Leaderboard) -> tuple[float | None, float | None, str]:
        trial = standing.replacement
        winner = f"{trial.provider} {describe(trial.params)}".strip() if trial else "baseline"
        times_us = map(standing.value_of, (standing.baseline, trial or standing.baseline))
        return (*times_us, winner)  # type: ignore[return-value]

    theirs, pairs = {target.key: target for target in second.targets.values()}, []
    for target in first.targets.values():
        if other := theirs.get(target.key):
            a, b = (
                figures(ranking.leaderboard_of(first, target)),
                figures(ranking.leaderboard_of(second, other)),
            )
            pairs.append(Pair(target.name, (a[0], b[0]), (a[1], b[1]), (a[2], b[2])))
    for label, session in (("A", first), ("B", second)):
        if alone := len(session.targets) - len(pairs):
            differences.append(f"{alone} target(s) are only in {label}")
    return sorted(pairs, key=lambda pair: pair.gain(pair.bests) or float("inf"))


def _of_servers(first: Session, second: Session, differences: list[str]) -> list[Pair]:
    def figures(session: Session, target: Target) -> tuple[dict[str, float], dict[str, float], str]:
        standing = ranking.leaderboard_of(session, target)
        best = standing.replacement or standing.baseline
        found = [t and points.shown_point_of(session, t) for t in (standing.baseline, best)]
        today, tuned = (point.metrics if point else {} for point in found)
        return today, tuned, descriptions.settings_text(session, best) if best else ""

    assert first.server_target and second.server_target
    a, b = figures(first, first.server_target), figures(second, second.server_target)
    run, other = map(points.server_of, (first.server_target, second.server_target))
    old, new = run.identity(), other.identity()
    differences += [f"the {name} differs" for name in old if old[name] != new[name]]
    versions = [
        next((e.version for e in s.launches.values() if e.version), None) for s in (first, second)
    ]
    differences += ["the server was {}, is {}".format(*versions)] * (len(set(versions)) > 1)
    usual = Pair("", (None, None), (None, None), (a[2], b[2]), is_a_time=False)
    return [
        replace(
            usual,
            name=descriptions.label_of(first, metric),
            baselines=(a[0].get(metric), b[0].get(metric)),
            bests=(a[1].get(metric), b[1].get(metric)),
            is_maximized=points.is_maximized(metric),
        )
        for metric in dict.fromkeys(
            [*reversed(points.axes_of(run)), *descriptions.latency_metrics(run)]
        )
    ]
