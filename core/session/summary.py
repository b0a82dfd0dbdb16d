"""Sums up a session's progress and gains in a few figures, and in words."""

import statistics
from collections import Counter
from dataclasses import dataclass

from rocmtune.core.io.display import counted
from rocmtune.core.session import attention_choice, layer_moves
from rocmtune.core.session.ranking import Leaderboard, LeaderboardCache
from rocmtune.core.session.records import Environment, Verdict
from rocmtune.core.session.settings import BUILT_IN_STACK
from rocmtune.core.session.state import Session

_NO_GAIN = ("tie", "slower")


@dataclass(frozen=True)
class Summary:
    """The counts of a session's targets, trials and verdicts, and its confirmed gain."""

    targets: int
    targets_ended: int
    target_states: dict[str, int]
    trials_run: int
    verdicts: dict[str, int]
    at_roof: int
    confirmed_speedup: float | None
    """This is the geometric mean over the judged targets. One with no proven gain counts as 1."""

    only_collects: bool = False
    reservation: str | None = None
    """Holds the note on one of the gains, if any has one."""
    disturbed: int = 0
    """Counts the verdicts, or the timings of `collect`, that disturbed samples made useless."""
    pinned_without_gain: int = 0
    """Counts the targets whose pin replaces the baseline, although it is slower or a tie."""

    def progress_text(self) -> str:
        states = self.target_states
        unmeasured = ", ".join(f"{states[s]} {s}" for s in ("failed", "skipped") if s in states)
        remark = f" ({unmeasured})" if unmeasured else ""
        trials = counted(self.trials_run, "trial")
        return f"{self.targets_ended}/{self.targets} targets{remark}, {trials}"

    @property
    def proven_gain(self) -> float | None:
        """Returns the confirmed speed-up if it is a gain."""
        return self.confirmed_speedup if (self.confirmed_speedup or 0) > 1 else None

    def verdict_text(self) -> str:
        at_roof = f"{self.at_roof} at the roof" if self.at_roof else ""
        retaken = f" ({self.disturbed} disturbed, which the same command takes again)"
        retaken = retaken if self.disturbed else ""
        if self.confirmed_speedup is None:
            none = "no verdict" if self.targets_ended == self.targets > 0 else "no verdict yet"
            return f"timed for the estimator{retaken}" if self.only_collects else at_roof or none
        faster, unclear = (self.verdicts.get(each, 0) for each in ("faster", "inconclusive"))
        kept = sum(self.verdicts.values()) - faster - unclear - self.pinned_without_gain
        counts = [
            faster and f"{faster} faster",
            kept and f"{kept} {'keeps' if kept == 1 else 'keep'} the baseline",
            self.pinned_without_gain and f"{self.pinned_without_gain} pinned and no faster",
            unclear and f"{unclear} inconclusive{retaken}",
            at_roof,
        ]
        total = "no gain is confirmed"
        if self.confirmed_speedup != 1:
            noun = "gain" if self.proven_gain else "speed"
            total = f"confirmed {noun} {self.confirmed_speedup:.3f}x on average"
        reservation = f"; {self.reservation}" if self.reservation else ""
        return f"{total}: {', '.join(str(each) for each in counts if each)}{reservation}"


def _is_spoilt(session: Session, leaderboard: Leaderboard) -> bool:
    if session.settings.collect:
        return bool(leaderboard.baseline and leaderboard.baseline.is_disturbed)
    return bool(leaderboard.verdict and leaderboard.verdict.disturbance)


def summarise(session: Session, leaderboards: LeaderboardCache | None = None) -> Summary:
    leaderboards = leaderboards or LeaderboardCache(session)
    kept = [leaderboards.of(target) for target in session.targets.values() if not target.pruned]
    judged = [leaderboard for leaderboard in kept if leaderboard.verdict]
    outcomes = Counter(leaderboard.outcome for leaderboard in judged)
    states = Counter(session.target_status(target) for target in session.targets.values())
    names = attention_choice.BACKEND_NAMES.values()
    shared = [s for s in kept if session.backend_name_of(s.target) in names]
    choices = attention_choice.choose(session, shared)
    chosen = {target_id: trial for each in choices for target_id, trial in each.trials.items()}
    unused = {s.target.id for s in shared if s.replacement is not chosen.get(s.target.id)}
    unused |= {each for each, row in layer_moves.decide(session, kept).rows.items() if not row}
    speedups = [1.0 if s.target.id in unused else s.confirmed_speedup for s in judged]
    won = [s for s in judged if s.outcome == "faster" and not s.target.server]
    return Summary(
        targets=len(kept),
        targets_ended=states["done"] + states["failed"] + states["skipped"],
        target_states=dict(states),
        trials_run=sum(leaderboards.of(target).trials_used for target in session.targets.values()),
        verdicts={
            o: outcomes[o] for o in ("faster", "tie", "slower", "inconclusive") if outcomes[o]
        },
        at_roof=sum(leaderboard.target.search_ended_by == "roof" for leaderboard in kept),
        confirmed_speedup=statistics.geometric_mean(speedups) if speedups else None,
        only_collects=session.settings.collect,
        reservation=next((s.verdict.note for s in won if s.verdict and s.verdict.note), None),
        disturbed=sum(_is_spoilt(session, leaderboard) for leaderboard in kept),
        pinned_without_gain=sum(bool(s.replacement) and s.outcome in _NO_GAIN for s in judged),
    )


def verdict_text(verdict: Verdict) -> str:
    """Returns the outcome, with the speed-up and its interval unless the samples were disturbed."""
    if verdict.disturbance:
        return f"{verdict.outcome}, {verdict.note}"
    ratio = f"{verdict.speedup:.3f}x"
    finding = {
        "faster": f"{ratio} faster",
        "tie": f"level with the baseline, at {ratio}",
    }.get(verdict.outcome, f"{verdict.outcome}, at {ratio}")
    note = f", {verdict.note}" if verdict.note else ""
    if verdict.load != verdict.baseline_load:
        note += f", each at its best load ({verdict.load:g} and {verdict.baseline_load:g})"
    return f"{finding} ({verdict.speedup_low:.3f} to {verdict.speedup_high:.3f}){note}"


def result_text(leaderboard: Leaderboard) -> str | None:
    """Returns what a kernel's tuning came to. A rival that lost did no harm, and this says so."""
    verdict = leaderboard.verdict
    if verdict is None:
        return leaderboard.outcome
    if verdict.outcome in _NO_GAIN and not leaderboard.replacement:
        return f"baseline kept (best rival {verdict.speedup:.3f}x)"
    return verdict_text(verdict)


def hardware_text(environment: Environment | None) -> str:
    if environment is None:
        return "device not inspected yet"
    nodes = {device.node for device in environment.devices} - {None}
    where = f" on {len(nodes)} Ray node{'s' if len(nodes) > 1 else ''}" if nodes else ""
    if environment.kind == "cpu":
        return f"CPU: {environment.name}{where}"
    count = len(environment.devices)
    return f"{f'{count} x ' if count > 1 else ''}{environment.name or environment.arch}{where}"


def stack_text(environment: Environment | None) -> str:
    """Returns the words that name the stack after `hardware_text`, or none for the built-in one."""
    stack = environment.stack if environment else BUILT_IN_STACK
    return "" if stack == BUILT_IN_STACK else f" for {stack}"
