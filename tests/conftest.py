import os
import time
import uuid

import pytest
from support import forked_command
from support.commands import Cli, end_our_processes
from support.paths import ROOT, TESTS

from rocmtune.core.kernels import registry


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("long") is not None)


def pytest_runtest_setup(item):
    until = float(os.environ.get("ROCMTUNE_LONG_TESTS_UNTIL", "inf"))
    if item.get_closest_marker("long") and time.time() > until:
        pytest.skip(
            "this machine is too slow for every long test; `scripts/test -m long` runs them"
        )


@pytest.fixture(autouse=True, scope="session")
def fork_server():
    forked_command.start_the_server()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Gives each test a data folder of its own, and ends the processes that it started."""
    monkeypatch.setenv("ROCMTUNE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ROCMTUNE_TEST_ID", uuid.uuid4().hex)
    # Tests run side by side, and idle OpenMP threads would spin on each other's cores.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
    yield
    registry.families.cache_clear()
    end_our_processes()


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.fixture
def faults(tmp_path, monkeypatch):
    """`faults("hang", "ms-1")` makes these the candidates; see faulty_plugin.py."""

    def install(*modes, baseline=None):
        folder = tmp_path / "tallies"
        folder.mkdir(exist_ok=True)
        search_path = filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(search_path))
        monkeypatch.setenv("ROCMTUNE_PLUGIN", "support.faulty_plugin")
        monkeypatch.setenv("FAULT_MODES", ",".join(modes))
        monkeypatch.setenv("FAULT_FOLDER", str(folder))
        if baseline:
            monkeypatch.setenv("FAULT_BASELINE", baseline)
        return lambda name: (folder / name).stat().st_size if (folder / name).exists() else 0

    return install


@pytest.fixture
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the reference data in ../shared/data")
    return folder
