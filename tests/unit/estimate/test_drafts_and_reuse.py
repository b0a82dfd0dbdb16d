"""Speculation, prefix reuse and the newer kinds of attention, against arithmetic."""

from dataclasses import replace

import pytest
from support.estimates import DENSE, DRAFTING, SPARSE, case_of, estimator_of, flow_of

from rocmtune.core.estimate import fit, speculation
from rocmtune.core.estimate.deployment import Layout
from rocmtune.core.estimate.replica import DoesNotFitError
from rocmtune.core.estimate.simulator import Observation

THREE_DRAFTS = Layout(8, draft_tokens=3)
LATENT = DENSE | {
    "model_type": "deepseek_v3",
    **{"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64},
    **{"qk_nope_head_dim": 128, "v_head_dim": 128},
}
INDEXED = LATENT | {"index_topk": 2048, "index_n_heads": 32, "index_head_dim": 128}
HYBRID = DENSE | {
    "model_type": "qwen3_next",
    **{"full_attention_interval": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}


def test_a_logged_rate_at_one_depth_gives_the_rate_at_another():
    chance = speculation.chance_of((0.5 + 0.25 + 0.125) / 3, 3)
    assert speculation.acceptance_at(1, chance) == pytest.approx(0.5, abs=1e-5)
    assert speculation.tokens_per_step(2, chance) == pytest.approx(1.75, abs=1e-5)
    assert speculation.tokens_per_step(0, chance) == 1


def test_accepted_drafts_divide_a_step_and_rejected_ones_only_cost():
    none, every = (flow_of(DRAFTING, THREE_DRAFTS, 1, draft_chance=c).tpot_ms for c in (0, 1))
    assert none == pytest.approx(4 * every, rel=0.01)
    assert every < flow_of(DRAFTING, load=1).tpot_ms < none


def test_drafts_gain_less_once_the_gpu_is_busy():
    gains = [
        flow_of(DENSE, THREE_DRAFTS, load).output_tok_s / flow_of(DENSE, load=load).output_tok_s
        for load in (1, 512)
    ]
    assert gains[0] > 2 and gains[1] < 1.3


@pytest.mark.parametrize("metrics_measured", [(0, 1, 2), (0,)])
def test_one_result_replaces_the_assumed_acceptance_for_its_model_alone(metrics_measured):
    def truth(layout, load):
        return estimator_of().simulator.figures(case_of(DRAFTING, layout, load, draft_chance=0.4))

    figures = truth(THREE_DRAFTS, 4)
    measured = tuple(figures[i] if i in metrics_measured else None for i in range(3))
    ours = estimator_of(fresh=[Observation(case_of(DRAFTING, THREE_DRAFTS, 4), measured, "own")])
    other = case_of(DRAFTING, Layout(4, draft_tokens=2), 32)
    assert ours.metrics(other)["tpot_mean_ms"] == pytest.approx(truth(other.layout, 32)[1], 0.01)
    assert ours.acceptance_text(other, 1).startswith("40% of drafted tokens")
    widths = [each.trust(other).band["tpot_mean_ms"][1] for each in (ours, estimator_of())]
    assert widths[0] < widths[1] / 1.5
    assert "assumed" in ours.acceptance_text(case_of(DENSE, THREE_DRAFTS), 3)


def test_a_run_of_unknown_acceptance_moves_no_constant():
    case = case_of(DRAFTING)
    plain = Observation(case, estimator_of().simulator.figures(case), "plain")
    slow = Observation(replace(case, layout=THREE_DRAFTS), (1.0, 9000.0, 9000.0), "slow")
    assert fit.fit([plain, slow]) == fit.fit([plain])


def test_a_cached_prefix_saves_its_prefill_but_is_still_attended_to():
    cold, warm, short = (
        flow_of(DENSE, load=32, input_tokens=tokens, prefix_hit_rate=rate)
        for tokens, rate in ((32000, 0), (32000, 0.9), (3200, 0))
    )
    assert short.ttft_ms < warm.ttft_ms < cold.ttft_ms / 4
    assert short.output_tok_s > warm.output_tok_s > 2 * cold.output_tok_s


def test_a_router_keeps_hits_that_one_servers_replicas_lose():
    def ttft_ms(layout, rate):
        return flow_of(DENSE, layout, input_tokens=8000, prefix_hit_rate=rate).ttft_ms

    routed, inside = Layout(2, servers=4), Layout(2, dp=4)
    assert ttft_ms(routed, 0) == ttft_ms(inside, 0)
    assert ttft_ms(routed, 0.8) < ttft_ms(inside, 0.8) < ttft_ms(inside, 0)


def test_the_longest_request_must_fit_and_not_only_the_mean():
    flow_of(DENSE, Layout(1), longest_request_tokens=50_000)
    with pytest.raises(DoesNotFitError, match="one request of 500,000 tokens"):
        flow_of(DENSE, Layout(1), longest_request_tokens=500_000)


@pytest.mark.parametrize(("cheap", "full"), [(HYBRID, DENSE), (INDEXED, LATENT)])
def test_linear_and_sparse_attention_pay_less_for_a_long_context(cheap, full):
    def added_us(config):
        replica, _ = estimator_of().simulator.replicas(case_of(config))
        return replica.decode_us(16, 64_000) - replica.decode_us(16, 4000)

    assert 0 < added_us(cheap) < added_us(full) / 3


@pytest.mark.parametrize("framework", ["vllm", "sglang", "atom"])
def test_data_parallel_attention_divides_the_experts_and_copies_the_rest(framework):
    def weight_bytes(layout):
        case = case_of(SPARSE, layout, framework=framework)
        return estimator_of(framework=framework).simulator.replicas(case)[0].weight_bytes

    experts = 32 * 64 * 3 * 4096 * 2048 * 2
    shared = weight_bytes(Layout(dp=8, dp_attention=True))
    assert weight_bytes(Layout(servers=8)) - shared == pytest.approx(experts * 7 / 8)


def test_a_lone_stream_waits_for_the_prompts_of_the_replicas_that_share_its_experts():
    shared = Layout(dp=8, dp_attention=True)
    one, two = (flow_of(SPARSE, shared, load, input_tokens=16000) for load in (8, 16))
    assert one.output_tok_s < two.output_tok_s and two.tpot_ms < 2.5 * one.tpot_ms
