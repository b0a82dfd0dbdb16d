"""Shares a session's time among its targets, and accounts for where that time went."""

import time
from collections.abc import Mapping, Sequence

from rocmtune.core.measure.results import Stopwatch
from rocmtune.core.session.records import Target
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.kernels import repeats

TIME_EVENT_PREFIX = "time: "
_LEAST_SHOWN_S = 0.05


class TimeBudget:
    """A time budget gives each target a share, and keeps back what its finalists will need."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._fastest_sample_s: dict[int, float] = {}
        self._pool_s = self._left_s = self._recoverable_us = 0.0
        self._sharers = 0

    @property
    def is_spent(self) -> bool:
        limit_s = self._session.settings.time_s
        return limit_s is not None and self._session.run.elapsed_s >= limit_s

    def note_sample_cost(self, target: Target, wall_s: float) -> None:
        self._fastest_sample_s[target.id] = min(
            wall_s, self._fastest_sample_s.get(target.id, wall_s)
        )

    def sample_cost_s(self, target: Target) -> float:
        return self._fastest_sample_s.get(target.id, float("inf"))

    def share_among(self, unfinished: Sequence[Target], device_count: int) -> None:
        """Shares the time that is left, half equally and half by recoverable time."""
        limit_s = self._session.settings.time_s
        if limit_s is not None:
            unfinished = [t for t in unfinished if not repeats.can_wait(self._session, t)]
            left_s = (limit_s - self._session.run.elapsed_s) * device_count
            self._pool_s = left_s + sum(target.spent_s for target in unfinished)
            self._sharers = len(unfinished)
            self._left_s = limit_s - self._session.run.elapsed_s
            self._recoverable_us = sum(target.recoverable_us or 0 for target in unfinished)

    def _share_s(self, target: Target) -> float:
        equal = 1 / self._sharers
        earned = (
            (target.recoverable_us or 0) / self._recoverable_us if self._recoverable_us else equal
        )
        return self._pool_s * (equal + earned) / 2

    def must_stop_searching(self, target: Target) -> bool:
        """Returns whether the rest of a target's share is needed to reach a verdict."""
        if self._session.settings.time_s is None:
            return False
        measured = sum(bool(trial.results) for trial in self._session.trials_of(target))
        settings = self._session.settings
        samples = min(measured, settings.finalists + 1) * settings.lifetime_samples
        samples += 2 * settings.confirm_samples
        reserve_s = samples * self._fastest_sample_s.get(target.id, 0.0)
        # It takes a baseline and a rival to reach a verdict.
        return self.is_spent or (measured >= 2 and not self._has_time_for(target, reserve_s))

    def is_hurried(self, target: Target) -> bool:
        """Returns whether a target has time left for only the shortest sound confirmation."""
        samples = 2 * self._session.settings.confirm_samples
        needed_s = samples * self._fastest_sample_s.get(target.id, 0.0)
        return self.is_spent or not self._has_time_for(target, needed_s)

    def _has_time_for(self, target: Target, needed_s: float) -> bool:
        """Returns whether that much time is left on one device, which is all that finalists use."""
        if self._session.settings.time_s is None or not self._sharers:
            return True
        return needed_s < min(self._share_s(target) - target.spent_s, self._left_s)


class TimeAccount:
    """A time account adds up where an engine's time went, on its devices and beside them."""

    def __init__(self) -> None:
        self.in_jobs = Stopwatch()
        self.beside = Stopwatch()
        self._device_s = self._compiler_wait_s = 0.0
        self._devices = self._waiting_for_the_compiler = 0
        self._noted_at = self._started_at = time.monotonic()

    def note(self, devices: int, waiting_for_the_compiler: int) -> None:
        """Notes how many devices there are from now on, and how many have nothing compiled."""
        now = time.monotonic()
        self._device_s += self._devices * (now - self._noted_at)
        self._compiler_wait_s += self._waiting_for_the_compiler * (now - self._noted_at)
        self._devices, self._waiting_for_the_compiler = devices, waiting_for_the_compiler
        self._noted_at = now

    def share_beside(self, phase: str) -> float:
        """Returns the share of the engine's own time that has gone into this work."""
        return self.beside.seconds.get(phase, 0.0) / (time.monotonic() - self._started_at)

    def text(self, start_up_s: float) -> str | None:
        if not self.in_jobs.seconds:
            return None
        on_devices = {**self.in_jobs.seconds, "waiting for the compiler": self._compiler_wait_s}
        on_devices["waiting otherwise"] = self._device_s - sum(on_devices.values())
        beside = f"; meanwhile {text}" if (text := _listed(self.beside.seconds)) else ""
        starting = f"{TIME_EVENT_PREFIX}{start_up_s:.1f} s starting"
        return f"{starting}; on devices {_listed(on_devices)}{beside}"


def _listed(seconds: Mapping[str, float]) -> str:
    ranked = sorted(seconds.items(), key=lambda item: -item[1])
    return ", ".join(f"{s:.1f} s {name}" for name, s in ranked if s >= _LEAST_SHOWN_S)
