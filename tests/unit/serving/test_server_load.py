"""The load generator: its arithmetic, and what it makes of replies that are wrong or odd."""

import json
from array import array
from pathlib import Path

import pytest
from support.bench_results import VLLM_RESULT

from rocmtune.core.errors import InputError
from rocmtune.core.serving import bench_results
from rocmtune.core.serving.load import load_generator, metrics
from rocmtune.core.serving.load.replies import Reply
from rocmtune.core.serving.traffic import prompt_files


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


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VLLM_RESULT | {"completed": 7}, "3 of its requests failed"),
        (VLLM_RESULT | {"output_lens": [50, 0]}, "replies were empty"),
        (VLLM_RESULT | {"duration": "NaN"}, "duration should be a positive number"),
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
    assert prompt_files.read_prompts(Path(name)) == ["one", "two"]


def test_a_short_prompt_in_utf8_is_not_taken_for_another_encoding():
    Path("p.jsonl").write_text(
        '{"prompt": "拦刊康钩拦刊康钩拦"}\n{"prompt": "two words"}\n', "utf-8"
    )
    assert prompt_files.read_prompts(Path("p.jsonl"))[0] == "拦刊康钩拦刊康钩拦"


def test_our_figures_and_those_of_a_result_file_mean_the_same():
    replies = [
        Reply(0.0, 3, 200, None, 0.1, 0.3, array("f", [0.05, 0.15]), 20, 3),
        Reply(0.5, 5, 200, None, 0.8, 2.0, array("f", [0.3] * 4), 40, 5),
    ]
    # Worked out by hand from the same two requests, by vLLM's definitions.
    theirs = {
        **{"num_prompts": 2, "completed": 2, "duration": 2, "max_concurrency": 2},
        **{"total_input_tokens": 60, "total_output_tokens": 8, "median_ttft_ms": 200},
        **{"p99_tpot_ms": 298, "mean_tpot_ms": 200, "mean_itl_ms": 1400 / 6, "p99_e2el_ms": 1488},
    }
    Path("r.json").write_text(json.dumps(theirs))
    [sweep] = bench_results.read_sweeps([Path("r.json")], 2)
    ours, imported = metrics.summarise(replies, 2, {}), sweep.results[0].metrics
    assert {"ttft_p50_ms", "tpot_p99_ms", "itl_mean_ms", "e2e_p99_ms"} < set(imported)
    assert {name: ours[name] for name in imported} == pytest.approx(imported, rel=1e-5)
    assert imported["tok_s_per_gpu"] == 2
