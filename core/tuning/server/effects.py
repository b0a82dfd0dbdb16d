"""Estimates what each of a trial's settings gains, from all that the search has measured."""

import math
from dataclasses import dataclass

import numpy as np

from rocmtune.core.search.additive_model import MUCH_DOUBT, AdditiveModel
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.space import SettingsSpace, search_space
from rocmtune.core.session import points
from rocmtune.core.session.records import Params, Target, Trial
from rocmtune.core.session.state import Session

_FEWEST_TRIALS = 12


@dataclass(frozen=True)
class Effect:
    """An effect is the logarithm of a speed-up, with its standard error."""

    gain: float
    error: float


def point_of(command: ServerCommand, space: SettingsSpace, trial: Trial) -> Params | None:
    """Returns a trial's point in the space, or None if it has a setting from outside it."""
    params = space.baseline | command.changes(trial.params)
    is_listed = all(value in space.choices.get(name, ()) for name, value in params.items())
    return params if is_listed else None


def effects_of(session: Session, target: Target, settings: Params) -> dict[str, Effect]:
    """Returns what each of these changes adds to the others, or nothing after only a few trials.

    Only the search's own launches count, so the answer stays the same while a leader is trimmed.
    """
    command = ServerCommand(points.server_of(target))
    space = search_space(command, target.device_count)
    known, scores = [], []
    for trial in session.trials_of(target):
        best = points.operating_point_of(session, trial, ["coarse"])
        point = point_of(command, space, trial) if trial.origin == "measured" else None
        if point and best and best.meets_limits and not best.is_disturbed:
            known.append(point)
            scores.append(math.log(max(best.metrics.get(target.objective, 0.0), 1e-9)))
    names = [name for name, value in settings.items() if value in space.choices.get(name, ())]
    if len(known) < _FEWEST_TRIALS or not names:
        return {}
    model = AdditiveModel(space, known, np.array(scores), MUCH_DOUBT, session.settings.seed)
    whole = space.baseline | {name: settings[name] for name in names}
    fewer = [whole | {name: space.baseline[name]} for name in names]
    means, sds = model.gains(model.positions([whole] * len(names)), model.positions(fewer))
    errors = np.sqrt(means.var(axis=0) + np.square(sds).mean(axis=0))
    return dict(zip(names, map(Effect, means.mean(axis=0).tolist(), errors.tolist()), strict=True))
