"""Reads the host's own sensors, for sessions that tune CPU candidates."""

import psutil

from rocmtune.core.hardware.sensors.sample import SensorSample, attempt, known


class CpuSource:
    """A source of telemetry that gives one sample for the whole host."""

    def __init__(self) -> None:
        psutil.cpu_percent(interval=0.1)  # Later calls report the usage since the previous one.

    def read(self) -> list[SensorSample]:
        memory = psutil.virtual_memory()
        chips = attempt(lambda: psutil.sensors_temperatures(), otherwise={})
        cores = [
            sensor.current for chip in ("k10temp", "coretemp") for sensor in chips.get(chip, [])
        ]
        metrics = {
            "utilisation_percent": psutil.cpu_percent(),
            "clock_mhz": getattr(attempt(psutil.cpu_freq), "current", None) or None,
            "temperature_c": max(cores, default=None),
            "memory_used_bytes": memory.total - memory.available,
            "memory_total_bytes": memory.total,
        }
        return [SensorSample(known(metrics))]
