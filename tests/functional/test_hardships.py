"""Full disks, folders that cannot be written, rival engines, other users and damaged stores."""

import errno
import os
import resource
import stat
import subprocess

import psutil
import pytest
from support.commands import QUICK, ROCMTUNE, our_processes, wait_for
from support.sessions import add_trial, new_session

from rocmtune.core.client.commands import Control
from rocmtune.core.engine import steering
from rocmtune.core.errors import InputError
from rocmtune.core.session import places, store


def with_trials(folder, count=1):
    writer = new_session(folder)
    with writer.transaction():
        for number in range(count):
            add_trial(writer, 10 + number)
    writer.close()


def test_a_store_that_cannot_grow_stops_the_engine_with_the_cause_and_resumes(cli, faults):
    runs = faults("ms-1", "gate", "ms-2")
    tune = cli.tune_in_background(cli.shapes(), "--sampler", "grid")
    wait_for(lambda: runs("ran-gate"))
    kept = store.measurements_of(cli.session)
    # The kernel then fails its writes as it does on a full disk, which a test cannot mount.
    psutil.Process(cli.load().engine_pid).rlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    cli.open_gate()
    assert tune.wait() == 1
    assert "make room: nothing stored is lost" in tune.stderr.read()
    wait_for(lambda: not our_processes())

    cli.tune(cli.shapes(), "--sampler", "grid")
    assert kept
    assert store.measurements_of(cli.session)[: len(kept)] == kept
    assert [row["state"] for row in cli.export("trials")] == ["complete"] * 4


def test_a_read_only_folder_is_read_and_a_change_says_what_to_do(cli, monkeypatch):
    with_trials(cli.session)
    usual_open = os.open

    def read_only(path, flags, *mode):
        # Modes do not bind root, as whom containers run.
        if flags & os.O_RDWR:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return usual_open(path, flags, *mode)

    monkeypatch.setattr(os, "open", read_only)
    with pytest.raises(InputError, match="Read-only file system; copy it"):
        steering.send(cli.session, Control("prune", trial_id=1))
    assert not cli.load().trials[1].pruned
    assert [path.name for path in cli.session.iterdir()] == ["session.db"]


def test_commands_that_start_together_share_one_engine(cli, faults):
    faults("ms-1", "ms-2")
    command = [*ROCMTUNE, "tune", cli.shapes(), "--session", cli.session, *QUICK]
    rivals = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(3)]
    assert [each.wait() for each in rivals] == [0, 0, 0]
    assert [row["state"] for row in cli.export("trials")] == ["complete"] * 3
    assert sum(each.stage == "coarse" for each in store.measurements_of(cli.session)) == 3


def test_only_the_owner_can_reach_an_engine_or_write_its_store(cli, faults):
    faults("hang")
    umask = os.umask(0)
    try:
        cli.tune_in_background(cli.shapes())
    finally:
        os.umask(umask)
    socket = places.socket_path(cli.session)
    wait_for(socket.exists)
    assert stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
    for name in ("session.db", "session.db-wal", "engine.lock"):
        assert not (cli.session / name).stat().st_mode & 0o022


def test_another_users_session_can_be_read_but_not_changed(cli, monkeypatch):
    with_trials(cli.session)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(InputError, match="is the session of user"):
        steering.send(cli.session, Control("prune", trial_id=1))
    assert not cli.load().trials[1].pruned


@pytest.mark.parametrize("harm", ["cut", "overwritten"])
def test_a_damaged_store_is_named_and_no_command_touches_it(cli, harm):
    with_trials(cli.session, 2000)
    path = cli.session / "session.db"
    whole = path.read_bytes()
    middle = len(whole) // 2
    damaged = whole[:middle] + (harm != "cut") * (b"\xff" * 20_000 + whole[middle + 20_000 :])
    path.write_bytes(damaged)
    for command in (["status"], ["prune", "1"], ["resume"]):
        assert "is damaged" in cli(command[0], cli.session, *command[1:], code=2).stderr
    assert path.read_bytes() == damaged
