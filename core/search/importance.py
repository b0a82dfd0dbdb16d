"""Which of a target's parameters its time depends on, as the model sees it."""

import itertools
import random

import numpy as np

from rocmtune.core.search.features import Encoder
from rocmtune.core.search.surrogate import Surrogate

_POINTS = 128
_DRAWS = 2000


def importance(model: Surrogate, encoder: Encoder) -> dict[str, float]:
    """Each one's share of the change in predicted time when it alone is drawn afresh."""
    space, generator = encoder.space, random.Random(0)
    draws = (space.random_point(generator) for _ in range(_DRAWS))
    points = encoder.positions_of(list(itertools.islice(filter(space.is_valid, draws), _POINTS)))
    model.await_a_first_fit()
    if not model.is_fitted or len(points) < 2:
        return {}
    variants = np.tile(points, (1 + len(encoder.names), 1, 1))
    for axis in range(len(encoder.names)):
        variants[1 + axis, :, axis] = np.roll(points[:, axis], 1)
    predicted = model.predict(encoder, np.concatenate(variants)).mean(axis=0)
    usual, *changed = predicted.reshape(len(variants), -1)
    pairs = zip(encoder.names, changed, strict=True)
    effects = {name: float(np.square(each - usual).mean()) for name, each in pairs}
    total = sum(effects.values())
    ranked = sorted(effects.items(), key=lambda pair: -pair[1])
    return {name: effect / total for name, effect in ranked if effect}
