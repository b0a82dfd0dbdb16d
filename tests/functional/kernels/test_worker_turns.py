"""A real worker takes two jobs in turn, and each ending goes to the job that it belongs to."""

import re

import pytest
from support.commands import wait_for
from support.paths import TESTS
from support.scripted_job import ScriptedJob

from rocmtune.core.session.records import Device
from rocmtune.core.session.settings import Settings
from rocmtune.core.workers.executor import Executor
from rocmtune.core.workers.process import HERE, Died, Done, Raised, WorkerProcess

DEVICE = Device(0)


@pytest.fixture
def executor(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    executor = Executor((DEVICE,), {HERE: WorkerProcess([], 120)})
    yield executor
    executor.close()


def submit_both(executor, first, second, second_timeout_s=120):
    leases = [executor.lease([DEVICE], 1)]
    executor.submit(leases[0], first, Settings())
    leases.append(executor.lease_next_turn(DEVICE, Settings()))
    executor.submit(leases[1], second, Settings(run_timeout_s=second_timeout_s))
    assert executor.lease_next_turn(DEVICE, Settings()) is None
    return leases


def endings_of(executor, leases):
    ended = []
    wait_for(lambda: ended.extend(executor.collect()) or len(ended) == len(leases))
    assert [lease for lease, _ in ended] == leases
    assert executor.free_devices == [DEVICE]
    return [ending for _, ending in ended]


def await_the_start(executor, job):
    wait_for(lambda: executor.collect() or (job.folder / job.name).exists())


def test_the_second_job_starts_without_a_word_from_the_engine(executor, tmp_path):
    first = ScriptedJob(tmp_path, "first", waits=True)
    leases = submit_both(executor, first, ScriptedJob(tmp_path, "second"))
    await_the_start(executor, first)
    assert not (tmp_path / "second").exists()
    (tmp_path / "go").touch()
    wait_for((tmp_path / "second").exists)
    assert endings_of(executor, leases) == [Done("first"), Done("second")]


@pytest.mark.parametrize(("ending", "kind"), [("crash", Died), ("raise", Raised)])
def test_the_first_jobs_fault_leaves_the_second_to_run_again(executor, tmp_path, ending, kind):
    jobs = ScriptedJob(tmp_path, "first", ending=ending), ScriptedJob(tmp_path, "second")
    first, second = endings_of(executor, submit_both(executor, *jobs))
    assert (type(first), second, executor.children) == (kind, Done(None), [])


def test_the_second_jobs_crash_quotes_only_its_own_output(executor, tmp_path):
    jobs = ScriptedJob(tmp_path, "first"), ScriptedJob(tmp_path, "second", ending="crash")
    first, second = endings_of(executor, submit_both(executor, *jobs))
    assert first == Done("first")
    assert second.text == "its process exited with status 3\noutput of second"


def test_a_loud_crash_is_quoted_in_whole_lines_without_colours(executor, tmp_path):
    lines = "".join(f"\n\x1b[31mé line {number}\x1b[0m" for number in range(5000))
    loud = ScriptedJob(tmp_path, "first", ending="crash", more_output=lines)
    death, _ = endings_of(executor, submit_both(executor, loud, ScriptedJob(tmp_path, "second")))
    cause, first, *others = death.text.splitlines()
    assert (cause, first) == ("its process exited with status 3", "output of first")
    assert [line for line in others if not re.fullmatch(r"é line \d+", line)] == ["..."]
    assert others[-1] == "é line 4999"


def test_the_second_job_has_a_deadline_of_its_own(executor, tmp_path):
    jobs = ScriptedJob(tmp_path, "first"), ScriptedJob(tmp_path, "second", True, "hang")
    first, second = endings_of(executor, submit_both(executor, *jobs, second_timeout_s=0.1))
    assert first == Done("first")
    assert second.text.startswith("no progress for 0.1 s")


@pytest.mark.parametrize("has_begun", [False, True])
@pytest.mark.parametrize("cancelled", [0, 1])
def test_a_cancellation_ends_both_jobs_and_no_later_one(
    executor, tmp_path, monkeypatch, cancelled, has_begun
):
    monkeypatch.setattr("rocmtune.core.workers.executor._CANCEL_GRACE_S", 120)
    first, [worker] = ScriptedJob(tmp_path, "first", waits=True), executor.children
    leases = submit_both(executor, first, ScriptedJob(tmp_path, "second"))
    if has_begun:
        await_the_start(executor, first)
    executor.cancel(leases[cancelled])
    assert endings_of(executor, leases) == [Done(None), Done(None)]

    later = executor.lease([DEVICE], 1)
    executor.submit(later, ScriptedJob(tmp_path, "third"), Settings())
    assert endings_of(executor, [later]) == [Done("third")]
    assert executor.children == [worker] and not (tmp_path / "second").exists()
