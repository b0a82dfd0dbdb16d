"""Helpers that drive the real commands, and find the processes that those start."""

import contextlib
import csv
import io
import json
import os
import subprocess
import sys
import time

import psutil
from support import forked_command

from rocmtune.core.session import store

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
