"""Whose fault a failure is: the candidate's, the machine's, or nobody's."""

import pytest
from support.sessions import new_session
from support.simulated_node import SHAPES, Node, gpus

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.session import ranking
from rocmtune.core.tuning.kernels.failure_streaks import machine_fault_in
from rocmtune.core.workers.jobs import Failure
from rocmtune.core.workers.process import Died, Raised


def out_of_memory(wanted="512.00 MiB", allocated="4.10 GiB"):
    return (
        f"out of memory: HIP out of memory. Tried to allocate {wanted}. GPU 0 has a total capacity "
        f"of 79.18 GiB of which 0 bytes is free. Of the allocated memory {allocated} is allocated "
        "by PyTorch, and 20.00 MiB is reserved by PyTorch but unallocated."
    )


OCCUPIED, HANG = Failure("memory", out_of_memory()), Failure("timeout", "no progress for 60 s")
KILL = Died(Failure("crash", "its process died of signal 9"), from_outside=True)


@pytest.fixture
def writer(tmp_path):
    return new_session(tmp_path, SHAPES[:1], trials=12, finalists=3, sampler="grid")


def node_for(monkeypatch, writer, devices=1):
    node = Node(monkeypatch, writer, gpus(devices))
    node.time_of = lambda job, entrant: 100.0 - 5 * entrant.trial_id
    return node


def assert_the_last_trial_wins(writer):
    assert not any(trial.failure for trial in writer.session.trials.values())
    standing = ranking.leaderboard_of(writer.session, writer.session.targets[1])
    assert (standing.replacement.id, standing.trials_used) == (12, 12)


def test_only_memory_that_others_hold_is_the_machines_fault():
    assert "other processes hold" in machine_fault_in(out_of_memory())
    assert machine_fault_in(out_of_memory(allocated="78.00 GiB")) is None
    assert machine_fault_in(out_of_memory(wanted="900.00 GiB")) is None


@pytest.mark.parametrize("onset", [1, 5, 10, 11, 12, 13])
@pytest.mark.parametrize(
    ("failure", "diagnosis"), [(OCCUPIED, "other processes hold"), (HANG, "leftover lock")]
)
def test_whenever_the_machine_breaks_the_session_stops_and_loses_nothing(
    monkeypatch, writer, onset, failure, diagnosis
):
    node = node_for(monkeypatch, writer)
    node.failure_of = lambda job, entrant: failure if len(node.jobs) > onset else None
    with pytest.raises(RocmtuneError, match=diagnosis):
        node.run()
    assert len(node.jobs) <= onset + 5
    assert node_for(monkeypatch, writer).run() == ["done"]
    assert_the_last_trial_wins(writer)


def test_a_trial_that_breaks_the_machine_twice_stays_failed(monkeypatch, writer):
    def mended_node():
        node = node_for(monkeypatch, writer)
        node.failure_of = lambda job, entrant: (
            HANG if any(e.trial_id == 4 for each in node.jobs for e in each.candidates) else None
        )
        return node

    with pytest.raises(RocmtuneError, match=r"runs those trials again\."):
        mended_node().run()
    with pytest.raises(RocmtuneError, match="but not trial 4"):
        mended_node().run()
    assert mended_node().run() == ["done"]
    assert [trial.id for trial in writer.session.trials.values() if trial.failure] == [4]
    assert ranking.leaderboard_of(writer.session, writer.session.targets[1]).replacement.id == 12


def test_resuming_on_a_machine_that_is_still_broken_costs_no_trial(monkeypatch, writer):
    for onset in (3, 0, 0):
        node = node_for(monkeypatch, writer)
        node.failure_of = lambda job, e, n=node, at=onset: HANG if len(n.jobs) > at else None
        with pytest.raises(RocmtuneError, match="leftover lock"):
            node.run()
    node_for(monkeypatch, writer).run()
    assert_the_last_trial_wins(writer)


def test_an_occupied_gpu_is_named_even_if_the_baseline_still_fits(monkeypatch, writer):
    node = node_for(monkeypatch, writer)
    node.failure_of = lambda job, entrant: OCCUPIED if entrant.trial_id > 1 else None
    with pytest.raises(RocmtuneError, match=r"after 3 failed trial.*other processes hold"):
        node.run()


