"""Tells a launch that failed by chance from one that will fail again."""

from collections.abc import Sequence

from rocmtune.core.session.records import Launch, Trial
from rocmtune.core.session.state import Session

_OF_THE_SETTINGS = ("flag", "layout", "model", "capacity", "slow")
_OF_MEMORY = ("no room", "out of memory")
_TRIES_OF_A_NEW_SERVER, _TRIES_OF_ONE_THAT_HAS_RUN = 2, 3
_FAILURES_UNDER_LOAD_OF_AN_UNSTABLE_SERVER = 2
_STREAK = 3


def deserves_another_try(causes: Sequence[str | None], *, has_run: bool) -> bool:
    """`causes` are those of a server's failures since it last ran, the latest last."""
    if has_run or causes[-1] == "killed":
        return len(causes) < _TRIES_OF_ONE_THAT_HAS_RUN
    is_certain = causes[-1] in _OF_THE_SETTINGS + _OF_MEMORY
    return not is_certain and len(causes) < _TRIES_OF_A_NEW_SERVER


def trial_deserves_another_try(session: Session, trial: Trial) -> bool:
    """A candidate that keeps dying under load is not safe to export, however often it survives."""
    launches = session.launches_of(trial)
    crashes = [e for e in launches if e.state == "failed" and e.start_s and e.cause != "killed"]
    if not trial.is_baseline and len(crashes) >= _FAILURES_UNDER_LOAD_OF_AN_UNSTABLE_SERVER:
        return False
    has_run = any(launch.state == "complete" for launch in launches)
    return deserves_another_try([e.cause for e in latest_failures(launches)], has_run=has_run)


def latest_failures(launches: Sequence[Launch]) -> list[Launch]:
    """Returns the failed launches that came after the last complete one."""
    found: list[Launch] = []
    for launch in launches:
        if launch.state == "complete":
            found = []
        elif launch.state == "failed":
            found.append(launch)
    return found


def doubts_the_machine(session: Session, *, is_ending: bool) -> bool:
    """Whether the latest failures call for a launch of the baseline, which is known to run.

    If that fails too, the fault is not the candidates'. A session does not end on such a doubt.
    """
    failures = latest_failures(list(session.launches.values()))
    causes = [launch.cause for launch in failures if launch.cause not in _OF_THE_SETTINGS]
    return len(causes) >= (1 if is_ending else _STREAK) or "occupied" in causes
