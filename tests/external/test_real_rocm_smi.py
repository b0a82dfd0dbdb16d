"""Our readers against AMD's real rocm-smi, over a made-up node of two MI300X cards.

scripts/install-rocm-smi installs it. It runs in a mount namespace whose /sys is the made-up tree.
"""

import os
import shlex
import sys
from pathlib import Path

import pytest
from support import made_up_node

from rocmtune.core.hardware import host, telemetry
from rocmtune.core.hardware.sensors.amd_commands import RocmSmiCommand
from rocmtune.core.hardware.sensors.sysfs import SysfsSource
from rocmtune.core.session.records import Device

ROCM_SMI = Path(sys.prefix) / "rocm-smi/bin/rocm-smi"
# The first begins with a zero, which not every tool prints.
UNIQUE_IDS = 0x0AB2C3D4E5F6A700, 0x1AB2C3D4E5F6A7B8


@pytest.fixture
def node(tmp_path, monkeypatch):
    root = tmp_path / "sys"
    # The driver's order of the cards is not that of their addresses.
    made_up_node.add_card(root, 0, 0xC5, UNIQUE_IDS[1], busy_percent=97)
    made_up_node.add_card(root, 1, 0x05, UNIQUE_IDS[0], busy_percent=3)
    if not ROCM_SMI.exists() and not os.environ.get("ROCMTUNE_NEEDS_ROCM_SMI"):
        pytest.skip("needs scripts/install-rocm-smi")
    if not made_up_node.can_mount(root):
        pytest.skip("this machine does not allow a private mount namespace")
    wrapper = tmp_path / "bin/rocm-smi"
    wrapper.parent.mkdir()
    command = made_up_node.with_sysfs(root, [sys.executable, str(ROCM_SMI)])
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")
    monkeypatch.setattr(host, "SYSFS", root)


@pytest.mark.parametrize(("source", "prefix"), [(RocmSmiCommand, "0x1a"), (SysfsSource, "1a")])
def test_each_sensor_is_read_and_each_card_is_found_by_address_and_by_uuid(node, source, prefix):
    samples = source().read()
    assert len(samples) == 2
    busy = samples[telemetry.locate(Device(0, None, "0000:c5:00"), samples)]
    assert busy.metrics == {
        "utilisation_percent": 97,
        "clock_mhz": 1259,
        "memory_clock_mhz": 1300,
        "power_w": 749,
        "power_cap_w": 750,
        "temperature_c": 66,
        "memory_used_bytes": 1 << 30,
        "memory_total_bytes": made_up_node.VRAM_BYTES,
    }
    assert busy.uuid.startswith(prefix)
    for unique_id, percent in zip(UNIQUE_IDS, (3, 97), strict=True):
        # torch prints the text of the id in hexadecimal again.
        device = Device(0, f"{unique_id:016x}".encode().hex())
        assert samples[telemetry.locate(device, samples)].metrics["utilisation_percent"] == percent
