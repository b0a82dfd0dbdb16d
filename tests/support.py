"""Helpers that drive the real commands, and build sessions for tests that need no engine."""

import contextlib
import csv
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import forked_command
import psutil

from rocmtune.core.inputs.gemm_shape import GemmShape
from rocmtune.core.session import store
from rocmtune.core.session.records import Environment, Run, Trial, Verdict
from rocmtune.core.session.settings import Settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ROCMTUNE = [sys.executable, "-c", "from rocmtune.cli.main import main; main()"]
QUICK = [
    "--device",
    "cpu",
    "--cache",
    "warm",
    "--set",
    "warmup_ms=0",
    "--set",
    "confirm_samples=12",
]

CPU = Environment(
    kind="cpu",
    name="Test CPU",
    arch="x86_64",
    compute_units=1,
    memory_bytes=1 << 33,
    cache_bytes=1 << 16,
)


def amd_environment(arch="gfx942", triton="3.6.0"):
    units, lds_kib, xcds = {
        "gfx90a": (104, 64, 1),
        "gfx942": (304, 64, 8),
        "gfx950": (256, 160, 8),
    }[arch]
    return Environment(
        kind="rocm",
        name=f"Test {arch}",
        arch=arch,
        compute_units=units,
        memory_bytes=1 << 37,
        cache_bytes=256 << 20,
        lds_bytes=lds_kib << 10,
        xcds=xcds,
        toolchain={"triton": triton},
    )


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def wait_for(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def our_processes():
    """The live processes that this test started, directly or not."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_ours = process.environ().get("ROCMTUNE_TEST_ID") == os.environ["ROCMTUNE_TEST_ID"]
            if is_ours and process.pid != os.getpid():
                found.append(process)
    return found


def end_our_processes():
    for process in our_processes():
        with contextlib.suppress(psutil.Error):
            process.kill()


class Cli:
    def __init__(self, folder):
        self.folder = folder
        self.session = folder / "session"

    def shapes(self, *rows, name="shapes.csv"):
        path = self.folder / name
        path.write_text("\n".join(["M,N,K", *(rows or ["4,32,64"])]) + "\n")
        return path

    def __call__(self, *arguments, code=0):
        result = forked_command.run(list(map(str, arguments)))
        assert result.returncode == code, result.stderr
        assert "Traceback" not in result.stderr
        return result

    def tune(self, source, *options, code=0):
        return self("tune", source, "--session", self.session, *QUICK, *options, code=code)

    def tune_in_background(self, source, *options):
        arguments = ["tune", source, "--session", self.session, *QUICK, *options]
        process = subprocess.Popen(
            [*ROCMTUNE, *map(str, arguments)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        wait_for(lambda: (self.session / "session.db").exists() and self.load().engine_pid)
        return process

    def load(self):
        return store.load(self.session)

    def status(self):
        return json.loads(self("status", self.session, "--json").stdout)

    def export(self, format_name):
        return rows_of(self("export", self.session, "--format", format_name).stdout)

    def open_gate(self):
        (self.folder / "tallies" / "gate-open").touch()

    def by_mode(self):
        return {
            trial.params.get("mode", "baseline"): trial for trial in self.load().trials.values()
        }


def new_session(folder, shapes=((4, 32, 64),), environment=CPU, **settings):
    """An open writer on a session with no trials."""
    folder.mkdir(parents=True, exist_ok=True)
    run = Run(
        inputs=["shapes.csv"],
        settings=Settings(**settings),
        created_by="test",
        environment=environment,
    )
    store.create(folder, [run, *(GemmShape(*shape).target("test") for shape in shapes)])
    return store.Writer(folder)


def add_trial(writer, coarse=None, precise=None, *, target_id=1, **fields):
    times = {"coarse": coarse, "precise": precise}
    results = {stage: {"time_us": float(value)} for stage, value in times.items() if value}
    is_baseline = fields.get("is_baseline", False)
    defaults = {
        "provider": "vendor" if is_baseline else "cpu",
        "params": {} if is_baseline else {"block_m": 16 * len(writer.session.trials)},
        "state": "complete" if results else "queued",
    }
    trial = Trial(target_id=target_id, results=results, **(defaults | fields))
    writer.save(trial)
    return trial


def add_verdict(writer, trial, outcome, speedup=1.2, repeat=0):
    writer.save(
        Verdict(
            trial_id=trial.id,
            outcome=outcome,
            speedup=speedup,
            speedup_low=speedup - 0.05,
            speedup_high=speedup + 0.05,
            value=10.0,
            baseline_value=10.0 * speedup,
            pairs=20,
            repeat=repeat,
            alpha=0.05,
        )
    )
