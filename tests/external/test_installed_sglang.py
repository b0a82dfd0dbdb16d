"""SGLang's own attention layer on a CPU, with its Triton kernels in the interpreter."""

import importlib.util

import pytest
from support.carried_winner import carried

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang")
LAYER = {"H": 4, "HKV": 2, "K": 32, "N": 70, "dtype": "fp16", "causal": True}


@pytest.mark.parametrize(
    ("step", "tiles", "phase"),
    [
        ({"B": 3, "M": 1}, {"BLOCK_N": 16}, "decode"),
        ({"B": 2, "M": 1, "HKV": 4}, {"BLOCK_N": 16}, "decode"),
        ({"B": 2, "M": 70}, {"BLOCK_M": 16, "BLOCK_N": 32}, "prefill"),
        ({"B": 2, "M": 20, "decodes": 2}, {"BLOCK_M": 16, "BLOCK_N": 32}, "prefill"),
    ],
)
def test_tiles_are_right_in_sglangs_layer_and_load_only_with_their_export(step, tiles, phase):
    found = carried("sglang", "attention", LAYER | step, "triton", tiles)
    assert "cannot run" not in found["note"]
    assert 0 < found["error"] < 2e-3 and 0 < found["with the export"] < 2e-3
    assert "did not take the winner" in found["without the export"]
    assert found["flags"] == {f"--{phase}-attention-backend": "triton"}
