"""Reads AMD GPUs' sensors through the node's own amdsmi package."""

from typing import Any

import amdsmi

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


class AmdsmiSource:
    """A source of telemetry that calls the amdsmi library."""

    def __init__(self) -> None:
        amdsmi.amdsmi_init()
        self._handles = amdsmi.amdsmi_get_processor_handles()

    def read(self) -> list[SensorSample]:
        return [_sample(handle) for handle in self._handles]


def _sample(handle: Any) -> SensorSample:
    def get(name: str, *arguments: Any) -> Any:
        # Looked up inside the attempt, since releases add and remove calls.
        return attempt(lambda: getattr(amdsmi, f"amdsmi_get_{name}")(handle, *arguments))

    def clock_mhz(kind: Any) -> float | None:
        clock = get("clock_info", kind) or {}
        return first_number(clock.get("clk"), clock.get("cur_clk"))

    # This table's counters give the throttling too; `violation_status` would block for 100 ms.
    table, power = get("gpu_metrics_info") or {}, get("power_info") or {}
    vram = get("gpu_vram_usage") or {}
    hotspot = amdsmi.AmdSmiTemperatureType.HOTSPOT, amdsmi.AmdSmiTemperatureMetric.CURRENT
    metrics = {
        "utilisation_percent": first_number(
            (get("gpu_activity") or {}).get("gfx_activity"), table.get("average_gfx_activity")
        ),
        "clock_mhz": mean_number(table.get("current_gfxclks"))
        or clock_mhz(amdsmi.AmdSmiClkType.GFX),
        "memory_clock_mhz": number(table.get("current_uclk"))
        or clock_mhz(amdsmi.AmdSmiClkType.MEM),
        "power_w": number(power.get("current_socket_power"))
        or number(power.get("average_socket_power"))
        or number(table.get("current_socket_power")),
        "power_cap_w": number((get("power_cap_info") or {}).get("power_cap"), 1e-6) or None,
        "temperature_c": first_number(
            table.get("temperature_hotspot"), get("temp_metric", *hotspot)
        ),
        "memory_used_bytes": number(vram.get("vram_used"), MIB),
        "memory_total_bytes": number(vram.get("vram_total"), MIB),
    }
    heat = (f"{cause}_residency_acc" for cause in ("prochot", "socket_thm", "vr_thm", "hbm_thm"))
    return SensorSample(
        known(metrics),
        get("gpu_device_bdf"),
        (get("gpu_enumeration_info") or {}).get("hip_uuid"),
        [
            GpuProcess(process["pid"], process["name"], bool(number(process.get("cu_occupancy"))))
            for process in get("gpu_process_list") or []
            if isinstance(process, dict)  # Before ROCm 6.1.2 these are handles.
        ],
        throttle_counters(*map(table.get, ("accumulation_counter", "ppt_residency_acc", *heat))),
    )