def test_one_broken_device_is_found_among_sound_ones(monkeypatch, tmp_path):
    writer = new_session(tmp_path, [(4, 512, 64)], trials=30, sampler="grid")
    node = Node(monkeypatch, writer, gpus(3))
    node.failure_of = lambda job, entrant: HANG if job.devices[0].index == 2 else None
    with pytest.raises(RocmtuneError, match="the baseline, which ran before"):
        node.run()
    assert not any(trial.failure for trial in writer.session.trials.values())


def test_shapes_whose_inputs_find_no_room_stop_the_session(monkeypatch, tmp_path):
    writer = new_session(tmp_path, SHAPES, trials=2)
    node = Node(monkeypatch, writer, gpus(1))
    node.ending_of = lambda job: Raised(OCCUPIED.text, was_foreseen=True, kind="memory")
    with pytest.raises(RocmtuneError, match="other processes hold"):
        node.run()
    assert len(node.jobs) == 3
    assert Node(monkeypatch, writer, gpus(1)).run() == ["done"] * 6


def test_a_single_trial_that_the_machine_failed_runs_again_on_resuming(monkeypatch, writer):
    node = node_for(monkeypatch, writer)
    node.failure_of = lambda job, entrant: OCCUPIED if entrant.trial_id == 12 else None
    assert node.run() == ["done"]
    assert writer.session.trials[12].state == "failed"
    node_for(monkeypatch, writer).run()
    assert_the_last_trial_wins(writer)


@pytest.mark.parametrize(
    "failure", [HANG, Failure("memory", out_of_memory(wanted="900.00 GiB")), Failure("wrong", "no")]
)
def test_a_long_run_of_invalid_candidates_does_not_stop_the_session(monkeypatch, writer, failure):
    node = node_for(monkeypatch, writer)
    node.failure_of = lambda job, entrant: failure if 1 < entrant.trial_id < 12 else None
    assert node.run() == ["done"]
    node_for(monkeypatch, writer).run()
    states = [trial.state for trial in writer.session.trials.values()]
    assert states == ["complete", *["failed"] * 10, "complete"]
    assert ranking.leaderboard_of(writer.session, writer.session.targets[1]).replacement.id == 12


@pytest.mark.parametrize("job_number", [13, 14], ids=["finalists", "confirmation"])
@pytest.mark.parametrize("victim", [1, 12], ids=["baseline", "leader"])
def test_one_failure_does_not_discard_what_has_run_before(monkeypatch, writer, job_number, victim):
    node, failure = node_for(monkeypatch, writer), Failure("crash", "it exited with status 1")
    node.failure_of = lambda job, e: (
        failure if (len(node.jobs), e.trial_id) == (job_number, victim) else None
    )
    assert node.run() == ["done"]
    assert len(node.jobs) == 15
    assert_the_last_trial_wins(writer)


@pytest.mark.parametrize(
    "endings",
    [[KILL] * 5, [Died(HANG)], [Raised("OSError: Stale file handle")]],
    ids=["kills", "hang", "set-up"],
)
def test_a_worker_lost_in_the_confirmation_does_not_cost_the_leader(monkeypatch, writer, endings):
    node, endings = node_for(monkeypatch, writer), list(endings)
    node.ending_of = lambda job: endings.pop() if endings and job.stage == "confirm" else None
    assert node.run() == ["done"]
    assert not endings
    assert_the_last_trial_wins(writer)


@pytest.mark.parametrize(
    ("death", "diagnosis"), [(KILL, "killed from outside"), (Died(HANG), "may have hung")]
)
def test_workers_that_keep_dying_stop_the_session_and_the_leader_stays(
    monkeypatch, writer, death, diagnosis
):
    node = node_for(monkeypatch, writer)
    node.ending_of = lambda job: death if len(node.jobs) > 13 else None
    with pytest.raises(RocmtuneError, match=diagnosis):
        node.run()
    node_for(monkeypatch, writer).run()
    assert_the_last_trial_wins(writer)
