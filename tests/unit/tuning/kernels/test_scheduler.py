"""The real scheduler and leases over several devices, with stand-ins for the workers."""

import pytest
from support.sessions import new_session
from support.simulated_node import SHAPES, Node, Worker, gpus, sense

from rocmtune.core.client.commands import Control
from rocmtune.core.engine import controls
from rocmtune.core.session import ranking, store
from rocmtune.core.session.records import Device, Roof, RoofLimit
from rocmtune.core.workers import executor
from rocmtune.core.workers.process import HERE


@pytest.fixture
def writer(tmp_path):
    return new_session(tmp_path, SHAPES, trials=4)


def test_all_devices_work_and_a_target_stays_on_its_own(monkeypatch, writer):
    node = Node(monkeypatch, writer, gpus(3))
    assert node.run() == ["done"] * 6
    assert node.most_in_use == 3
    assert len({(job.workload, job.devices) for job in node.jobs}) == 6


def test_a_target_that_needs_several_devices_gets_them_to_itself(monkeypatch, writer):
    writer.session.targets[3].device_count = 4
    writer.session.targets[5].device_count = 8
    node = Node(monkeypatch, writer, gpus(4))
    assert node.run() == ["done"] * 4 + ["failed", "done"]
    assert {len(job.devices) for job in node.jobs if job.workload.m == 3} == {4}
    assert "needs 8 devices" in writer.session.targets[5].failure


def test_a_pinned_target_goes_first_and_held_or_pruned_ones_do_not_run(monkeypatch, writer):
    for verb, target_id in (("pin", 5), ("pause", 1), ("prune", 2)):
        controls.apply(writer, Control(verb, target_id=target_id))
    node = Node(monkeypatch, writer, gpus(1))
    node.run()
    assert list(dict.fromkeys(job.workload.m for job in node.jobs)) == [5, 3, 4, 6]


def test_workers_are_replaced_before_their_memory_piles_up(monkeypatch, tmp_path):
    node = Node(monkeypatch, new_session(tmp_path, SHAPES, trials=4, recycle_after=10), gpus(1))
    node.run()
    assert (len(node.jobs), node.workers) == (30, 3)


def test_a_gpu_that_another_session_is_timing_on_is_waited_for(monkeypatch, writer, tmp_path):
    monkeypatch.setattr(executor.places, "runtime_folder", lambda: tmp_path)
    devices = (Device(0, uuid="shared"),)
    node = Node(monkeypatch, writer, devices)
    other_session = executor.Executor(devices, {HERE: Worker(node)})
    assert other_session.lease(devices, 1)
    node.run(most_ticks=20)
    assert not node.jobs
    assert "another session is using GPU 0" in writer.session.events[-1].text
    other_session.close()
    assert node.run() == ["done"] * 6


def with_a_roof(writer, layer="probe"):
    """Every shape is then bound by compute, with a floor of M microseconds."""
    flops = {"bf16": RoofLimit(2 * 32 * 64 * 1e6, layer)}
    writer.session.run.roof = Roof("Test", flops, RoofLimit(1e15, "probe"))


def test_listed_shapes_are_surveyed_then_tuned_by_their_headroom(monkeypatch, writer):
    with_a_roof(writer)
    node = Node(monkeypatch, writer, gpus(1))
    baselines_us = {1: 3, 2: 9, 3: 4, 4: 8, 5: 10, 6: 9}  # less the floor: 2, 7, 1, 4, 5, 3
    node.time_of = lambda job, entrant: float(baselines_us[job.workload.m])
    node.run()
    order = [job.workload.m for job in node.jobs]
    assert order[:6] == [1, 2, 3, 4, 5, 6]
    assert list(dict.fromkeys(order[6:])) == [2, 5, 4, 6, 1, 3]


def test_a_gain_sends_a_target_down_the_queue(monkeypatch, tmp_path):
    writer = new_session(tmp_path, SHAPES[:2], trials=4)
    with_a_roof(writer)
    node = Node(monkeypatch, writer, gpus(1))
    is_baseline = lambda entrant: writer.session.trials[entrant.trial_id].is_baseline  # noqa: E731
    node.time_of = lambda job, e: 10.0 if job.workload.m == 2 else 50.0 if is_baseline(e) else 3.0
    node.run()
    assert [job.workload.m for job in node.jobs][2:6] == [1, 2, 2, 2]


