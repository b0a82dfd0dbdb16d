"""The order of a target's trials, and which of them is exported."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from rocmtune.core.session import points
from rocmtune.core.session.records import Metrics, Stage, Target, Trial, Verdict
from rocmtune.core.session.state import Session


def cost(target: Target, trial: Trial, stage: Stage | None = None) -> float:
    """The objective, with lower always better. `stage` is used where the trial has it."""
    metrics = trial.results.get(stage, trial.metrics) if stage else trial.metrics
    if target.objective not in metrics:
        return math.inf
    return -metrics[target.objective] if target.maximize else metrics[target.objective]


def kernel_metrics(trial: Trial) -> Metrics:
    return trial.metrics | ({} if trial.error is None else {"error": trial.error})


def measured_in_order(session: Session, target: Target) -> list[Trial]:
    """The complete trials, pruned or not, best first."""
    baseline = session.baseline_of(target)
    # After the finalists' round, a lucky coarse timing must not outrank a precise one.
    finalists_first = baseline is not None and baseline.stage == "precise"
    return sorted(
        (trial for trial in session.trials_of(target) if trial.state == "complete"),
        key=lambda trial: (finalists_first and trial.stage != "precise", cost(target, trial)),
    )


@dataclass(frozen=True)
class Leaderboard:
    target: Target
    measured: list[Trial]
    ranked: list[Trial]
    """Those of `measured` that can win."""
    baseline: Trial | None
    challenger: Trial | None
    """The trial to compare with the baseline: the fastest pin, or else the fastest, or if that
    is not confirmed, one that was."""
    verdict: Verdict | None
    """On the challenger."""
    best: Trial | None
    """What is exported."""
    trials_used: int
    verdicts: Mapping[int, Verdict] = field(default_factory=dict)
    """By trial. A kernel's earlier challengers keep theirs."""

    @property
    def outcome(self) -> str | None:
        if self.verdict:
            return self.verdict.outcome
        if self.challenger:
            return "unconfirmed"
        return "at the roof" if self.target.search_ended_by == "roof" else None

    @property
    def confirmed_speedup(self) -> float:
        """What exporting `best` is proven to gain, or (for a slow pin) to lose; otherwise 1."""
        if self.verdict and self.best is self.challenger and self.outcome in ("faster", "slower"):
            return self.verdict.speedup
        return 1.0

    def confirmed_value_of(self, trial: Trial) -> float | None:
        """Its objective in the confirmation behind its verdict, unless that was disturbed. The
        baseline's is from the challenger's confirmation."""
        is_current = trial is self.challenger or trial is self.baseline
        verdict = self.verdict if is_current else self.verdicts.get(trial.id)
        if verdict is None or verdict.disturbance or trial.state != "complete":
            return None
        return verdict.baseline_value if trial is self.baseline else verdict.value

    def value_of(self, trial: Trial | None) -> float | None:
        """Its objective; the confirmation's figure where there is one, which fits the verdict."""
        if trial is None or trial.state != "complete":
            return None
        return self.confirmed_value_of(trial) or trial.metrics.get(self.target.objective)

    def shown_timing_of(self, trial: Trial) -> tuple[Stage | None, Metrics]:
        """The stage and the metrics to show for a kernel's trial, which fit any verdict on it."""
        if (value := self.confirmed_value_of(trial)) is None:
            return trial.stage, trial.metrics
        confirmed = trial.results.get("confirm", {})
        return "confirm", trial.metrics | confirmed | {self.target.objective: value}

    @property
    def replacement(self) -> Trial | None:
        """What runs in place of the baseline: a pin, or a confirmed win."""
        best = self.best
        if best is None or best.is_baseline or self.target.pruned:
            return None
        return best if best.pinned or self.outcome == "faster" else None

    def speedup_of(self, trial: Trial) -> float | None:
        """Over the baseline at the same stage. This is a ranking's ratio, not a verdict."""
        if self.baseline is None or self.baseline.stage is None or trial.stage is None:
            return None
        if trial.origin != self.baseline.origin:
            return None  # Another timer gave it.
        baseline_stage = (
            trial.stage if trial.stage in self.baseline.results else self.baseline.stage
        )
        if trial.is_disturbed or baseline_stage in self.baseline.disturbed:
            return None
        ratio = cost(self.target, self.baseline, trial.stage) / cost(self.target, trial)
        return 1 / ratio if self.target.maximize else ratio


