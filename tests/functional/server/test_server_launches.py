"""Real launches of a stand-in server, with sensors and a clock that the test supplies."""

import time
from dataclasses import replace
from pathlib import Path

import pytest
from support.servers import FAULTY, faulty_run, launch_of, noted, server_session
from support.sessions import amd_environment
from support.simulated_server import figures

from rocmtune.core.serving import diagnosis, process
from rocmtune.core.serving.process import free_ports
from rocmtune.core.session.records import Device, Reading, Trial
from rocmtune.core.tuning.interference import InterferenceMonitor
from rocmtune.core.tuning.server import lifecycle
from rocmtune.core.tuning.server.launcher import Launcher
from rocmtune.core.tuning.server.lifecycle import LaunchError, Server
from rocmtune.core.tuning.server.passes import Passes
from rocmtune.core.tuning.server.planner import LaunchStep
from rocmtune.core.tuning.server.pool import ServerPool
from rocmtune.core.tuning.server.recorder import LaunchRecorder

GIB = 1 << 30
NODE = replace(amd_environment(), devices=(Device(0), Device(1)), memory_bytes=192 * GIB)


def tune(cli, path, code=0):
    return cli("tune", path, "--session", cli.session, "--device", "cpu", code=code)


class Bench:
    """Drives one server's steps, and reports `used_gib` as each GPU's memory meanwhile."""

    def __init__(self, folder, *arguments, framework="vllm", used_gib=(0, 0), **settings):
        tables = {
            "server": {"framework": framework, "command": [*FAULTY, *arguments], "gpus": 2},
            "load": {"input_tokens": 21, "output_tokens": 4, "concurrency": [1]},
        }
        self.writer, self.used_gib = server_session(folder, tables, NODE, **settings), used_gib
        self.sense()
        self.server = Server(self.writer, {}, NODE.devices, folder / "log", free_ports(2))

    def sense(self):
        for index, gib in enumerate(self.used_gib):
            metrics = {"memory_used_bytes": gib * GIB}
            self.writer.save(Reading(device=index, name="GPU", source="test", metrics=metrics))

    def finish(self, steps, meanwhile=lambda: None):
        try:
            while True:
                next(steps)
                meanwhile()
                self.sense()
                time.sleep(0.01)
        except StopIteration as end:
            return end.value


def test_a_server_that_fills_fewer_gpus_than_its_command_says_is_not_measured(tmp_path):
    bench = Bench(tmp_path / "s", "--tensor-parallel-size", "2")
    bench.used_gib = (170, 0.6)
    with pytest.raises(LaunchError, match="reads as 2 GPUs, but the server fills only 1"):
        bench.finish(bench.server.wait_for_a_token())
    bench.server.close()


def test_a_server_that_spreads_itself_is_charged_for_the_gpus_that_it_fills(tmp_path):
    bench = Bench(tmp_path / "s", "--port", "{port}", framework="command")
    bench.used_gib = (170, 0.6)
    bench.finish(bench.server.wait_for_a_token())
    bench.server.close()
    assert bench.server.load_job(1).gpus == 1


def test_only_a_candidates_first_launch_gets_the_shorter_load(tmp_path):
    tables = {
        "server": {"framework": "vllm", "command": FAULTY},
        "load": {"input_tokens": 21, "output_tokens": 4, "concurrency": [1]},
    }
    writer = server_session(tmp_path / "s", tables)
    session, target = writer.session, writer.session.server_target
    recorder, devices = LaunchRecorder(writer), session.run.environment.devices
    pool = ServerPool(writer, devices, InterferenceMonitor(writer, devices, is_watched=False))
    measured = figures(1, 1) | {"duration_s": 60, "enough_requests": 2}
    recorder.finish(target, launch_of(1, {1: measured}, "coarse"), [])
    writer.save(rival := Trial(target_id=1, provider="vllm", params={"--max-num-seqs": 2}))

    def requests(trial, stage):
        step = LaunchStep(trial, stage, (1,))
        for _ in Launcher(writer, recorder, step, pool, devices, time.monotonic).run(
            lambda _: None
        ):
            time.sleep(0.01)
        return session.launches[len(session.launches)].results[0].metrics["requests"]

    assert requests(rival, "coarse") == 2
    assert requests(rival, "confirm") == requests(session.trials[1], "coarse") == 5


