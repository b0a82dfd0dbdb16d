"""Decides what a target needs next, from the records alone, so resuming needs no other state."""

from dataclasses import dataclass

from rocmtune.core.session import ranking
from rocmtune.core.session.records import Stage, Target, TargetState, Trial
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.kernels import repeats

AT_REST = ("done", "failed", "skipped", "held")


@dataclass(frozen=True)
class TimingStep:
    """A timing step holds the trials that are timed together, in alternation."""

    stage: Stage
    trials: tuple[Trial, ...]
    repeat: int = 0
    is_control: bool = False
    """A control runs only to see whether the device still works, so its timing is not kept."""


DISCOVERY = TimingStep("coarse", ())
"""This step comes before any trial, where the stack must say what the candidates are."""


@dataclass(frozen=True)
class Plan:
    """A plan holds the state that a target is in, and the steps that it could take."""

    state: TargetState
    steps: tuple[TimingStep, ...] = ()
    """Any one of these may run now, once it is compiled. The first is the most urgent."""


def waiting_trials(session: Session, target: Target) -> list[Trial]:
    """Returns the trials that have yet to run, and may. The baseline runs even if it is pruned."""
    return [
        trial
        for trial in session.trials_of(target)
        if trial.is_pending
        and not trial.paused
        and (trial.is_baseline or not session.is_pruned(trial))
    ]


def trials_left(session: Session, target: Target) -> int | None:
    """Returns how many more trials may be proposed, or None if there is no limit.

    A trial that was pruned before it ran is not counted. Nor is one that the operator added, or one
    that repeats a leader with fewer settings.
    """
    if target.search_ended_by:
        return 0
    limit = session.settings.trial_limit
    if limit is None:
        return None
    counted = [
        trial
        for trial in session.trials_of(target)
        if trial.is_baseline or not (trial.is_pending and session.is_pruned(trial))
        if trial.origin == "measured" and not trial.by_operator and not trial.trimmed_from
    ]
    return max(0, limit - len(counted))


def _needs(session: Session, trial: Trial, stage: Stage) -> bool:
    """Returns whether a trial lacks a timing at this stage, or may retake a disturbed one."""
    if stage in trial.disturbed:
        return trial.times_disturbed[stage] <= session.settings.retakes
    return stage not in trial.results


def plan(session: Session, target: Target, *, can_propose: bool, is_hurried: bool = False) -> Plan:
    """Returns a target's plan: the baseline, the search, the finalists, and then a confirmation.

    A hurried target gets no further round of an inconclusive confirmation, unless its gain awaits a
    repeat.
    """
    found = _plan(session, target, can_propose, is_hurried)
    return Plan("held") if target.paused and found.state not in AT_REST else found


def _plan(session: Session, target: Target, can_propose: bool, is_hurried: bool) -> Plan:
    leaderboard = ranking.leaderboard_of(session, target)
    baseline = leaderboard.baseline
    if target.failure:
        return Plan("failed")
    if baseline is None or baseline.state == "skipped":
        return Plan("skipped" if target.search_ended_by else "queued")
    if baseline.paused:
        return Plan("done" if target.state == "done" and leaderboard.verdict else "held")

    limit = session.settings.trial_limit
    is_short_list = limit is not None and limit <= session.settings.finalists
    first_stage: Stage = "precise" if is_short_list else "coarse"
    if baseline.is_pending:
        return Plan("queued", (TimingStep(first_stage, (baseline,)),))

    free = [trial for trial in leaderboard.ranked if not trial.paused]
    pins = [trial for trial in free if trial.pinned and trial.stage != "precise"]
    waiting = sorted(waiting_trials(session, target), key=lambda trial: not trial.pinned)
    retakes = [t for t in free if "coarse" in t.disturbed and _needs(session, t, "coarse")]
    if waiting or retakes or (can_propose and trials_left(session, target) != 0):
        steps = [TimingStep("precise", (pin,)) for pin in pins if not pin.is_baseline]
        steps += [TimingStep("coarse", (trial,)) for trial in retakes]
        steps += [TimingStep(first_stage, (trial,)) for trial in waiting]
        return Plan("searching", tuple(steps))

    # A finalist that fails or is pruned drops out of this list, which promotes the next.
    free.sort(key=lambda trial: ranking.cost(target, trial, "coarse"))
    finalists = [*free[: session.settings.finalists], *pins, baseline]
    finalists += [trial for trial in free if "precise" in trial.disturbed]
    finalists += [leaderboard.challenger] if leaderboard.challenger else []
    untimed = {trial.id: trial for trial in finalists if _needs(session, trial, "precise")}
    if untimed:
        return Plan("finalising", (TimingStep("precise", tuple(untimed.values())),))

    # An earlier, proven trial stands in as the challenger while the leader's verdict is disturbed.
    leader = next((trial for trial in leaderboard.ranked if not trial.is_baseline), None)
    for rival in (leaderboard.challenger, leader):
        spoilt = session.verdicts.get(rival.id) if rival and "confirm" in rival.disturbed else None
        if rival and spoilt and not rival.paused and _needs(session, rival, "confirm"):
            return Plan("confirming", (TimingStep("confirm", (rival, baseline), spoilt.repeat),))

    # It also does while the leader's gain awaits its repeat.
    pending = session.verdicts.get(leader.id) if leader and not leader.paused else None
    if leader and pending and repeats.is_due(pending):
        return Plan("confirming", (TimingStep("confirm", (leader, baseline), pending.repeat + 1),))

    if leaderboard.challenger and not leaderboard.challenger.paused:
        verdict = leaderboard.verdict
        repeat = verdict.repeat + 1 if verdict else 0
        # A disturbed confirmation has had its retakes, and is taken again on resuming.
        is_spent = verdict is not None and "confirm" in leaderboard.challenger.disturbed
        may_repeat = repeat < session.settings.confirm_rounds and not is_hurried
        may_repeat |= repeats.is_due(verdict)
        if verdict is None or (verdict.outcome == "inconclusive" and may_repeat and not is_spent):
            return Plan(
                "confirming", (TimingStep("confirm", (leaderboard.challenger, baseline), repeat),)
            )

    trials = session.trials_of(target)
    is_held = any(trial.is_pending and not session.is_pruned(trial) for trial in trials)
    return Plan("held" if is_held else "done")
