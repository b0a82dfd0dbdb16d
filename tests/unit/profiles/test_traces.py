import contextlib
import gzip
import json
import sqlite3
from decimal import Decimal
from pathlib import Path

import pytest
from support.traces import BF16, MI300X, Kineto, calls_by_shape, queue

from rocmtune.core.errors import InputError
from rocmtune.core.profiles import costs
from rocmtune.core.profiles.trace import TracedOp

FP8 = "c10::Float8_e4m3fnuz"


def capture(m):
    trace = Kineto()
    trace.linear(m, 1, 1, {"warm-up": 1})
    trace.event("cuda_runtime", "hipStreamBeginCapture")
    trace.linear(m, 512, 64, {"gemm": 0}, captured=True)
    trace.linear(m, 64, 512, {"gemm": 0, "reduce": 0}, captured=True)
    trace.event("cuda_runtime", "hipStreamEndCapture")
    return trace


REPLAY = ("gemm", 10), ("gemm", 20), ("reduce", 3)


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_kernels_are_tied_to_their_ops_and_those_outside_the_step_kept_apart(tmp_path, name):
    trace = Kineto()
    trace.event("kernel", "gemm", 500, correlation=999)
    trace.event("python_function", "model.py(3): {forward}", **{"Python id": 1})
    trace.event("python_function", "model.py(9): forward", **{"Python id": 2})
    trace.event("gpu_user_annotation", "ProfilerStep#1", 9999)
    for _ in range(2):
        trace.linear(32, 4096, 1024, {"gemm": 30, "reduce": 10})
    trace.op("aten::mm", [[64, 32], [32, 16]], {"gemm": 20}, strides=[[1, 64], [16, 1]])
    report = queue(trace.write(tmp_path / name))

    assert (report["kernel_count"], report["kernel_time_us"]) == (6, 600)
    assert report["outside_step"]["kernels"] == [{"name": "gemm", "count": 1, "time_us": 500}]
    linear, transposed = report["rows"]
    assert (linear["calls"], linear["share"], linear["kernels"]) == (2, 0.8, ["gemm", "reduce"])
    assert linear["attainment"] == pytest.approx(2 * (4128 * 1024 + 32 * 4096) / 5.3e12 / 40e-6)
    assert linear["priority"] == pytest.approx(0.8 * (1 - linear["attainment"]))
    assert (linear["target"]["N"], report["tunable_share"]) == (4096, 0.8)
    assert "layout" in transposed["reason"]


def test_a_replayed_graph_takes_its_shapes_from_the_capture_beside_it(tmp_path):
    path = Kineto().replay(*REPLAY).replay(*REPLAY).write(tmp_path / "trace.json")
    assert "no trace of the capture was found" in " ".join(queue(path)["notes"])
    capture(32).write(tmp_path / "capture_traces/32.json.gz")
    assert calls_by_shape(queue(path)) == {"32x512x64 bf16": (2, 20), "32x64x512 bf16": (2, 46)}


def test_captures_that_look_alike_are_told_apart_by_batch_size_or_not_used(tmp_path):
    for m in (16, 32):
        capture(m).write(tmp_path / f"capture_traces/{m}.json")
    trace = Kineto().replay(*REPLAY)
    assert set(calls_by_shape(queue(trace.write(tmp_path / "trace.json")))) == {None}

    index = [{"file": f"{m}.json", "batch_size": m} for m in (16, 32)]
    (tmp_path / "capture_traces/execution_details.json").write_text(json.dumps(index))
    trace = Kineto().step("execute_context_0(0)_generation_27(27)").replay(*REPLAY)
    assert "32x512x64 bf16" in calls_by_shape(queue(trace.write(tmp_path / "trace.json")))


def test_a_folder_of_ranks_adds_up(tmp_path):
    for rank in range(2):
        Kineto().linear(8, 8, 8, {"gemm": 10 + rank}).write(tmp_path / f"run/rank{rank}.json.gz")
    Kineto().write(tmp_path / "run/frontend.json.gz")
    report = queue(tmp_path / "run")
    assert (report["ranks"], calls_by_shape(report)) == (2, {"8x8x8 bf16": (2, 21)})
    Kineto(MI300X | {"numSms": 38}).linear(8, 8, 8, {"gemm": 1}).write(tmp_path / "run/z.json")
    with pytest.raises(InputError, match="another kind of GPU"):
        queue(tmp_path / "run")


