"""`import` makes a session of the result files of vLLM's and SGLang's benchmarks."""

import json
from pathlib import Path

from support.bench_results import VLLM_RESULT, read


def test_a_file_that_cannot_show_failures_is_imported_with_a_warning(cli):
    read()
    said = cli("import", "r.jsonl", "--session", cli.session, "--gpus", 1).stderr
    assert "warning: r.jsonl, line 1: it does not say how many" in said and "4 completed" in said


def test_result_files_become_a_session_that_shows_and_exports_but_cannot_launch(cli):
    lines = [
        VLLM_RESULT | {"max_concurrency": 8, "duration": 2, "mean_tpot_ms": 25},
        VLLM_RESULT | {"max_concurrency": 2},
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
