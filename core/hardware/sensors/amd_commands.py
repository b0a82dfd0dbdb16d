"""Reads AMD GPUs' sensors from the JSON of `amd-smi`, or of the older `rocm-smi`."""

import json
import os
import re
import shutil
import subprocess
from typing import Any

from rocmtune.core.hardware.sensors.sample import (
    MIB,
    GpuProcess,
    SensorSample,
    attempt,
    first_number,
    known,
    mean_number,
    number,
    throttle_counters,
)

_TIMEOUT_S = 20


def _run_for_json(program: str, *arguments: str) -> Any:
    rocm_bin = f"{os.environ.get('ROCM_PATH', '/opt/rocm')}/bin"
    path = shutil.which(program) or shutil.which(program, path=rocm_bin)
    if path is None:
        raise FileNotFoundError(f"{program} is not installed")
    command = [path, *arguments, "--json"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_S).stdout
    # Warnings can come before the JSON, and some releases print it twice.
    start = re.search(r'^\s*(\{\s*"|\[\s*\{)', output, re.MULTILINE)
    if start is None:
        raise ValueError(f"{program} printed no JSON")
    return json.JSONDecoder().raw_decode(output[start.start(1) :])[0]


def _at(entry: Any, *keys: str) -> Any:
    """Returns the value under these keys, or None. A whole section can be the text N/A."""
    for key in keys:
        entry = entry.get(key) if isinstance(entry, dict) else None
    return entry


def _by_gpu(*arguments: str) -> dict[int, Any]:
    printed = _run_for_json("amd-smi", *arguments)
    entries = printed.get("gpu_data", [printed]) if isinstance(printed, dict) else printed
    return {entry["gpu"]: entry for entry in entries}


def _power_cap_w(limit: Any) -> float | None:
    """Returns the power cap in force, or else the highest that can be set.

    Since ROCm 7.2 they are under `ppt0`, the sustained limit. `ppt1` only bounds short peaks.
    """
    sections = (_at(limit, "ppt0"), limit)
    names = ("socket_power_limit", "socket_power", "max_power_limit", "max_power")
    return first_number(*(_at(section, name) for name in names for section in sections))


class AmdSmiCommand:
    """A source of telemetry that runs `amd-smi`."""

    def __init__(self) -> None:
        self._identities = _by_gpu("list")
        self._limits = attempt(_by_gpu, "static", "--limit", otherwise={})

    def read(self) -> list[SensorSample]:
        processes = attempt(_by_gpu, "process", otherwise={})
        # All sections, since asking for one that a release lacks is an error.
        return [self._sample(gpu, e, processes.get(gpu)) for gpu, e in _by_gpu("metric").items()]

    def _sample(self, gpu: int, entry: Any, running: Any) -> SensorSample:
        limit = _at(self._limits.get(gpu), "limit")
        metrics = {
            "utilisation_percent": number(_at(entry, "usage", "gfx_activity")),
            "clock_mhz": mean_number([_at(entry, "clock", f"gfx_{i}", "clk") for i in range(8)]),
            "memory_clock_mhz": number(_at(entry, "clock", "mem_0", "clk")),
            "power_w": number(_at(entry, "power", "socket_power")),
            "power_cap_w": _power_cap_w(limit),
            "temperature_c": number(_at(entry, "temperature", "hotspot")),
            "memory_used_bytes": number(_at(entry, "mem_usage", "used_vram"), MIB),
            "memory_total_bytes": number(_at(entry, "mem_usage", "total_vram"), MIB),
        }
        causes = ("ppt", "prochot", "socket_thermal", "vr_thermal", "hbm_thermal")
        counters = ["accumulation_counter", *(f"{cause}_accumulated" for cause in causes)]
        listed = _at(running, "process_list")
        infos = [_at(item, "process_info") for item in listed] if isinstance(listed, list) else []
        return SensorSample(
            known(metrics),
            _at(self._identities.get(gpu), "bdf"),
            _at(self._identities.get(gpu), "hip_uuid"),
            [
                GpuProcess(
                    info["pid"], str(info.get("name")), bool(number(info.get("cu_occupancy")))
                )
                for info in infos
                if isinstance(_at(info, "pid"), int)
            ],
            throttle_counters(*(_at(entry, "throttle", name) for name in counters)),
        )


class RocmSmiCommand:
    """A source of telemetry that runs `rocm-smi`. It reports no processes and no throttling."""

    def read(self) -> list[SensorSample]:
        shown = ("use", "power", "maxpower", "temp", "clocks", "bus", "uniqueid")
        printed = _run_for_json("rocm-smi", *(f"--show{s}" for s in shown), "--showmeminfo", "vram")
        return [_rocm_smi_sample(card) for name, card in printed.items() if name.startswith("card")]


def _rocm_smi_sample(card: dict[str, str]) -> SensorSample:
    metrics = {
        "utilisation_percent": number(card.get("GPU use (%)")),
        "clock_mhz": number(card.get("sclk clock speed:")),
        "memory_clock_mhz": number(card.get("mclk clock speed:")),
        "power_w": first_number(
            card.get("Current Socket Graphics Package Power (W)"),
            card.get("Average Graphics Package Power (W)"),
        ),
        "power_cap_w": number(card.get("Max Graphics Package Power (W)")),
        "temperature_c": number(card.get("Temperature (Sensor junction) (C)")),
        "memory_used_bytes": number(card.get("VRAM Total Used Memory (B)")),
        "memory_total_bytes": number(card.get("VRAM Total Memory (B)")),
    }
    return SensorSample(known(metrics), card.get("PCI Bus"), card.get("Unique ID"))
