"""Device discovery, with stand-ins for the hardware that a test machine lacks."""

from types import SimpleNamespace

import pytest
import torch

from rocmtune.core.errors import InputError
from rocmtune.core.hardware import architectures, host, identity


@pytest.fixture
def without_a_usable_gpu(tmp_path, monkeypatch):
    def plug_in(device_id, pci_class):
        device = tmp_path / "bus/pci/devices/0000:05:00.0"
        device.mkdir(parents=True)
        for name, value in {"vendor": "0x1002", "device": device_id, "class": pci_class}.items():
            (device / name).write_text(f"{value}\n")

    monkeypatch.setattr(host, "SYSFS", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "hip", None)
    return plug_in


@pytest.fixture
def rocm(monkeypatch):
    def install(*compute_units):
        def properties(number):
            return SimpleNamespace(
                name="AMD Instinct MI300X",
                gcnArchName="gfx942:sramecc+:xnack-",
                multi_processor_count=compute_units[number],
                total_memory=206_141_652_992,
                L2_cache_size=4 << 20,
                uuid=f"uuid-{number}",
                pci_domain_id=0,
                pci_bus_id=0x15 + 0x10 * number,
                pci_device_id=0,
            )

        monkeypatch.setattr(torch.version, "hip", "7.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(compute_units))
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)

    return install


def test_an_instinct_with_the_wrong_torch_gets_the_fix(without_a_usable_gpu):
    without_a_usable_gpu("0x74a1", "0x120000")
    with pytest.raises(InputError, match=r"not a ROCm build.*whl/rocm.*\n.*--device cpu"):
        identity.inspect("auto")
    assert identity.inspect("cpu")[0].kind == "cpu"


def test_a_rocm_torch_that_cannot_open_the_gpu_gets_other_advice(without_a_usable_gpu, monkeypatch):
    without_a_usable_gpu("0x75a3", "0x120000")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(InputError, match="--device /dev/kfd"):
        identity.inspect("auto")


def test_a_laptops_radeon_gets_the_advice_but_does_not_stop_cpu_tuning(without_a_usable_gpu):
    without_a_usable_gpu("0x15bf", "0x030000")
    environment, (warning,) = identity.inspect("auto")
    assert environment.kind == "cpu"
    assert "not a ROCm build" in warning


def test_an_mi300x_is_described_by_its_last_level_cache_not_its_l2(rocm):
    rocm(304, 304)
    found, _ = identity.inspect("1,0")
    assert (found.arch, found.cache_bytes, found.lds_bytes) == ("gfx942", 256 << 20, 65536)
    assert identity.inspect("1")[0].other_devices == found.devices[1:]
    assert [device.pci_address for device in found.devices] == ["0000:25:00", "0000:15:00"]


@pytest.mark.parametrize(("option", "message"), [("0,1", "differ"), ("2", "sees 2 GPU")])
def test_unlike_or_absent_gpus_are_refused(rocm, option, message):
    rocm(304, 38)
    with pytest.raises(InputError, match=message):
        identity.inspect(option)


@pytest.mark.parametrize(
    ("arch", "units", "xcds"),
    [
        ("gfx942", 304, 8),
        ("gfx942", 228, 6),
        ("gfx942", 80, 4),
        ("gfx942", 38, 1),
        ("gfx950", 256, 8),
        ("gfx90a", 104, 1),
    ],
)
def test_xcds_follow_the_part_and_its_partition(arch, units, xcds):
    assert architectures.xcd_count(arch, units) == xcds
