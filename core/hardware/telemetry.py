"""Turns sensors' samples into readings, which name each GPU and what would spoil its timings."""

import contextlib
import functools
import importlib
import re
from collections.abc import Collection, Sequence

import psutil

from rocmtune.core.hardware.sensors.sample import SensorSample, SensorSource
from rocmtune.core.session.records import Device, Environment, Metrics, Reading

SOURCES = {
    "cpu": ["psutil"],
    "cuda": ["nvml"],
    "rocm": ["amdsmi", "amd-smi", "rocm-smi", "sysfs"],
}
_CLASSES = {
    "psutil": "cpu.CpuSource",
    "nvml": "nvml.NvmlSource",
    "amdsmi": "amdsmi_library.AmdsmiSource",
    "amd-smi": "amd_commands.AmdSmiCommand",
    "rocm-smi": "amd_commands.RocmSmiCommand",
    "sysfs": "sysfs.SysfsSource",
}
FIRST_UNSEEN_DEVICE = 100
BUSY_FROM_PERCENT = 20
_HOT_FROM_PERCENT = 5


@functools.cache
def open_source(name: str) -> SensorSource:
    module, class_name = _CLASSES[name].split(".")
    sensors = importlib.import_module(f"rocmtune.core.hardware.sensors.{module}")
    source: SensorSource = getattr(sensors, class_name)()
    return source


def locate(device: Device, samples: Sequence[SensorSample]) -> int | None:
    """Returns the position of the device's sample, found by its UUID and PCI address.

    Its number would not do, since each library has its own order and ignores *_VISIBLE_DEVICES.
    """
    uuids = _uuid_spellings(device.uuid)
    by_uuid = [i for i, sample in enumerate(samples) if uuids & _uuid_spellings(sample.uuid)]
    slot = _pci_slot(device.pci_address)
    by_slot = [i for i, s in enumerate(samples) if slot and _pci_slot(s.pci_address) == slot]
    # Partitions share a slot, and on some releases a UUID too. The first has the card's sensors.
    in_both = [index for index in by_uuid if index in by_slot]
    return next(iter(in_both or by_slot or by_uuid), None)


def _pci_slot(address: str | None) -> tuple[int, ...] | None:
    match = re.match(r"([0-9a-f]+):([0-9a-f]+):([0-9a-f]+)", (address or "").lower())
    return tuple(int(part, 16) for part in match.groups()) if match else None


def _uuid_spellings(uuid: str | None) -> set[str]:
    digits = re.sub(r"^(gpu-|0x)|-", "", (uuid or "").lower())
    spellings = {digits}
    # HIP's UUID is the text of the card's hexadecimal id, which torch prints in hexadecimal again.
    with contextlib.suppress(ValueError):
        spellings.add(bytes.fromhex(digits).decode("ascii").lower())
    return {text.lstrip("0") for text in spellings if re.fullmatch(r"0*[1-9a-f][0-9a-f]*", text)}


class SensorInterpreter:
    """Makes readings from successive samples, and notices foreign load and throttling."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._counters: dict[int, Metrics] = {}

    def readings(
        self,
        source: str,
        samples: Sequence[SensorSample],
        own_pids: Collection[int],
        idle: Collection[Device],
    ) -> list[Reading]:
        """Returns a reading for each GPU of the node, or one for the CPU.

        `idle` lists the session's devices that have had no work since before the previous samples.
        """
        environment = self._environment
        if environment.kind == "cpu":
            return [Reading(device=0, name="CPU", source=source, metrics=samples[0].metrics)]
        places = {d: locate(d, samples) for d in (*environment.devices, *environment.other_devices)}
        throttling = [self._throttling(i, sample.counters) for i, sample in enumerate(samples)]
        readings = []
        for position, sample in enumerate(samples):
            # A card's first partition has the sensors of them all, so it also shows their work.
            slot = _pci_slot(sample.pci_address)
            card = [i for i, s in enumerate(samples) if slot and _pci_slot(s.pci_address) == slot]
            card = card or [position]
            is_left_alone = all(d in idle for d in environment.devices if places[d] in card)
            metrics = sample.metrics | throttling[card[0]] | throttling[position]
            seen_as = [device for device, place in places.items() if place == position]
            ours = [device for device in seen_as if device in environment.devices]
            others, is_loaded = _other_processes(sample, own_pids, workers=len(ours))
            is_busy = metrics.get("utilisation_percent", 0) >= BUSY_FROM_PERCENT
            disturbance = None
            if is_loaded or (is_busy and is_left_alone):
                disturbance = "foreign load"
            elif metrics.get("heat_throttle_percent", 0) >= _HOT_FROM_PERCENT:
                # Reaching the power cap is how a busy GPU normally runs; heat is not.
                disturbance = "thermal throttling"
            names = {device.index: f"GPU {device.index}" for device in seen_as}
            unseen = {FIRST_UNSEEN_DEVICE + position: f"@{slot[1]:02x}" if slot else "GPU ?"}
            readings += [
                Reading(
                    device=index,
                    name=name,
                    source=source,
                    metrics=metrics,
                    other_processes=others,
                    disturbance=disturbance if ours else None,
                )
                for index, name in (names or unseen).items()
            ]
        return readings

    def _throttling(self, position: int, counters: Metrics) -> Metrics:
        before, self._counters[position] = self._counters.get(position, {}), counters
        grown = {name: counters[name] - before[name] for name in counters.keys() & before.keys()}
        ticks = grown.pop("ticks", 0)
        if ticks <= 0:
            return {}
        return {
            f"{c}_throttle_percent": min(100, 100 * n / ticks) for c, n in grown.items() if n >= 0
        }


def _is_ours(pid: int, own_pids: Collection[int]) -> bool:
    """Counts the children of our processes too, since a collective's ranks are a worker's."""
    try:
        return pid in own_pids or psutil.Process(pid).ppid() in own_pids
    except (psutil.Error, ValueError):
        return False


def _other_processes(
    sample: SensorSample, own_pids: Collection[int], workers: int
) -> tuple[list[str], bool]:
    """Returns the names of the processes that are not ours, and whether one of them is at work."""
    others = [process for process in sample.processes if not _is_ours(process.pid, own_pids)]
    # In a container the driver reports the host's process ids, so ours can only be counted.
    unrecognised = workers if len(others) == len(sample.processes) else 0
    is_loaded = sum(process.is_active for process in others) > unrecognised
    if unrecognised:
        return ["a process"] * max(0, len(others) - unrecognised), is_loaded
    return [f"{p.name.rpartition('/')[2]} (pid {p.pid})".strip() for p in others], is_loaded
