"""Decides whether a failed launch is tried again, doubts the machine, or closes part of a space."""

from collections.abc import Mapping, Sequence

from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session.records import Launch, Params, Target, Trial
from rocmtune.core.session.state import Session

_OF_THE_SETTINGS = ("flag", "layout", "model", "capacity", "slow")
_OF_MEMORY = ("no room", "out of memory")
_TRIES_OF_A_NEW_SERVER, _TRIES_OF_ONE_THAT_HAS_RUN = 2, 3
_FAILURES_UNDER_LOAD_OF_AN_UNSTABLE_SERVER = 2
_STREAK = 3

# 1 where more of a setting asks more of a GPU's memory, -1 where less does, 0 with no known order.
_COMMON = {
    **{"tp": -1, "pp": -1, "max_seqs": 1, "max_batched_tokens": 1, "context": 1},
    **{"dp": 0, "ep": 0, "kv_dtype": 0, "speculative": 0},
}
_DIRECTIONS = {
    # A larger fraction makes room for the KV cache, and takes it from everything else.
    "no room": _COMMON | {"memory_fraction": -1},
    "out of memory": _COMMON | {"memory_fraction": 1},
    "occupied": {"memory_fraction": 1},
}
_SPEED_ONLY = ("aiter", "attention")
"""These roles change how a step runs, but not whether the weights leave room for a cache."""


def deserves_another_try(causes: Sequence[str | None], *, has_run: bool) -> bool:
    """Returns whether a server may have failed by chance.

    `causes` are those of its failures since it last ran, the latest last.
    """
    if has_run or causes[-1] == "killed":
        return len(causes) < _TRIES_OF_ONE_THAT_HAS_RUN
    is_certain = causes[-1] in _OF_THE_SETTINGS + _OF_MEMORY
    return not is_certain and len(causes) < _TRIES_OF_A_NEW_SERVER


def trial_deserves_another_try(session: Session, trial: Trial) -> bool:
    """Returns whether a trial whose launch has failed is launched again.

    A candidate that keeps dying under load is not safe to export, however often it survives.
    """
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
    """Returns whether the latest failures call for a launch of the baseline, which has run before.

    If that fails too, the fault is not the candidates'. A session does not end on such a doubt.
    """
    failures = latest_failures(list(session.launches.values()))
    causes = [launch.cause for launch in failures if launch.cause not in _OF_THE_SETTINGS]
    return len(causes) >= (1 if is_ending else _STREAK) or "occupied" in causes


class MemoryFailures:
    """Memory failures close the part of a space that asks as much as a launch that ran out."""

    def __init__(self, session: Session, target: Target, command: ServerCommand) -> None:
        self._command = command
        trials = [trial for trial in session.trials_of(target) if trial.origin == "measured"]
        fitted = [trial for trial in trials if trial.state == "complete"]
        self._lessons: dict[int, tuple[Params, Mapping[str, int]]] = {}
        for trial in trials:
            launches = session.launches_of(trial)
            cause = launches[-1].cause if launches and trial.state == "failed" else None
            if cause not in _DIRECTIONS:
                continue
            directions = self._directions(trial.params, cause)
            # If something as demanding has run, these settings were not the cause.
            if not any(self._asks_as_much(ran.params, trial.params, directions) for ran in fitted):
                self._lessons[trial.id] = trial.params, directions

    @property
    def trial_ids(self) -> Sequence[int]:
        return list(self._lessons)

    def dooms(self, params: Params) -> bool:
        """Returns whether these settings ask at least as much memory as some that failed."""
        return any(self._asks_as_much(params, *lesson) for lesson in self._lessons.values())

    def _directions(self, failed: Params, cause: str) -> dict[str, int]:
        """Returns which way each setting asks for more memory.

        Any other change may have been the cause, so the lesson holds only where that is kept.
        """
        command, roles = self._command, self._command.adapter.roles
        harmless = _SPEED_ONLY if cause == "no room" else ()
        others = {
            name: 0 for name in command.changes(failed) if command.role_of(name) not in harmless
        }
        return others | {roles[role]: d for role, d in _DIRECTIONS[cause].items() if role in roles}

    def _asks_as_much(self, ours: Params, theirs: Params, directions: Mapping[str, int]) -> bool:
        def holds(name: str, direction: int) -> bool:
            mine, other = (p.get(name, self._command.baseline_value(name)) for p in (ours, theirs))
            if isinstance(mine, str) or isinstance(other, str) or not direction:
                return mine == other
            return (mine - other) * direction >= 0

        return all(holds(name, direction) for name, direction in directions.items())
