"""`optimize`, `profile` and `verify` with real engines, on the faulty server and the example."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import installed_aiter
from support.commands import ROCMTUNE, our_processes, wait_for
from support.consoles import OnATerminal, opened, until
from support.paths import EXAMPLES
from support.servers import (
    FAULTY,
    export_of_a_table,
    faulty_run,
    noted,
    optimize_through_kills,
    server_session,
)
from support.traces import Kineto

from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.hardware import host
from rocmtune.core.session import store
from rocmtune.core.session.optimization import PHASES, Phase
from rocmtune.core.tuning.clock import Clock
from rocmtune.core.tuning.interference import InterferenceMonitor
from rocmtune.core.tuning.optimize import setup_check
from rocmtune.core.tuning.optimize.kernels_phase import PrepareJob
from rocmtune.core.tuning.optimize.scheduler import PhaseScheduler
from rocmtune.core.tuning.server.profile_outputs import GatherJob
from rocmtune.tui.app import Console

CPU = ["--device", "cpu"]
SLOW = ["--token-ms", "40"]


def changes_of(cli):
    return {each["name"]: each for each in cli.status()["optimization"]["changes"]}


def test_a_verified_table_travels_in_its_bundle_which_warns_elsewhere(cli):
    Path("start.sh").write_text(shlex.join([*FAULTY, *SLOW]) + ' "$@"\n')
    cli("init", "--from-file", "start.sh", "--framework", "vllm")
    path = faulty_run(*SLOW, more="origin = 'run.origin.json'")
    given = ["--change", export_of_a_table(), "--change", "--fault=lies"]
    cli("verify", path, *given, "--session", cli.session, *CPU, "-o", "out")
    found = changes_of(cli)
    assert (found["tuned"]["state"], found["tuned"]["use"]) == ("kept", "1 of 1 in the log")
    assert "100% of 72 greedy replies differ" in found["--fault=lies"]["reason"]
    is_logging = ["AITER_LOG_TUNED_CONFIG" in each["env"] for each in noted("launches")]
    # The launches of the verdict come last, and there can be as few as two pairs.
    assert any(is_logging) and not any(is_logging[-4:])

    subprocess.run(["patch", "start.sh", "out/serve.patch"], check=True)
    subprocess.run(["bash", "start.sh", "--fits", "0"], capture_output=True)
    table = Path(noted("launches")[-1]["env"]["AITER_CONFIG_GEMM_BF16"])
    assert table.is_file() and table.is_relative_to(Path("out").absolute())

    moved = Path(shutil.move("out", "it's moved")).absolute()
    shutil.rmtree("tuned"), shutil.rmtree(cli.session)

    def start(script):
        """The server ends at once, since it is told that nothing fits."""
        done = subprocess.run(
            [moved / script, "--fits", "0"], capture_output=True, text=True, cwd="/"
        )
        return noted("launches")[-1]["env"].get("AITER_CONFIG_GEMM_BF16"), done.stderr

    table, said = start("serve.sh")
    assert Path(table).is_file() and Path(table).is_relative_to(moved) and "warning" not in said
    assert start("rollback.sh")[0] is None
    manifest = json.loads((moved / "bundle.json").read_text())
    manifest["holds_for"] |= {"CPU": "Another CPU", "torch": "0.1"}
    (moved / "bundle.json").write_text(json.dumps(manifest))
    Path(table).write_text("edited")
    table, said = start("serve.sh")
    assert table and all(text in said for text in ("Another CPU", "torch was 0.1", "has changed"))

    cli("verify", faulty_run("--fault", "deaf"), "--change", moved, "--session", cli.session, *CPU)
    assert changes_of(cli)["tuned"]["reason"] == "the server's log shows no use of it"
    assert "Keep what you run today" in (cli.session / "bundle/README.md").read_text()


def test_an_amd_gpu_and_its_software_are_told_without_any_library(tmp_path):
    files = {
        "sys/class/kfd/kfd/topology/nodes/0/properties": "cpu_cores_count 96\nsimd_count 0\n",
        "sys/class/kfd/kfd/topology/nodes/2/properties": "simd_count 1216\nsimd_per_cu 4\n"
        "device_id 29857\n",
        "sys/module/amdgpu/version": "6.12.12\n",
        "opt/rocm/.info/version": "7.0.0\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = setup_check.hardware(False, tmp_path)
    assert "AMD device 0x74a1 with 304 CUs" in found["GPU"]
    assert (found["driver"], found["ROCm"]) == ("6.12.12", "7.0.0")


def test_a_pytorch_server_goes_from_its_profile_to_a_verdict_on_its_kernels(cli, quiet_machine):
    text = (EXAMPLES / "torch_server.toml").read_text()
    text = text.replace("python torch_server.py", f"{sys.executable} {EXAMPLES}/torch_server.py")
    Path("run.toml").write_text(text.replace("= 48", "= 8").replace("stream = 20", "stream = 1"))
    settings = ["baseline_repeats=1", "confirm_pairs=3", "confirm_rounds=1", "profile_s=0.1"]
    settings += ["kernel_trials=2", "cache=warm", "warmup_ms=0", "confirm_samples=12"]
    options = [word for each in settings for word in ("--set", each)]
    optimize_through_kills(cli, ["profile", "kernels"], *options, then_finish=False)

    # A pin is exported whether or not it wins on this CPU.
    kernels = store.load(cli.session / "kernels")
    decoding = next(t for t in kernels.targets.values() if t.spec["M"] == 16 and t.profiled_us)
    cli("tune", kernels.folder, "--trials", 2)
    kernels = store.load(kernels.folder)
    cli("pin", kernels.folder, kernels.trials_of(decoding)[1].id)
    cli("optimize", cli.session)

    [change] = [each for name, each in changes_of(cli).items() if name.startswith("winners")]
    assert change["answers"].startswith("hold: log-probabilities") and change["use"][0] != "0"
    assert change["verdict"]["pairs"] in (2, 3) and change["state"] in ("kept", "dropped")
    assert (change["state"] == "kept") == (change["verdict"]["outcome"] == "faster")


def test_shapes_that_the_log_calls_untuned_are_tuned_for_aiter_and_reach_the_server(
    cli, tmp_path, monkeypatch, quiet_machine
):
    installed_aiter.install("stand_in", tmp_path / "site", monkeypatch)
    Path("trace.json").write_text('{"traceEvents": []}')
    path = faulty_run(*SLOW, "--fault", "old", search="profile_s = 0.05\nkernel_trials = 6")
    result = cli(
        "optimize", path, "--session", cli.session, *CPU, "--stack", "atom", "--set", "cache=warm"
    )
    assert "trying the profiler with fewer settings" in result.stderr
    kernels = store.load(cli.session / "kernels")
    assert "triton" not in {trial.provider for trial in kernels.trials.values()}
    rival = next(t for t in kernels.trials.values() if t.state == "complete" and not t.is_baseline)
    cli("pin", kernels.folder, rival.id)
    cli("redo", cli.session, "kernels")
    cli("optimize", cli.session)
    change = changes_of(cli)["aiter (1 tuned)"]
    assert (change["state"], change["use"]) == ("kept", "1 of 1 in the log")
    assert ",32,320,256," in (cli.session / "bundle/tuned/aiter/bf16_tuned_gemm.csv").read_text()


@pytest.mark.parametrize(("idle_us", "tuned"), [(0, {16, 32}), (200, {16})])
def test_where_the_host_is_the_limit_only_what_runs_in_a_graph_is_tuned(idle_us, tuned):
    capture, trace = Kineto(), Kineto()
    capture.event("cuda_runtime", "hipStreamBeginCapture")
    capture.linear(16, 512, 64, {"gemm": 0}, captured=True)
    capture.event("cuda_runtime", "hipStreamEndCapture")
    capture.write(Path("raw/graphs/16.json"))
    for _ in range(3):
        trace.replay(("gemm", 10)).linear(32, 512, 64, {"gemm": 10}).now_us += idle_us
    trace.write(Path("raw/trace.json"))
    Path("log").touch()
    found = GatherJob(Path(), Path("log"), "graphs", False, "builtin").run(lambda: None)
    job = PrepareJob(Path("kernels"), found.inputs, {}, 16, found.hidden_by_graphs)
    assert {target.spec["M"] for target in job.run(lambda: None).targets} == tuned


def test_a_server_that_never_answers_is_ended_in_time_for_the_bundle(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "process_age_s", lambda: 0.0)
    tables = {"server": {"framework": "vllm", "command": [*FAULTY, "--fault", "gate"]}}
    writer = server_session(tmp_path / "s", tables, time_s=3600)
    writer.save(*(Phase(name=name) for name in PHASES))
    session, now_s = writer.session, 0.0
    environment, clock = session.run.environment, Clock(session, lambda: now_s)
    interference = InterferenceMonitor(writer, environment.devices, is_watched=False)
    scheduler = PhaseScheduler(writer, environment, session.server_target, interference, clock)

    def tick_until(condition):
        wait_for(lambda: (scheduler.tick(), condition())[1])

    tick_until(Path("at-gate").exists)
    now_s = 3550.0
    scheduler.tick()
    assert session.launches[1].state == "running"
    now_s = 3570.0
    tick_until(lambda: not scheduler.has_work)
    scheduler.close()
    baseline = session.phases["baseline"]
    assert (baseline.state, baseline.note) == ("skipped", "its time ran out")
    assert session.phases["bundle"].state == "done" and session.run.elapsed_s == 3570
    wait_for(lambda: not our_processes())


def test_a_session_that_was_short_of_time_carries_on_with_more(cli):
    path = faulty_run(*SLOW, "--fault", "gate", space='"--token-ms" = [2]')
    said = cli("optimize", path, "--session", cli.session, *CPU, "--time", "6s").stdout
    advised = re.search(r"again with more time, such as --time (\d+m)", said)[1]
    readme = (cli.session / "bundle/README.md").read_text()
    assert "nothing is proven faster" in readme and f"time {advised}" in readme
    wait_for(lambda: not our_processes())
    console = OnATerminal("optimize", cli.session, "--console", "-o", "copy", program=ROCMTUNE)
    wait_for(lambda: all(each.encode() in console.shown for each in (advised, "FINISHED")))
    os.write(console.terminal, b"q")
    assert console.process.wait(60) == 0 and Path("copy/README.md").read_text() == readme
    console.close()

    Path("gate-open").touch()
    cli("skip", cli.session, "profile", code=2)
    cli("optimize", cli.session, "--time", advised, "--set", "profile_s=0.05")
    assert "too short" not in cli("status", cli.session).stdout
    assert cli.status()["optimization"]["is_proven_faster"]
    session = store.load(cli.session)
    # The two launches that were asked for their answers were timed too, as the first pair.
    assert len(session.checks) == 2 * session.phases["verify"].verdict.pairs
    assert [bool(each.answers) for each in session.checks.values()][:3] == [True, True, False]
    assert (cli.session / "bundle.1.bak/README.md").exists()
    assert "--format bundle" in cli("export", cli.session, "--format", "script", code=2).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["verify", "run.toml"], "name what to verify"),
        (["verify", "run.toml", "--change", "tunde"], "no such file"),
        (["verify", "run.toml", "--change", "."], "neither a bundle nor"),
        (["verify", "run.toml", "--change", "--token-ms=40"], "has that already"),
        (["verify", "run.toml", "--change", "A=1", "--change", "A=2"], "two changes set A"),
        (["verify", "run.toml", "--change", "--no-such=1"], "it has no --no-such"),
        (["optimize", "run.toml", "-o", "."], "something other than a bundle"),
        (["optimize", "shapes.csv"], "give a server's run file"),
        (["profile", "run.toml", "--steps", "2"], "No such option"),
    ],
)
def test_bad_input_is_named_before_any_launch(cli, arguments, cause):
    faulty_run(*SLOW), cli.shapes()
    assert cause in cli(*arguments, *CPU, code=2).stderr and not noted("launches")


@pytest.mark.parametrize(
    ("limit", "values", "lack"),
    [("10m", 1, "a verdict"), ("1h", 99, "a full search"), ("1h", 1, ""), ("8h", 99, "")],
)
def test_a_dry_run_says_whether_the_time_will_do_and_starts_nothing(cli, limit, values, lack):
    path = faulty_run(space=f"'--token-ms' = {list(range(2, 2 + values))}")
    plan = cli("optimize", path, "--time", limit, "--dry-run", "--session", cli.session).stdout
    assert "--token-ms" in plan and "the whole loop needs about" in plan
    assert plan.strip().partition("probably too short for ")[2] == lack
    assert not cli.session.exists() and not noted("launches")


def test_a_dry_run_for_the_cpu_offers_no_setting_of_a_gpu(cli):
    server = "--command", "vllm serve org/model", "--dry-run"
    assert "aiter" in cli("tune", *server).stdout
    plan = cli("tune", *server, *CPU).stdout
    assert "space on the CPU" in plan and "aiter" not in plan


@pytest.mark.parametrize(
    ("command", "pattern"), [("tune", r"up to (\d+) to try"), ("optimize", r"tries up to (\d+) ")]
)
def test_a_dry_run_counts_the_settings_from_the_start_time(cli, command, pattern):
    path = faulty_run(space=f"max_seqs = {list(range(1, 200))}")

    def plan(*options):
        options = "--dry-run", "--set", "live_changes=false", *options
        text = cli(command, path, "--time", "8h", *options).stdout
        return re.search("start: (.*)", text)[1], int(re.search(pattern, text)[1])

    quick, slow = plan("--start-time", "5m"), plan("--start-time", "30m")
    assert quick[0] == "5m00s, as given" and 96 > quick[1] > 3 * slow[1] > 0
    assert "a guess" in plan()[0]
    assert "is for --dry-run" in cli(command, path, "--start-time", "5m", code=2).stderr


def test_a_baseline_that_cannot_start_is_the_servers_failure_with_its_log(cli):
    said = cli("optimize", faulty_run("--fits", "0"), *CPU, code=1).stderr
    last = said.splitlines()[-1]
    assert last.startswith("error: the baseline failed: it ran out of memory")
    assert "engine" not in said and said.count("launch-1.log") == 1
    assert "OutOfMemoryError" in Path(last.rpartition("; see ")[2]).read_text()


async def test_the_console_starts_pauses_skips_opens_and_exports(cli):
    faulty_run(*SLOW, space='"--fault" = ["gate"]')
    app = Console(
        defaults=TuneRequest(session=cli.session, overrides={"device": "cpu", "profile_s": 0.05})
    )
    async with opened(app) as pilot:
        await pilot.press("o", "tab", "enter")
        await until(pilot, "enter start")
        app.screen.query_one("#changes").focus()
        await pilot.press(*"--token-ms=2", "enter")
        await until(pilot, "enter start")
        await pilot.press("enter")
        await until(pilot, Path("at-gate").exists)
        await until(
            pilot,
            lambda: getattr(app.screen, "phase", None) and app.screen.phase.name == "settings",
        )
        await pilot.press("enter")
        await until(pilot, "--fault=gate")
        await pilot.press("p")
        await until(pilot, lambda: cli.load().launches[2].state == "cancelled")
        await pilot.press("q")
        await until(pilot, "settings  paused")
        await pilot.press("s", "y")
        await until(pilot, "by the operator")
        await pilot.press("p")
        await until(pilot, "proven faster: ")
        await until(pilot, "FINISHED")
        await pilot.press("3")
        await until(pilot, "with it against without")
        await until(pilot, "kept")
        await pilot.press("e", "enter")
        await until(pilot, Path("bundle/serve.sh").exists)
    assert "--token-ms 2" in Path("bundle/serve.sh").read_text()
