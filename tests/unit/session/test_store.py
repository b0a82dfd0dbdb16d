import contextlib
import shutil
import sqlite3
from types import SimpleNamespace

import psutil
import pytest
from support.sessions import add_trial, new_session

from rocmtune.core.client.commands import Control
from rocmtune.core.engine import steering
from rocmtune.core.errors import InputError
from rocmtune.core.session import lock, places, store
from rocmtune.core.session.migrations import FORMAT_VERSION
from rocmtune.core.session.records import Measurement, Target, Trial
from rocmtune.sample_sessions import recorded_sessions


def test_a_server_trial_with_several_loads_fits_the_same_records(tmp_path):
    writer = new_session(tmp_path)
    server = Target(
        family="server",
        spec={"model": "m"},
        name="m",
        objective="tok_s",
        maximize=True,
        device_count=8,
    )
    writer.save(server)
    trial = Trial(
        target_id=server.id, provider="vllm", params={"tp": 8, "aiter": True, "kv": "fp8"}
    )
    writer.save(trial)
    taken = [
        Measurement(
            trial_id=trial.id,
            stage="coarse",
            load=load,
            metrics={"tok_s": 9.5 * load, "ttft_ms": 80.0},
            samples=[9.5 * load],
            conditions={},
            devices=list("01234567"),
        )
        for load in (4, 64)
    ]
    writer.save(*taken)
    session = store.load(tmp_path)
    assert (session.targets[2], session.trials[1]) == (server, trial)
    assert session.trials[1].params["aiter"] is True
    assert store.measurements_of(tmp_path) == taken


def test_a_reader_sees_whole_transactions_only(tmp_path):
    writer = new_session(tmp_path)
    reader = store.load(tmp_path)
    with writer.transaction():
        add_trial(writer, 10)
        assert not store.refresh(reader)
        add_trial(writer, 20)
    assert store.refresh(reader)
    assert reader.trials == writer.session.trials


def test_a_copy_of_a_running_session_opens_as_stopped(tmp_path):
    writer = new_session(tmp_path / "live")
    add_trial(writer, 10)
    with contextlib.closing(lock.WriterLock.acquire(tmp_path / "live", wait_s=0)) as held:
        held.announce_engine()
        shutil.copytree(tmp_path / "live", tmp_path / "copy")
        assert lock.WriterLock.acquire(tmp_path / "live", wait_s=0) is None
        assert store.load(tmp_path / "live").state == "running"
        copy = store.load(tmp_path / "copy")
    assert (copy.state, len(copy.trials)) == ("stopped", 1)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version=99", "has format 99"),
        ("PRAGMA application_id=0", "not a rocmtune session store"),
        ("UPDATE target SET spec='{'", "damaged: target 1 is unreadable"),
        ("DELETE FROM run", "damaged"),
    ],
)
def test_a_store_that_cannot_be_read_is_named_and_left_alone(tmp_path, statement, message):
    new_session(tmp_path).close()
    with contextlib.closing(sqlite3.connect(tmp_path / "session.db")) as connection, connection:
        connection.execute(statement)
    before = (tmp_path / "session.db").read_bytes()
    with pytest.raises(InputError, match=message):
        store.load(tmp_path)
    assert (tmp_path / "session.db").read_bytes() == before


@pytest.mark.parametrize(
    ("filesystem", "warning"),
    [("overlay", "vanish with the container"), ("nfs4", "network filesystem"), ("ext4", "None")],
)
def test_a_folder_that_may_not_last_gets_a_warning(tmp_path, monkeypatch, filesystem, warning):
    mounts = [("/", "overlay"), (str(tmp_path), filesystem)]
    partitions = [SimpleNamespace(mountpoint=point, fstype=kind) for point, kind in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions)
    assert warning in str(places.storage_warning(tmp_path / "session"))


@pytest.mark.parametrize(
    ("name", "old_version"),
    [
        ("smollm2-135m-nvidia-h200", 1),
        ("transformer-nvidia-h200", 1),
        ("smollm2-135m-llama-cpp-cpu", 2),
    ],
)
def test_an_old_store_reads_the_same_before_and_after_its_migration(tmp_path, name, old_version):
    [sample] = [folder for folder in recorded_sessions() if folder.name == name]
    shutil.copyfile(sample / "session.db", tmp_path / "session.db")

    def everything():
        with contextlib.closing(sqlite3.connect(tmp_path / "session.db")) as connection:
            version = connection.execute("PRAGMA user_version").fetchone()[0]
        session = store.load(tmp_path)
        records = session.run, session.targets, session.trials, session.verdicts, session.profile
        return version, (
            records,
            session.launches,
            session.events,
            session.readings,
            store.measurements_of(tmp_path),
        )

    version, before = everything()
    assert (version, everything()[0]) == (old_version, old_version)
    store.Writer(tmp_path).close()
    assert everything() == (FORMAT_VERSION, before)
    steering.send(tmp_path, Control("pin", trial_id=2))
    assert store.load(tmp_path).trials[2].pinned


def test_the_samples_open_whole_and_are_labelled_with_their_hardware():
    sessions = [store.load(folder) for folder in recorded_sessions()]
    kinds = [(bool(session.profile), bool(session.server_target)) for session in sessions]
    assert set(kinds) == {(False, False), (False, True), (True, False), (True, True)}
    for session in sessions:
        environment = session.run.environment
        label = ["cpu"] if environment.kind == "cpu" else environment.name.lower().split()[:2]
        assert session.folder.name.endswith("-".join(label))
        assert session.state == "finished"
        assert session.verdicts or session.phases["verify"].verdict
        assert session.readings[0]
        timed = {measurement.trial_id for measurement in store.measurements_of(session.folder)}
        assert timed == {trial.id for trial in session.trials.values() if trial.state == "complete"}
