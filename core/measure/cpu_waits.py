"""This module measures how long a piece of work was ready to run but had no CPU.

A load average cannot say whether a timing was touched: on a shared machine most short samples are
not, while one stalled thread can hold up all the others of a threaded kernel a hundredfold. So
this reads what Linux has counted for the threads themselves. Where it counts nothing, as in some
sandboxes, every wait reads as zero.
"""

import contextlib
import functools
import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from rocmtune.core.hardware import host

CPU_CONTENTION = "competition for the CPU"
"""Measurements and verdicts name this disturbance with these words."""

_PROC = Path("/proc")
_MOST_BYTES = 1 << 16
_STEAL = re.compile(rb"^cpu(\d+)(?: \d+){7} (\d+)", re.MULTILINE)
_THROTTLED = re.compile(rb"^throttled_(usec|time) (\d+)", re.MULTILINE)
_LOOK_EVERY_S = 0.09


@dataclass(frozen=True)
class WaitCounters:
    """These are the kernel's running totals for this process at one moment, in microseconds."""

    run_queue_us: dict[str, float]
    """This is each thread's time in a run queue."""
    steal_us: dict[int, float]
    """For each usable CPU, this is the time that a hypervisor has given to other machines."""
    throttled_us: float
    """This is the time for which the container was stopped, having used up its CPU quota."""

    @classmethod
    def now(cls) -> "WaitCounters":
        return cls(_run_queue_us([os.getpid()]), _steal_us(), _throttled_us())

    def waited_since_us(self, before: "WaitCounters") -> float:
        """Adds up the threads' waits, since each may have held up the others."""
        queued_us = sum(
            total - before.run_queue_us.get(thread, 0.0)
            for thread, total in self.run_queue_us.items()
        )
        stolen_us = [
            total - before.steal_us.get(cpu, total) for cpu, total in self.steal_us.items()
        ]
        # Most kernels count a throttled thread as queued too.
        return max(queued_us, self.throttled_us - before.throttled_us) + max(stolen_us, default=0.0)


def own_thread_wait_us() -> float:
    """Returns the calling thread's total time in a run queue."""
    return _queued_us(f"{_PROC}/thread-self/schedstat")


class ChildWaits:
    """This follows the waits of the processes started from now on, whose counters end with them."""

    def __init__(self) -> None:
        self._started_at = self._looked_at = time.monotonic()
        self._before = WaitCounters({}, _steal_us(), _throttled_us())
        self._run_queue_us: dict[str, float] = {}

    def look(self) -> None:
        """Takes their counters, if that is due. Call it often while they run."""
        if time.monotonic() - self._looked_at >= _LOOK_EVERY_S:
            children = psutil.Process().children(recursive=True)
            self._run_queue_us |= _run_queue_us(child.pid for child in children)
            self._looked_at = time.monotonic()

    def waited_and_elapsed_us(self) -> tuple[float, float]:
        now = WaitCounters(self._run_queue_us, _steal_us(), _throttled_us())
        return now.waited_since_us(self._before), (time.monotonic() - self._started_at) * 1e6


def _run_queue_us(pids: Iterable[int]) -> dict[str, float]:
    found = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"{_PROC}/{pid}/task"):  # noqa: PTH208 - Path is slower
                if total_us := _queued_us(f"{_PROC}/{pid}/task/{thread}/schedstat"):
                    found[thread] = total_us
    return found


def _queued_us(schedstat: str) -> float:
    fields = _read(schedstat).split()
    return int(fields[1]) / 1000 if fields else 0.0


def _steal_us() -> dict[int, float]:
    usable, tick_us = set(host.usable_cpus()), 1e6 / os.sysconf("SC_CLK_TCK")
    rows = _STEAL.findall(_read(f"{_PROC}/stat"))
    return {int(cpu): int(ticks) * tick_us for cpu, ticks in rows if int(cpu) in usable}


def _throttled_us() -> float:
    matches = (_THROTTLED.search(_read(path)) for path in _cgroup_statistics())
    return sum(int(m[2]) / (1 if m[1] == b"usec" else 1000) for m in matches if m)


@functools.cache
def _cgroup_statistics() -> list[str]:
    """Returns the `cpu.stat` files of this process's cgroup and of those above it, in v1 or v2."""
    folders = []
    for line in host.read_line(_PROC / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            mount, group = host.SYSFS / "fs/cgroup" / controllers, Path(name.lstrip("/"))
            folders += [mount / each for each in (group, *group.parents)]
    return [str(folder / "cpu.stat") for folder in folders if (folder / "cpu.stat").exists()]


def _read(path: str) -> bytes:
    """Reads without Python's file objects, since it runs for every thread around every sample."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(descriptor, _MOST_BYTES)
    except OSError:
        return b""
    finally:
        os.close(descriptor)
