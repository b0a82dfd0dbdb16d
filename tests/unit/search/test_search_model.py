"""The shared model, on made-up landscapes whose best is known, and `rocmtune replay`."""

import dataclasses
import itertools
import json
import math
import random
import statistics
import threading
from pathlib import Path

import numpy as np
import pytest
from support.sessions import CPU, add_trial, amd_environment, new_session

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.landscape import Landscape, read_landscape
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.space import Estimate, Space
from rocmtune.core.search.surrogate import Surrogate, SurrogateCache
from rocmtune.core.session import places
from rocmtune.core.session.settings import Settings
from rocmtune.core.tuning.kernels import warm_start
from rocmtune.core.tuning.kernels.replay import replay
from rocmtune.core.tuning.kernels.study import TargetSearch

GRID = Space({name: range(12) for name in "abc"})


def slope(params):
    return 1 + abs(params["a"] - 8) + 0.1 * abs(params["b"] - 3)


def search(writer, target_id, knowledge, count, space=GRID, provider="cpu", cost=slope):
    found = TargetSearch(
        writer.session, writer.session.targets[target_id], {provider: space}, knowledge
    )
    trials = []
    for _ in range(count):
        params = found.propose().params
        trials.append(
            add_trial(writer, cost(params), params=params, target_id=target_id, provider=provider)
        )
    found.learn()
    return found, [trial.params for trial in trials]


def test_a_second_shape_starts_where_the_first_has_led(tmp_path):
    writer, knowledge = new_session(tmp_path, [(4, 32, 64), (8, 32, 64)]), SurrogateCache(0)
    first, _ = search(writer, 1, knowledge, 30)
    _, proposed = search(writer, 2, knowledge, 3)
    assert [params["a"] for params in proposed] == [8] * 3
    weights = first.importance("cpu")
    assert next(iter(weights)) == "a" and weights["a"] > 0.8
    assert sum(weights.values()) == pytest.approx(1)


def test_a_target_that_ends_before_the_first_fit_still_gets_its_importance(tmp_path):
    writer = new_session(tmp_path)
    for a, b in itertools.product((0, 4, 8), (0, 3, 9)):
        add_trial(writer, slope(point := {"a": a, "b": b, "c": 0}), params=point)
    found, _ = search(writer, 1, SurrogateCache(0, in_background=True), 0)
    assert next(iter(found.importance("cpu"))) == "a"


def test_a_flat_list_of_solutions_is_learnt_across_shapes():
    generator = random.Random(0)
    quality = [generator.uniform(1, 3) for _ in range(2000)]
    shapes = {
        (m, 64, 64): [
            ({"solution": i}, m * q * generator.uniform(1, 1.02)) for i, q in enumerate(quality)
        ]
        for m in range(1, 13)
    }

    found = replay(Landscape("", shapes), Settings(trials=8))
    # The best of 8 drawn alone from 1 to 3 is 2/9 short on average.
    assert statistics.mean(each.ratio for each in found) - 1 < (2 / 9) / 2


def test_a_fit_in_the_background_holds_up_no_proposal(tmp_path, monkeypatch):
    may_end = threading.Event()
    monkeypatch.setattr(Surrogate, "_fit", lambda *_: may_end.wait())
    _, proposed = search(new_session(tmp_path), 1, SurrogateCache(0, in_background=True), 20)
    may_end.set()
    assert len({str(params) for params in proposed}) == 20


def test_a_result_steers_the_search_before_any_fit_has_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(Surrogate, "_fit", lambda *_: None)
    _, proposed = search(new_session(tmp_path), 1, SurrogateCache(0), 40)
    # A point that is drawn at random is 3.5 steps off on average.
    assert statistics.mean(abs(params["a"] - 8) for params in proposed[20:]) < 2


def test_the_first_trials_are_spread_out(tmp_path):
    def closest(seed):
        _, proposed = search(new_session(tmp_path / str(seed), seed=seed), 1, SurrogateCache(0), 12)
        pairs = itertools.combinations(proposed, 2)
        return min(math.dist(a.values(), b.values()) for a, b in pairs)

    space_filling = statistics.mean(map(closest, range(6)))
    # The closest two of 12 random points are 1.6 steps apart on average.
    assert space_filling > 2.4


