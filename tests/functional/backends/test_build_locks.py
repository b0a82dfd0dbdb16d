"""Builders that are killed while they hold a lock, and locks that must be left alone."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.commands import wait_for

from rocmtune.core.api import load_config
from rocmtune.core.workers import build_locks
from rocmtune.core.workers.process import WorkerProcess

BUILD = """
import os, sys, time
os.makedirs("ext", exist_ok=True)
while True:
    try:
        os.close(os.open("ext/lock", os.O_CREAT | os.O_EXCL))
        break
    except FileExistsError:
        time.sleep(0.1)
if sys.argv[1] == "2":
    time.sleep(600)
if sys.argv[1] == "3":
    os.abort()
os.remove("ext/lock")
print(100 - 10 * int(sys.argv[1]))
"""
COMMAND = """
import sys
from rocmtune.core.api import TimedCommand
jit = TimedCommand(command=[sys.executable, "-S", "build.py", "{t}"], space={"t": [1, 2, 3, 4]})
"""
FUNCTION = """
import os, time, torch
from torch.utils.file_baton import FileBaton
from rocmtune.core.api import Tunable

def run(config, x):
    baton = FileBaton(os.environ["TORCH_EXTENSIONS_DIR"] + "/mine/lock")
    if not baton.try_acquire():
        baton.wait()
    if config["build"] == "hangs":
        time.sleep(600)
    if config["build"] == "crashes":
        os.abort()
    baton.release()
    return x + 1

built = Tunable(
    space={"build": ["first", "hangs", "crashes", "last"]},
    inputs=lambda shape, device: [torch.randn(8)],
    reference=lambda x: x + 1,
    run=run,
)
"""
HOLDER = """
import os, socket, sys, time
os.setsid()
os.write(os.open(sys.argv[1], os.O_CREAT | os.O_WRONLY), b"%d\\n%s\\n" % (os.getpid(), socket.gethostname().encode()))
time.sleep(600)
"""  # noqa: E501


def test_a_command_that_dies_in_its_build_does_not_stall_the_next(cli):
    Path("build.py").write_text(BUILD)
    Path("mine.py").write_text(COMMAND)
    cli.tune("mine.py", "--sampler", "grid", "--set", "run_timeout_s=3")
    assert [row["failure_kind"] for row in cli.export("trials")] == ["", "timeout", "crash", ""]
    assert load_config(cli.session, "jit") == {"t": 4}


def test_a_worker_that_dies_with_torchs_baton_does_not_stall_the_next(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "a/b/extensions"))
    (tmp_path / "a/b/extensions/mine").mkdir(parents=True)
    Path("mine.py").write_text(FUNCTION)
    cli.tune("mine.py", "--sampler", "grid", "--set", "run_timeout_s=5")
    assert [row["failure_kind"] for row in cli.export("trials")] == ["", "timeout", "crash", ""]


def test_a_grandchild_outside_the_group_is_killed_reaped_and_unlocked(tmp_path):
    lock, started_at = tmp_path / "lock_module_gemm", time.time()
    child = subprocess.Popen(["sh", "-c", '"$0" -c "$1" "$2"; :', sys.executable, HOLDER, lock])
    holder = int(wait_for(lambda: lock.exists() and lock.read_text()).split()[0])
    build_locks.kill_builder(child.pid, started_at)
    assert child.wait() == -9
    assert not psutil.pid_exists(holder)
    assert not lock.exists()


@pytest.mark.parametrize("variable", ["AITER_JIT_DIR", "AITER_ROOT_DIR"])
def test_only_the_locks_of_dead_builders_are_released(tmp_path, variable):
    zombie, host = subprocess.Popen(["true"]), socket.gethostname()
    wait_for(lambda: psutil.Process(zombie.pid).status() == psutil.STATUS_ZOMBIE)
    abandoned = {"lock_zombie": f"{zombie.pid}\n{host}\n", "module/build/lock": ""}
    kept = {
        "lock_alive": f"{os.getpid()}\n{host}\n",
        "lock_on_another_host": f"{zombie.pid}\nnot-{host}\n",
        "lock_notes": "This is no lock.\n",
        "lock_open": "",
        "lock_older": "",
    }
    build = tmp_path / "jit/build"
    (build / "module/build").mkdir(parents=True)
    for name, text in (abandoned | kept).items():
        (build / name).write_text(text)
    os.utime(build / "lock_older", (0, 0))
    environment = {variable: str(build.parent), "HOME": str(tmp_path)}
    with (build / "lock_open").open():
        released = build_locks.release_build_locks(time.time() - 600, environment)
    zombie.wait()
    assert released == [build / name for name in abandoned]
    assert [name for name in abandoned | kept if (build / name).exists()] == list(kept)


def test_a_worker_does_not_rebuild_aiter(monkeypatch):
    monkeypatch.setenv("AITER_REBUILD", "1")
    monkeypatch.setenv("AITER_LOG_MORE", "1")
    worker = WorkerProcess([], 60)
    variables = wait_for(psutil.Process(worker.pid).environ)
    worker.kill()
    assert "AITER_LOG_MORE" in variables and "AITER_REBUILD" not in variables
