"""The search for the highest load within the limits, on servers that are formulas."""

import pytest
from support.servers import command_of, launch_of
from support.simulated_server import figures, judged

from rocmtune.core.serving import drop_in
from rocmtune.core.serving.load import load_search
from rocmtune.core.session import points
from rocmtune.core.session.records import LoadResult


def run_with(limit_ms=None, **load):
    limits = {"tpot_mean_ms": limit_ms} if limit_ms else {}
    return command_of("vllm serve m", limits=limits, load=load).run


def searched(run, metrics_at, start=None):
    results = []
    while load := load_search.next_load(run, results, start):
        results.append(LoadResult(load, metrics_at(load)))
    assert len({each.load for each in results}) == len(results)
    return points.pooled(run, [launch_of(1, {each.load: each.metrics for each in results})])


def with_a_knee(load):
    tpot_ms = 10 + max(0, load - 100) ** 1.5
    return {"tpot_mean_ms": tpot_ms, "output_tok_s": load, "tok_s_per_gpu": load}


@pytest.mark.parametrize("highest", [1, 2, 7, 40, 333])
@pytest.mark.parametrize(("start", "most_loads"), [(None, 9), (38.0, 8)])
def test_the_highest_load_is_found_to_within_a_rung(highest, start, most_loads):
    run = run_with(10 + highest / 4 + 0.01)
    swept = searched(run, lambda load: figures(load, 1) | {"output_tok_s": load}, start)
    assert highest / 1.1 < points.operating_point(swept, run.objective).load <= highest
    assert len(swept) <= most_loads


def test_a_launch_like_the_one_before_needs_two_loads():
    swept = searched(run_with(20), lambda load: figures(load, 1), start=38.0)
    assert [point.load for point in swept] == [38, 41]


def test_a_knee_is_found_too():
    swept = searched(run_with(50), with_a_knee)
    assert max(point.load for point in swept if point.meets_limits) == 108


def test_a_server_that_only_queues_is_not_loaded_without_end():
    swept = searched(run_with(50), lambda load: figures(min(load, 8), 1))
    assert swept[-1].load <= 64


def test_without_limits_a_rate_is_doubled_until_the_server_falls_behind():
    def metrics_at(rate):
        served = min(rate, 5)
        growth = {"latency_growth": rate / served, "completed_req_s": served}
        return growth | {"output_tok_s": served, "tok_s_per_gpu": served}

    assert [point.load for point in searched(run_with(rate=1), metrics_at)] == [1, 2, 4, 8]


def test_a_baseline_whose_search_ended_early_by_chance_gives_no_false_gain():
    run = run_with(20)
    ours = points.operating_point(searched(run, lambda load: figures(load, 1)), run.objective)
    unlucky = searched(run, lambda load: figures(load, 0.7))
    loads = load_search.loads_to_compare(ours, unlucky, False, run.objective)
    launches = [{load: figures(load, 1 + n / 1000) for load in loads} for n in range(4)]
    assert judged(run, launches, launches[::-1]).outcome != "faster"


def test_a_server_that_refuses_the_long_requests_is_not_faster():
    def launches(speed, refused):
        return [{8: figures(8, speed + n / 100) | {"requests_refused": refused}} for n in range(4)]

    assert judged(run_with(), launches(2, 3), launches(1, 3)).outcome == "faster"
    assert "refuses long requests" in judged(run_with(), launches(2, 5), launches(1, 3)).note


def test_the_cache_is_judged_on_shared_prefixes_and_drafts_on_real_text():
    off, drafts = {"--enable-prefix-caching": False}, {"--speculative-config": '{"method":"ngram"}'}
    plain, shared = command_of("vllm serve m"), command_of("vllm serve m", load={"turns": 3})
    assert drop_in.why_unproven(plain, off) and not drop_in.why_unproven(shared, off)
    assert "random words" in drop_in.why_unproven(shared, drafts)
