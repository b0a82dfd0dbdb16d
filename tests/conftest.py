import gc
import json
import os
import uuid
from pathlib import Path

import pytest
from support import forked_command
from support.commands import Cli, end_our_processes
from support.paths import TESTS

from rocmtune.core.backends.registry import backends
from rocmtune.core.kernels import registry
from rocmtune.core.measure import cpu_waits

SLOWEST_FIRST = (
    "external",
    "functional/test_docs.py",
    "functional/server",
    "functional/backends",
    "functional/kernels",
    "functional",
    "contracts",
    "unit",
)


def pytest_collection_modifyitems(items):
    """Puts the quick tests last, so that no xdist worker is left with a long one at the end."""

    def place_of(item):
        holds_it = [item.path.is_relative_to(TESTS / each) for each in SLOWEST_FIRST]
        return [*holds_it, True].index(True)

    items.sort(key=place_of)


def pytest_collection_finish():
    # Each full collection of garbage would otherwise walk all that torch and Optuna have made.
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Gives each test a data folder and a working folder of its own."""
    monkeypatch.setenv("ROCMTUNE_HOME", str(tmp_path / "home"))
    # Tests run side by side, and idle OpenMP threads would spin on each other's cores.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
    yield
    registry.families.cache_clear()
    backends.cache_clear()


@pytest.fixture(scope="session")
def fork_server():
    forked_command.start_the_server()


@pytest.fixture(autouse=True)
def child_processes(fork_server, isolated, monkeypatch):
    """Ends the processes that the test started. The unit tier replaces this, and forbids them."""
    monkeypatch.setenv("ROCMTUNE_TEST_ID", uuid.uuid4().hex)
    yield
    end_our_processes()


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


def use_plugin(monkeypatch, name):
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    monkeypatch.setenv("ROCMTUNE_PLUGIN", f"support.{name}")


@pytest.fixture
def quiet_machine(monkeypatch):
    """Keeps the other tests' use of the CPU from disturbing this one's timings."""
    search_path = os.pathsep.join([str(TESTS / "support/quiet_site"), str(TESTS)])
    monkeypatch.setenv("PYTHONPATH", search_path, prepend=os.pathsep)
    monkeypatch.setattr(cpu_waits, "_PROC", Path("/nowhere"))
    monkeypatch.setattr(cpu_waits, "_throttled_us", lambda: 0.0)


@pytest.fixture
def faults(tmp_path, monkeypatch):
    """`faults("hang", "ms-1")` makes these the candidates; see faulty_plugin.py."""

    def install(*modes, baseline=None):
        folder = tmp_path / "tallies"
        folder.mkdir(exist_ok=True)
        use_plugin(monkeypatch, "faulty_plugin")
        monkeypatch.setenv("FAULT_MODES", ",".join(modes))
        monkeypatch.setenv("FAULT_FOLDER", str(folder))
        if baseline:
            monkeypatch.setenv("FAULT_BASELINE", baseline)
        return lambda name: (folder / name).stat().st_size if (folder / name).exists() else 0

    return install


@pytest.fixture
def tool(tmp_path, monkeypatch):
    """Installs a command that prints a warning, then what belongs to its first argument."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def install(name, outputs):
        for argument, output in outputs.items():
            (folder / f"{name}.{argument}").write_text(json.dumps(output))
        (folder / name).write_text('#!/bin/sh\necho "WARNING: [low power]"\ncat "$0.$1"\n')
        (folder / name).chmod(0o755)

    return install
