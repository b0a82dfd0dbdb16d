"""SGLang's result files, which say less than vLLM's."""

import pytest
from support.bench_results import read

from rocmtune.core.errors import InputError


def test_latency_model_and_tag_are_read():
    sweep = read(tag="tp8", server_info={"model_path": "org/m"}, errors=[""] * 4)
    metrics = sweep.results[0].metrics
    assert (metrics["e2e_mean_ms"], metrics["e2e_p50_ms"]) == (900, 800)
    assert (sweep.params["model"], sweep.params["label"], sweep.notes) == ("org/m", "tp8", [])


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
