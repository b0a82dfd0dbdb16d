"""Replayed graphs are matched to their captures, however many a server has made."""

import pytest
from support.traces import Kineto, calls_by_shape, queue

from rocmtune.core.profiles.steps import Batch, Lengths, Requests, batch_of


def capture(size, mode, pieces, *, has_names=True):
    """Each piece is a graph of one GEMM with this N."""
    trace = Kineto()
    trace.event("user_annotation", f"capture_{size}_{mode}", 50)
    for n in pieces:
        trace.event("cuda_runtime", "hipStreamBeginCapture")
        trace.linear(size, n, 64, {"gemm": 0}, captured=True)
        trace.event("cuda_runtime", "hipStreamEndCapture")
    for event in () if has_names else trace.events:
        event["args"].pop("kernel", None)
    return trace


@pytest.mark.parametrize("has_names", [True, False], ids=["ROCm", "CUDA"])
def test_each_step_takes_the_pieces_of_the_size_that_it_is_padded_to(tmp_path, has_names):
    for size in range(8, 408, 8):
        pieces = capture(size, "PIECEWISE", [128, 256], has_names=has_names)
        pieces.write(tmp_path / f"capture_traces/{size}.json.gz")
    # A capture that no step needs is never parsed.
    (tmp_path / "capture_traces/9999.json").write_text(
        '{"traceEvents": [{"name": "capture_9999_PIECEWISE"'
    )
    trace = Kineto()
    for label in (
        "execute_context_0(0)_generation_13(13)",
        "execute_context_1(300)_generation_2(2)",
    ):
        trace.step(label).replay(("gemm", 10)).replay(("gemm", 20))
    assert calls_by_shape(queue(trace.write(tmp_path / "trace.json"))) == {
        "16x128x64 bf16": (1, 10),
        "16x256x64 bf16": (1, 20),
        "304x128x64 bf16": (1, 10),
        "304x256x64 bf16": (1, 20),
    }


def test_a_step_larger_than_every_capture_takes_none_of_them(tmp_path):
    path = capture(8, "FULL", [128]).write(tmp_path / "8.json")
    trace = Kineto().step("step[DECODE bs=9]").replay(("gemm", 10))
    report = queue(trace.write(tmp_path / "trace.json"), captures=(path,))
    assert set(calls_by_shape(report)) == {None}
    assert "no single capture fits" in " ".join(report["notes"])


@pytest.mark.parametrize(
    ("label", "batch"),
    [
        (
            "execute_context_1(100)_generation_3(3)",
            Batch("vllm", Requests(1, 100), Requests(3, 3), 103),
        ),
        (
            "execute_2_context_0(sq0sk0sqsq0sqsk0)_generation_2(sq2sk90sqsq2sqsk90)",
            Batch("vllm", Requests(), Requests(2, 2, Lengths(90, 2, 90)), 2),
        ),
        ("step[EXTEND bs=2 toks=50]", Batch("sglang", Requests(2, 50), Requests(), 50)),
        (
            "step[VERIFY bs=2 g_sq=8 g_sqsq=32 g_sqsk=400 g_sk=100 forward_id=7]",
            Batch("sglang", Requests(), Requests(2, 8, Lengths(100, 32, 400)), 2),
        ),
        (
            "step[MIXED bs=3 c=1 g=2 c_sq=5 c_sk=6 c_sqsq=25 c_sqsk=30 "
            "g_sq=2 g_sk=9 g_sqsq=2 g_sqsk=9]",
            Batch(
                "sglang", Requests(1, 5, Lengths(6, 25, 30)), Requests(2, 2, Lengths(9, 2, 9)), 7
            ),
        ),
        ("step[DRAFT bs=4 g_sq=4]", Batch("sglang", graph_size=4)),
        (
            "decode[bs=5/8 tok=10 d=5 spec=1 sqsq=20 sqsk=600 sk=300]",
            Batch("atom", Requests(), Requests(5, 10, Lengths(300, 20, 600)), 8, 16),
        ),
        ("prefill[bs=1 tok=70 ctx=70]", Batch("atom", Requests(1, 70))),
        ("dummy_decode[bs=1 tok=1 d=1]", Batch("atom")),
        ("my step[DECODE bs=1]", None),
    ],
)
def test_each_servers_label_gives_its_batch(label, batch):
    assert batch_of(label) == batch
