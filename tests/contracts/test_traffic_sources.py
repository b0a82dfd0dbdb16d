"""What holds for every kind of traffic, as a server with a prefix cache sees it."""

import statistics
from dataclasses import replace
from pathlib import Path

import pytest
from support.caching_server import CachingServer
from support.traffic import chat, job_for, trace, written

from rocmtune.core.serving.load import load_generator


def listed_prompts():
    Path("prompts.txt").write_text("".join(f"Say why {n}, {'and why ' * 40}\n" for n in range(3)))
    return {"prompts": "prompts.txt", "output_tokens": 4}


def agent_sessions():
    requests = [
        {"t": n / 1000, "in": 64 * n, "out": 4, "hash_ids": [*range(n)]} for n in range(1, 13)
    ]
    return {"traffic": written([{"block_size": 64, "requests": requests}] * 6)}


KINDS = {
    "unshared": lambda: {"input_tokens": 80, "output_tokens": 8, "length_spread": 0.5},
    "prefixes": lambda: {
        "input_tokens": 40,
        "output_tokens": 4,
        "prefix_tokens": 200,
        "prefixes": 3,
    },
    "turns": lambda: {"input_tokens": 120, "output_tokens": 60, "prefix_tokens": 100, "turns": 3},
    "prompts": listed_prompts,
    "trace": lambda: {"traffic": written(trace())},
    "agents": agent_sessions,
    "chats": lambda: {"traffic": written([chat(number, words=200) for number in range(30)])},
}


@pytest.fixture(params=[(kind, loop) for kind in KINDS for loop in ("closed", "open")], ids=str)
def served(request):
    kind, loop = request.param
    load = {"concurrency": 4} if loop == "closed" else {"rate": 200, "duration_s": 0.15}
    with CachingServer() as server:
        yield server, job_for(server, 4 if loop == "closed" else 200, **KINDS[kind](), **load)


def test_a_second_measurement_gets_the_same_requests_and_nothing_from_the_first(served):
    server, job = served
    first, second = (load_generator.measure(job) for _ in range(2))
    for name in ("input_tokens", "output_tokens"):
        assert sorted(first.requests[name]) == sorted(second.requests[name])
    assert second.metrics["prefix_hit_rate"] == pytest.approx(
        first.metrics["prefix_hit_rate"], 0.02
    )
    half = len(server.seen) // 2
    assert server.seen[0].cached == server.seen[half].cached == 0


def test_the_server_finds_in_its_cache_what_was_intended_and_the_warm_up_adds_nothing(served):
    server, job = served
    found = load_generator.measure(replace(job, is_warm=False)).metrics
    seen = server.hit_rate(server.seen[-found["requests"] :])
    assert found["prefix_hit_rate"] == pytest.approx(seen)
    assert seen == pytest.approx(found["prefix_hit_rate_intended"], abs=0.03)
    assert seen == pytest.approx(job.run.traffic.shape.prefix_hit_rate, abs=0.04)


def test_settling_sends_the_loads_requests_once_and_leaves_the_load_nothing_cached(served):
    server, job = served
    conversations = len(load_generator.plan_of(job).conversations)
    assert load_generator.warm_up(job) is None
    wave = len(server.seen)
    assert load_generator.warm_up(job, settling_s=1e-9) is None
    assert len(server.seen) == 2 * wave
    assert load_generator.warm_up(job, settling_s=600) is None
    assert len(server.seen) == 3 * wave + conversations
    found = load_generator.measure(replace(job, is_warm=True)).metrics
    assert found["prefix_hit_rate"] == pytest.approx(found["prefix_hit_rate_intended"], abs=0.03)


def test_a_short_load_has_the_mean_lengths_of_the_whole(served):
    _, job = served
    plan, shape = load_generator.plan_of(job), job.run.traffic.shape
    turns = [turn for conversation in plan.conversations for turn in conversation.turns]
    tolerance = 0.1 if shape.length_spread and not job.run.traffic.file else 0.05
    outputs = statistics.fmean(turn.output_tokens for turn in turns)
    assert outputs == pytest.approx(shape.output_tokens, rel=tolerance)
    if job.run.traffic.file:
        inputs = statistics.fmean(turn.prompt.tokens for turn in turns)
        assert inputs == pytest.approx(shape.input_tokens, rel=tolerance)
    assert all((turn.due_s is not None) == job.run.traffic.is_open_loop for turn in turns)
