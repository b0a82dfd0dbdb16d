"""Orders a target's trials, and decides which of them is exported."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from rocmtune.core.session import points
from rocmtune.core.session.records import Metrics, Stage, Target, Trial, Verdict
from rocmtune.core.session.state import Session


def cost(target: Target, trial: Trial, stage: Stage | None = None) -> float:
    """Returns the objective, signed so that lower is better, from `stage` if the trial has it."""
    metrics = trial.results.get(stage, trial.metrics) if stage else trial.metrics
    if target.objective not in metrics:
        return math.inf
    return -metrics[target.objective] if target.maximize else metrics[target.objective]


def kernel_metrics(trial: Trial) -> Metrics:
    return trial.metrics | ({} if trial.error is None else {"error": trial.error})


def measured_in_order(session: Session, target: Target) -> list[Trial]:
    """Returns the complete trials, pruned or not, with the best first."""
    baseline = session.baseline_of(target)
    # After the finalists' round, a lucky coarse timing must not outrank a precise one.
    finalists_first = baseline is not None and baseline.stage == "precise"
    return sorted(
        (trial for trial in session.trials_of(target) if trial.state == "complete"),
        key=lambda trial: (finalists_first and trial.stage != "precise", cost(target, trial)),
    )


@dataclass(frozen=True)
class Leaderboard:
    """A target's trials in order, with its baseline, its challenger and the trial to export."""

    target: Target
    measured: list[Trial]
    ranked: list[Trial]
    """Holds the trials of `measured` that can win."""
    baseline: Trial | None
    challenger: Trial | None
    """This trial is compared with the baseline.

    It is the fastest pinned trial, or else the fastest trial. If that one fails its confirmation,
    an earlier trial that passed takes its place.
    """
    verdict: Verdict | None
    """This is the verdict on the challenger."""
    best: Trial | None
    """This is the trial that is exported."""
    trials_used: int
    verdicts: Mapping[int, Verdict] = field(default_factory=dict)
    """The key is the trial's id. A kernel's earlier challengers keep their verdicts."""

    @property
    def outcome(self) -> str | None:
        if self.verdict:
            return self.verdict.outcome
        if self.challenger:
            return "unconfirmed"
        return "at the roof" if self.target.search_ended_by == "roof" else None

    @property
    def confirmed_speedup(self) -> float:
        """Returns the proven speed-up of `best`, which is below 1 for a slow pin, or else 1."""
        if self.verdict and self.best is self.challenger and self.outcome in ("faster", "slower"):
            return self.verdict.speedup
        return 1.0

    def confirmed_value_of(self, trial: Trial) -> float | None:
        """Returns the trial's objective in its confirmation, or None if that was disturbed.

        The baseline's value is from the challenger's confirmation.
        """
        is_current = trial is self.challenger or trial is self.baseline
        verdict = self.verdict if is_current else self.verdicts.get(trial.id)
        if verdict is None or verdict.disturbance or trial.state != "complete":
            return None
        return verdict.baseline_value if trial is self.baseline else verdict.value

    def value_of(self, trial: Trial | None) -> float | None:
        """Returns the trial's objective, from any confirmation, so that it fits the verdict."""
        if trial is None or trial.state != "complete":
            return None
        return self.confirmed_value_of(trial) or trial.metrics.get(self.target.objective)

    def shown_timing_of(self, trial: Trial) -> tuple[Stage | None, Metrics]:
        """Returns the stage and metrics to show for a kernel's trial, which fit its verdict."""
        if (value := self.confirmed_value_of(trial)) is None:
            return trial.stage, trial.metrics
        confirmed = trial.results.get("confirm", {})
        return "confirm", trial.metrics | confirmed | {self.target.objective: value}

    @property
    def replacement(self) -> Trial | None:
        """Returns the trial that runs in place of the baseline: a pin, or a confirmed win."""
        best = self.best
        if best is None or best.is_baseline or self.target.pruned:
            return None
        return best if best.pinned or self.outcome == "faster" else None

    def speedup_of(self, trial: Trial) -> float | None:
        """Returns the ratio to the baseline at the same stage. It ranks, and is not a verdict."""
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
    """Returns whether a server trial meets the limits, and leads the baseline by the margin."""
    baseline = session.baseline_of(session.targets[trial.target_id])
    if baseline is None or baseline.state != "complete":
        return False
    meets_limits, value = search_merit(session, trial, *stages)
    return meets_limits and (
        (True, value / (1 + session.settings.margin)) > search_merit(session, baseline)
    )


def _server_leaderboard(session: Session, target: Target) -> Leaderboard:
    """Ranks a server's trials. Unlike a kernel's, its leader is exported only once confirmed."""
    trials = [trial for trial in session.trials_of(target) if trial.origin == "measured"]
    measured = sorted(
        (trial for trial in trials if trial.state == "complete"),
        key=lambda trial: search_merit(session, trial),
        reverse=True,
    )
    order = [t for t in measured if not session.is_pruned(t) and points.fills_the_gpus(session, t)]
    baseline = session.baseline_of(target)
    rivals = [trial for trial in order if not trial.is_baseline]
    judged = [t for t in rivals if t.id in session.verdicts and not t.awaits_the_gate]
    judged.sort(key=lambda trial: session.verdicts[trial.id].speedup, reverse=True)
    proven = [trial for trial in judged if session.verdicts[trial.id].outcome == "faster"]
    hopefuls = [trial for trial in rivals if not trial.paused and is_ahead(session, trial)]
    # Among those that were launched again, so that one lucky launch does not lead.
    hopefuls.sort(key=lambda trial: "precise" not in trial.results)
    stand_ins = (session.trials[trial.trimmed_to or trial.id] for trial in hopefuls)
    hopefuls = [trial for trial in stand_ins if trial in rivals]
    pinned_rivals = [trial for trial in rivals if trial.pinned]
    challenger = next(iter(pinned_rivals or proven or judged or hopefuls), None)
    verdict = session.verdicts[challenger.id] if challenger and challenger in judged else None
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
