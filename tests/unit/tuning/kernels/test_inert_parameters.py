"""The warning about a parameter that does nothing, on made-up timings and on a real command."""

import itertools
import json
import random

import pytest
from support.sessions import add_trial, new_session

from rocmtune.core.session.records import Measurement
from rocmtune.core.tuning.kernels.inert_parameters import warnings_about


def warned(folder, space, time_of, noise, seed=0, shapes=1):
    """The parameters that are called inert after a grid search. A time of None is a failure."""
    writer = new_session(folder, [(m, 8, 8) for m in range(1, 1 + shapes)])
    generator = random.Random(seed)
    grid = [dict(zip(space, each, strict=True)) for each in itertools.product(*space.values())]
    with writer.transaction():
        for target in writer.session.targets.values():
            target.spec = {"definition": "mine", "baseline": json.dumps(grid[0])}
            times = [time_of(target.id, **params) for params in grid]
            finalists = [0, *sorted(range(len(grid)), key=lambda i: times[i] or 1e9)[:10]]
            for index, (params, time_us) in enumerate(zip(grid, times, strict=True)):
                state = "complete" if time_us else "failed"
                trial = add_trial(
                    writer, target_id=target.id, params=params if index else {}, state=state
                )
                counts = {"coarse": 1, "precise": 5 if index in finalists else 0}
                for stage in (stage for stage in counts if counts[stage] and time_us):
                    draws = [generator.lognormvariate(0, noise) for _ in range(counts[stage])]
                    blank = {"metrics": {}, "conditions": {}, "devices": []}
                    samples = [time_us * draw for draw in draws]
                    writer.save(
                        Measurement(trial_id=trial.id, stage=stage, samples=samples, **blank)
                    )
    return [warning.split("`")[1] for warning in warnings_about(writer.session)]


@pytest.mark.parametrize(
    ("time_of", "noise", "fewest", "most"),
    [
        (lambda shape, index: 100, 0.03, 17, 20),
        (lambda shape, index: 100, 0.0, 20, 20),
        (lambda shape, index: 100 + index, 0.03, 0, 0),
        (lambda shape, index: 100 + index / 5, 0.0, 0, 0),
        (lambda shape, index: 88 if (shape, index) == (2, 7) else 100, 0.03, 0, 0),
        (lambda shape, index: None if index == 5 else 100, 0.03, 0, 0),
        (lambda shape, index: 100, 0.3, 0, 0),
    ],
    ids=["inert", "constant", "slope", "slight", "one point", "a failure", "too noisy to tell"],
)
def test_how_often_a_parameter_is_called_inert(tmp_path, time_of, noise, fewest, most):
    runs = (
        warned(tmp_path / str(seed), {"index": range(12)}, time_of, noise, seed, shapes=3)
        for seed in range(20)
    )
    assert fewest <= sum(map(len, runs)) <= most


def test_an_inert_parameter_is_found_beside_ones_that_matter(tmp_path):
    def time_of(shape, tile, flag, only_with_small_tiles):
        return 100 * tile + (20 if only_with_small_tiles and tile == 1 else 0)

    space = {"tile": [1, 2, 3], "flag": ["a", "b", "c"], "only_with_small_tiles": [False, True]}
    assert warned(tmp_path, space, time_of, 0.01) == ["flag"]
