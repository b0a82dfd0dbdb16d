"""The load generator: its arithmetic, and what it makes of replies that are wrong or odd."""

import json
import subprocess
from array import array
from dataclasses import replace
from pathlib import Path

import pytest
from support.servers import FAULTY, command_of, noted

from rocmtune.core.errors import InputError
from rocmtune.core.serving import bench_results
from rocmtune.core.serving.load import load_generator, metrics, prompts
from rocmtune.core.serving.load.jobs import AnswersJob, LoadJob, ReadyJob
from rocmtune.core.serving.load.replies import Reply
from rocmtune.core.serving.process import free_ports


@pytest.fixture
def job_against():
    started = []

    def start(*arguments, at=4, **load):
        [port] = free_ports(1)
        started.append(subprocess.Popen([*FAULTY, "--port", str(port), *arguments]))
        lengths = {"output_tokens": 6} | ({} if "prompts" in load else {"input_tokens": 41})
        run = command_of("any {port}", load=lengths | {"requests_per_stream": 2} | load).run
        return LoadJob(ReadyJob(f"http://127.0.0.1:{port}", run, 20)(), run, at)

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("fault", "objection"),
    [
        ("errors", "failed: HTTP 503: not [now]"),
        ("breaks", "failed: the stream reported: engine dead"),
        ("splits-all", "keeps writing text that is not UTF-8"),
        ("short", "were short (5 of 6 tokens)"),
        ("empty", "were empty"),
        ("blank", "were empty"),
        ("uncounted", "had no usage"),
    ],
)
def test_bad_replies_give_no_figures(job_against, fault, objection):
    report = job_against("--fault", fault)()
    assert objection in report.objection and not report.metrics


def test_a_character_that_the_model_splits_by_chance_fails_nothing(job_against):
    job = job_against("--fault", "splits")
    found = job().metrics
    assert (found["requests"], found["input_tokens_mean"]) == (8, 41)
    assert {tuple(answer.tokens) for answer in AnswersJob(job)()} == {(" half",)}


def test_a_reply_that_stalls_is_given_up(job_against):
    assert "no data for 0.3 s" in replace(job_against("--fault", "gate"), silence_s=0.3)().objection


def test_tokens_are_counted_from_usage_whatever_the_chunks(job_against):
    found = job_against("--fault", "packs")().metrics
    assert (found["requests"], found["output_tokens_mean"], found["input_tokens_mean"]) == (
        8,
        6,
        41,
    )
    # Two gaps between three chunks, and none before the empty closing one, against five tokens.
    assert found["itl_mean_ms"] <= found["tpot_mean_ms"] * 5 / 2 * 1.001
    assert found["itl_mean_ms"] > found["tpot_mean_ms"] * 5 / 3


@pytest.mark.parametrize("load", [{}, {"prompts": "one.txt"}, {"rate": [40], "duration_s": 0.25}])
def test_no_prompt_begins_like_another_and_lengths_repeat(job_against, load):
    Path("one.txt").write_text("The same question, every time.\n")
    job = job_against(at=40 if "rate" in load else 4, length_spread=0.5, **load)
    first, second = job(), job()
    sent = noted("prompts")
    assert len({tuple(prompt.split()[:5]) for prompt in sent}) == len(sent) > 16
    assert first.metrics["requests"] == (10 if "rate" in load else 8)
    for name in ("input_tokens", "output_tokens"):
        assert sorted(first.requests[name]) == sorted(second.requests[name])


@pytest.mark.parametrize("processes", [1, 3])
def test_512_streams_are_open_at_once(job_against, processes):
    job = job_against("--token-ms", "400", at=512, requests_per_stream=1, output_tokens=4)
    requests = replace(job, processes=processes)().requests
    ends_s = [
        sent + e2e / 1000 for sent, e2e in zip(requests["sent_s"], requests["e2e_ms"], strict=True)
    ]
    assert len(ends_s) == 512 and max(requests["sent_s"]) < min(ends_s)


@pytest.mark.parametrize(
    ("share", "lag_ms", "warns"), [(0.3, 1, False), (0.95, 1, True), (0.3, 20, True)]
)
def test_a_busy_or_late_generator_warns(share, lag_ms, warns):
    found = {"client_cpu_share": share, "client_lag_ms": lag_ms, "ttft_mean_ms": 100}
    assert bool(load_generator.bottleneck_warning(found)) == warns


