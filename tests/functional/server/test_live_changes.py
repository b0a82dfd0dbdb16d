"""The real scheduler and the real plug-in, in a stand-in server that loads it as vLLM does."""

import os
import stat
import sys
import time
from pathlib import Path

import pytest
import support
from support.servers import noted, server_session
from support.sessions import CPU

from rocmtune.core.engine import resume
from rocmtune.core.session import places
from rocmtune.core.tuning.interference import InterferenceMonitor
from rocmtune.core.tuning.server.scheduler import ServerScheduler

SERVER = [sys.executable, "-S", str(Path(support.__file__).with_name("scheduling_server.py"))]
NO_PROOF = {"margin": 0.99, "server_finalists": 1}


def session_of(folder, space, *arguments, framework="vllm", env=None, **settings):
    budget = "--chunked-prefill-size" if framework == "sglang" else "--max-num-batched-tokens"
    server = {"framework": framework, "command": [*SERVER, budget, "1024", *arguments]}
    tables = {
        "server": server | {"check_flags": False, "env": env or {}},
        "load": {
            "input_tokens": 21,
            "output_tokens": 4,
            "concurrency": [2],
            "requests_per_stream": 1,
        },
        "search": {"default_space": False},
        "space": space,
    }
    usual = {"strategy": "grid", "baseline_repeats": 1, "confirm_pairs": 3, "confirm_rounds": 1}
    return server_session(folder / "s", tables, CPU, hopeless=None, **usual | settings)


def scheduler_of(writer):
    quiet = InterferenceMonitor(writer, CPU.devices, is_watched=False)
    return ServerScheduler(writer, CPU, writer.session.server_target, quiet)


def drive(scheduler, until=lambda: False):
    while scheduler.has_work and not until():
        scheduler.tick()
        time.sleep(0.005)


def tuned(*arguments, **named):
    writer = session_of(*arguments, **named)
    drive(scheduler := scheduler_of(writer))
    scheduler.close()
    return writer.session


def searched(session):
    """Each record of the search as its token budget, its host and its state."""
    return [
        (budget_of(session.trials[each.trial_id]), each.host_id, each.state)
        for each in session.launches.values()
        if each.stage == "coarse" and not session.trials[each.trial_id].is_baseline
    ]


def budget_of(trial):
    return trial.params.get("--max-num-batched-tokens") or trial.params["--chunked-prefill-size"]


def our_folders():
    return list(places.runtime_folder().glob(f"live-{os.getpid()}-*"))


def test_trials_share_a_server_and_the_verdict_comes_from_plain_launches(tmp_path):
    space, env = {"max_batched_tokens": [512, 256, 32]}, {"VLLM_PLUGINS": "another"}
    session = tuned(tmp_path, space, "--fastest", "256", env=env, server_finalists=1)
    assert searched(session) == [(512, None, "complete"), (32, 2, "complete"), (256, 2, "complete")]
    starts = noted("launches")
    launched = [each for each in session.launches.values() if each.host_id is None]
    assert session.launch_count == len(starts) == len(launched)
    assert [each["has_plug_in"] for each in starts] == [each.id == 2 for each in launched]
    assert {tokens for pid, _, tokens in noted("steps") if pid == starts[1]["pid"]} == {
        512,
        256,
        32,
    }
    [verdict] = session.verdicts.values()
    winner = session.trials[verdict.trial_id]
    assert budget_of(winner) == 256 and verdict.speedup > 1
    assert winner.answers and any(e.answers for e in launched if e.trial_id == winner.id)
    assert not our_folders()


def test_sglang_takes_both_limits(tmp_path):
    space = {"max_batched_tokens": [1024, 512], "max_seqs": [4, 1]}
    flags = "--as-sglang", "--max-running-requests", "4"
    session = tuned(tmp_path, space, *flags, framework="sglang", **NO_PROOF)
    host = next(each for each in session.launches.values() if each.host_id).host_id
    pid = noted("launches")[host - 1]["pid"]
    assert len({(seqs, tokens) for each, seqs, tokens in noted("steps") if each == pid}) == 2
    first, *later = ("--enable-metrics" in each["argv"] for each in noted("launches"))
    assert first and later and not any(later)
    assert {trial.state for trial in session.trials.values()} == {"complete"}


@pytest.mark.parametrize(
    ("fault", "after_the_first"),
    [
        ("deaf", [(256, 2, "cancelled"), (256, None, "complete")]),
        ("crashes", [(256, 2, "cancelled"), (256, None, "complete")]),
        ("renamed", [(256, None, "complete")]),
    ],
)
def test_a_server_that_cannot_be_changed_costs_no_trial(tmp_path, fault, after_the_first):
    session = tuned(tmp_path, {"max_batched_tokens": [512, 256]}, "--fault", fault, **NO_PROOF)
    assert searched(session) == [(512, None, "complete"), *after_the_first]


def test_a_server_that_the_plug_in_breaks_is_launched_without_it(tmp_path):
    session = tuned(tmp_path, {"max_batched_tokens": [512]}, "--fault", "allergic", **NO_PROOF)
    assert searched(session) == [(512, None, "failed"), (512, None, "complete")]


@pytest.mark.parametrize("event", ["pause", "prune", "kill"])
def test_a_live_trial_can_be_interrupted(tmp_path, event):
    writer = session_of(tmp_path, {"max_batched_tokens": [512, 256]}, "--fault", "gate", **NO_PROOF)
    session, scheduler = writer.session, scheduler_of(writer)
    drive(scheduler, Path("at-gate").exists)
    [folder] = our_folders()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    if event == "kill":
        scheduler.close()
        resume.requeue_interrupted_work(writer)
        scheduler = scheduler_of(writer)
    else:
        session.run.paused, session.trials[3].pruned = event == "pause", event == "prune"
        scheduler.reconsider()
        drive(scheduler, lambda: not our_folders())
        session.run.paused = False
        scheduler.reconsider()
    assert not Path(f"/proc/{noted('launches')[1]['pid']}").exists()
    drive(scheduler)
    scheduler.close()
    again = [] if event == "prune" else [(256, None, "complete")]
    assert searched(session) == [(512, None, "complete"), (256, 2, "cancelled"), *again]
