"""The profile phase, with launches that only leave a trace behind."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.server_steps import MOE, decoding, experts, model_pass
from support.servers import model_folder, server_session
from support.simulated_server import NODE
from support.traces import Kineto

from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session.optimization import Phase
from rocmtune.core.tuning.optimize import profile_phase
from rocmtune.core.tuning.server.profile_outputs import GatherJob

GRAPH_MODE = "--compilation-config.cudagraph_mode"


def trace_of(kernel_us, *, has_shapes):
    """Two GEMMs that start 100 us apart. Replayed ones have no operator, and so no shapes."""
    events = []
    for index in (1, 2):
        ids, at = {"External id": index, "correlation": index}, {"ph": "X", "ts": 100 * index}
        shapes = {"Input Dims": [[8, 64], [64, 32]], "Input type": ["c10::BFloat16"] * 2}
        kernel = {"cat": "kernel", "name": "Cijk_Alik", "pid": 0, "tid": 7, "dur": kernel_us}
        events.append(at | kernel | {"args": ids | {"stream": 7, "device": 0}})
        if has_shapes:
            host = at | {"pid": 1, "tid": 1, "dur": 5}
            events.append(host | {"cat": "cpu_op", "name": "aten::mm", "args": ids | shapes})
            events.append(host | {"cat": "cuda_runtime", "name": "hipLaunchKernel", "args": ids})
    return json.dumps({"traceEvents": events})


def profiled(tmp_path, command, write_trace):
    """Runs the phase, and returns each launch's settings with the session and the phase."""
    tables = {"server": {"command": command}}
    writer, launched = server_session(tmp_path / "s", tables, NODE), []
    writer.save(phase := Phase(name="profile"))

    def launch(settings, log, work, with_a_channel):
        launched.append(settings)
        write_trace(settings, Path(writer.session.folder, "profile/raw/rank0.pt.trace.json"))
        log.parent.mkdir(exist_ok=True)
        log.touch()
        yield

    def run_in_a_worker(job):
        yield
        return job.run(lambda: None)

    site = SimpleNamespace(
        writer=writer,
        session=writer.session,
        phase=phase,
        command=ServerCommand(writer.session.server_target.server),
        environment=NODE,
        launch=launch,
        run_in_a_worker=run_in_a_worker,
        say=lambda text: None,
    )
    list(profile_phase.profile(site))
    return launched, writer.session, phase


@pytest.mark.parametrize(
    ("flags", "graph_modes"), [("", [None, "NONE"]), ("--enforce-eager", [None])]
)
def test_a_server_that_records_no_captures_is_profiled_without_graphs(tmp_path, flags, graph_modes):
    def write_trace(settings, path):
        has_graphs = not (flags or GRAPH_MODE in settings)
        path.write_text(trace_of(100 if has_graphs or flags else 10, has_shapes=not has_graphs))

    launched, session, phase = profiled(
        tmp_path, f"vllm serve {model_folder()} {flags}", write_trace
    )
    assert [settings.get(GRAPH_MODE) for settings in launched] == graph_modes
    assert [row.spec["N"] for row in session.profile.rows] == [32]
    # The GPU is as busy as it was with graphs, which is how the server is deployed.
    assert phase.facts["busy_share"] == pytest.approx(1)


def test_the_servers_model_gives_the_shapes_so_that_one_launch_is_enough(tmp_path):
    trace = Kineto().step(decoding(8)).replay(*model_pass(experts()))
    command = f"vllm serve {model_folder(**MOE)} -tp 2 --kv-cache-dtype fp8"
    [settings], session, _ = profiled(tmp_path, command, lambda _, path: trace.write(path))
    assert json.loads(settings["--profiler-config"])["detailed_trace_annotation"]
    assert "capture_torch_profiler" not in settings["--profiler-config"]
    rows = {row.layer: row for row in session.profile.rows}
    assert rows["mlp.experts"].spec == {
        "M": 8,
        "N": 128,
        "K": 512,
        "E": 8,
        "topk": 2,
        "dtype": "bf16",
    }
    assert rows["self_attn"].shape.endswith("fp8")


def test_the_first_ranks_trace_is_put_where_the_queue_finds_its_captures(tmp_path):
    raw, capture = tmp_path / "profile/raw", Kineto()
    capture.event("cuda_runtime", "hipStreamBeginCapture")
    capture.linear(16, 512, 64, {"gemm": 0}, captured=True)
    capture.event("cuda_runtime", "hipStreamEndCapture")
    for rank in ("rank_0", "rank_1"):
        Kineto().replay(("gemm", 10)).write(raw / rank / "decode.json.gz")
        capture.write(raw / rank / "graphs/16.json.gz")
    Path("log").touch()
    found = GatherJob(raw.parent, Path("log"), "graphs", False, "vllm").run(lambda: None)
    assert found.inputs == ["traces/rank_0-decode.json.gz"] and not raw.exists()
    assert [row.spec["M"] for row in found.profile.rows] == [16]
