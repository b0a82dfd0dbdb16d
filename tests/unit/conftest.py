"""Keeps the unit tier free of child processes, which cost seconds each."""

import inspect
import multiprocessing.process
import os
import subprocess

import pytest

_OURS = {"rocmtune", "support", "tests"}
_GO_BETWEENS = {"asyncio", "concurrent", "multiprocessing", "os", "subprocess"}
_STARTERS = (
    (subprocess.Popen, "__init__"),
    (multiprocessing.process.BaseProcess, "start"),
    (os, "fork"),
    (os, "posix_spawn"),
    (os, "system"),
)


@pytest.fixture(autouse=True)
def child_processes(monkeypatch):
    """Fails a test that starts a process, itself or through rocmtune.

    A library may still ask about the machine, as matplotlib does for fonts on its first import.
    """

    def guarded(start):
        def refuse_ours(*arguments, **options):
            if _calling_package() in _OURS:
                pytest.fail("a unit test starts no process; move this one to tests/functional")
            return start(*arguments, **options)

        return refuse_ours

    for owner, name in _STARTERS:
        monkeypatch.setattr(owner, name, guarded(getattr(owner, name)))


def _calling_package():
    frame = inspect.currentframe()
    while frame := frame.f_back:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_globals is not globals() and package not in _GO_BETWEENS:
            return package
    return None
