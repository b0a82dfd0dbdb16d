"""Helpers for server sessions: run files, the faulty server, and launches without a server."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
from support.commands import ROCMTUNE, our_processes, wait_for
from support.sessions import CPU

from rocmtune.core.serving import space
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.load import load_generator, readiness
from rocmtune.core.serving.load.jobs import LoadJob, LoadReport, ReadyJob
from rocmtune.core.serving.process import free_ports
from rocmtune.core.serving.run_config import describe
from rocmtune.core.session import store
from rocmtune.core.session.records import Launch, LoadResult, Run, Trial
from rocmtune.core.session.settings import Settings

FAULTY = [sys.executable, "-I", "-S", str(Path(__file__).with_name("faulty_server.py"))]


def faulty_run(*arguments, space="", more="", search="", loads="[2]"):
    path = Path("run.toml")
    path.write_text(
        f"[server]\nframework = 'vllm'\ncommand = {json.dumps([*FAULTY, *arguments])}\n{more}\n"
        f"[load]\ninput_tokens = 21\noutput_tokens = 4\nconcurrency = {loads}\n"
        "requests_per_stream = 2\n"
        "[search]\nstrategy = 'grid'\nbaseline_repeats = 1\nconfirm_pairs = 3\n"
        f"default_space = false\nmargin = 0.9\n{search}\n[space]\n{space}\n"
    )
    return path


def export_of_a_table():
    Path("tuned").mkdir()
    Path("tuned/bf16_tuned_gemm.csv").write_text("M,N,K\n")
    line = f"export AITER_CONFIG_GEMM_BF16={Path('tuned/bf16_tuned_gemm.csv').absolute()}\n"
    Path("tuned/activate.sh").write_text(line)
    return "tuned"


def noted(name):
    lines = Path(name).read_text().splitlines() if Path(name).exists() else []
    return [json.loads(line) for line in lines]


def command_of(text, **tables):
    server = {"command": text} | tables.pop("server", {})
    return ServerCommand(describe(None, {"server": server, **tables}).run)


def model_folder(name="model", **fields):
    Path(name).mkdir(exist_ok=True)
    config = {"model_type": "llama", "num_attention_heads": 64, **fields}
    Path(name, "config.json").write_text(json.dumps(config))
    return f"./{name}"


def server_session(folder, tables, environment=CPU, path=None, **settings):
    """An open writer on a session whose space is settled, and whose baseline waits."""
    folder.mkdir(parents=True, exist_ok=True)
    target = describe(path, tables).target("test")
    command = ServerCommand(target.server)
    context = space.context_on(target.server, environment)
    searched, _ = space.resolve(command, context, None)
    target.server = space.settled(target.server, context, searched)
    run = Run(
        inputs=["run.toml"],
        settings=Settings(**settings),
        created_by="test",
        environment=environment,
    )
    store.create(folder, [run, target])
    writer = store.Writer(folder)
    params = {name: command.baseline_value(name) for name in searched}
    writer.save(
        Trial(target_id=1, provider=target.server.framework, params=params, is_baseline=True)
    )
    return writer


def launch_of(trial_id, by_load, stage="confirm"):
    results = [LoadResult(load, metrics) for load, metrics in by_load.items()]
    return Launch(trial_id=trial_id, stage=stage, state="complete", results=results)


def optimize_through_kills(cli, phases, *options, timeout_s=300, then_finish=True):
    """Kills the engine once in each of these phases, and then lets it finish."""
    command = ["optimize", "run.toml", "--session", cli.session, "--device", "cpu", *options]
    for name in phases:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen([*ROCMTUNE, *map(str, command)], **quiet)
        wait_for((cli.session / "session.db").exists)
        session, deadline = cli.load(), time.monotonic() + timeout_s
        while not _is_well_into(session, name):
            assert process.poll() is None, process.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.01)
            store.refresh(session)
        os.kill(session.engine_pid, signal.SIGKILL)
        assert "the engine was killed" in process.communicate()[1]
        wait_for(lambda: not our_processes())
        after = cli.load()
        assert (
            after.phases[name].state == "running" and after.checks.keys() >= session.checks.keys()
        )
    return cli(*command) if then_finish else None


def _is_well_into(session, name):
    phase = session.phases[name]
    kernels = session.folder / "kernels"
    is_busy = {
        "profile": lambda: "recording" in (phase.activity or ""),
        "kernels": lambda: (kernels / "session.db").exists() and store.load(kernels).trials,
        "verify": lambda: any(check.results for check in session.checks.values()),
        "bundle": lambda: True,
    }.get(name, lambda: "measuring" in getattr(session.current_launch, "activity", ""))
    return session.engine_pid and phase.state == "running" and is_busy()


def serves(script, command):
    """Starts the script, puts a load on it, and returns its command line."""
    [port] = free_ports(1)
    argv = [str(script.absolute()), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(
        argv, cwd="/", stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    ) as server:
        try:
            run = command_of(command, load={"input_tokens": 8, "output_tokens": 4}).run
            endpoint = readiness.wait_for_a_token(ReadyJob(f"http://127.0.0.1:{port}", run, 120))
            report = load_generator.measure(LoadJob(endpoint, run, 2))
            started = " ".join(psutil.Process(server.pid).cmdline())
        finally:
            server.terminate()
    assert report.rejection_reason is None and report.metrics["requests"] == 10
    return started


def measured_by(figures_at):
    """A running server with no sensors, whose metrics at a load are `figures_at(load)`."""

    def measure(load, *_):
        yield
        return LoadReport(metrics=figures_at(load))

    silent = dict.fromkeys(("disturbance", "power_w", "busy_share"), lambda _: None)
    return SimpleNamespace(
        measure=measure, sensors=SimpleNamespace(**silent), has_built=False, log=Path(os.devnull)
    )
