"""The real scheduler and leases over several devices, with stand-ins for the workers."""

from dataclasses import replace

import pytest
from support import CPU, new_session

from rocmtune.core.engine import controls, executor
from rocmtune.core.engine.commands import Control
from rocmtune.core.engine.scheduler import Scheduler
from rocmtune.core.measure.child import Done
from rocmtune.core.measure.jobs import JobResult, Report
from rocmtune.core.session.records import Device

SHAPES = [(m, 32, 64) for m in range(1, 7)]


class Node:
    """Each job takes two ticks, and fails the test if one of its devices is in use."""

    def __init__(self, monkeypatch, writer, devices):
        self.jobs, self.in_use, self.most_in_use, self.workers = [], set(), 0, 0
        self.writer = writer
        monkeypatch.setattr(executor, "start_worker", lambda settings: Worker(self))
        self.executor = executor.LocalExecutor(devices, Worker(self))
        self.scheduler = Scheduler(writer, replace(CPU, devices=devices), self.executor)

    def run(self, most_ticks=5000):
        for _ in range(most_ticks):
            self.scheduler.tick()
            if not self.scheduler.has_work:
                break
        return [target.state for target in self.writer.session.targets.values()]


class Worker:
    is_dead = False

    def __init__(self, node):
        self.node, self.job, self.jobs_run = node, None, 0
        node.workers += 1

    def submit(self, job, timeout_s):
        assert not self.node.in_use & set(job.devices)
        self.node.in_use |= set(job.devices)
        self.node.most_in_use = max(self.node.most_in_use, len(self.node.in_use))
        self.node.jobs.append(job)
        self.job, self.ticks_left, self.jobs_run = job, 2, self.jobs_run + 1

    def poll(self):
        if self.job is None:
            return None
        self.ticks_left -= 1
        if self.ticks_left:
            return None
        job, self.job = self.job, None
        self.node.in_use -= set(job.devices)
        samples = {"samples": [10.0] * 30, "metrics": {"time_us": 10.0}, "bundle": 1}
        return Done(JobResult([Report(entrant.trial_id, **samples) for entrant in job.entrants]))

    def kill(self):
        self.is_dead = True


@pytest.fixture
def writer(tmp_path):
    return new_session(tmp_path, SHAPES, trials=4)


def gpus(count):
    return tuple(Device(index) for index in range(count))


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
    other_session = executor.LocalExecutor(devices, Worker(node))
    assert other_session.lease(devices, 1)
    node.run(most_ticks=20)
    assert not node.jobs
    assert "another session is using GPU 0" in writer.session.events[-1].text
    other_session.close()
    assert node.run() == ["done"] * 6