@pytest.mark.parametrize("unnamed_rank", [0, 1])
def test_a_rank_that_does_not_name_its_gpu_joins_those_that_do(tmp_path, unnamed_rank):
    for rank in range(2):
        device = MI300X | ({"name": ""} if rank == unnamed_rank else {})
        Kineto(device).linear(8, 8, 8, {"gemm": 10}).write(tmp_path / f"run/rank{rank}.json")
    report = queue(tmp_path / "run")
    assert report["ranks"] == 2 and MI300X["name"] in json.dumps(report)


@pytest.mark.parametrize(("gaps_us", "is_idle"), [([40] * 9, True), ([5000] + [1] * 8, False)])
def test_an_idle_gpu_is_reported_but_one_stall_is_not_idleness(tmp_path, gaps_us, is_idle):
    trace = Kineto()
    for gap_us in [*gaps_us, 0]:
        trace.linear(8, 8, 8, {"gemm": 10})
        trace.now_us += gap_us
    report = queue(trace.write(tmp_path / "trace.json"))
    assert report["mostly_idle"] == is_idle == any("cannot help" in n for n in report["notes"])


def test_rocprofs_formats_agree(tmp_path):
    start_ns = 2**62
    runs = [("a<1, 2>", 0, 4000), ("b", 3000, 5000), ("a<1, 2>", 6000, 8500)]
    runs = [(name, start_ns + start, start_ns + end) for name, start, end in runs]
    lines = [f'"{name}";{start};{end}' for name, start, end in runs]
    Path("trace.csv").write_text(
        "\r\n".join(["\ufeffKernel_Name;Start_Timestamp;End_Timestamp", *lines])
    )
    Path("stats.csv").write_text(
        '"Name","Calls","TotalDurationNs"\n"a<1, 2>",2,6500\n\n"b",1,2000\nTotal,3,8500\n'
    )
    Path("sheet.txt").write_text(
        '```\nName,Calls,TotalDurationNs\n"a<1, 2>",2.0,"6,500"\nb,1,2.000E+03\n```\n'
    )
    with contextlib.closing(sqlite3.connect("run.db")) as connection, connection:
        connection.execute('CREATE TABLE kernels (name, start, "end")')
        connection.executemany("INSERT INTO kernels VALUES (?, ?, ?)", runs)
    agent = {"id": {"handle": 2**64 - 1}, "product_name": "AMD Instinct MI355X", "cu_count": 256}
    dispatches = [
        {
            "start_timestamp": s,
            "end_timestamp": e,
            "dispatch_info": {"kernel_id": len(n), "agent_id": agent["id"]},
        }
        for n, s, e in runs
    ]
    symbols = [{"kernel_id": len(name), "formatted_kernel_name": name} for name, *_ in runs]
    tool = {
        "agents": [agent],
        "kernel_symbols": symbols,
        "buffer_records": {"kernel_dispatch": dispatches},
    }
    Path("run.json").write_text(json.dumps({"rocprofiler-sdk-tool": [tool]}))

    for name in ("trace.csv", "stats.csv", "sheet.txt", "run.db", "run.json", tmp_path):
        rows = [
            (row["name"], row["calls"], row["time_us"], row["attainment"])
            for row in queue(name)["rows"]
        ]
        assert rows == [("a<1, 2>", 2, 6.5, None), ("b", 1, 2, None)]
    assert (queue("run.json")["in_step"]["busy_us"], queue("run.json")["roof"]["part"]) == (
        7.5,
        "MI355X",
    )


def test_a_dispatch_counts_once_however_many_counters_and_tables_have_it(tmp_path):
    header = "Dispatch_Id,Kernel_Name,Counter_Name,Counter_Value,Start_Timestamp,End_Timestamp\n"
    rows = [f"{n},k,{counter},1,{n}000,{n}500\n" for counter in ("WAVES", "VALU") for n in (1, 2)]
    Path("1_counter_collection.csv").write_text(header + "".join(rows), "utf-16")
    Path("1_hip_api_trace.csv").write_text("Domain,Function,Start_Timestamp\nHIP,hipMalloc,1\n")
    Path("1_marker_api_stats.csv").write_text("Name,Calls,TotalDurationNs\nmy range,1,5\n")
    for _ in range(2):
        assert [(row["calls"], row["time_us"]) for row in queue(tmp_path)["rows"]] == [(2, 1)]
        trace = "Kernel_Name,Start_Timestamp,End_Timestamp\nk,1000,1500\nk,2000,2500\n"
        Path("1_kernel_trace.csv").write_text(trace)
    with pytest.raises(InputError, match="table of API calls, markers or copies"):
        queue("1_marker_api_stats.csv")