@pytest.mark.parametrize(
    ("layer", "trials"), [("probe", [4, 1]), ("table", [4, 1]), ("library", [4, 4])]
)
def test_a_target_within_95_percent_of_its_roof_takes_no_more_budget(
    monkeypatch, tmp_path, layer, trials
):
    writer = new_session(tmp_path, SHAPES[:2], trials=4)
    with_a_roof(writer, layer)
    node = Node(monkeypatch, writer, gpus(1))
    node.time_of = lambda job, entrant: job.workload.m / {1: 0.94, 2: 0.96}[job.workload.m]
    assert node.run() == ["done", "done"]
    session = writer.session
    measured = [
        [t for t in session.trials_of(target) if t.results] for target in session.targets.values()
    ]
    assert list(map(len, measured)) == trials
    assert any("96.0% of its compute roof" in e.text for e in session.events) == (
        layer != "library"
    )


def test_disturbed_timings_are_flagged_and_taken_again_once_it_is_quiet(monkeypatch, tmp_path):
    writer = new_session(tmp_path, SHAPES[:1], trials=12)
    node = Node(monkeypatch, writer, gpus(1), is_watched=True)
    sense(node, None)
    node.time_of = lambda job, entrant: 99.0
    node.run(most_ticks=12)
    sense(node, "foreign load")
    started = len(node.jobs)
    node.run(most_ticks=20)
    assert len(node.jobs) == started > 2

    node.time_of = lambda job, entrant: 10.0
    sense(node, None)
    assert node.run() == ["done"]
    taken = store.measurements_of(tmp_path)
    assert [m.disturbance for m in taken if m.metrics["time_us"] == 99] == [
        "foreign load"
    ] * started
    assert {t.results["coarse"]["time_us"] for t in writer.session.trials.values()} == {10.0}


def test_under_load_that_never_ends_tuning_does_and_claims_no_gain(monkeypatch, tmp_path):
    writer = new_session(tmp_path, SHAPES[:1], trials=2, quiet_wait_s=0)
    node = Node(monkeypatch, writer, gpus(1), is_watched=True)
    node.time_of = lambda job, entrant: 10.0 / entrant.trial_id
    sense(node, "thermal throttling")
    assert node.run() == ["done"]
    assert [job.stage for job in node.jobs].count("confirm") == 3
    (verdict,) = writer.session.verdicts.values()
    assert (verdict.speedup, verdict.outcome) == (2, "inconclusive")


@pytest.mark.parametrize("onset_tick", range(4, 40, 3))
def test_whenever_load_strikes_no_spoilt_timing_is_left_to_rank(monkeypatch, tmp_path, onset_tick):
    writer = new_session(tmp_path, SHAPES[:1], trials=8, finalists=3)
    node = Node(monkeypatch, writer, gpus(1), is_watched=True)
    sense(node, None)
    node.time_of = lambda job, entrant: 100.0 + entrant.trial_id
    node.run(most_ticks=onset_tick)
    sense(node, "foreign load")
    node.run(most_ticks=4)

    # Undisturbed, the order is the reverse, so other trials become the finalists.
    node.time_of = lambda job, entrant: 20.0 - entrant.trial_id
    sense(node, None)
    assert node.run() == ["done"]
    standing = ranking.leaderboard_of(writer.session, writer.session.targets[1])
    assert (standing.best.id, standing.outcome) == (8, "faster")
    assert all(trial.metrics["time_us"] < 20 for trial in standing.ranked)
    assert not any(trial.is_disturbed for trial in standing.ranked)


def test_losing_the_sensors_under_load_does_not_flag_everything_after(monkeypatch, tmp_path):
    writer = new_session(tmp_path, SHAPES[:1], trials=2)
    node = Node(monkeypatch, writer, gpus(1), is_watched=True)
    sense(node, "foreign load")
    node.disturbances.stop_watching()
    assert node.run() == ["done"]
    assert [m.disturbance for m in store.measurements_of(tmp_path)] == [None] * 4


def test_one_target_is_searched_on_every_device_and_judged_on_one(monkeypatch, tmp_path):
    writer = new_session(tmp_path, [(4, 512, 64)], trials=16, finalists=3, sampler="random")
    node = Node(monkeypatch, writer, gpus(4))
    node.time_of = lambda job, entrant: 100.0 - entrant.trial_id
    assert node.run() == ["done"]
    coarse = [job for job in node.jobs if job.stage == "coarse"]
    assert len({job.devices for job in coarse}) > 2
    assert sorted(job.candidates[0].trial_id for job in coarse) == list(writer.session.trials)
    assert len({job.devices for job in node.jobs if job.stage != "coarse"}) == 1
