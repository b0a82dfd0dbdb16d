"""A made-up sysfs tree of MI300X cards, and a way to run a program with it as /sys.

The files are named as the amdgpu driver names them. None of the values is a measurement.
"""

import shutil
import subprocess
from dataclasses import replace

from support.sessions import amd_environment

from rocmtune.core.session.records import Device

VRAM_BYTES = 206_141_652_992
_NAMESPACE = ["unshare", "--map-root-user", "--mount"]
# rocm-smi keeps a lock for each card in /dev/shm, which must not be the machine's own.
_MOUNTING = 'mount --rbind "$0" /sys && mount -t tmpfs none /dev/shm && exec "$@"'
FAKE_AMDSMI = """
from types import SimpleNamespace as Names
AmdSmiClkType, AmdSmiTemperatureType = Names(GFX=0, MEM=4), Names(HOTSPOT=1)
AmdSmiTemperatureMetric = Names(CURRENT=0)
def amdsmi_init(): pass
def amdsmi_get_processor_handles(): return ["c5"]
def amdsmi_get_gpu_device_bdf(handle): return f"0000:{handle}:00.0"
def amdsmi_get_gpu_activity(handle): return {"gfx_activity": 0xFFFFFFFF}
def amdsmi_get_gpu_metrics_info(handle):
    return {"average_gfx_activity": 97, "current_gfxclks": [1200, 1300, "N/A"],
            "current_uclk": "N/A", "accumulation_counter": 50, "ppt_residency_acc": 7}
def amdsmi_get_clock_info(handle, kind): return {"cur_clk": 900}
def amdsmi_get_power_info(handle):
    return {"current_socket_power": "N/A", "average_socket_power": 301}
def amdsmi_get_power_cap_info(handle): return {"power_cap": 750_000_000}
def amdsmi_get_temp_metric(handle, sensor, metric): raise RuntimeError("not supported")
def amdsmi_get_gpu_vram_usage(handle): return {"vram_used": 1024, "vram_total": 2048}
def amdsmi_get_gpu_process_list(handle): return [{"pid": 7, "name": "vllm", "cu_occupancy": 30}]
"""


def add_card(root, number, bus, unique_id, busy_percent, device_id=0x74A1):
    address = f"0000:{bus:02x}:00.0"
    device, render_minor = f"devices/pci0000:00/{address}", 128 + number
    monitor, node = f"{device}/hwmon/hwmon{number}", f"class/kfd/kfd/topology/nodes/{number}"
    properties = {
        "cpu_cores_count": 0,
        "simd_count": 1216,
        "array_count": 32,
        "simd_arrays_per_engine": 1,
        "cu_per_simd_array": 10,
        "gfx_target_version": 90402,
        "vendor_id": 0x1002,
        "device_id": device_id,
        "location_id": bus << 8,
        "domain": 0,
        "drm_render_minor": render_minor,
        "hive_id": 0,
        "unique_id": unique_id,
    }
    files = {
        "module/amdgpu/initstate": "live",
        f"{device}/vendor": "0x1002",
        f"{device}/device": f"{device_id:#06x}",
        f"{device}/power/runtime_status": "active",
        f"{device}/class": "0x120000",
        f"{device}/unique_id": f"{unique_id:016x}",
        f"{device}/gpu_busy_percent": busy_percent,
        f"{device}/mem_info_vram_total": VRAM_BYTES,
        f"{device}/mem_info_vram_used": 1 << 30,
        f"{device}/pp_dpm_sclk": "0: 500Mhz\n1: 1259Mhz *\n2: 2100Mhz",
        f"{device}/pp_dpm_mclk": "0: 900Mhz\n1: 1300Mhz *",
        f"{monitor}/name": "amdgpu",
        f"{monitor}/power1_label": "PPT",
        f"{monitor}/power1_input": 749_000_000,
        f"{monitor}/power1_cap": 750_000_000,
        f"{monitor}/temp2_label": "junction",
        f"{monitor}/temp2_input": 66_000,
        f"{monitor}/temp3_label": "mem",
        f"{monitor}/temp3_input": 50_000,
        f"{device}/drm/card{number}/dev": f"226:{number}",
        f"{device}/drm/renderD{render_minor}/dev": f"226:{render_minor}",
        f"{node}/gpu_id": 1000 + number,
        f"{node}/name": "ip discovery",
        f"{node}/properties": "\n".join(f"{name} {value}" for name, value in properties.items()),
    }
    links = {
        f"bus/pci/devices/{address}": device,
        f"bus/pci/drivers/amdgpu/{address}": device,
        f"class/hwmon/hwmon{number}": monitor,
        f"{monitor}/device": device,
    }
    for name in (f"card{number}", f"renderD{render_minor}"):
        links |= {
            f"class/drm/{name}": f"{device}/drm/{name}",
            f"{device}/drm/{name}/device": device,
        }
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{value}\n")
    (root / node / "io_links").mkdir()
    for name, target in links.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to("../" * name.count("/") + target)


def with_sysfs(root, command):
    """The command, in a mount namespace of its own where `root` is /sys."""
    return [*_NAMESPACE, "sh", "-c", _MOUNTING, str(root), *command]


def can_mount(root):
    if not shutil.which(_NAMESPACE[0]):
        return False
    return subprocess.run(with_sysfs(root, ["true"]), capture_output=True).returncode == 0


OURS = Device(1, "31616232-6333-6434-6535-663661376238", "0000:c5:00")
NODE = replace(amd_environment(), devices=(OURS,), other_devices=(Device(0, None, "0000:05:00"),))
