"""Reads the sensors about once a second, from the first source that works.

They are read in a child process, so that a vendor's library that blocks or crashes cannot stop
the tuning.
"""

import time
from dataclasses import dataclass

from rocmtune.core.hardware import telemetry
from rocmtune.core.hardware.sensors.sample import SensorSample
from rocmtune.core.session.records import Environment
from rocmtune.core.workers.hardware_jobs import SensorJob
from rocmtune.core.workers.process import HERE, Done, Ending, JobProcess, Node

INTERVAL_S = 1.0
_TIMEOUT_S = 60
_FAILURES_FORGIVEN = 3


@dataclass(frozen=True)
class SensorSweep:
    """A sweep holds one sample of every device of a node."""

    source: str
    samples: list[SensorSample]
    asked_at: float


class SensorMonitor:
    """A monitor polls one node's sensors, and goes on to the next source when one fails."""

    def __init__(self, environment: Environment, node: Node = HERE) -> None:
        self._node = node
        self._environment = environment
        self._sources = list(telemetry.SOURCES[environment.kind])
        self._problems: list[str] = []
        self._process: JobProcess | None = None
        self._failures_left = 0
        self._asked_at = time.monotonic() - INTERVAL_S

    @property
    def children(self) -> list[JobProcess]:
        return [self._process] if self._process else []

    def poll(self) -> SensorSweep | str | None:
        """Returns a new sweep if there is one, or, only once, the reason why there will be none."""
        if not self._sources:
            return None
        if self._process is None:
            self._process = self._node.start([], _TIMEOUT_S)
        if ending := self._process.poll():
            return self._take(ending)
        if not self._process.is_working and time.monotonic() - self._asked_at >= INTERVAL_S:
            self._asked_at = time.monotonic()
            self._process.submit(SensorJob(self._sources[0]), _TIMEOUT_S)
        return None

    def hurry(self) -> None:
        """Makes the next poll ask for a sweep without waiting for the interval."""
        if self._process and not self._process.is_working:
            self._asked_at -= INTERVAL_S

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process = None

    def _take(self, ending: Ending) -> SensorSweep | str | None:
        if isinstance(ending, Done):
            if isinstance(ending.value, list) and self._covers_our_devices(ending.value):
                self._failures_left = _FAILURES_FORGIVEN
                return SensorSweep(self._sources[0], ending.value, self._asked_at)
            problem = "it does not list the GPU"
        else:
            problem = ending.text
        self.close()
        if self._failures_left:
            self._failures_left -= 1
            return None
        self._problems.append(f"{self._sources.pop(0)}: {problem.splitlines()[0]}")
        self._asked_at -= INTERVAL_S
        return None if self._sources else f"no telemetry ({'; '.join(self._problems)})"

    def _covers_our_devices(self, samples: list[SensorSample]) -> bool:
        if self._environment.kind == "cpu":
            return bool(samples)
        places = [telemetry.locate(device, samples) for device in self._environment.devices]
        return all(place is not None and samples[place].metrics for place in places)
