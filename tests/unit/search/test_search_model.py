"""The shared model, on made-up landscapes whose best is known, and `rocmtune replay`."""

import dataclasses
import itertools
import json
import math
import random
import statistics
import threading
from pathlib import Path

import pytest
from support.sessions import CPU, add_trial, amd_environment, new_session

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.landscape import Landscape, read_landscape
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.space import Space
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