WHOLE = json.dumps({"traceEvents": Kineto().linear(8, 8, 8, {"gemm": 1}).events * 50}).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WHOLE[:-40], "is truncated"),
        (gzip.compress(WHOLE)[:-30], "is truncated"),
        (WHOLE.replace(b'"dur":', b'"dur"', 1), "is not valid JSON"),
        (b'{"traceEvents": [{"cat": "kernel"}]}', "a record that no profiler writes"),
        (
            b'{"traceEvents": [{"cat": "kernel", "name": "k", "ts": 1, "dur": -1}]}',
            "duration of -1",
        ),
        (b'{"traceEvents": [{"cat": "toplevel"}]}', "holds no GPU kernels"),
        (b'{"model_type": "llama"}', "is not a trace"),
        (b"", "is not a trace"),
        (b"SQLite format 3\0" + bytes(200), "not a readable rocpd database"),
        (b"Name,Calls,TotalDurationNs\nk,1,5\nk,1,1.2E+09\n", "line 3: totaldurationns is '1.2E"),
        (b"Name,Calls,TotalDurationNs\n,1,5\n", "line 2: the kernel's name is missing"),
        (b"Name,Calls,TotalDurationNs\nhipMalloc,1,5\n", "lists API calls"),
        (b"Name,Calls,TotalDurationNs\nncclAllReduce,1,5\n", "lists API calls"),
        (b"Name,Calls,TotalDurationNs\nMEMORY_COPY_HOST_TO_DEVICE,1,5\n", "lists copies"),
        (b"Name,Calls,TotalDurationNs\nKERNEL_DISPATCH,1,5\nHIP_API,1,5\n", "totals by domain"),
        (b"Name,Calls,TotalDurationNs\nk,1,5\n\xe9,1,5\n", "line 3: not valid UTF-8"),
        (b"Domain,Function,Start_Timestamp,End_Timestamp\n", "table of API calls or markers"),
        (b"Kind,Direction,Start_Timestamp,End_Timestamp\n", "table of memory copies"),
        (b"Node_Id,Logical_Node_Id,Agent_Type\n", "table of the machine's agents"),
        (b"Kernel_Name,Counter_Name,Counter_Value\n", "table of counters without times"),
    ],
)
def test_a_truncated_or_foreign_file_is_named_with_the_cause(content, message):
    Path("odd").write_bytes(content)
    with pytest.raises(InputError, match=f"^odd.*{message}"):
        queue("odd")


def described(name, dims, types=None, strides=(), **values):
    concrete = [values.get(f"at{position}", "") for position in range(16)]
    return costs.describe(TracedOp(name, dims, types or [BF16] * len(dims), strides, concrete))


