"""Tells a machine on which nothing can run from a run of candidates that are simply invalid.

Both show as one failure after another with the same cause. Some messages name the machine
outright. For the rest there is a control: the baseline, which has run before, is run again. If it
now fails in the same way, the candidates were not at fault.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

from rocmtune.core.io.display import counted, first_line
from rocmtune.core.measure.contracts import OCCUPIED_GPU
from rocmtune.core.session.records import Device, Trial
from rocmtune.core.workers.jobs import Failure

STREAK_LENGTH = 3

_MACHINE_FAULTS = {
    OCCUPIED_GPU: "other processes hold the GPU's memory",
    "No space left on device": "a disk is full",
    "Disk quota exceeded": "a disk quota is used up",
    "GPUs are available": "the GPU is no longer available",
    "busy or unavailable": "the GPU is no longer available",
}
_LIKELY_CAUSES = {
    "memory": "another process has probably taken the memory",
    "timeout": "the device may have hung, or a build may be waiting for a leftover lock file",
}
_SIZE = r"([\d.]+) (bytes|KiB|MiB|GiB)"
_UNIT_BYTES = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_TORCH_OUT_OF_MEMORY = re.compile(
    rf"Tried to allocate {_SIZE}.*?total capacity of {_SIZE} of which {_SIZE} is free"
    rf".*?{_SIZE} is allocated by PyTorch.*?{_SIZE} is reserved"
)


def machine_fault_in(text: str) -> str | None:
    """Returns what is wrong with the machine, if a failure's message puts the fault there."""
    if match := _TORCH_OUT_OF_MEMORY.search(text):
        numbers, units = match.groups()[::2], match.groups()[1::2]
        sizes = (float(n) * _UNIT_BYTES[unit] for n, unit in zip(numbers, units, strict=True))
        wanted, total, free, allocated, reserved = sizes
        foreign = total - free - allocated - reserved
        is_occupied = foreign > total / 4 and wanted <= free + foreign
        return _MACHINE_FAULTS[OCCUPIED_GPU] if is_occupied else None
    return next((fault for sign, fault in _MACHINE_FAULTS.items() if sign in text), None)


def _cause_of(failure: Failure) -> tuple[str, str]:
    """Returns a key that is equal for failures which differ only in sizes or addresses."""
    headline = re.sub(r"0x[0-9a-f]+|[\d.,]+", "", first_line(failure.text))
    return failure.kind, "" if failure.kind == "memory" else headline


@dataclass(frozen=True)
class Breakdown:
    """A breakdown is a fault of the machine, with the trials that failed because of it."""

    diagnosis: str
    trials: list[Trial]


class FailureStreaks:
    """A streak holds a device's failures since its last success. Compilers are the device None."""

    def __init__(self) -> None:
        self._streaks: dict[Device | None, list[tuple[Trial, Failure]]] = defaultdict(list)
        self._in_doubt: set[Device] = set()
        self._is_working: dict[Device, bool] = {}
        self._starts_with_controls = False

    def start_with_controls(self) -> None:
        """Makes each device pass a control first, as is needed after a breakdown.

        That tells a device that is still broken from one that a trial breaks anew.
        """
        self._starts_with_controls = True

    def end_streak(self, device: Device, *, is_working: bool = True) -> None:
        self._streaks.pop(device, None)
        self._in_doubt.discard(device)
        self._is_working[device] = is_working

    def ask_for_a_control(self, device: Device, trial: Trial, failure: Failure) -> None:
        """Notes a failure that is not held against its trial until the device passes a control."""
        self._streaks[device].append((trial, failure))
        self._in_doubt.add(device)

    def note_failure(
        self, device: Device | None, trial: Trial, failure: Failure
    ) -> Breakdown | None:
        """Returns a breakdown once the failures so far prove one."""
        streak = self._streaks[device]
        streak.append((trial, failure))
        if fault := machine_fault_in(failure.text):
            alike = [each for each, earlier in streak if machine_fault_in(earlier.text) == fault]
            if len(alike) >= STREAK_LENGTH or trial.results:
                return _breakdown(device, alike, fault, failure)
        alike = self._alike(device, failure)
        # Among the finalists and in a confirmation, the baseline is its own control.
        if len(alike) > 1 and any(each.is_baseline and each.results for each in alike):
            return _breakdown(device, alike, _verdict_of_the_control(failure), failure)
        return None

    def needs_a_control(self, device: Device) -> bool:
        streak = self._streaks[device]
        is_long = bool(streak) and len(self._alike(device, streak[-1][1])) >= STREAK_LENGTH
        is_untried = self._starts_with_controls and device not in self._is_working
        return is_long or is_untried or device in self._in_doubt

    def note_failed_control(self, device: Device, failure: Failure) -> Breakdown | None:
        """Returns a breakdown if the control failed in the same way as the streak."""
        alike = self._alike(device, failure)
        was_working = self._is_working.get(device, False)
        self.end_streak(device, is_working=False)
        if not alike:
            return None
        if fault := machine_fault_in(failure.text):
            return _breakdown(device, alike, fault, failure)
        # Were it to run again, as the others do, the session could never get past it.
        first = alike[0]
        culprit = first if was_working and first.retries and not first.results else None
        return _breakdown(device, alike, _verdict_of_the_control(failure), failure, culprit)

    def _alike(self, device: Device | None, failure: Failure) -> list[Trial]:
        cause = _cause_of(failure)
        return [trial for trial, each in self._streaks[device] if _cause_of(each) == cause]


def _verdict_of_the_control(failure: Failure) -> str:
    likely = _LIKELY_CAUSES.get(failure.kind, "something on this machine has changed")
    return f"the baseline, which ran before, now fails in the same way, so {likely}"


def _breakdown(
    device: Device | None,
    trials: list[Trial],
    cause: str,
    failure: Failure,
    culprit: Trial | None = None,
) -> Breakdown:
    where = f" on GPU {device.index}" if device and device.uuid else ""
    exception = f", but not trial {culprit.id}, with which this has begun twice" if culprit else ""
    return Breakdown(
        f"tuning stopped after {counted(len(trials), 'failed trial')}{where}: {cause}. When that "
        f"is mended, the same command carries on and runs those trials again{exception}. "
        f"The last failure was: {failure.text}",
        [trial for trial in trials if trial is not culprit],
    )
