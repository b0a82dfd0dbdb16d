"""The timers see that a sample waited for a CPU, which real processes are keeping busy."""

import os
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch
from support.sessions import CPU

from rocmtune.core.measure import sampling, timers
from rocmtune.core.measure.reported_times import ReportedTimesJob
from rocmtune.core.measure.results import Report
from rocmtune.core.session.settings import Settings

SPIN = "import time\nwhile time.process_time() < {}: pass"
counts_waits = pytest.mark.skipif(
    not Path("/proc/self/schedstat").exists(), reason="this kernel does not count waits"
)


@pytest.fixture(autouse=True)
def pauses_s(monkeypatch):
    taken = []
    monkeypatch.setattr(sampling, "time", types.SimpleNamespace(sleep=taken.append))
    return taken


@pytest.fixture
def crowded_core():
    """Confines this thread, and what it starts, to one core with two busy programs."""
    usual = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(usual)})
    hogs = [subprocess.Popen([sys.executable, "-S", "-c", SPIN.format(60)]) for _ in range(2)]
    yield
    os.sched_setaffinity(0, usual)
    for hog in hogs:
        hog.kill()
        hog.wait()


@counts_waits
def test_the_timer_sees_a_real_wait_for_the_cpu(crowded_core):
    def work():
        until = time.thread_time() + 0.1
        while time.thread_time() < until:
            pass

    timer = timers.WallClockTimer(torch.device("cpu"), 0)
    elapsed_us = timer.sample_us(work)
    assert timer.waited_us > 0.25 * elapsed_us


@counts_waits
def test_a_commands_wait_for_the_cpu_is_seen(crowded_core):
    class Spinning:
        def time_us(self, params, job, heartbeat):
            with subprocess.Popen([sys.executable, "-S", "-c", SPIN.format(0.3)]) as process:
                while process.poll() is None:
                    heartbeat()
                    time.sleep(0.02)
            return 100.0

    job = ReportedTimesJob(Spinning(), "confirm", {1: {}}, Settings(), CPU, CPU.devices, 1, 0)
    assert job._take(Report(1), lambda: None, 0).waited_us > 25
