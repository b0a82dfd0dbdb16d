import statistics

import pytest
from support.sessions import add_trial, new_session

from rocmtune.core.client.commands import Control
from rocmtune.core.engine import controls
from rocmtune.core.kernels.space import Space
from rocmtune.core.tuning.kernels.study import TargetSearch

SAMPLERS = ["model", "tpe", "random", "grid"]
SMALL = Space({"a": (1, 2, 4, 8), "b": (1, 2, 3), "c": ("x", "y")}, lambda p: p["a"] * p["b"] < 16)
LARGE = Space({name: range(12) for name in "abc"})


def bowl(params):
    return 1 + sum((value - 8) ** 2 for value in params.values() if isinstance(value, int))


def search(writer, space, count):
    """Up to `count` proposals from a search that is rebuilt from the store."""
    target_search = TargetSearch(writer.session, writer.session.targets[1], {"cpu": space})
    proposed = []
    while len(proposed) < count and (trial := target_search.propose()):
        proposed.append(add_trial(writer, bowl(trial.params), params=trial.params).params)
    return proposed


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_valid_candidate_comes_once_even_across_a_restart(tmp_path, sampler):
    writer = new_session(tmp_path, sampler=sampler)
    proposed = search(writer, SMALL, 9) + search(writer, SMALL, 99)
    assert sorted(map(str, proposed)) == sorted(map(str, SMALL))
    assert len(proposed) == 20


@pytest.mark.parametrize("sampler", ["model", "tpe", "random"])
def test_the_seed_decides_the_sequence_and_a_restart_does_not(tmp_path, sampler):
    whole, halves, other = (
        new_session(tmp_path / name, sampler=sampler, seed=seed)
        for name, seed in (("whole", 1), ("halves", 1), ("other", 2))
    )
    sequence = search(whole, LARGE, 16)
    assert search(halves, LARGE, 10) + search(halves, LARGE, 6) == sequence
    assert search(other, LARGE, 16) != sequence


@pytest.mark.parametrize("guided", ["model", "tpe"])
def test_a_guided_search_learns_from_the_timings(tmp_path, guided):
    def late_cost(sampler):
        sessions = [
            new_session(tmp_path / f"{sampler}{s}", sampler=sampler, seed=s) for s in range(2)
        ]
        return statistics.mean(bowl(p) for w in sessions for p in search(w, LARGE, 40)[20:])

    assert late_cost(guided) < late_cost("random") / 2


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_rule_closes_a_region_until_it_is_undone(tmp_path, sampler):
    writer = new_session(tmp_path, sampler=sampler)
    controls.apply(writer, Control("prune", rule="a<=2, c=x"))
    assert not [p for p in search(writer, SMALL, 99) if p["a"] <= 2 and p["c"] == "x"]
    controls.undo(writer)
    assert len(search(writer, SMALL, 99)) == 6


def test_every_other_proposal_is_next_to_a_pin(tmp_path):
    writer = new_session(tmp_path, sampler="random")
    pin = add_trial(writer, 99, params={"a": 2, "b": 2, "c": 2}, pinned=True)
    assert all(params in LARGE.neighbours(pin.params) for params in search(writer, LARGE, 10)[::2])


def test_a_space_of_one_point_ends(tmp_path):
    assert search(new_session(tmp_path), Space({"a": (3,)}), 5) == [{"a": 3}]
