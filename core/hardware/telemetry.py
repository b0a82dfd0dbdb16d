"""Samples the devices' sensors in the background. A missing sensor never stops tuning."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, Protocol

import psutil

from rocmtune.core.session.records import Device, Environment, Metrics, Reading

INTERVAL_S = 1.0


class Sensors(Protocol):
    source: str

    def read(self) -> Metrics: ...


def _available(readers: dict[str, Callable[[], Any]]) -> Metrics:
    metrics = {}
    for name, read in readers.items():
        # Each vendor library fails in its own way, and one sensor must not hide the others.
        with contextlib.suppress(Exception):
            metrics[name] = float(read())
    return metrics


class CpuSensors:
    source = "psutil"

    def __init__(self) -> None:
        psutil.cpu_percent()  # Usage is reported since the previous call.

    def read(self) -> Metrics:
        memory = psutil.virtual_memory()
        return _available(
            {
                "utilisation_percent": psutil.cpu_percent,
                "clock_mhz": lambda: getattr(psutil.cpu_freq(), "current", None) or None,
                "temperature_c": self._temperature_c,
                "memory_used_bytes": lambda: memory.total - memory.available,
                "memory_total_bytes": lambda: memory.total,
            }
        )

    @staticmethod
    def _temperature_c() -> float:
        chips = psutil.sensors_temperatures()
        return float(
            max(s.current for name in ("k10temp", "coretemp") for s in chips.get(name, []))
        )


class NvmlSensors:
    source = "nvml"

    def __init__(self, device: Device) -> None:
        import pynvml

        pynvml.nvmlInit()
        self._nvml = pynvml
        # By UUID, since NVML's numbering ignores CUDA_VISIBLE_DEVICES.
        self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{device.uuid}")

    def read(self) -> Metrics:
        nvml, handle = self._nvml, self._handle
        return _available(
            {
                "utilisation_percent": lambda: nvml.nvmlDeviceGetUtilizationRates(handle).gpu,
                "clock_mhz": lambda: nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM),
                "memory_clock_mhz": lambda: nvml.nvmlDeviceGetClockInfo(
                    handle, nvml.NVML_CLOCK_MEM
                ),
                "power_w": lambda: nvml.nvmlDeviceGetPowerUsage(handle) / 1000,
                "power_cap_w": lambda: nvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000,
                "temperature_c": lambda: nvml.nvmlDeviceGetTemperature(
                    handle, nvml.NVML_TEMPERATURE_GPU
                ),
                "memory_used_bytes": lambda: nvml.nvmlDeviceGetMemoryInfo(handle).used,
                "memory_total_bytes": lambda: nvml.nvmlDeviceGetMemoryInfo(handle).total,
            }
        )


def open_sensors(environment: Environment, device: Device) -> Sensors:
    if environment.kind == "cpu":
        return CpuSensors()
    if environment.kind == "cuda":
        return NvmlSensors(device)
    raise LookupError("AMD sensors are not read yet")


class Monitor:
    """A thread of its own, because a driver call can block for longer than a trial takes."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._news: queue.SimpleQueue[Reading | str] = queue.SimpleQueue()
        self._closed = threading.Event()
        threading.Thread(target=self._sample, name="telemetry", daemon=True).start()

    def drain(self) -> list[Reading | str]:
        """The readings, and the warnings, since the last call."""
        return [self._news.get() for _ in range(self._news.qsize())]

    def close(self) -> None:
        self._closed.set()

    def _sample(self) -> None:
        sensors = {}
        for device in self._environment.devices:
            try:
                sensors[device.index] = open_sensors(self._environment, device)
            except Exception as error:
                self._news.put(f"no telemetry for GPU {device.index}: {error}")
        while not self._closed.wait(INTERVAL_S):
            for index, sensor in sensors.items():
                self._news.put(Reading(device=index, source=sensor.source, metrics=sensor.read()))
