"""Traces and sensor readings from real machines give the figures that are expected of them."""

import json
import shutil
from pathlib import Path

import pytest
from support.traces import queue, served

from rocmtune.core.hardware import telemetry
from rocmtune.core.hardware.sensors.amd_commands import RocmSmiCommand
from rocmtune.core.session.records import Device
from rocmtune.core.tuning.server.profile_outputs import GatherJob


def test_the_queue_matches_the_expected_figures_of_every_real_trace(shared_data):
    expected = json.loads((shared_data / "traces/expected.json").read_text())["traces"]
    assert len(expected) == 9

    def near(value):
        return pytest.approx(value, abs=0.1)

    for name, facts in expected.items():
        report = queue(shared_data / "traces" / name)
        assert (report["kernel_count"], report["kernel_time_us"]) == (
            facts["kernel_count"],
            near(facts["kernel_time_us"]),
        )
        assert report["kernels"][:5] == [
            top | {"time_us": near(top["time_us"])} for top in facts["top5"]
        ]
        for key in ("device_name", "compute_units"):
            assert report[key] == facts.get(key)
        assert len(report["kernels"]) == facts.get("distinct_kernel_names", len(report["kernels"]))
        in_step = facts.get("with_launch_event", facts)
        for key in report["in_step"].keys() & in_step.keys():
            assert (name, key, report["in_step"][key]) == (name, key, near(in_step[key]))
        for gemm in facts["gemms"]:
            shape = "{M}x{N}x{K} {dtype}".format(**gemm) + "+bias" * gemm["bias"]
            (row,) = [row for row in report["rows"] if row["shape"] == shape]
            assert [row[key] for key in ("op", "flops", "bytes", "calls", "time_us")] == [
                *(gemm[key] for key in ("op", "flops", "bytes", "calls")),
                near(gemm["kernel_time_us"]),
            ]


@pytest.mark.parametrize(
    ("folder", "model", "layer", "flops", "traffic"),
    [
        # 32 tokens take 4 experts each, and all but 0.45 of the 32 experts are read, in MXFP4.
        ("vllm_decode_full", "openai--gpt-oss-20b", "mlp.experts", 6.37e9, 4.175e8),
        # 32 requests hold 32,785 tokens, with 32 heads and 8 KV heads of 128 values.
        ("sglang_decode", "Qwen--Qwen3-8B", "self_attn", 5.371e8, 1.348e8),
    ],
)
def test_a_servers_trace_has_a_roofline_with_or_without_its_captures(
    shared_data, tmp_path, folder, model, layer, flops, traffic
):
    [path] = shared_data.glob(f"traces/{folder}/*.json.gz")
    config = served(json.loads((shared_data / "models" / model / "config.json").read_text()))
    gemms = []
    for trace in (path, shutil.copy(path, tmp_path)):
        report = queue(trace, model=config, min_share=0)
        assert report["roofline_share"] > 0.95
        assert not any(row["above_roof"] for row in report["rows"])
        [row] = [row for row in report["rows"] if row["layer"] == layer]
        assert (row["flops"], row["bytes"]) == pytest.approx((flops, traffic), rel=1e-3)
        rows = [row for row in report["rows"] if row["kind"] == "gemm"]
        gemms.append({row["shape"]: (row["calls"], row["time_us"]) for row in rows})
    assert gemms[0] == gemms[1]


def test_each_frameworks_traces_are_put_where_the_queue_finds_their_captures(shared_data, tmp_path):
    [replayed] = shared_data.glob("traces/*vllm*/*.json.gz")
    raw = tmp_path / "profile/raw"
    for rank in ("rank_0", "rank_1"):
        shutil.copytree(replayed.parent, raw / rank)
    Path("log").touch()
    found = GatherJob(raw.parent, Path("log"), "capture_traces", False, "vllm").run(lambda: None)
    assert found.inputs == [f"traces/rank_0-{replayed.name}"] and not raw.exists()
    assert sum(row.spec is not None for row in found.profile.rows) >= 2


def test_a_real_rocm_smi_capture(tool, shared_data):
    capture = shared_data / "telemetry/rocm-smi_mi100_rocm6.0.2.json"
    tool("rocm-smi", {"--showuse": json.loads(capture.read_text())})
    samples = RocmSmiCommand().read()
    assert (len(samples), telemetry.locate(Device(3, None, "0000:83:00"), samples)) == (4, 0)
    assert list(samples[0].metrics.values()) == [0, 300, 1200, 36, 290, 55, 6750208, 34342961152]
