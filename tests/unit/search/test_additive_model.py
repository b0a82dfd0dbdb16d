"""What is learnt from trials that each change many settings, and from those that fail."""

import random

import numpy as np
import optuna
import pytest

from rocmtune.core.kernels.space import Space
from rocmtune.core.search import samplers
from rocmtune.core.search.additive_model import MUCH_DOUBT, AdditiveModel
from rocmtune.core.search.gaussian_sampler import CONSTRAINTS, GaussianSampler
from rocmtune.core.search.start_chances import Failure, StartChances

SWITCHES = Space({f"s{i}": ("off", "on") for i in range(16)})
OFF = dict.fromkeys(SWITCHES.choices, "off")


def test_two_effects_among_sixteen_settings_are_found_in_fewer_trials_than_settings():
    luck = random.Random(0)
    known = [OFF, *(SWITCHES.random_point(luck) for _ in range(12))]
    scores = [0.2 * (p["s3"] == "on") - 0.15 * (p["s9"] == "on") for p in known]
    noisy = np.array([score + luck.gauss(0, 0.01) for score in scores])
    model = AdditiveModel(SWITCHES, known, noisy, MUCH_DOUBT, 0)
    singles = model.positions([OFF | {name: "on"} for name in OFF])
    gains = model.gains(singles, model.positions([OFF] * 16))[0].mean(axis=0)
    assert gains == pytest.approx([{3: 0.2, 9: -0.15}.get(i, 0) for i in range(16)], abs=0.04)


def test_a_value_is_tried_with_the_one_that_it_needs_though_that_has_lost_a_little():
    choices = dict.fromkeys(("needed", "needy", "other", "untried"), ("off", "on"))
    space = Space(
        choices, lambda p: p["needy"] == "off" or p["needed"] == "on", importance={"needy": 0.2}
    )
    off = dict.fromkeys(choices, "off")
    tried = {"": 1.0, "needed": 0.9, "other": 1.0}
    study = optuna.create_study(directions=["maximize"])
    for name, speed in tried.items():
        past = optuna.trial.create_trial(
            value=speed,
            params=samplers.encode(space, off | {name: "on"}),
            distributions=samplers.distributions(space),
            system_attrs={CONSTRAINTS: [-1.0]},
        )
        study.add_trial(past)

    def reach(point, changes):
        point = point | changes
        return point | {"needed": "on"} if point["needy"] == "on" else point

    sampler = GaussianSampler(space, lambda p: "on" in (p["needy"], p["untried"]), reach=reach)
    sampler.generator.seed(0)
    assert sampler.choose(study, None, {})["needy"] == "on"


def chances(ran, failed, asked, blamed=()):
    """Each point is the positions of a size, whose baseline is the largest, and four switches."""
    space = Space({"size": (1, 2, 4, 8), **dict.fromkeys("abcd", ("off", "on"))})

    def rows(texts):
        return np.array([list(map(int, text)) for text in texts.split()])

    failures = [Failure(point, blamed) for point in rows(failed)] if failed else []
    return StartChances(space, rows(f"30000 {ran}"), failures).of(rows(asked))


def test_a_group_that_failed_is_split_and_its_values_are_cleared_as_they_run():
    whole, half = chances("", "31111", "31111 31100")
    assert whole == 0 and 0.3 < half < 0.5
    assert list(chances("31110", "31111", "30001 31010")) == [0, 1]


def test_a_failure_that_points_to_a_number_closes_those_beyond_it_and_no_switch():
    beyond, nearer, switches = chances("", "11111", "00000 20000 31111", blamed=["size"])
    assert beyond == 0 and nearer > 0.9 and switches > 0.9


def test_a_value_that_has_run_is_not_closed_by_one_failure_among_others():
    assert chances("31000 30100", "31100", "31000 30100").min() == 0.5


def test_new_values_count_as_riskier_once_others_have_failed():
    assert chances("", "31000 30100", "30011") < chances("31100", "", "30011") - 0.2
