"""SGLang's result files, which say less than vLLM's."""

import json
from pathlib import Path

import pytest

from rocmtune.core.errors import InputError
from rocmtune.core.serving.bench_results import read_sweeps

RESULT = {
    **{"backend": "sglang", "request_rate": float("inf"), "max_concurrency": None, "completed": 4},
    **{"duration": 5, "total_input_tokens": 400, "total_output_tokens": 200, "mean_tpot_ms": 20},
    **{"mean_e2e_latency_ms": 900, "median_e2e_latency_ms": 800, "std_e2e_latency_ms": 1},
}


def read(name="r.jsonl", **fields):
    Path(name).write_text(json.dumps(RESULT | fields))
    return read_sweeps([Path(name)], 1)[0]


def test_latency_model_and_tag_are_read():
    sweep = read(tag="tp8", server_info={"model_path": "org/m"}, errors=[""] * 4)
    metrics = sweep.results[0].metrics
    assert (metrics["e2e_mean_ms"], metrics["e2e_p50_ms"]) == (900, 800)
    assert (sweep.params["model"], sweep.params["label"], sweep.notes) == ("org/m", "tp8", [])


def test_a_file_that_cannot_show_failures_is_imported_with_a_warning(cli):
    read()
    said = cli("import", "r.jsonl", "--session", cli.session, "--gpus", 1).stderr
    assert "warning: r.jsonl, line 1: it does not say how many" in said and "4 completed" in said


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("sglang_0612_7_100_50.jsonl", {}, "3 of its requests failed"),
        ("r.jsonl", {"errors": ["", "", "", "", "timeout"]}, "1 of its requests failed"),
        ("r.jsonl", {"request_rate": "trace"}, "no one load"),
    ],
)
def test_a_run_that_cannot_rank_is_refused(name, fields, message):
    with pytest.raises(InputError, match=message):
        read(name, **fields)