def test_the_search_leaves_a_basin_that_it_has_exhausted(tmp_path):
    def two_basins(params):
        point = list(params.values())
        return min(1.5 + 0.1 * math.dist(point, (2, 2, 2)), 1 + 0.2 * math.dist(point, (10, 9, 10)))

    def best(seed):
        writer = new_session(tmp_path / str(seed), seed=seed)
        with writer.transaction():
            for point in itertools.product((0, 2, 4), repeat=3):
                add_trial(
                    writer,
                    two_basins(params := dict(zip("abc", point, strict=True))),
                    params=params,
                )
        return min(map(two_basins, search(writer, 1, SurrogateCache(seed), 24, cost=two_basins)[1]))

    assert all(best(seed) < 1.5 for seed in range(4))


def test_a_replay_keeps_candidates_waiting_for_their_results(monkeypatch):
    asked, waiting, propose = [], [], TargetSearch.propose

    def watched(search):
        waiting.append(sum(trial.state == "queued" for trial in asked))
        asked.append(propose(search))
        return asked[-1]

    monkeypatch.setattr(TargetSearch, "propose", watched)
    landscape = Landscape("", {None: [(params, slope(params)) for params in GRID]})
    assert replay(landscape, Settings(trials=6), ahead=3)[0].trials == 6
    assert waiting == [0, 1, 2, 2, 2, 2]
    assert all(trial.state == "complete" for trial in asked)


def test_a_waiting_candidate_leaves_less_to_learn_but_changes_no_prediction(tmp_path):
    writer, knowledge = new_session(tmp_path), SurrogateCache(0)
    found, _ = search(writer, 1, knowledge, 14)
    model, own = knowledge.of(writer.session.targets[1], "cpu", GRID)
    trial = found.propose()
    row = own.encoder.encode(own.encoder.positions_of([trial.params]))
    before = model.posterior(own)
    mean, deviation = before.predict(row)

    writer.save(trial)
    found.learn()
    later_mean, later_deviation = model.posterior(own).predict(row)
    assert later_mean == pytest.approx(mean, abs=1e-2)
    assert later_deviation < deviation / 1.5
    before.expect(row)
    assert before.predict(row)[1] == pytest.approx(later_deviation, rel=0.05)


def test_a_slow_first_result_is_no_winner_to_the_other_shapes(tmp_path):
    def estimate(columns):
        return Estimate(np.full(len(columns["a"]), 20.0), 10.0, [])

    space, knowledge = dataclasses.replace(GRID, estimate=estimate), SurrogateCache(0)
    writer = new_session(tmp_path, [(4, 32, 64), (8, 32, 64), (16, 32, 64)])
    points = [{"a": 1, "b": 1, "c": 1}, {"a": 11, "b": 11, "c": 11}]
    for target_id, params, time_us in zip((1, 3), points, (90, 11), strict=True):
        add_trial(writer, time_us, params=params, target_id=target_id)
        search(writer, target_id, knowledge, 0, space)
    model, own = knowledge.of(writer.session.targets[2], "cpu", space)
    (slow, fast), _ = model.posterior(own).predict(
        own.encoder.encode(own.encoder.positions_of(points))
    )
    assert slow > fast + 1


def test_a_proposal_looks_at_a_bounded_sample_that_keeps_the_best(tmp_path, monkeypatch):
    writer, knowledge = new_session(tmp_path), SurrogateCache(0)
    points = random.Random(0).sample(list(GRID), 600)
    with writer.transaction():
        for params in points:
            add_trial(writer, slope(params), params=params)
    seen = []
    monkeypatch.setattr(Surrogate, "_fit", lambda _, observations: seen.append(observations))
    search(writer, 1, knowledge, 1)
    kept = [dict(zip("abc", row, strict=True)) for row in seen[0].rows.values.tolist()]
    assert len(kept) < 200
    assert all(params in kept for params in sorted(points, key=slope)[:3])
    assert max(map(slope, kept)) > 9


