"""Ranks kernels by the time that tuning could give back, and projects what a session saves.

The ranking follows the rules of Hyperloom PR 1075.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rocmtune.core.hardware import roofline
from rocmtune.core.hardware.roofline import Attainment
from rocmtune.core.io.display import kernel_text, time_text
from rocmtune.core.session.ranking import Leaderboard, LeaderboardCache
from rocmtune.core.session.records import Cost, Profile, ProfileRow, Roof, Target, canonical
from rocmtune.core.session.state import Session

DEFAULT_MIN_SHARE = 0.01


def recoverable(amount: float, found: Attainment | None) -> float:
    """Returns the part of a time or a share that is above the roof, or all if that is unknown."""
    return amount * (1 - (found.value or 0.0 if found else 0.0))


@dataclass(frozen=True)
class RankedRow:
    """A profile's row, with its share of the total time and its distance from the roof."""

    row: ProfileRow
    share: float
    found: Attainment | None

    @property
    def attainment(self) -> float | None:
        return self.found.value if self.found else None

    @property
    def priority(self) -> float:
        return recoverable(self.share, self.found)


def rank(
    rows: Sequence[ProfileRow], total_us: float, roof: Roof, min_share: float
) -> tuple[list[RankedRow], list[RankedRow]]:
    """Returns the rows in order of priority, in two lists that are split at `min_share`."""
    ranked = [
        RankedRow(
            row,
            row.time_us / total_us if total_us else 0.0,
            roofline.attainment(roof, row.cost, row.time_us / max(row.calls, 1)),
        )
        for row in rows
    ]
    ranked.sort(key=lambda entry: (-entry.priority, -entry.share))
    return [r for r in ranked if r.share >= min_share], [r for r in ranked if r.share < min_share]


def attainment_of(session: Session, leaderboard: Leaderboard) -> Attainment | None:
    """Returns the attainment of the trial that would be exported, against this machine's roof."""
    return roofline.attainment_in(
        session, leaderboard.target, leaderboard.value_of(leaderboard.best)
    )


def weight_us(leaderboard: Leaderboard) -> float | None:
    """Returns the target's time in the profile, or for a listed shape one call of its baseline."""
    return leaderboard.target.profiled_us or leaderboard.value_of(leaderboard.baseline)


def recoverable_us(session: Session, leaderboard: Leaderboard) -> float | None:
    weight = weight_us(leaderboard)
    baseline_us, best_us = map(leaderboard.value_of, (leaderboard.baseline, leaderboard.best))
    if weight is None or baseline_us is None or best_us is None:
        return leaderboard.target.recoverable_us
    still_spent_us = weight * min(1.0, best_us / baseline_us)
    return recoverable(still_spent_us, attainment_of(session, leaderboard))


@dataclass(frozen=True)
class QueueEntry:
    """A line of the queue: a target, or a profiled row that nothing can tune."""

    key: int
    """This is the target's id, or a negative number for a row with no target."""
    name: str
    target: Target | None
    row: ProfileRow | None
    share: float | None
    found: Attainment | None
    roof: Roof | None
    cost: Cost | None
    time_us: float | None
    """This is one call's time today: the baseline's once that is measured, or else the profile's.
    """
    tuned_time_us: float | None = None
    """This is one call's time for the trial that replaces the baseline."""

    @property
    def attainment(self) -> float | None:
        return self.found.value if self.found else None

    @property
    def layer(self) -> str:
        """Returns the last part of the layer's name, or nothing if the trace names no layer."""
        return ((self.row and self.row.layer) or "").rpartition(".")[2]

    @property
    def advice(self) -> str:
        """Says what can help a row that nothing can tune, or is empty."""
        text = (self.row and (self.row.next_step or self.row.reason)) or ""
        # A profile of format 4 or earlier has no next steps, and gives that as its reason.
        return text.replace("no provider", "no other kernel to try")


def profiled_entries(profile: Profile) -> list[QueueEntry]:
    ranked, _ = rank(profile.rows, profile.total_us, profile.roof, 0)
    return [
        QueueEntry(
            -number,
            f"{_short_name(row)} {row.shape}" if row.shape else kernel_text(row.name),
            None,
            row,
            each.share,
            each.found,
            profile.roof,
            row.cost,
            row.time_us / max(row.calls, 1),
        )
        for number, each in enumerate(ranked, start=1)
        for row in [each.row]
    ]


