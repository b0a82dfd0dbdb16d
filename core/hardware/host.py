"""Reads this machine's processor, memory and PCI devices from Linux, and masks its GPUs."""

import os
import platform
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from rocmtune.core.hardware.architectures import KIB, MIB
from rocmtune.core.session.records import Environment

SYSFS = Path("/sys")
_ASSUMED_CACHE_BYTES = 32 * MIB
_AMD_VENDOR_ID = "0x1002"
# MI100 (0x738x), MI200 (0x740x), MI300 (0x74ax, 0x74bx) and MI350 (0x75ax, 0x75bx).
_INSTINCT_DEVICE_ID = re.compile(r"0x(738|740|7[45][ab]).")
_GPU_CLASSES = ("0x03", "0x12")


def cpu_name() -> str:
    match = re.search(r"^model name\s*:\s*(.+)$", read_line(Path("/proc/cpuinfo")), re.MULTILINE)
    return match[1].strip() if match else platform.processor() or platform.machine()


def environment() -> Environment:
    return Environment(
        kind="cpu",
        name=cpu_name(),
        arch=platform.machine(),
        compute_units=usable_cpu_count(),
        memory_bytes=psutil.virtual_memory().total,
        cache_bytes=cpu_cache_bytes(),
    )


def usable_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cpu_count() -> int:
    """Counts the usable cores, within a container's quota, which affinity does not show."""
    quota = read_line(SYSFS / "fs/cgroup/cpu.max").split()
    count = len(usable_cpus())
    if len(quota) == 2 and quota[0].isdigit():
        return max(1, min(count, int(quota[0]) // int(quota[1])))
    return count


def cpu_cache_bytes() -> int:
    """Returns the total size of the usable cores' last-level caches."""
    sizes_by_level: dict[str, dict[str, int]] = {}
    for cpu in usable_cpus():
        for cache in (SYSFS / f"devices/system/cpu/cpu{cpu}/cache").glob("index*"):
            size_kib = read_line(cache / "size").removesuffix("K")
            if size_kib.isdigit():
                sizes = sizes_by_level.setdefault(read_line(cache / "level"), {})
                sizes[read_line(cache / "shared_cpu_list")] = int(size_kib) * KIB
    if not sizes_by_level:
        return _ASSUMED_CACHE_BYTES
    return sum(sizes_by_level[max(sizes_by_level)].values())


def free_memory_bytes() -> int:
    """Returns the memory that can still be allocated, within a container's limit.

    Linux grants allocations that it cannot back and kills for them later, so callers ask first.
    """
    free = psutil.virtual_memory().available
    cgroup = SYSFS / "fs/cgroup"
    for limit_file, usage_file, usage_key in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        limit = read_line(cgroup / limit_file)
        used = re.search(rf"^{usage_key} (\d+)$", read_line(cgroup / usage_file), re.MULTILINE)
        if limit.isdigit() and used:
            free = min(free, int(limit) - int(used[1]))
    return int(free)


def process_age_s() -> float:
    """Returns this process's age by the boot's clock, as Linux rounds the boot's own time."""
    started_s = psutil.Process().create_time() - psutil.boot_time()
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)) - started_s


def gpu_count() -> int:
    """Guesses the number of GPUs without calling a driver. torch has the last word."""
    amd = len(amd_gpu_folders()) if Path("/dev/kfd").exists() else 0
    return amd or len(list(Path("/dev").glob("nvidia[0-9]*")))


def amd_gpu_folders() -> list[Path]:
    """Returns the sysfs folders of the AMD GPUs, whether or not any library can use them."""
    return [
        device
        for device in sorted(SYSFS.glob("bus/pci/devices/*"))
        if read_line(device / "vendor") == _AMD_VENDOR_ID
        and read_line(device / "class").startswith(_GPU_CLASSES)
    ]


def partition_of(pci_address: str | None) -> str | None:
    folder = SYSFS / f"bus/pci/devices/{pci_address}.0"
    modes = [read_line(folder / f"current_{kind}_partition") for kind in ("compute", "memory")]
    return "/".join(filter(None, modes)) or None


def pci_device_id_of(pci_address: str | None) -> str:
    return read_line(SYSFS / f"bus/pci/devices/{pci_address}.0/device")


def is_instinct(folder: Path) -> bool:
    return _INSTINCT_DEVICE_ID.fullmatch(read_line(folder / "device")) is not None


def read_line(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


VISIBILITY_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def visible_devices(
    indices: Sequence[int], kind: str, within: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """Returns the variables that show another program only these GPUs.

    `indices` are torch's numbers, which count within any mask that `within` already sets.
    """
    mask = within.get("HIP_VISIBLE_DEVICES" if kind == "rocm" else "") or within.get(
        "CUDA_VISIBLE_DEVICES"
    )
    listed = ",".join(mask.split(",")[i].strip() if mask else str(i) for i in indices)
    # vLLM on ROCm refuses to start if the two differ.
    return dict.fromkeys(VISIBILITY_VARIABLES[0 if kind == "rocm" else 1 : 2], listed)
