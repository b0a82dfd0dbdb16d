"""The real kernel scheduler over several devices, with stand-ins for the workers."""

import time
from dataclasses import replace

from support.sessions import CPU

from rocmtune.core.measure.results import JobResult, Report
from rocmtune.core.session.records import Device, Reading
from rocmtune.core.tuning.interference import InterferenceMonitor
from rocmtune.core.tuning.kernels.scheduler import KernelScheduler
from rocmtune.core.workers import executor
from rocmtune.core.workers.process import HERE, Died, Done

SHAPES = [(m, 32, 64) for m in range(1, 7)]


class Node:
    """Each job takes two ticks, and fails the test if one of its devices is in use."""

    def __init__(self, monkeypatch, writer, devices, is_watched=False):
        self.jobs, self.in_use, self.most_in_use, self.workers = [], set(), 0, 0
        self.queued = []
        """This holds each job that waited in its worker, with the job that it waited for."""
        self.writer = writer
        monkeypatch.setattr(executor, "start_worker", lambda *_: Worker(self))
        self.executor = executor.Executor(devices, {HERE: Worker(self)})
        self.disturbances = InterferenceMonitor(writer, devices, is_watched=is_watched)
        environment = replace(CPU, devices=devices)
        self.scheduler = KernelScheduler(writer, environment, self.executor, self.disturbances)
        self.time_of = lambda job, entrant: 10.0
        self.failure_of = self.disturbance_of = lambda job, entrant: None
        self.sample_s_of = lambda job: None
        self.ending_of = lambda job: None

    def run(self, most_ticks=5000):
        for _ in range(most_ticks):
            self.scheduler.tick()
            if not self.scheduler.has_work:
                break
        return [target.state for target in self.writer.session.targets.values()]


class Worker:
    is_dead = False

    def __init__(self, node):
        self.node, self.job, self.next_job, self.jobs_run = node, None, None, 0
        node.workers += 1

    def submit(self, job, timeout_s):
        self.jobs_run += 1
        if self.job is None:
            self._begin(job)
        else:
            assert self.next_job is None
            self.next_job = job
            self.node.queued.append((job, self.job))

    def _begin(self, job):
        assert not self.node.in_use & set(job.devices)
        self.node.in_use |= set(job.devices)
        self.node.most_in_use = max(self.node.most_in_use, len(self.node.in_use))
        self.node.jobs.append(job)
        self.job, self.ticks_left = job, 2

    def poll(self):
        if self.job is None:
            return None
        self.ticks_left -= 1
        if self.ticks_left:
            return None
        job, self.job = self.job, None
        self.node.in_use -= set(job.devices)
        reports = [self._report(job, entrant) for entrant in job.candidates]
        if ending := self.node.ending_of(job):
            self.is_dead = isinstance(ending, Died)
            return ending
        if self.next_job:
            self._begin(self.next_job)
            # The executor asks again at once, and this job is to take two ticks as well.
            self.next_job, self.ticks_left = None, 3
        return Done(JobResult(reports, self.node.sample_s_of(job)))

    def _report(self, job, entrant):
        if failure := self.node.failure_of(job, entrant):
            return Report(entrant.trial_id, failure)
        time_us = self.node.time_of(job, entrant)
        return Report(
            entrant.trial_id,
            samples=[time_us] * 30,
            metrics={"time_us": time_us},
            bundle=1,
            disturbance=self.node.disturbance_of(job, entrant),
        )

    def kill(self):
        self.is_dead = True


def gpus(count):
    return tuple(Device(index) for index in range(count))


def sense(node, disturbance):
    reading = Reading(device=0, name="GPU 0", source="test", metrics={}, disturbance=disturbance)
    if node.disturbances.take_in([reading], time.monotonic()):
        node.scheduler.reconsider()
