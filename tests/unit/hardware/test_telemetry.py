"""Sensor samples become readings of the right GPU. None of these values is a measurement."""

import importlib
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.made_up_node import NODE, OURS

from rocmtune.core.hardware import host, parts, telemetry
from rocmtune.core.hardware.sensors.sample import GpuProcess, SensorSample
from rocmtune.core.hardware.sensors.sysfs import SysfsSource
from rocmtune.core.session.records import Device


def test_sysfs_picks_the_junction_by_its_label(tmp_path, monkeypatch):
    files = {
        "vendor": "0x1002",
        "class": "0x120000",
        "gpu_busy_percent": "40",
        "pp_dpm_sclk": "S: 95Mhz\n0: 500Mhz\n1: 1259Mhz *\n",
        "current_compute_partition": "CPX",
        "current_memory_partition": "NPS4",
        "hwmon/hwmon9/power1_input": "749000000",
        "hwmon/hwmon9/temp2_label": "junction",
        "hwmon/hwmon9/temp2_input": "66000",
        "hwmon/hwmon9/temp3_label": "mem",
        "hwmon/hwmon9/temp3_input": "50000",
    }
    for name, text in files.items():
        path = tmp_path / "bus/pci/devices/0000:c5:00.0" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.setattr(host, "SYSFS", tmp_path)
    (sample,) = SysfsSource().read()
    assert sample.metrics == {
        "utilisation_percent": 40,
        "clock_mhz": 1259,
        "power_w": 749,
        "temperature_c": 66,
    }
    assert host.partition_of(OURS.pci_address) == "CPX/NPS4"


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([("0000:05:00.0", None), ("0000:85:00.0", None), ("00000000:C5:00.0", None)], 2),
        ([(None, "GPU-ffff"), (None, "0x1ab2c3d4e5f6a7b8")], 1),
        ([("0000:c5:00.0", "GPU-ffff"), ("0000:c5:00.1", "GPU-1ab2c3d4e5f6a7b8")], 1),
        ([("0000:c5:00.0", "N/A"), ("0000:c5:00.1", "N/A")], 0),
        ([("0000:05:00.0", "N/A"), (None, None)], None),
    ],
)
def test_devices_are_matched_by_address_or_uuid_never_by_number(samples, expected):
    assert telemetry.locate(OURS, [SensorSample({}, *identity) for identity in samples]) == expected


def test_every_gpu_of_the_node_is_recorded():
    samples = [SensorSample({"power_w": bus}, f"0000:{bus:02x}:00.0") for bus in (0xC5, 0x85, 0x05)]
    readings = telemetry.SensorInterpreter(NODE).readings("test", samples, set(), [])
    assert [(r.name, r.metrics["power_w"]) for r in readings] == [
        ("GPU 1", 0xC5),
        ("@85", 0x85),
        ("GPU 0", 5),
    ]


@pytest.mark.parametrize(
    ("processes", "busy", "we_are_idle", "others", "disturbance"),
    [
        ([(1, True)], 99, False, 0, None),
        ([(1, True), (2, False)], 99, False, 1, None),  # a server that only holds memory
        ([(1, False), (2, True)], 99, False, 1, "foreign load"),
        ([(901, True)], 99, False, 0, None),  # ours, under the host's number
        ([(901, True), (902, True)], 99, False, 1, "foreign load"),
        ([], 99, True, 0, "foreign load"),
        ([], 3, True, 0, None),
    ],
)
def test_foreign_load(processes, busy, we_are_idle, others, disturbance):
    listed = [GpuProcess(pid, is_active=is_active) for pid, is_active in processes]
    sample = SensorSample({"utilisation_percent": busy}, "0000:c5:00.0", None, listed)
    (reading,) = telemetry.SensorInterpreter(NODE).readings(
        "test", [sample], {1}, [OURS] * we_are_idle
    )
    assert (len(reading.other_processes), reading.disturbance) == (others, disturbance)


def test_the_power_cap_is_normal_and_heat_is_not():
    interpreter, found = telemetry.SensorInterpreter(NODE), []
    for ticks, power, heat in ((1000, 500, 90), (1100, 580, 90), (1200, 580, 120)):
        sample = SensorSample(
            {}, "0000:c5:00.0", counters={"ticks": ticks, "power": power, "heat": heat}
        )
        (reading,) = interpreter.readings("test", [sample], set(), [])
        found.append((reading.metrics.get("power_throttle_percent"), reading.disturbance))
    assert found == [(None, None), (80, None), (0, "thermal throttling")]


def test_work_on_one_of_our_partitions_is_no_foreign_load_on_the_first():
    first, second = (Device(i, f"GPU-{i + 1:016x}", "0000:c5:00") for i in range(2))
    interpreter = telemetry.SensorInterpreter(
        replace(NODE, devices=(first, second), other_devices=())
    )

    def disturbances(idle, ticks, heat=0):
        counters = {"ticks": ticks, "heat": heat}
        samples = [
            SensorSample(
                {"utilisation_percent": 99}, "0000:c5:00.0", first.uuid, counters=counters
            ),
            SensorSample({}, "0000:c5:00.1", second.uuid),
        ]
        return [each.disturbance for each in interpreter.readings("test", samples, set(), idle)]

    assert disturbances([first], 100) == [None, None]
    assert disturbances([first, second], 200) == ["foreign load", None]
    assert disturbances([], 300, heat=50) == ["thermal throttling"] * 2


@pytest.mark.parametrize(
    ("reported", "device_id", "part"),
    [
        ("", "0x75a0", "MI350X"),
        ("AMD Radeon Graphics", "0x75a3", "MI355X"),
        ("", "0x75b3", "MI355X"),
        ("", "0x75ff", None),
        ("AMD Instinct MI350X", "0x75ff", "MI350X"),
    ],
)
def test_an_unnamed_gfx950_is_told_by_its_pci_id(tmp_path, monkeypatch, reported, device_id, part):
    (folder := tmp_path / "bus/pci/devices/0000:c5:00.0").mkdir(parents=True)
    (folder / "device").write_text(f"{device_id}\n")
    properties = SimpleNamespace(
        name=reported,
        gcnArchName="gfx950:sramecc+:xnack-",
        multi_processor_count=256,
        total_memory=288 << 30,
        pci_domain_id=0,
        pci_bus_id=0xC5,
        pci_device_id=0,
    )
    monkeypatch.setattr(host, "SYSFS", tmp_path)
    monkeypatch.setattr("torch.version.hip", "7.2")
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda number: properties)
    found = importlib.import_module("rocmtune.core.hardware.identity")._gpu(0)
    assert getattr(parts.identify(found.name, 256, found.memory_bytes), "name", None) == part
    assert replace(found, name=reported).differences(found) == []
