"""Reads from the session's telemetry what it says of the GPUs that a server runs on."""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence

from rocmtune.core.session.records import Device, Reading
from rocmtune.core.session.state import Session

_GIB = 1 << 30
_MEMORY_SLACK_BYTES = _GIB // 2
_STALE_AFTER_S = 10
_FEWEST_READINGS_OF_A_GPU = 3
# A reading tells of up to this long before it, so it may show the pause before a load.
_LAG_OF_UTILISATION_S = 1.0
# A server may open every GPU that it sees, which takes far less than a share of the model does.
_SHARE_OF_A_GPU_IN_USE = 0.25
_SHARE_OF_AN_OCCUPIED_GPU = 0.1
_SHARE_THAT_MAY_LINGER = 0.01


class GpuSensors:
    """These sensors give the power, memory and disturbances of one launch's GPUs.

    They know nothing on a CPU, whose sensors are the whole machine's, or where a sensor is missing.
    """

    def __init__(self, session: Session, devices: Sequence[Device]) -> None:
        environment = session.run.environment
        is_gpu = environment is not None and environment.kind != "cpu"
        self._session = session
        self._memory_bytes = environment.memory_bytes if environment else 0
        self._indices = [device.index for device in devices] if is_gpu else []
        self._taken: dict[int, Reading] = {}
        self._memory_before = self._memory_since(time.time() - _STALE_AFTER_S)

    def collect(self) -> None:
        """Keeps the latest readings, as a load can outlast those that the session has in memory."""
        for index in self._indices:
            self._taken |= {each.id: each for each in list(self._session.readings[index])[-3:]}

    def _within(self, window: tuple[float, float]) -> list[Reading]:
        return [each for each in self._taken.values() if window[0] <= each.taken_at <= window[1]]

    def power_w(self, window: tuple[float, float]) -> float | None:
        """Returns the GPUs' mean power in all, or None unless each was read in the window."""
        by_device = defaultdict(list)
        for reading in self._within(window):
            if "power_w" in reading.metrics:
                by_device[reading.device].append(reading.metrics["power_w"])
        if not by_device or len(by_device) < len(self._indices):
            return None
        return sum(map(statistics.fmean, by_device.values()))

    def busy_share(self, windows: Sequence[tuple[float, float]]) -> float | None:
        """Returns the GPUs' mean utilisation, or None if too few readings fell in the windows."""
        read = [
            each.metrics.get("utilisation_percent")
            for start, end in windows
            for each in self._within((start + _LAG_OF_UTILISATION_S, end))
        ]
        known = [percent for percent in read if percent is not None]
        is_enough = len(known) >= _FEWEST_READINGS_OF_A_GPU * max(1, len(self._indices))
        return statistics.fmean(known) / 100 if is_enough else None

    def disturbance(self, window: tuple[float, float]) -> str | None:
        return next((each.disturbance for each in self._within(window) if each.disturbance), None)

    @property
    def knows_memory(self) -> bool:
        return bool(self._memory_before) and bool(self._memory_since(time.time() - _STALE_AFTER_S))

    def has_read_since(self, moment: float) -> bool:
        return self._memory_since(moment).keys() >= self._memory_before.keys()

    def memory_taken_bytes(self) -> dict[int, float]:
        """Returns, by GPU, how much more memory is in use now than before the launch."""
        now = self._memory_since(0)
        return {i: now[i] - before for i, before in self._memory_before.items() if i in now}

    def gpus_in_use(self) -> int | None:
        """Returns how many of its GPUs the server has filled; None if the sensors cannot say."""
        taken = self.memory_taken_bytes().values()
        if len(taken) < max(1, len(self._indices)) or max(taken) < 2 * _MEMORY_SLACK_BYTES:
            return None
        return sum(each >= _SHARE_OF_A_GPU_IN_USE * max(taken) for each in taken)

    def occupation(self) -> str | None:
        """Describes the memory that another process held when the launch began, if it was much."""
        for index, before in self._memory_before.items():
            if before > _SHARE_OF_AN_OCCUPIED_GPU * self._memory_bytes > 0:
                return f"another process held {before / _GIB:.1f} GiB of GPU {index}"
        return None

    def memory_still_held(self, ended_at: float) -> str | None:
        """Returns why the memory is not known to be free again, or None once it is."""
        if not self.has_read_since(ended_at):
            return "the GPUs have not been read since"
        slack_bytes = max(_MEMORY_SLACK_BYTES, _SHARE_THAT_MAY_LINGER * self._memory_bytes)
        for index, taken in self.memory_taken_bytes().items():
            if taken > slack_bytes:
                return f"GPU {index} holds {taken / _GIB:.1f} GiB more than before"
        return None

    def _memory_since(self, moment: float) -> dict[int, float]:
        latest = [self._session.readings[i][-1] for i in self._indices if self._session.readings[i]]
        return {
            reading.device: reading.metrics["memory_used_bytes"]
            for reading in latest
            if reading.taken_at > moment and "memory_used_bytes" in reading.metrics
        }