def leaderboard_of(session: Session, target: Target) -> Leaderboard:
    if target.server:
        return _server_leaderboard(session, target)
    measured = measured_in_order(session, target)
    order = [trial for trial in measured if not session.is_pruned(trial)]
    baseline = session.baseline_of(target)
    rivals = [t for t in order if not t.is_baseline]
    # A held trial cannot be confirmed, so unless it already was, the next one stands in.
    free = [t for t in rivals if not t.paused or t.id in session.verdicts]
    challenger = next(iter([t for t in rivals if t.pinned] or free), None)
    verdict = session.verdicts.get(challenger.id) if challenger else None
    if challenger and verdict and verdict.outcome != "faster" and not challenger.pinned:
        # A newer leader that fails its confirmation takes nothing from an earlier, proven one.
        for trial in rivals:
            if (earlier := session.verdicts.get(trial.id)) and earlier.outcome == "faster":
                challenger, verdict = trial, earlier
                break

    pins = [trial for trial in order if trial.pinned]
    best: Trial | None
    if pins:
        best = pins[0]
    elif verdict is None:
        best = next(iter(order), None)
    elif verdict.outcome != "faster" and any(trial.is_baseline for trial in order):
        best = baseline
    else:
        best = challenger
    used = sum(t.state in ("complete", "failed") for t in session.trials_of(target))
    verdicts = {t.id: session.verdicts[t.id] for t in measured if t.id in session.verdicts}
    return Leaderboard(target, measured, order, baseline, challenger, verdict, best, used, verdicts)


def search_merit(session: Session, trial: Trial, *stages: Stage) -> tuple[bool, float]:
    point = points.operating_point_of(session, trial, stages or points.SEARCH_STAGES)
    return points.merit(point, session.targets[trial.target_id].objective)


def is_ahead(session: Session, trial: Trial, *stages: Stage) -> bool:
    """Whether the search has a server trial within the limits, and past the baseline's margin."""
    baseline = session.baseline_of(session.targets[trial.target_id])
    if baseline is None or baseline.state != "complete":
        return False
    meets_limits, value = search_merit(session, trial, *stages)
    return meets_limits and (
        (True, value / (1 + session.settings.margin)) > search_merit(session, baseline)
    )


def _server_leaderboard(session: Session, target: Target) -> Leaderboard:
    """Unlike a kernel's leader, a server's is never exported on the search's word alone."""
    trials = [trial for trial in session.trials_of(target) if trial.origin == "measured"]
    measured = sorted(
        (trial for trial in trials if trial.state == "complete"),
        key=lambda trial: search_merit(session, trial),
        reverse=True,
    )
    order = [t for t in measured if not session.is_pruned(t) and points.fills_the_gpus(session, t)]
    baseline = session.baseline_of(target)
    rivals = [trial for trial in order if not trial.is_baseline]
    judged = [trial for trial in rivals if trial.id in session.verdicts]
    judged.sort(key=lambda trial: session.verdicts[trial.id].speedup, reverse=True)
    proven = [trial for trial in judged if session.verdicts[trial.id].outcome == "faster"]
    hopefuls = [trial for trial in rivals if not trial.paused and is_ahead(session, trial)]
    # Among those that were launched again, so that one lucky launch does not lead.
    hopefuls.sort(key=lambda trial: "precise" not in trial.results)
    stand_ins = (session.trials[trial.trimmed_to or trial.id] for trial in hopefuls)
    hopefuls = [trial for trial in stand_ins if trial in rivals]
    pinned_rivals = [trial for trial in rivals if trial.pinned]
    challenger = next(iter(pinned_rivals or proven or judged or hopefuls), None)
    verdict = session.verdicts.get(challenger.id) if challenger else None
    pins = [trial for trial in order if trial.pinned]
    best = next(iter(pins or proven or [trial for trial in order if trial.is_baseline]), None)
    used = sum(trial.state in ("complete", "failed") for trial in trials)
    return Leaderboard(target, measured, order, baseline, challenger, verdict, best, used)


class LeaderboardCache:
    """Keeps each target's leaderboard until something that decides it has changed."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._known: dict[int, tuple[int, Leaderboard]] = {}

    def of(self, target: Target) -> Leaderboard:
        count = self._session.change_count(target)
        if target.id not in self._known or self._known[target.id][0] != count:
            self._known[target.id] = count, leaderboard_of(self._session, target)
        return self._known[target.id][1]
