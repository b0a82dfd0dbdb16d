"""What the telemetry says of the GPUs that a server runs on."""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence

from rocmtune.core.session.records import Device, Reading
from rocmtune.core.session.state import Session

_GIB = 1 << 30
_MEMORY_SLACK_BYTES = _GIB // 2
_STALE_AFTER_S = 10


class Senses:
    """Empty on a CPU, whose sensors are the whole machine's, and wherever a sensor is missing."""

    def __init__(self, session: Session, devices: Sequence[Device]) -> None:
        environment = session.run.environment
        is_gpu = environment is not None and environment.kind != "cpu"
        self._session = session
        self._indices = [device.index for device in devices] if is_gpu else []
        self._taken: dict[int, Reading] = {}
        self._memory_before = self._memory_since(time.time() - _STALE_AFTER_S)

    def collect(self) -> None:
        """A session keeps only the latest readings in memory, and a load can outlast them."""
        for index in self._indices:
            self._taken |= {each.id: each for each in list(self._session.readings[index])[-3:]}

    def _within(self, window: tuple[float, float]) -> list[Reading]:
        return [each for each in self._taken.values() if window[0] <= each.taken_at <= window[1]]

    def power_w(self, window: tuple[float, float]) -> float | None:
        by_device = defaultdict(list)
        for reading in self._within(window):
            if "power_w" in reading.metrics:
                by_device[reading.device].append(reading.metrics["power_w"])
        if not by_device or len(by_device) < len(self._indices):
            return None
        return sum(map(statistics.fmean, by_device.values()))

    def disturbance(self, window: tuple[float, float]) -> str | None:
        return next((each.disturbance for each in self._within(window) if each.disturbance), None)

    @property
    def knows_memory(self) -> bool:
        return bool(self._memory_before) and bool(self._memory_since(time.time() - _STALE_AFTER_S))

    def memory_still_held(self, ended_at: float) -> str | None:
        now = self._memory_since(ended_at)
        for index, before in self._memory_before.items():
            if index not in now:
                return f"GPU {index} has not been read since"
            if now[index] > before + _MEMORY_SLACK_BYTES:
                return f"GPU {index} holds {(now[index] - before) / _GIB:.1f} GiB more than before"
        return None

    def _memory_since(self, moment: float) -> dict[int, float]:
        latest = [self._session.readings[i][-1] for i in self._indices if self._session.readings[i]]
        return {
            reading.device: reading.metrics["memory_used_bytes"]
            for reading in latest
            if reading.taken_at > moment and "memory_used_bytes" in reading.metrics
        }