def test_goodput_counts_the_requests_that_meet_every_limit():
    replies = [
        Reply(0, 11, 200, None, first_at, last_at, array("f"), 20, 11)
        for first_at, last_at in [(0.1, 0.2), (0.3, 0.4), (0.1, 2.0)]
    ]
    found = metrics.summarise(replies, 2, {"ttft_p99.9_ms": 200, "tpot_mean_ms": 50})
    assert (found["goodput_req_s"], found["goodput_tok_s"]) == (0.5, 5.5)
    assert (found["tok_s_per_gpu"], found["total_tok_s_per_gpu"]) == (8.25, 23.25)
    assert found["tok_s_per_user"] == pytest.approx(1000 / 70)
    assert found["ttft_p99.9_ms"] == pytest.approx(299.6)


def test_our_figures_from_vllms_own_timestamps_are_its_figures(shared_data):
    path = shared_data / "serving" / "bench_vllm_0.32_cpu_detailed.json"
    theirs = json.loads(path.read_text())
    columns = ("start_times", "ttfts", "latencies", "itls", "input_lens", "output_lens")
    replies = [
        Reply(at, outputs, 200, None, at + ttft, at + latency, array("f", gaps), inputs, outputs)
        for at, ttft, latency, gaps, inputs, outputs in zip(*map(theirs.get, columns), strict=True)
    ]
    ours = metrics.summarise(replies, 1, {})
    [sweep] = bench_results.read_sweeps([path], 1)
    imported = sweep.results[0].metrics
    assert {"ttft_p50_ms", "tpot_p99_ms", "itl_mean_ms", "e2e_p99_ms", "output_tok_s"} < set(
        imported
    )
    assert {name: ours[name] for name in imported} == pytest.approx(imported, rel=1e-3)
    [legacy] = bench_results.read_sweeps([path.with_name("bench_legacy_mi355x.json")], 8)
    assert legacy.results[0].metrics["tok_s_per_gpu"] == pytest.approx(221.42409 / 8)


RESULT = {
    **{"model_id": "=m", "num_prompts": 10, "completed": 10, "request_rate": "inf"},
    **{"duration": 5, "total_input_tokens": 1000, "total_output_tokens": 500, "mean_tpot_ms": 20},
}


def test_result_files_become_a_session_that_shows_and_exports_but_cannot_launch(cli):
    lines = [
        RESULT | {"max_concurrency": 8, "duration": 2, "mean_tpot_ms": 25},
        RESULT | {"max_concurrency": 2},
    ]
    Path("sweep.json").write_text("\n".join(map(json.dumps, lines)))
    for _ in range(2):
        cli("import", "sweep.json", "--session", cli.session, "--gpus", 2)
    front = [
        (r["load"], r["tok_s_per_gpu"], r["tok_s_per_user"], r["origin"])
        for r in cli.export("front")
    ]
    assert front == [("2", "50.0", "50.0", "imported"), ("8", "125.0", "40.0", "imported")]
    assert len(cli.export("trials")) == 1
    assert "imported results only" in cli("resume", cli.session, code=2).stderr
    assert (
        "was imported"
        in cli("export", cli.session, "--format", "script", "--trial", 1, code=2).stderr
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (RESULT | {"completed": 7}, "3 of its requests failed"),
        (RESULT | {"output_lens": [50, 0]}, "replies were empty"),
        (RESULT | {"duration": "NaN"}, "duration should be a positive number"),
        ({"model_type": "llama"}, "not a result of `vllm bench serve`"),
    ],
)
def test_a_result_that_cannot_rank_is_refused(content, message):
    Path("r.json").write_text(json.dumps(content, indent=1))
    with pytest.raises(InputError, match=f"r.json: .*{message}"):
        bench_results.read_sweeps([Path("r.json")], 1)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "\ufeffone\r\n\r\ntwo"),
        ("p.jsonl", '"one"\n{"prompt": "two"}\n'),
        ("p.json", '[{"messages": [{"role": "user", "content": "one"}]},\n {"conversations": '
         '[{"from": "human", "value": "two"}, {"from": "gpt", "value": "no"}]}]'),
    ],
)  # fmt: skip
def test_prompt_files(name, text):
    Path(name).write_text(text)
    assert prompts.read_prompts(Path(name)) == ["one", "two"]


def test_a_short_prompt_in_utf8_is_not_taken_for_another_encoding():
    Path("p.jsonl").write_text(
        '{"prompt": "拦刊康钩拦刊康钩拦"}\n{"prompt": "two words"}\n', "utf-8"
    )
    assert prompts.read_prompts(Path("p.jsonl"))[0] == "拦刊康钩拦刊康钩拦"