@pytest.mark.parametrize(
    ("op", "flops", "traffic"),
    [
        (
            described("aten::addmm", [[5], [Decimal("3.0"), 4], [4, 5]]),
            2 * 60 + 15,
            2 * (12 + 20 + 15 + 5),
        ),
        (described("aten::bmm", [[2, 3, 4], [2, 4, 5]], ["float"] * 2), 240, 8 * (12 + 20 + 15)),
        (
            described("aten::_scaled_mm", [[3, 4], [4, 5]], ["c10::Float8_e4m3fnuz"] * 2),
            120,
            32 + 30,
        ),
        (
            described(
                "aten::_flash_attention_forward",
                [[2, 4, 8, 16], [2, 4, 2, 16], [2, 4, 2, 16]],
                at8="True",
            ),
            2 * 8 * 10 * 4 * 16,
            2 * (2 * 1024 + 2 * 256),
        ),
        (
            described(
                "aten::_cudnn_attention_forward",
                [[1, 8, 1, 16]] + [[1, 8, 32, 16]] * 2,
                at10="False",
            ),
            8 * 32 * 4 * 16,
            2 * (2 * 128 + 2 * 4096),
        ),
        (
            described("vllm::fused_experts", [[1, 8], [16, 12, 8], [16, 8, 6], [1, 2], [1, 2]]),
            2 * 2 * (96 + 48),
            2 * (2 * (96 + 48) + 16),
        ),
        (
            described(
                "aten::miopen_convolution",
                [[1, 3, 8, 8], [4, 3, 3, 3]],
                at3="[1, 1]",
                at4="[2, 2]",
                at5="[1]",
            ),
            2 * 64 * 27,
            2 * (192 + 108 + 64),
        ),
        (
            described(
                "aten::convolution_backward",
                [[1, 4, 4, 4], [1, 3, 8, 8], [4, 3, 3, 3]],
                at10="[False, True, True]",
            ),
            2 * 64 * 27,
            2 * (192 + 108 + 64),
        ),
        (described("aiter::rmsnorm", [[4, 8], [4, 8], [8]]), 32, 2 * 64),
        (described("_C::fused_add_rms_norm", [[4, 8], [4, 8], [8]]), 32, 4 * 64),
        (described("aiter::gemm_a16w16_asm", [[3, 4], [5, 4], [3, 5]]), 120, 2 * (12 + 20 + 15)),
        (described("_rocm_C::wvSplitK", [[5, 4], [3, 4], [5]]), 135, 2 * (12 + 20 + 15 + 5)),
        (
            described(
                "aiter::gemm_a8w8_blockscale_ck", [[3, 4], [5, 4], [3, 1]], [FP8, FP8, "float"]
            ),
            120,
            12 + 20 + 30,
        ),
        (described("_C::cutlass_scaled_mm", [[3, 5], [3, 4], [4, 5]], [BF16, FP8, FP8]), 120, 62),
        (described("aiter::gemm_a4w4_asm", [[3, 2], [5, 2]], ["unsigned char"] * 2), 120, 16 + 30),
        (described("sgl_kernel::gemma_rmsnorm", [[4, 8], [4, 8], [8]]), 32, 2 * 64),
        (
            described("_C::rotary_embedding", [[4], [4, 16], [4, 8], [], [999, 8]]),
            96,
            2 * 2 * 96,
        ),
        (
            described(
                "_C_cache_ops::reshape_and_cache_flash",
                [[4, 2, 8], [4, 2, 8], [99, 16, 2, 8], [99, 16, 2, 8], [4]],
                [BF16, BF16, FP8, FP8, "long int"],
            ),
            128,
            (2 + 1) * 128,
        ),
        (
            described("triton_poi_fused_embedding_0", [[4], [999, 8], [4, 8]], ["int", BF16, BF16]),
            36,
            16 + 64 + 64,
        ),
        (described("aten::mul", [[4, 1], [1, 8]], [BF16, "float"]), 8, 8 + 32 + 128),
        (described("aten::copy_", [[4, 8], [4, 8]], strides=[[8, 1], [0, 1]]), 32, 64 + 16),
    ],
)
def test_flops_and_bytes(op, flops, traffic):
    assert (op.cost.flops, op.cost.bytes) == pytest.approx((flops, traffic))


@pytest.mark.parametrize(
    "name", ["aten::mm", "aten::_flash_attention_forward", "aten::add", "vllm::moe_forward"]
)
def test_an_op_without_its_shapes_has_no_cost(name):
    assert described(name, []).cost is None


def test_a_trace_of_the_gpu_alone_lists_its_kernels_and_has_nothing_to_tune(tmp_path):
    trace = Kineto()
    for number, (name, time_us) in enumerate([("gemm", 30), ("norm", 5), ("gemm", 40)]):
        trace.event("kernel", name, time_us, correlation=number)
    report = queue(trace.write(tmp_path / "trace.json"))
    assert (report["device_name"], report["compute_units"]) == (MI300X["name"], 304)
    assert [(k["name"], k["count"], k["time_us"]) for k in report["kernels"]] == [
        ("gemm", 2, 70),
        ("norm", 1, 5),
    ]
    assert not report["tunable_share"]


def test_a_gemm_with_a_bias_has_it_in_its_shape(tmp_path):
    dims, strides = [[64], [8, 32], [32, 64], [], []], [[1], [32, 1], [1, 32], [], []]
    types = [BF16] * 3 + ["Scalar"] * 2
    trace = Kineto().op("aten::addmm", dims, {"gemm": 10}, types, strides)
    assert calls_by_shape(queue(trace.write(tmp_path / "t.json"))) == {"8x64x32 bf16+bias": (1, 10)}
