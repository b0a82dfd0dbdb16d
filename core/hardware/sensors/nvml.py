"""Reads NVIDIA GPUs' sensors through NVML."""

import time
from typing import Any

import pynvml

from rocmtune.core.hardware.sensors.sample import GpuProcess, SensorSample, attempt, known, number

_POWER_CAP = 0x4
# Hardware slowdown, software and hardware thermal slowdown, and the power brake.
_UNUSUAL = 0x8 | 0x20 | 0x40 | 0x80
_ACTIVE_FROM_PERCENT = 5


class NvmlSource:
    """A source of telemetry that calls NVML."""

    def __init__(self) -> None:
        pynvml.nvmlInit()
        self._handles = [
            pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())
        ]
        self._read_at_us = int(time.time() * 1e6)

    def read(self) -> list[SensorSample]:
        since_us, self._read_at_us = self._read_at_us, int(time.time() * 1e6)
        return [_sample(handle, since_us) for handle in self._handles]


def _sample(handle: Any, since_us: int) -> SensorSample:
    def get(name: str, *arguments: Any) -> Any:
        return attempt(lambda: getattr(pynvml, f"nvmlDeviceGet{name}")(handle, *arguments))

    memory, reasons = get("MemoryInfo"), get("CurrentClocksThrottleReasons")
    metrics = {
        "utilisation_percent": getattr(get("UtilizationRates"), "gpu", None),
        "clock_mhz": get("ClockInfo", pynvml.NVML_CLOCK_SM),
        "memory_clock_mhz": get("ClockInfo", pynvml.NVML_CLOCK_MEM),
        "power_w": number(get("PowerUsage"), 1e-3),
        "power_cap_w": number(get("EnforcedPowerLimit"), 1e-3),
        "temperature_c": get("Temperature", pynvml.NVML_TEMPERATURE_GPU),
        "memory_used_bytes": getattr(memory, "used", None),
        "memory_total_bytes": getattr(memory, "total", None),
    }
    if reasons is not None:
        metrics["power_throttle_percent"] = 100 * bool(reasons & _POWER_CAP)
        metrics["heat_throttle_percent"] = 100 * bool(reasons & _UNUSUAL)
    usage = get("ProcessUtilization", since_us) or []
    active = {sample.pid for sample in usage if sample.smUtil >= _ACTIVE_FROM_PERCENT}
    processes = [
        GpuProcess(
            p.pid, attempt(pynvml.nvmlSystemGetProcessName, p.pid, otherwise=""), p.pid in active
        )
        for p in get("ComputeRunningProcesses") or []
    ]
    return SensorSample(
        known(metrics), getattr(get("PciInfo"), "busId", None), get("UUID"), processes
    )
