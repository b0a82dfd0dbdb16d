"""What the load generator makes of a stand-in server whose replies are wrong or odd."""

import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from support.servers import FAULTY, command_of, noted

from rocmtune.core.serving.load import answers, readiness
from rocmtune.core.serving.load.jobs import LoadJob, ReadyJob
from rocmtune.core.serving.load.load_generator import measure
from rocmtune.core.serving.process import free_ports


@pytest.fixture
def job_against():
    started = []

    def start(*arguments, at=4, **load):
        [port] = free_ports(1)
        started.append(subprocess.Popen([*FAULTY, "--port", str(port), *arguments]))
        lengths = {"output_tokens": 6} | ({} if "prompts" in load else {"input_tokens": 41})
        run = command_of("any {port}", load=lengths | {"requests_per_stream": 2} | load).run
        endpoint = readiness.wait_for_a_token(ReadyJob(f"http://127.0.0.1:{port}", run, 120))
        return LoadJob(endpoint, run, at)

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("fault", "rejection"),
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
def test_bad_replies_give_no_figures(job_against, fault, rejection):
    report = measure(job_against("--fault", fault))
    assert rejection in report.rejection_reason and not report.metrics


def test_a_character_that_the_model_splits_by_chance_fails_nothing(job_against):
    job = job_against("--fault", "splits")
    found = measure(job).metrics
    assert (found["requests"], found["input_tokens_mean"]) == (8, 41)
    assert {tuple(answer.tokens) for answer in answers.ask(job)} == {(" half",)}


def test_a_reply_that_stalls_is_given_up(job_against):
    assert (
        "no data for 0.3 s"
        in measure(replace(job_against("--fault", "gate"), silence_s=0.3)).rejection_reason
    )


def test_tokens_are_counted_from_usage_whatever_the_chunks(job_against):
    found = measure(job_against("--fault", "packs")).metrics
    assert (found["requests"], found["output_tokens_mean"], found["input_tokens_mean"]) == (
        8,
        6,
        41,
    )
    # Two gaps between three chunks, and none before the empty closing one, against five tokens.
    assert found["itl_mean_ms"] <= found["tpot_mean_ms"] * 5 / 2 * 1.001
    gaps = 5 * found["tpot_mean_ms"] / found["itl_mean_ms"]
    assert gaps != pytest.approx(3, rel=1e-5) and gaps != pytest.approx(5, rel=1e-5)


@pytest.mark.parametrize("load", [{}, {"prompts": "one.txt"}, {"rate": [40], "duration_s": 0.25}])
def test_no_prompt_begins_like_another_and_lengths_repeat(job_against, load):
    Path("one.txt").write_text("The same question, every time.\n")
    job = job_against(at=40 if "rate" in load else 4, length_spread=0.5, **load)
    first, second = measure(job), measure(job)
    sent = noted("prompts")
    assert len({tuple(prompt.split()[:5]) for prompt in sent}) == len(sent) > 16
    assert first.metrics["requests"] == (10 if "rate" in load else 8)
    for name in ("input_tokens", "output_tokens"):
        assert sorted(first.requests[name]) == sorted(second.requests[name])


@pytest.mark.parametrize("processes", [1, 3])
def test_512_streams_are_open_at_once(job_against, processes):
    job = job_against("--hold-until", "512", at=512, requests_per_stream=1, output_tokens=4)
    requests = measure(replace(job, processes=processes, is_warm=True, silence_s=120)).requests
    ends_s = [
        sent + e2e / 1000 for sent, e2e in zip(requests["sent_s"], requests["e2e_ms"], strict=True)
    ]
    assert len(ends_s) == 512 and max(requests["sent_s"]) < min(ends_s)
