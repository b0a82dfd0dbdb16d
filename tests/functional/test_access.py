"""A session is private until it is shared, and `stop` ends its own engine and nothing else."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from support.commands import ROCMTUNE, our_processes, wait_for
from support.consoles import OnATerminal
from support.servers import faulty_run
from support.sessions import new_session

from rocmtune.core.client import engine_process
from rocmtune.core.engine import steering

NOBODY = 65534
ONLOOKER = """
import os, sys
from pathlib import Path
from rocmtune.core.errors import InputError
from rocmtune.core.session import store
store.load(Path(sys.argv[1]))  # Imports all that it needs while it may.
os.setgroups([]), os.setgid(int(sys.argv[2])), os.setuid(65534)
try:
    print(store.load(Path(sys.argv[1])).state)
except InputError as error:
    print(error)
"""


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(folder):
    paths = [folder, *folder.rglob("*")]
    return {str(p.relative_to(folder)): stat.S_IMODE(p.stat().st_mode) for p in paths}


def server_at_its_gate(cli, command="tune", *options):
    path = faulty_run("--fault", "gate", space='"--token-ms" = [2]')
    arguments = [command, path, "--session", cli.session, "--device", "cpu", *options]
    subprocess.Popen([*ROCMTUNE, *map(str, arguments)], stderr=subprocess.DEVNULL)
    wait_for(Path("at-gate").exists)
    return psutil.Process(cli.load().engine_pid)


@pytest.mark.parametrize("folder", ["new", "empty", "in use"])
def test_a_new_session_is_private_and_its_server_keeps_the_usual_umask(cli, folder):
    expected = {}
    if folder != "new":
        cli.session.mkdir()
    if folder == "in use":
        (cli.session / "notes").touch()
        expected = {".": 0o755, "notes": 0o644}
    server_at_its_gate(cli)
    found = modes(cli.session)
    assert {"session.db-wal", "engine.log", "logs/launch-1.log"} <= found.keys()
    assert {name: mode for name, mode in found.items() if mode & 0o077} == expected
    assert stat.S_IMODE(Path("at-gate").stat().st_mode) == 0o644


def test_a_folder_with_the_users_own_profile_folder_is_refused(cli):
    (cli.session / "profile").mkdir(parents=True)
    assert "holds profile" in cli.tune(cli.shapes(), code=2).stderr
    assert modes(cli.session) == {".": 0o755, "profile": 0o755}


def test_sharing_covers_the_session_alone_and_can_be_taken_back(cli):
    new_session(cli.session).close()
    (cli.session / "logs").mkdir(0o700)
    (cli.session / "mine").touch(0o600)
    (cli.session / "logs" / "link").symlink_to("../mine")
    cli("share", cli.session)
    found = modes(cli.session)
    assert (found["session.db"], found["logs"], found["mine"]) == (0o644, 0o755, 0o600)
    cli("unshare", cli.session)
    assert not any(mode & 0o077 for name, mode in modes(cli.session).items() if name != ".")
    assert "no group" in cli("share", cli.session, "--group", "no such", code=2).stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_sees_a_running_session_only_once_it_is_shared(cli):
    def look(group=NOBODY):
        command = [sys.executable, "-c", ONLOOKER, cli.session, str(group)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    with tempfile.TemporaryDirectory() as place:
        cli.session = Path(place, "session")
        server_at_its_gate(cli)
        assert f"cannot enter {place}" in cli("share", cli.session, "--group", 4242).stderr
        Path(place).chmod(0o755)
        assert look(4242) == "running" and "rocmtune share" in look()
        cli("share", cli.session)
        Path("gate-open").touch()
        wait_for((cli.session / "logs/launch-2.log").exists)
        cli("stop", cli.session)
        assert look() == "stopped"
        assert all(mode & 0o026 == 0o004 for mode in modes(cli.session).values())


@pytest.mark.parametrize("how", ["renamed", "moved by copying", "frozen"])
def test_stop_ends_an_engine_that_is_frozen_or_has_lost_its_folder(cli, how):
    engine = server_at_its_gate(cli)
    family = [engine, *engine.children(recursive=True)]
    if how == "frozen":
        for process in family:
            process.suspend()
        wait_for(lambda: engine_process.is_frozen(engine))
        assert "is frozen" in cli("pause", cli.session, code=1).stderr
    else:
        old, cli.session = cli.session, Path("elsewhere")
        if how == "renamed":
            old.rename(cli.session)
        else:
            shutil.copytree(old, cli.session), shutil.rmtree(old)
    assert "stopped the session" in cli("stop", cli.session).stderr
    assert len(family) >= 3 and not set(family) & set(our_processes())
    assert cli.status()["state"] == "stopped" and cli.load().trials


def test_an_engine_that_hangs_is_killed_with_its_children(cli, monkeypatch):
    engine = server_at_its_gate(cli)
    family = [engine, *engine.children(recursive=True)]
    monkeypatch.setattr(psutil.Process, "terminate", lambda process: None)
    monkeypatch.setattr(engine_process, "PATIENCE_S", 1)
    assert "killed the engine" in steering.stop(cli.session)
    assert not set(family) & set(our_processes())


def test_stop_signals_neither_the_engine_of_the_original_nor_a_reused_number(cli):
    engine = server_at_its_gate(cli)
    shutil.copytree(cli.session, "copy")
    assert "no engine" in cli("stop", "copy").stderr
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        Path("copy/engine.lock").write_text(f"{other.pid}\n")
        assert "no engine" in cli("stop", "copy").stderr
        other.send_signal(signal.SIGUSR1)
        assert other.wait() == -signal.SIGUSR1
    assert cli.load().engine_pid == engine.pid


def test_the_bundle_is_written_when_the_session_finishes_after_the_console_has_gone(cli):
    path = faulty_run("--token-ms", "40", "--fault", "gate")
    arguments = ["verify", path, "--change", "--token-ms=2", "--device", "cpu", "-o", "out"]
    console = OnATerminal(*arguments, "--session", cli.session, "--console", program=ROCMTUNE)
    wait_for(Path("at-gate").exists)
    console.close()
    assert not Path("out").exists()
    Path("gate-open").touch()
    wait_for(lambda: cli.load().state == "finished")
    assert Path("out/serve.sh").read_text() == (cli.session / "bundle/serve.sh").read_text()
    assert modes(Path("out"))["serve.sh"] == 0o755
    assert not any(mode & 0o077 for mode in modes(cli.session).values())
