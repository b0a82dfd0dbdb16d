"""Closes the part of a space that asks at least as much memory as a launch that ran out of it."""

from collections.abc import Mapping, Sequence

from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session.records import Params, Target
from rocmtune.core.session.server_run import Setting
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


class MemoryFailures:
    def __init__(self, session: Session, target: Target, command: ServerCommand) -> None:
        self._command = command
        trials = session.trials_of(target)
        fitted = [
            command.by_role(trial.params)
            for trial in trials
            if trial.state == "complete" and trial.origin == "measured"
        ]
        self._lessons: list[tuple[int, Params, Mapping[str, int]]] = []
        for trial in trials:
            launches = session.launches_of(trial)
            cause = launches[-1].cause if launches and trial.state == "failed" else None
            failed, directions = command.by_role(trial.params), _DIRECTIONS.get(cause or "")
            # If something as demanding has run, these settings were not the cause.
            if directions and not any(_asks_as_much(ran, failed, directions) for ran in fitted):
                self._lessons.append((trial.id, failed, directions))

    @property
    def trial_ids(self) -> Sequence[int]:
        return [trial_id for trial_id, _, _ in self._lessons]

    def dooms(self, params: Params) -> bool:
        by_role = self._command.by_role(params)
        return any(_asks_as_much(by_role, failed, order) for _, failed, order in self._lessons)


def _asks_as_much(ours: Params, theirs: Params, directions: Mapping[str, int]) -> bool:
    def holds(mine: Setting, other: Setting, direction: int) -> bool:
        if isinstance(mine, str) or isinstance(other, str) or not direction:
            return mine == other
        return (mine - other) * direction >= 0

    return all(holds(ours[role], theirs[role], d) for role, d in directions.items() if role in ours)
