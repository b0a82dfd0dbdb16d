"""Where an engine's time went: on its devices, and beside them."""

import time
from collections.abc import Mapping

from rocmtune.core.measure.results import Stopwatch

EVENT_START = "time: "
_LEAST_SHOWN_S = 0.05


class TimeAccount:
    def __init__(self) -> None:
        self.in_jobs = Stopwatch()
        self.beside = Stopwatch()
        self._device_s = self._compiler_wait_s = 0.0
        self._devices = self._waiting_for_the_compiler = 0
        self._noted_at = self._started_at = time.monotonic()

    def note(self, devices: int, waiting_for_the_compiler: int) -> None:
        """How many devices there are from now on, and how many of those have nothing compiled."""
        now = time.monotonic()
        self._device_s += self._devices * (now - self._noted_at)
        self._compiler_wait_s += self._waiting_for_the_compiler * (now - self._noted_at)
        self._devices, self._waiting_for_the_compiler = devices, waiting_for_the_compiler
        self._noted_at = now

    def share_beside(self, phase: str) -> float:
        return self.beside.seconds.get(phase, 0.0) / (time.monotonic() - self._started_at)

    def text(self, start_up_s: float) -> str | None:
        if not self.in_jobs.seconds:
            return None
        on_devices = {**self.in_jobs.seconds, "waiting for the compiler": self._compiler_wait_s}
        on_devices["waiting otherwise"] = self._device_s - sum(on_devices.values())
        beside = f"; meanwhile {text}" if (text := _listed(self.beside.seconds)) else ""
        return f"{EVENT_START}{start_up_s:.1f} s starting; on devices {_listed(on_devices)}{beside}"


def _listed(seconds: Mapping[str, float]) -> str:
    ranked = sorted(seconds.items(), key=lambda item: -item[1])
    return ", ".join(f"{s:.1f} s {name}" for name, s in ranked if s >= _LEAST_SHOWN_S)