def entries(session: Session, leaderboards: LeaderboardCache) -> list[QueueEntry]:
    """Returns the queue, with pins first and the rest by the time that is left to recover."""
    profile, rows, found = session.profile, {}, []
    if profile:
        for entry in profiled_entries(profile):
            row = entry.row
            assert row is not None
            if row.spec:
                rows[row.family, canonical(row.spec)] = entry
            else:
                found.append((False, recoverable(row.time_us, entry.found), entry))

    queue = [leaderboards.of(target) for target in session.queue()]
    weights = [weight_us(leaderboard) for leaderboard in queue]
    total_us = profile.total_us if profile else sum(filter(None, weights))
    for leaderboard, weight in zip(queue, weights, strict=True):
        target = leaderboard.target
        share = weight / total_us if weight and (target.profiled_us or not profile) else None
        entry = _target_entry(session, leaderboard, share, rows.get(target.key) if rows else None)
        found.append((target.pinned, target.recoverable_us or 0, entry))
    found.sort(key=lambda item: (not item[0], -item[1]))
    return [entry for *_, entry in found]


def _short_name(row: ProfileRow) -> str:
    if row.layer:
        return row.layer.rpartition(".")[2]
    op = (row.op or "").rpartition("::")[2].strip("_")
    return op if 0 < len(op) <= len("native_layer_norm") else row.kind


def _target_entry(
    session: Session, leaderboard: Leaderboard, share: float | None, profiled: QueueEntry | None
) -> QueueEntry:
    target, baseline_us = leaderboard.target, leaderboard.value_of(leaderboard.baseline)
    row = profiled.row if profiled else None
    if baseline_us is None and profiled:
        measured = profiled.found, profiled.roof, target.cost, profiled.time_us
        return QueueEntry(target.id, target.name, target, row, share, *measured)
    tuned_us = leaderboard.value_of(leaderboard.replacement)
    found, roof = attainment_of(session, leaderboard), session.run.roof
    return QueueEntry(
        target.id, target.name, target, row, share, found, roof, target.cost, baseline_us, tuned_us
    )


def saving_per_step_us(
    session: Session, leaderboards: LeaderboardCache, target_ids: Collection[int] | None = None
) -> float | None:
    """Returns the time that the confirmed gains would save in one step of the profile.

    It is None if there is no profile, or if that is from another part than the session's.
    """
    profile, roof = session.profile, session.run.roof
    if profile is None or roof is None or roof.part != profile.roof.part:
        return None
    targets = {
        target.key: target
        for target in session.targets.values()
        if target_ids is None or target.id in target_ids
    }
    saved_us = 0.0
    for row in profile.rows:
        target = targets.get((row.family or "", canonical(row.spec or {})))
        leaderboard = leaderboards.of(target) if target else None
        if leaderboard and (tuned_us := leaderboard.value_of(leaderboard.replacement)):
            # The baseline may have been slower here than in the profile, which is no one's gain.
            floor_us = min(row.time_us, tuned_us * row.calls)
            saved_us += row.time_us - max(row.time_us / leaderboard.confirmed_speedup, floor_us)
    return saved_us / profile.steps


def projection_text(session: Session, saved_share: float | None) -> str | None:
    """Says how much of the profile can be tuned, and what its `projected_share` comes to."""
    profile = session.profile
    if profile is None or not profile.total_us:
        return None
    tunable_us = sum(t.profiled_us or 0 for t in session.targets.values() if not t.pruned)
    text = f"{tunable_us / profile.total_us:.0%} is tunable"
    if saved_share is None:
        elsewhere = f"; no projection, as the profile is from {profile.roof.part}"
        return text + (elsewhere if session.run.roof else "")
    step_us = profile.total_us / profile.steps
    return (
        f"{text}; projected saving {time_text(saved_share * step_us)} of {time_text(step_us)} a "
        f"step ({saved_share:.1%})"
    )


def projected_share(session: Session, leaderboards: LeaderboardCache) -> float | None:
    """Returns the share of the profile's time that the confirmed gains would save."""
    profile, saving_us = session.profile, saving_per_step_us(session, leaderboards)
    if profile is None or saving_us is None or not profile.total_us:
        return None
    return saving_us * profile.steps / profile.total_us


def categories_text(profile: Profile) -> str | None:
    """Returns the share of the time that each kind of kernel takes, with the largest first."""
    if not profile.total_us:
        return None
    times_us: dict[str, float] = defaultdict(float)
    for row in profile.rows:
        times_us[row.kind] += row.time_us
    # A session keeps only the rows that reach its least share.
    times_us["small kernels"] = profile.total_us - sum(times_us.values())
    shares = sorted(((us / profile.total_us, kind) for kind, us in times_us.items()), reverse=True)
    return ", ".join(f"{kind} {share:.0%}" for share, kind in shares if share >= DEFAULT_MIN_SHARE)


def attainment_text(entry: QueueEntry) -> str:
    found = entry.found
    if found is None:
        return "distance from the roof unknown"
    side = f"the {found.bound} roof ({found.limit.source_text})"
    if found.value is None:
        return f"unknown: the formula gives {found.ratio:.0%} of {side}"
    return f"at {found.value:.0%} of {side}"
