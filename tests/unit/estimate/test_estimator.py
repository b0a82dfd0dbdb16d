"""The end-to-end estimator against arithmetic, and its calibration against made-up truths."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.estimates import (
    DENSE,
    HEADER,
    HUGE,
    SPARSE,
    case_of,
    estimator_of,
    flow_of,
    folder_of,
    model_of,
)

from rocmtune.core.errors import InputError
from rocmtune.core.estimate import calibration, fit, results_table
from rocmtune.core.estimate.deployment import Layout
from rocmtune.core.estimate.kernel_model import Constants, KernelModel
from rocmtune.core.estimate.replica import DoesNotFitError
from rocmtune.core.estimate.simulator import Observation, Simulator
from rocmtune.core.estimate.system import system_named

MI300X_BYTES_S = 5.3e12


def test_sizes_are_those_of_the_arithmetic():
    layer = 8192 * (8192 + 2 * 1024) + 8192 * 8192 + 3 * 8192 * 28672
    ends = 2 * 128000 * 8192
    assert model_of(DENSE).weight_bytes(4, 4) == 2 * (80 * layer + ends) / 4
    assert model_of(DENSE, "fp8").weight_bytes(1, 1) == 80 * layer + 2 * ends
    assert model_of(DENSE).kv_bytes(1000, 2, "fp8") == 1000 * 80 * 2 * 4 * 128
    # A KV head cannot be halved, so more ranks than heads hold copies.
    few = model_of(DENSE | {"num_key_value_heads": 2})
    assert few.kv_bytes(1, 8, "bf16") == few.kv_bytes(1, 2, "bf16")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba"}, "the layers of 'mamba' models are not known"),
        ({"layer_types": ["full_attention", "convolution"] * 40}, "'convolution' are not known"),
        ({"layer_types": ["full_attention"] * 3}, "lists 3 layers, and the model has 80"),
    ],
)
def test_an_architecture_that_it_cannot_model_is_refused_by_name(change, cause):
    with pytest.raises(InputError, match=cause):
        model_of(DENSE | change)


def test_the_bound_of_one_stream_is_one_reading_of_the_weights():
    read_bytes = model_of(DENSE).weight_bytes(1, 1) - 2 * 128000 * 8192
    bound = flow_of(DENSE, Layout(1), 1, mode="sol")
    assert bound.tpot_ms == pytest.approx(read_bytes / MI300X_BYTES_S * 1000, rel=0.01)


@pytest.mark.parametrize("config", [DENSE, SPARSE])
@pytest.mark.parametrize("framework", ["vllm", "sglang", "atom"])
def test_no_estimate_beats_its_bound_and_more_load_never_shortens_a_token(config, framework):
    split = Layout(2, dp=2, prefill=Layout(4))
    for layout in (Layout(8), Layout(2, 2, 2), Layout(4, dp=2, ep=True), split):
        last_ms = 0
        for load in (1, 3, 32, 500):
            ours, bound = (
                flow_of(config, layout, load, mode=mode, framework=framework)
                for mode in ("empirical", "sol")
            )
            assert 0 < ours.output_tok_s < bound.output_tok_s and ours.tpot_ms > bound.tpot_ms
            assert ours.tpot_ms >= last_ms * 0.999
            last_ms = ours.tpot_ms


def test_few_tokens_read_only_the_experts_that_they_touch():
    one, many = (flow_of(SPARSE, Layout(1), n, mode="sol", input_tokens=8) for n in (1, 256))
    all_ms = model_of(SPARSE).weight_bytes(1, 1) / MI300X_BYTES_S * 1000
    assert one.tpot_ms < all_ms / 10 and many.tpot_ms > 0.95 * all_ms


def test_prompts_stall_decoding_unless_other_gpus_take_them():
    def slowdown(layout):
        short, long = (flow_of(DENSE, layout, 64, input_tokens=n) for n in (64, 4096))
        return long.tpot_ms / short.tpot_ms

    assert slowdown(Layout(4)) > 2 > 1.3 > slowdown(Layout(4, prefill=Layout(4)))


def test_moving_the_kv_cache_is_part_of_the_first_token():
    def ttft_ms(kv_dtype):
        layout = Layout(1, kv_dtype=kv_dtype, prefill=Layout(1, kv_dtype=kv_dtype))
        return flow_of(DENSE, layout, 1, input_tokens=8192, mode="sol").ttft_ms

    saved_bytes = 8192 * 80 * 2 * 8 * 128
    link_bytes_s = system_named("mi300x").link_bytes_s(2)
    saved_ms = ttft_ms("bf16") - ttft_ms("fp8")
    assert saved_ms == pytest.approx(saved_bytes / link_bytes_s * 1000, rel=0.02)


def test_one_stream_leaves_all_stages_of_a_pipeline_but_one_idle():
    whole, staged, split = (flow_of(DENSE, e, 1) for e in (Layout(1), Layout(1, 4), Layout(4)))
    assert staged.tpot_ms > whole.tpot_ms > 2 * split.tpot_ms
    assert staged.capacity > 4 * whole.capacity


def test_past_a_full_kv_cache_load_only_adds_to_the_queue():
    def at(load):
        return flow_of(DENSE, Layout(1), load, input_tokens=8192, requests_per_stream=None)

    capacity = at(1).capacity
    full, double = at(capacity), at(2 * capacity)
    assert 5 < capacity < 20
    assert (double.output_tok_s, double.tpot_ms) == (full.output_tok_s, full.tpot_ms)
    request_ms = capacity * 256 / full.output_tok_s * 1000
    assert double.ttft_ms - full.ttft_ms == pytest.approx(request_ms)


def test_a_rate_is_served_until_the_server_is_saturated():
    light, heavy = (flow_of(load=rate, is_rate=True) for rate in (2, 2000))
    assert light.output_tok_s == pytest.approx(2 * 256, rel=0.01) and light.ttft_ms < 500
    draining_s = 60 * 2000 * 256 / heavy.output_tok_s
    assert draining_s > 600 and heavy.ttft_ms / 1000 == pytest.approx(draining_s / 2, rel=0.05)


def test_what_does_not_fit_says_how_large_it_is():
    with pytest.raises(DoesNotFitError, match=r"\d+ GB of weights on each GPU"):
        flow_of(HUGE, Layout(2))
    assert flow_of(HUGE, Layout(2), weights="fp8").capacity > 1


@pytest.mark.parametrize(
    ("options", "unvalidated"),
    [
        ({}, []),
        ({"weights": None}, ["bf16 weights"]),
        ({"layout": Layout(4, 2)}, ["pp"]),
        ({"layout": Layout(4, prefill=Layout(4))}, ["disaggregated"]),
        ({"framework": "atom"}, ["atom on mi300x"]),
    ],
)
def test_what_no_run_stands_behind_is_marked_and_has_the_wider_band(options, unvalidated):
    case, known = case_of(**{"weights": "fp8"} | options), calibration.shipped()
    trust = estimator_of(framework=case.framework.name).trust(case)
    assert trust.unvalidated == unvalidated
    assert trust.band == (known.band_of_other_models if unvalidated else known.band_of_known_models)
    assert trust.origins == {"empirical": 1}


def observations_under(constants, config=DENSE, loads=(1, 8, 64)):
    simulator = Simulator(KernelModel(system_named("mi300x"), constants, "empirical"))
    cases = [
        case_of(config, Layout(tp), load, input_tokens=tokens)
        for tp in (2, 8)
        for load in loads
        for tokens in (256, 4096)
    ]
    return [Observation(each, simulator.figures(each), f"tp{each.layout.tp}") for each in cases]


SLOW = Constants(weight_read_efficiency=0.45, gemm_efficiency=0.3, step_us=2000)


def test_a_fit_predicts_loads_that_it_has_not_seen_despite_a_wild_row():
    rows = observations_under(SLOW)
    rows.append(replace(rows[0], measured=(1.0, 900.0, 90_000.0)))
    fitted = fit.fit(rows)
    errors = fit.errors_of(fitted, observations_under(SLOW, loads=(3, 24)))
    assert np.abs(errors).max() < 0.1
    pooled = fitted.constants["*/*"].as_vector()
    assert fitted.constants_for("mi355x", "sglang").as_vector() == pytest.approx(pooled)


def test_a_few_of_the_operators_own_runs_move_the_estimates_to_them():
    [unseen, *_] = observations_under(SLOW, loads=(24,))
    before, after = (
        estimator_of(fresh=own).simulator.figures(unseen.case)[1] / unseen.measured[1]
        for own in ([], observations_under(SLOW))
    )
    assert before < 0.8 and after == pytest.approx(1, abs=0.06)


def test_the_shipped_calibration_is_scored_against_a_table_of_runs():
    folder_of(DENSE)
    header = f"{HEADER},ttft_mean_ms,tpot_mean_ms,output_tok_s"

    def errors_at(tpot_ms):
        Path("runs.csv").write_text(
            f"{header}\ndense,mi300x,vllm,8,1024,256,16,300,{tpot_ms},800\n"
        )
        rows = results_table.read_observations(Path("runs.csv"), Path("models"))
        return fit.errors_of(calibration.shipped(), rows)[0]

    quick, slow = errors_at(10), errors_at(20)
    assert np.isfinite(quick).all() and slow - quick == pytest.approx([0, np.log(2), 0])
