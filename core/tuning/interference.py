"""Flags the measurements that foreign load or throttling may have spoilt, so that they are retaken.

Sensors are read far more slowly than trials run. So every result is stored at once, and is flagged
afterwards if a reading that covers its time turns out bad.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from rocmtune.core.session.records import Device, Measurement, Reading
from rocmtune.core.session.store import Writer
from rocmtune.core.session.summary import verdict_text
from rocmtune.core.workers.executor import Devices

# Utilisation is an average over up to a second, so our own last job lingers in it.
_SETTLING_S = 1.5
_FOREIGN_LOAD = "foreign load"
_LONGEST_WAIT_FOR_A_READING_S = 5.0


@dataclass(frozen=True)
class _UncheckedJob:
    devices: Devices
    measurements: Sequence[Measurement]
    ended_at: float
    may_look_foreign: bool


class InterferenceMonitor:
    """A monitor knows when each device was in use, and matches sensor readings with that."""

    def __init__(self, writer: Writer, devices: Devices, *, is_watched: bool) -> None:
        self._watched = set(devices if is_watched else ())
        self._writer = writer
        self._devices = devices
        self._used_until = dict.fromkeys(devices, -math.inf)
        self._disturbed_since: dict[Device, float] = {}
        self._met_by_running_job: dict[Device, str] = {}
        self._disturbed_at_start: set[Device] = set()
        self._unchecked: list[_UncheckedJob] = []
        self._first_reading_due_at: float | None = time.monotonic() + _LONGEST_WAIT_FOR_A_READING_S

    @property
    def awaits_a_reading(self) -> bool:
        """Returns whether the latest results may yet be flagged."""
        overdue = time.monotonic() - _LONGEST_WAIT_FOR_A_READING_S
        return any(taken.ended_at > overdue for taken in self._unchecked)

    def stop_watching(self, devices: Devices | None = None) -> None:
        """Gives up on devices without sensors, where no disturbance could be seen to pass."""
        for device in devices or self._devices:
            self._watched.discard(device)
            self._disturbed_since.pop(device, None)
        self._unchecked = [taken for taken in self._unchecked if taken.devices[0] in self._watched]

    def note_start(self, devices: Devices) -> None:
        self._used_until |= dict.fromkeys(devices, math.inf)
        for device in devices:
            if device in self._disturbed_since:
                self._disturbed_at_start.add(device)
            else:
                self._disturbed_at_start.discard(device)
                self._met_by_running_job.pop(device, None)

    def note_end(
        self,
        devices: Devices,
        measurements: Sequence[Measurement],
        *,
        may_look_foreign: bool = False,
    ) -> None:
        """Notes that a job has ended, and flags its measurements if it met a disturbance.

        `may_look_foreign` is for a job that starts programs, whose load cannot be told from a
        stranger's. Foreign load then counts only if it was there before the job.
        """
        now = time.monotonic()
        may_look_foreign &= self._disturbed_at_start.isdisjoint(devices)
        self._used_until |= dict.fromkeys(devices, now)
        met = [self._met_by_running_job[d] for d in devices if d in self._met_by_running_job]
        if causes := [cause for cause in met if cause != _FOREIGN_LOAD or not may_look_foreign]:
            self._flag(measurements, causes[0])
        elif devices[0] in self._watched and measurements:
            self._unchecked.append(_UncheckedJob(devices, measurements, now, may_look_foreign))

    def idle_devices(self, at: float) -> list[Device]:
        return [device for device, until in self._used_until.items() if until + _SETTLING_S < at]

    def is_quiet(self, device: Device) -> bool:
        """Returns whether a device is undisturbed, or has been waited for as long as is allowed."""
        now = time.monotonic()
        if device in self._watched and now < (self._first_reading_due_at or 0):
            return False
        since = self._disturbed_since.get(device, -math.inf)
        return now - since >= self._writer.session.settings.quiet_wait_s

    def take_in(
        self, readings: Sequence[Reading], read_from: float, devices: Devices | None = None
    ) -> bool:
        """Takes the readings of one node's devices, and returns whether they flagged a result."""
        devices = devices or self._devices
        self._first_reading_due_at = None
        causes = {reading.device: reading.disturbance for reading in readings}
        has_flagged = False
        for device in devices:
            cause = causes.get(device.index)
            self._announce(device, cause)
            if cause:
                self._met_by_running_job[device] = cause
                for taken in self._unchecked:
                    is_excused = cause == _FOREIGN_LOAD and taken.may_look_foreign
                    if device in taken.devices and not is_excused:
                        has_flagged |= self._flag(taken.measurements, cause)
        self._unchecked = [
            taken
            for taken in self._unchecked
            if taken.ended_at > read_from or taken.devices[0] not in devices
        ]
        return has_flagged

    def _announce(self, device: Device, cause: str | None) -> None:
        if cause and device not in self._disturbed_since:
            self._disturbed_since[device] = time.monotonic()
            wait_s = self._writer.session.settings.quiet_wait_s
            self._writer.log(
                f"{cause} on GPU {device.index}: waiting up to {wait_s:g} s for it to pass; "
                "timings that it touches are flagged and taken again",
                "warning",
            )
        elif not cause and device in self._disturbed_since:
            del self._disturbed_since[device]
            self._writer.log(f"GPU {device.index} is quiet again")

    def _flag(self, measurements: Sequence[Measurement], cause: str) -> bool:
        session = self._writer.session
        fresh = [measurement for measurement in measurements if not measurement.disturbance]
        for measurement in fresh:
            measurement.disturbance = cause
            trial = session.trials[measurement.trial_id]
            trial.mark_disturbed(measurement.stage)
            self._writer.save(measurement, trial)
            if measurement.stage == "confirm" and (verdict := session.verdicts.get(trial.id)):
                verdict.mark_disturbed(cause)
                self._writer.save(verdict)
                name = session.targets[trial.target_id].name
                self._writer.log(f"{name}: trial {trial.id}: {verdict_text(verdict)}", "warning")
        return bool(fresh)
