"""`rocmtune bench` sends a running server its traffic, and nothing else."""

import itertools
import json
from pathlib import Path

import pytest
from support.caching_server import CachingServer
from support.commands import rows_of
from support.paths import INPUTS
from support.traffic import chat, trace, written

from rocmtune.core.serving.process import free_ports


def bench(cli, server, *options):
    return json.loads(cli("bench", "--url", server.url, "--json", *options).stdout)


def test_a_trace_is_replayed_from_its_start_and_never_ahead_of_its_times(cli):
    records = trace(40)
    with CachingServer() as server:
        found = bench(cli, server, "--traffic", written(records), "--requests", 12, "--speed", 4)
    sent = sorted((each.tokens, each.body["max_tokens"]) for each in server.seen)
    assert sent == sorted((each["input_length"], each["output_length"]) for each in records[:12])
    assert found["requests"] == 12 and found["duration_s"] > 0.5 * 11 * 0.25 / 4
    assert found["prefix_hit_rate"] == pytest.approx(found["prefix_hit_rate_intended"])
    assert found["prefix_hit_rate"] == pytest.approx(server.hit_rate()) and server.hit_rate() > 0.2
    assert set(server.routes) == {"GET /v1/models", "GET /metrics", "POST /v1/completions"}


def test_a_chat_grows_by_the_servers_own_answers_after_its_think_time(cli):
    record = chat(0) | {"tools": [{"type": "function", "function": {"name": "look_up"}}]}
    with CachingServer(reasons=18) as server:
        found = bench(cli, server, "--traffic", written([record]), "--think-time", 0.2)
    last = server.seen[-1].body
    assert [each.route for each in server.seen] == ["/v1/chat/completions"] * 3
    assert [m["content"] for m in last["messages"][2::2]] == [" reply1 reply1", " reply2 reply2"]
    assert last["messages"][:2] == record["messages"][:2] and last["tools"] == record["tools"]
    assert all(b.at - a.ended_at >= 0.19 for a, b in itertools.pairwise(server.seen))
    assert (found["requests"], found["output_tokens_mean"]) == (3, 20)


@pytest.mark.parametrize("owner", ["vllm", "llamacpp"])
def test_a_second_run_gains_nothing_from_the_first(cli, owner):
    written([chat(number) for number in range(4)])
    options = "--traffic", "traffic.jsonl", "--concurrency", 1
    with CachingServer(owner=owner) as server:
        first, second = (bench(cli, server, *options)["prefix_hit_rate"] for _ in range(2))
    assert first == second and server.seen[12].cached == 0


@pytest.mark.parametrize("tells", ["timings", "sglext", "metrics", "nowhere"])
def test_hits_and_accepted_drafts_are_taken_from_wherever_the_server_tells(cli, tells):
    with CachingServer(tells) as server:
        found = bench(cli, server, "--isl", 20, "--prefix-tokens", 80, "--requests", 8)
    rates = found.get("prefix_hit_rate"), found.get("draft_acceptance_rate")
    assert rates == (
        (None, None) if tells == "nowhere" else pytest.approx((server.hit_rate(), 0.75))
    )
    assert any("says nothing of real text" in w for w in found["warnings"]) == (tells != "nowhere")


@pytest.mark.parametrize(("lists", "counted"), [(True, "left_out"), (False, "refused")])
def test_requests_beyond_the_context_are_counted(cli, lists, counted):
    with CachingServer(context=1000, lists_its_context=lists) as server:
        found = bench(cli, server, "--traffic", INPUTS / "traffic.csv", "--concurrency", 2)
    assert (found["requests"], found[f"requests_{counted}"]) == (2, 1)
    assert "longer than the server's context" in " ".join(found["warnings"])


def test_made_up_prompts_get_their_lengths_from_a_server_that_counts_otherwise(cli):
    with CachingServer(tokens_per_word=2) as server:
        found = bench(cli, server, "--traffic", written(trace(6)), "--concurrency", 1)
    assert found["input_tokens_mean"] == sum(each["input_length"] for each in trace(6)) / 6


def test_a_grammar_may_end_a_reply_early(cli):
    record = chat(0, turns=1) | {"response_format": {"type": "json_object"}}
    with CachingServer() as server:
        assert bench(cli, server, "--traffic", written([record]))["output_tokens_mean"] == 1


def test_a_sweep_is_printed_and_saved_with_a_sessions_columns(cli):
    options = "--isl", 16, "--osl", 4, "--concurrency", "1,2", "--gpus", 2, "-o", "out.csv"
    with CachingServer() as server:
        printed = cli("bench", "--url", f"{server.url}/v1/chat/completions", *options).stdout
    one, two = rows_of(Path("out.csv").read_text())
    assert (one["load"], one["requests"], two["load"], two["requests"]) == ("1", "5", "2", "10")
    assert float(two["tok_s_per_gpu"]) == pytest.approx(float(two["output_tok_s"]) / 2, rel=1e-5)
    assert "2 streams" in printed and "TTFT p99 ms" in printed


def test_a_limit_that_nothing_meets_is_searched_down_to_one_stream(cli):
    with CachingServer() as server:
        found = bench(cli, server, "--isl", 8, "--osl", 2, "--ttft", "0.0001")
    assert [each["load"] for each in found["loads"]] == [1, 4] and not found["meets_limits"]


def test_the_key_comes_from_the_environment_and_is_never_shown(cli, monkeypatch):
    with CachingServer(key="sesame-open-up") as server:
        assert "set $ROCMTUNE_API_KEY" in cli("bench", "--url", server.url, code=2).stderr
        monkeypatch.setenv("ROCMTUNE_API_KEY", "sesame-open-up")
        result = cli("bench", "--url", server.url, "--requests", 1, "--json")
        with_a_password = server.url.replace("//", "//me:sesame@")
        refused = cli("bench", "--url", with_a_password, code=2)
    assert "sesame" not in result.stdout + result.stderr + refused.stderr
    assert json.loads(result.stdout)["requests"] == 1


def test_a_server_that_is_not_there_is_named(cli):
    url = f"http://127.0.0.1:{free_ports(1)[0]}"
    assert f"nothing answers at {url}" in cli("bench", "--url", url, code=1).stderr
