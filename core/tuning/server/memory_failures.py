"""Closes the part of a space that asks at least as much memory as a launch that ran out of it."""

from collections.abc import Mapping, Sequence

from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session.records import Params, Target
from rocmtune.core.session.state import Session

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
"""They change how a step runs, but not whether the weights leave room for a cache."""


class MemoryFailures:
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
        return any(self._asks_as_much(params, *lesson) for lesson in self._lessons.values())

    def _directions(self, failed: Params, cause: str) -> dict[str, int]:
        """Any other change may have been the cause, so the lesson holds only where it is kept."""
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
