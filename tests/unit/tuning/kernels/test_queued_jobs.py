"""A GPU's next short job waits in its worker, and changes nothing but the time between jobs."""

import pytest
from support.sessions import amd_environment, new_session
from support.simulated_node import SHAPES, Node, gpus, sense

from rocmtune.core.session import ranking, store
from rocmtune.core.workers.jobs import Failure
from rocmtune.core.workers.process import Died

QUICK_S, SLOW_S = 0.001, 1.0


@pytest.fixture(autouse=True)
def three_active_targets(monkeypatch):
    """As many are active as when their candidates have to be compiled."""
    monkeypatch.setattr(
        "rocmtune.core.tuning.kernels.scheduler.KernelScheduler._open_per_device", 3
    )


def new_node(monkeypatch, folder, devices=1, is_on_gpus=True, is_watched=False, **settings):
    writer = new_session(folder, SHAPES, trials=12, **settings)
    node = Node(monkeypatch, writer, gpus(devices), is_watched)
    # The candidates stay the CPU's, since those of a GPU would have to be compiled.
    node.scheduler._is_on_gpus = is_on_gpus
    node.sample_s_of = lambda job: QUICK_S
    return node


def run_until_jobs_have_waited(node, count):
    while len(node.queued) < count:
        assert node.scheduler.has_work
        node.scheduler.tick()


@pytest.mark.parametrize("devices", [1, 2])
def test_another_targets_job_waits_behind_a_short_one(monkeypatch, tmp_path, devices):
    node = new_node(monkeypatch, tmp_path, devices)
    assert node.run() == ["done"] * 6
    assert len(node.queued) > len(node.jobs) / 4
    assert all(job.workload != before.workload for job, before in node.queued)
    coarse = [m.trial_id for m in store.measurements_of(tmp_path) if m.stage == "coarse"]
    assert sorted(coarse) == list(range(1, 73))
    judged = {(job.workload, job.devices) for job in node.jobs if job.stage != "coarse"}
    assert len(judged) == 6


@pytest.mark.parametrize(("is_on_gpus", "sample_s"), [(False, QUICK_S), (True, SLOW_S)])
def test_nothing_waits_on_a_cpu_or_behind_long_samples(monkeypatch, tmp_path, is_on_gpus, sample_s):
    node = new_node(monkeypatch, tmp_path, is_on_gpus=is_on_gpus)
    node.sample_s_of = lambda job: sample_s
    assert (node.run(), node.queued) == (["done"] * 6, [])


def test_short_jobs_do_not_keep_a_pinned_target_from_its_device(monkeypatch, tmp_path):
    node = new_node(monkeypatch, tmp_path)
    node.sample_s_of = lambda job: SLOW_S if job.workload.m == 6 else QUICK_S
    run_until_jobs_have_waited(node, 3)
    node.writer.session.targets[6].pinned = True
    node.scheduler.reconsider()
    begun = len(node.jobs)
    node.run()
    assert 6 in [job.workload.m for job in node.jobs[begun : begun + 2]]


def test_a_small_gain_is_still_repeated_in_one_new_process(monkeypatch, tmp_path):
    node = new_node(monkeypatch, tmp_path)
    session = node.writer.session
    session.run.environment = amd_environment()
    node.time_of = lambda job, each: 19.0 if session.trials[each.trial_id].is_baseline else 18.2
    assert node.run() == ["done"] * 6
    assert {ranking.leaderboard_of(session, t).outcome for t in session.targets.values()} == {
        "faster"
    }
    assert node.queued and not any(job.repeat for job, _ in node.queued)
    assert sum(job.repeat for job in node.jobs) == 6


def test_a_crash_costs_nothing_of_the_job_that_waited(monkeypatch, tmp_path):
    node = new_node(monkeypatch, tmp_path)
    run_until_jobs_have_waited(node, 1)
    _, running = node.queued[0]
    culprit = running.candidates[0].trial_id
    node.ending_of = lambda job: (
        Died(Failure("crash", "a fault"))
        if culprit in [each.trial_id for each in job.candidates]
        else None
    )
    assert node.run() == ["done"] * 6
    trials = node.writer.session.trials.values()
    assert [(t.id, t.state) for t in trials if t.state != "complete"] == [(culprit, "failed")]


@pytest.mark.parametrize("onset_tick", range(10, 24))
@pytest.mark.parametrize("ticks_under_load", [1, 5])
def test_load_flags_every_job_that_it_touched(monkeypatch, tmp_path, onset_tick, ticks_under_load):
    node = new_node(monkeypatch, tmp_path, is_watched=True)
    touched = []

    def tick(disturbance):
        sense(node, disturbance)
        if disturbance and node.in_use:
            touched.append(node.jobs[-1])
        node.scheduler.tick()

    node.time_of = lambda job, each: 99.0 if any(job is other for other in touched) else 10.0
    for disturbance in [None] * onset_tick + ["foreign load"] * ticks_under_load + [None] * 400:
        tick(disturbance)
    spoilt = [m for m in store.measurements_of(tmp_path) if m.metrics["time_us"] == 99]
    assert spoilt and all(m.disturbance for m in spoilt)
    assert node.queued and not node.scheduler.has_work
