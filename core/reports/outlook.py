"""When a running session will end."""

from rocmtune.core.io.display import duration_text
from rocmtune.core.session.ranking import LeaderboardCache
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.server.budget import Budget

_SHARE_OF_THE_SEARCH = 0.85
_LEAST_PROGRESS = 0.03


def progress_of(session: Session, standings: LeaderboardCache) -> float | None:
    """From 0 to 1; None where only the clock will end the search."""
    if session.phases or (limit := session.settings.trial_limit) is None:
        return None
    if target := session.server_target:
        budget = Budget.of(session, target)
        trials = min(limit, budget.space_size or limit) - 1
        planned = trials + budget.baseline_repeats + budget.relaunches + budget.confirming_launches
        return min(session.launch_count / planned, 0.99) if budget.is_measured else None
    shares = [
        1
        if target.state == "done"
        else _SHARE_OF_THE_SEARCH * min(1, standings.of(target).trials_used / limit)
        for target in session.targets.values()
        if not target.pruned and target.state not in ("failed", "skipped")
    ]
    return sum(shares) / len(shares) if shares else None


def left_s(session: Session, progress: float | None) -> float | None:
    """At the pace so far, and no later than its time allows."""
    elapsed_s, limit_s = session.run.elapsed_s, session.settings.time_s
    found = [] if limit_s is None else [max(0.0, limit_s - elapsed_s)]
    if progress and progress >= _LEAST_PROGRESS:
        found.append(elapsed_s * (1 - progress) / progress)
    return min(found, default=None) if session.engine_pid else None


def clock_text(session: Session, progress: float | None) -> str:
    text, remaining_s = duration_text(session.run.elapsed_s), left_s(session, progress)
    if remaining_s is not None:
        return f"{text}, ~{duration_text(remaining_s)} left"
    limit_s = session.settings.time_s
    return f"{text} of {duration_text(limit_s)}" if limit_s else text
