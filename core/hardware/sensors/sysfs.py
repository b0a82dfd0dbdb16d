"""Reads AMD GPUs' sensors from the driver's files."""

import re
from pathlib import Path

from rocmtune.core.hardware import host
from rocmtune.core.hardware.host import read_line
from rocmtune.core.hardware.sensors.sample import SensorSample, known, number


class SysfsSource:
    """A source of telemetry that needs no library, but reports no processes."""

    def read(self) -> list[SensorSample]:
        return [_sample(folder) for folder in host.amd_gpu_folders()]


def _sample(folder: Path) -> SensorSample:
    def monitor(name: str, scale: float) -> float | None:
        paths = folder.glob(f"hwmon/hwmon*/{name}")
        return next((number(read_line(path), scale) for path in paths), None)

    def clock_mhz(name: str) -> float | None:
        current = re.search(r"(\d+) ?mhz \*", read_line(folder / name), re.IGNORECASE)
        return float(current[1]) if current else None

    # By label: MI300 has no edge sensor, so the numbers differ between parts.
    labels = {read_line(path): path.name for path in folder.glob("hwmon/hwmon*/temp*_label")}
    junction = labels.get("junction", "none").replace("_label", "_input")
    metrics = {
        "utilisation_percent": number(read_line(folder / "gpu_busy_percent")),
        "clock_mhz": clock_mhz("pp_dpm_sclk"),
        "memory_clock_mhz": clock_mhz("pp_dpm_mclk"),
        "power_w": monitor("power1_input", 1e-6) or monitor("power1_average", 1e-6),
        "power_cap_w": monitor("power1_cap", 1e-6),
        "temperature_c": monitor(junction, 1e-3),
        "memory_used_bytes": number(read_line(folder / "mem_info_vram_used")),
        "memory_total_bytes": number(read_line(folder / "mem_info_vram_total")),
    }
    return SensorSample(known(metrics), folder.name, read_line(folder / "unique_id") or None)
