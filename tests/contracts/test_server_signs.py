"""The counters and log lines that a baseline is diagnosed from, against the servers' source.

If a release renamed one, nothing would fail, and the diagnosis would quietly say less.
"""

import re
from pathlib import Path

import pytest
from support.paths import stack_source

from rocmtune.core.backends.reliances.check import packages
from rocmtune.core.serving import log_signs
from rocmtune.core.serving.load import counters

LOGGED = {"kv_cache_tokens", "untuned_moe_log_lines", "untuned_gemm_log_lines"}
LOGGED |= {"all_reduce_fallback_log_lines"}
LOGGED_BY = {
    "vllm": LOGGED | {"graph_fallback_log_lines", "scheduling_fallback_log_lines"},
    "sglang": LOGGED,
}


def strings_of(folder):
    """Returns the source with its split strings joined, and a number for each formatted value."""
    text = "".join(path.read_text() for path in folder.rglob("*.py"))
    return re.sub(r"%[sd]|\{[\w.()]+\}", "1", re.sub(r'"\n +f?"', "", text))


@pytest.mark.parametrize(
    ("name", "release"), [(name, each) for name in LOGGED_BY for each in packages()[name].releases]
)
def test_each_claimed_release_gives_the_signs_that_we_read(name, release, monkeypatch):
    folder = stack_source(name, release) / name
    source = strings_of(folder)

    # Prometheus adds these endings to the name that the server gives.
    read = re.findall(
        rf'"({name}:\w+?)(?:_bucket|_count|_sum)?"', Path(counters.__file__).read_text()
    )
    declared = set(re.findall(rf'"({name}:\w+)"', source))
    assert len(read) >= 5
    assert [e for e in read if not declared & {e, e.removesuffix("_total")}] == []

    # A log has the time in brackets before each message.
    lines = source.replace(' f"', "] ").encode()
    monkeypatch.setattr(log_signs, "_start_of", lambda _: lines)
    assert log_signs.metrics_of(Path("log")).keys() >= LOGGED_BY[name]
