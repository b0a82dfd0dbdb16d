"""A candidate's load is shortened only where that leaves its figures as they are."""

import heapq
import random
from dataclasses import replace

import pytest
from support.caching_server import CachingServer
from support.servers import launch_of
from support.traffic import job_for, traffic_of

from rocmtune.core.serving.load import load_generator, metrics, precision
from rocmtune.core.serving.load.replies import Reply
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.tuning.server import early_stopping

STREAMS = 16


def closed_loop(requests, spread=0.0, speed=1.0, first_ttft_s=0.2):
    """A server whose steps take 20 ms, whatever their size."""
    luck, free_at, replies = random.Random(0), [0.0] * STREAMS, []
    for number in range(requests):
        tokens, sent_at = luck.randint(round(256 * (1 - spread)), 256), heapq.heappop(free_at)
        reply = Reply(wanted_tokens=tokens, sent_at=sent_at, input_tokens=99, output_tokens=tokens)
        reply.first_at = sent_at + (first_ttft_s if number < STREAMS else 0.2) / speed
        reply.last_at = reply.first_at + 0.02 * (tokens - 1) / speed
        heapq.heappush(free_at, reply.last_at)
        replies.append(reply)
    return replies


def enough(replies, limits_ms=None, **load):
    traffic = traffic_of(**load)
    run = ServerRun(
        framework="vllm", model="m", command=(), traffic=traffic, limits_ms=limits_ms or {}
    )
    return precision.enough_requests(run, STREAMS, replies, 1).get("enough_requests")


@pytest.mark.parametrize(("waves", "spread"), [(5, 0), (20, 0.2), (100, 0.6)])
def test_a_shorter_load_gives_a_candidate_the_gain_that_the_whole_would(waves, spread):
    baseline = closed_loop(waves * STREAMS, spread)
    count = enough(baseline)
    assert count <= 0.75 * len(baseline)
    ours, theirs = (
        metrics.summarise(each, 1, {})["tok_s_per_gpu"]
        for each in (closed_loop(count, spread, speed=1.3), baseline)
    )
    assert ours / theirs == pytest.approx(1.3, rel=0.01)


def test_a_load_stays_whole_if_its_start_is_no_sample_of_it():
    steady = closed_loop(5 * STREAMS)
    assert enough(steady) == 2 * STREAMS
    assert enough(closed_loop(5 * STREAMS, spread=0.8)) is None
    assert enough(closed_loop(5 * STREAMS, speed=10)) is None
    assert enough(steady, rate=1) is None and enough(steady, turns=2) is None


def test_a_limited_latency_must_hold_in_the_shorter_load_too():
    replies = closed_loop(5 * STREAMS, first_ttft_s=0.25)
    assert enough(replies) and enough(replies, {"ttft_mean_ms": 1000}) is None


def test_the_baselines_first_measurement_sets_the_length_for_every_candidate():
    first = launch_of(1, {4: {"enough_requests": 8}, 16: {}})
    second = launch_of(1, {4: {"enough_requests": 12}, 16: {"enough_requests": 32}})
    found = [early_stopping.enough_requests([first, second], load) for load in (4, 16, 64)]
    assert found == [8, None, None]


def test_a_shortened_load_sends_the_first_of_the_usual_requests():
    with CachingServer("metrics") as server:
        job = job_for(server, 1, input_tokens=200, output_tokens=8, length_spread=0.5)
        whole = load_generator.measure(job).requests
        short = load_generator.measure(replace(job, most_requests=2)).requests
    assert len(whole["input_tokens"]) == 5
    assert all(short[name] == whole[name][:2] for name in ("input_tokens", "output_tokens"))
