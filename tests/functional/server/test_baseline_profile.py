"""The baseline's first launch gives a profile, from a stand-in that leaves a prepared trace."""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from support.paths import TESTS
from support.server_steps import MOE, decoding, experts, model_pass
from support.servers import noted, server_session
from support.sessions import amd_environment
from support.traces import Kineto

from rocmtune.core.tuning.interference import InterferenceMonitor
from rocmtune.core.tuning.server import baseline_reading, descriptions
from rocmtune.core.tuning.server.scheduler import ServerScheduler

SERVER = [sys.executable, "-S", str(TESTS / "support/scheduling_server.py")]


def first_launches(tmp_path, fault, framework="vllm"):
    Kineto().step(decoding(4)).replay(*model_pass(experts())).write(Path("trace.json"))
    Path("moe").mkdir()
    Path("moe/config.json").write_text(json.dumps(MOE))
    command = [*SERVER, "--fault", fault, *["--as-sglang"] * (framework == "sglang")]
    server = {"framework": framework, "command": command, "model": "moe"}
    tables = {
        "server": server | {"check_flags": False},
        "load": {"input_tokens": 21, "output_tokens": 4, "concurrency": [2]},
        "search": {"default_space": False},
        "space": {"max_batched_tokens": [512]},
    }
    gpu = replace(amd_environment(), kind="rocm")
    writer = server_session(tmp_path / "s", tables, gpu, profile_s=0.05)
    session, quiet = writer.session, InterferenceMonitor(writer, gpu.devices, is_watched=False)
    scheduler = ServerScheduler(writer, gpu, session.server_target, quiet)
    while not any(
        e.state == "complete" and e.activity == "ended" for e in session.launches.values()
    ):
        scheduler.tick()
        time.sleep(0.005)
    scheduler.close()
    return session


def test_the_first_launch_says_where_the_time_goes(tmp_path):
    session = first_launches(tmp_path, "none")
    assert len(noted("launches")) == 1
    metrics = session.launches[1].results[0].metrics
    moe_us = sum(row.time_us for row in session.profile.rows if row.kind == "moe")
    assert metrics["moe_time_share"] == pytest.approx(moe_us / session.profile.total_us)
    text = baseline_reading.text_of(session, session.server_target)
    assert f"{metrics['moe_time_share']:.0%} of the kernels' time goes to the experts" in text
    assert text in [event.text for event in session.events]
    assert "collectives" in baseline_reading.of(session, session.server_target).ruled_out


def test_a_launch_that_has_its_result_still_says_what_it_is_doing(tmp_path):
    session = first_launches(tmp_path, "none")
    session.engine_pid, session.launches = 1, {1: session.launches[1]}
    assert descriptions.activity_text(session) is None
    session.launches[1].activity = "being profiled"
    assert descriptions.activity_text(session).startswith("launch 1, being profiled, ")


def test_sglangs_profiler_is_unlocked_with_a_key_that_is_kept_nowhere(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "the-operators")
    session = first_launches(tmp_path, "none", "sglang")
    key = Path("key").read_bytes()
    assert session.profile and len(key) >= 32
    kept = [path for path in session.folder.rglob("*") if path.is_file()]
    assert kept and not any(key in path.read_bytes() for path in kept)


@pytest.mark.parametrize(
    ("fault", "states"),
    [("no profiler", ["cancelled", "complete"]), ("dies when profiled", ["complete"])],
)
def test_a_profiler_that_fails_does_not_fail_the_baseline(tmp_path, fault, states):
    session = first_launches(tmp_path, fault)
    assert [launch.state for launch in session.launches.values()][: len(states)] == states
    assert session.trials[1].state == "complete" and session.profile is None
    assert any("profile" in event.text for event in session.events if event.level == "warning")