def test_a_server_that_gives_no_token_is_given_up(tmp_path):
    bench = Bench(tmp_path / "s", "--fault", "hangs", launch_timeout_s=1)
    with pytest.raises(LaunchError, match="took over 1s to give a first token") as error:
        bench.finish(bench.server.wait_for_a_token())
    bench.server.close()
    assert error.value.cause == "timeout"


def test_a_launch_on_a_gpu_that_another_process_fills_says_so(tmp_path):
    bench = Bench(tmp_path / "s", "--fits", "0", used_gib=(0, 174))
    with pytest.raises(LaunchError, match=r"another process held 174\.0 GiB of GPU 1") as error:
        bench.finish(bench.server.wait_for_a_token())
    bench.server.close()
    assert error.value.cause == "occupied"


@pytest.mark.parametrize(
    ("floor_gib", "held"), [(0, None), (20, "GPU 0 holds 20.0 GiB more than before")]
)
def test_memory_is_waited_for_as_long_as_it_falls(tmp_path, monkeypatch, floor_gib, held):
    bench = Bench(tmp_path / "s", "--fault", "hangs", release_timeout_s=100)
    bench.used_gib, passed_s, now = (170, 0), [0.0], time.time
    bench.server.process.close()
    monkeypatch.setattr(bench.server.sensors, "has_read_since", lambda moment: True)
    monkeypatch.setattr(lifecycle, "time", type("Clock", (), {"time": lambda: now() + passed_s[0]}))

    def reclaim():
        passed_s[0] += 60
        bench.used_gib = (max(floor_gib, bench.used_gib[0] - 10), 0)

    bench.sense()
    assert bench.finish(bench.server.end(lambda: False), reclaim) == held
    assert passed_s[0] > 800


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_kernel_build_is_not_a_slow_server(tmp_path, monkeypatch, is_warm):
    bench = Bench(tmp_path / "s", "--fault", "builds")
    server, warnings, passed_s = bench.server, [], [0]
    bench.finish(server.wait_for_a_token())
    if is_warm:
        Path("built").touch()
        bench.finish(server.measure(1))
        Path("built").unlink()

    # Time passes only during the build, which lasts five times as long as the load may.
    clock = type("Clock", (), {"monotonic": lambda: passed_s[0]})
    monkeypatch.setattr(lifecycle, "time", clock)
    monkeypatch.setattr(process, "time", clock)

    def finish_the_build_after_the_deadline():
        if passed_s[0] >= 500:
            Path("gate-open").touch()
        elif "start build" in (tmp_path / "s/log").read_text():
            passed_s[0] += 50

    steps = Passes(bench.writer.session, server, warnings.append).measure(1, 100)
    _, result = bench.finish(steps, finish_the_build_after_the_deadline)
    server.close()
    assert result.disturbance is None and warnings == (["a kernel build"] if is_warm else [])


def test_a_server_that_is_ended_in_a_build_leaves_no_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    bench = Bench(tmp_path / "s", "--fault", "hangs")
    (lock := tmp_path / "extensions/module/lock").parent.mkdir(parents=True)
    lock.touch()
    bench.server.close()
    assert not lock.exists()


def test_sglangs_harmless_warnings_are_no_fault():
    log = "Failed to load model config to resolve a chat template: x\n"
    log += "Cannot access a for gated repo b; skipping."
    assert not diagnosis.diagnose(log + "\nloading").is_recognised


def test_a_trial_that_would_refuse_the_baselines_requests_is_not_measured(cli):
    tune(cli, faulty_run("--context", "1024", space="max_seqs = [4]"))
    assert "it takes 256 tokens, and the baseline 1024" in cli.export("trials")[1]["failure"]
    assert len(noted("launches")) == 2


def test_a_load_longer_than_the_running_servers_context_is_refused(cli):
    assert "context holds 16" in tune(cli, faulty_run("--context", "16"), code=2).stderr
    tune(cli, faulty_run("--context", "32"))


def test_tune_drops_a_server_of_whose_replies_seven_in_ten_differ(cli):
    path = faulty_run(space='"--fault" = ["none"]')
    tune(cli, path)
    cli("try", cli.session, 1, "--fault=lies-often")
    tune(cli, path)
    assert "it harms answers" in cli.export("trials")[2]["failure"]
    assert "wrong result" in cli("pin", cli.session, 3, code=2).stderr
