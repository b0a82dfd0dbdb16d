"""Our norm as a rival to AITER's, through stand-ins for the stacks' layers."""

import pytest
from support import installed_aiter
from support.carried_winner import carried

SPEC, PARAMS = {"M": 19, "N": 96, "dtype": "fp16"}, {"rows": 4, "num_warps": 1, "stream": 0}
SWITCHES = {"vllm": "VLLM_ROCM_USE_AITER", "sglang": "SGLANG_USE_AITER"}


@pytest.mark.parametrize("stack", SWITCHES)
def test_a_winner_runs_through_the_stacks_layer_only_with_its_export(stack, tmp_path, monkeypatch):
    installed_aiter.install("stand_in", tmp_path / "site", monkeypatch, stack)
    monkeypatch.setenv(SWITCHES[stack], "1")
    found = carried(stack, "server_norm", SPEC, "rocmtune_norm", PARAMS)
    assert 0 < found["error"] < 2e-3 and 0 < found["with the export"] < 2e-3
    assert "did not take the winner" in found["without the export"]


@pytest.mark.parametrize(
    ("stack", "tokens", "variables", "cause"),
    [
        ("sglang", 19, {}, "SGLANG_USE_AITER=1"),
        ("vllm", 19, {"VLLM_ROCM_USE_AITER": "1", "VLLM_ROCM_USE_AITER_RMSNORM": "0"}, "_RMSNORM"),
        ("sglang", 513, {"SGLANG_USE_AITER": "1"}, "only in graphs"),
        ("builtin", 19, {}, "tune rms_norm"),
    ],
)
def test_a_norm_that_no_server_would_load_is_skipped_with_the_cause(
    stack, tokens, variables, cause, tmp_path, monkeypatch
):
    installed_aiter.install(
        "stand_in", tmp_path / "site", monkeypatch, SWITCHES.get(stack) and stack
    )
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    found = carried(stack, "server_norm", SPEC | {"M": tokens}, "rocmtune_norm", PARAMS)
    assert list(found) == ["note"] and cause in found["note"]