def test_of_equal_candidates_one_that_is_compiled_comes_first(tmp_path):
    space = dataclasses.replace(GRID, binary_of=lambda params: (params["a"], params["b"]))
    _, proposed = search(
        new_session(tmp_path), 1, SurrogateCache(0), 30, space, cost=lambda params: 1
    )
    binaries = [space.binary_of(params) for params in proposed]
    assert sum(binary in binaries[:index] for index, binary in enumerate(binaries)) >= 12


def test_our_gemm_starts_from_its_estimate_and_leaves_no_amd_option_out(tmp_path):
    environment = amd_environment()
    writer = new_session(tmp_path, [(4096, 4096, 4096)], environment)
    space = registry.spaces("gemm", writer.session.targets[1].spec, environment)["triton"]
    _, proposed = search(
        writer,
        1,
        SurrogateCache(0),
        24,
        space,
        "triton",
        lambda p: 100 + 50 * abs(p["waves_per_eu"] - 2),
    )
    assert all(params in space for params in proposed)
    assert min(params["block_m"] * params["block_n"] for params in proposed[:3]) >= 64 * 64
    assert any(params["waves_per_eu"] == 2 for params in proposed)


@pytest.mark.parametrize(
    ("environment", "settings", "count"),
    [
        (CPU, {}, 2),
        (CPU, {"warm_start": False}, 0),
        (CPU, {"cache": "warm"}, 0),
        (dataclasses.replace(CPU, name="Another CPU"), {}, 0),
    ],
)
def test_only_earlier_sessions_on_the_same_setup_are_learnt_from(environment, settings, count):
    earlier = new_session(Path("earlier"))
    space = registry.spaces("gemm", earlier.session.targets[1].spec, CPU)["cpu"]
    for params in itertools.islice(space, 2):
        add_trial(earlier, 5, params=params)
    add_trial(earlier, 5, params={"of": "an older space"})
    places.remember(Path("earlier"))
    now = new_session(Path("now"), environment=environment, **settings)
    assert warm_start.recall(SurrogateCache(0), now.session, environment) == count


def test_a_replay_cannot_see_the_times_that_it_did_not_ask_for(monkeypatch):
    asked, propose = [], TargetSearch.propose
    monkeypatch.setattr(TargetSearch, "propose", lambda s: asked.append(propose(s)) or asked[-1])

    def run(cost):
        asked.clear()
        replay(
            Landscape("", {None: [(params, cost(params)) for params in GRID]}), Settings(trials=20)
        )
        return [trial.params for trial in asked]

    seen = run(slope)
    assert run(lambda params: slope(params) if params in seen else 0.001) == seen


def test_a_kernel_tuner_cache_is_read_even_if_its_run_was_cut_off():
    times = {16: 2.5, 32: "RuntimeFailedConfig", 64: "InvalidConfig"}
    entries = "".join(f'"{x}": {json.dumps({"x": x, "time": t})},\n' for x, t in times.items())
    Path("cache.json").write_text(
        '{"device_name": "MI250X", "tune_params_keys": ["x"], "cache": {' + entries
    )
    expected = Landscape("MI250X", {None: [({"x": 16}, 2500), ({"x": 32}, math.inf)]})
    assert read_landscape(Path("cache.json")) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1: a landscape's header"),
        ("a,time_ms\n", "holds no configurations"),
        ("a,time_ms\n1,2\n2,fast\n", "line 3: time_ms is 'fast'"),
        ("a,time_ms\n1\n", "line 2: 1 values under a header of 2"),
        ("a,Time_ms,Status\n1,2,ok.\n", "line 2: status is 'ok.'"),
        ('{"cache": {}}', "not a Kernel Tuner cache"),
    ],
)
def test_a_bad_landscape_is_explained(text, cause):
    Path("bad").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_landscape(Path("bad"))
