"""AMD's sources against synthetic stand-ins laid out as their source code has them, and one real
capture. None of these values is a measurement of ours."""

import importlib
import json
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.commands import wait_for
from support.made_up_node import FAKE_AMDSMI
from support.sessions import amd_environment

from rocmtune.core.engine.sensor_monitor import Monitor
from rocmtune.core.hardware import host, parts, telemetry
from rocmtune.core.hardware.sensors.amd_commands import AmdSmiCommand, RocmSmiCommand
from rocmtune.core.hardware.sensors.sample import GpuProcess, SensorSample
from rocmtune.core.hardware.sensors.sysfs import SysfsSource
from rocmtune.core.session.records import Device

OURS = Device(1, "31616232-6333-6434-6535-663661376238", "0000:c5:00")
NODE = replace(amd_environment(), devices=(OURS,), other_devices=(Device(0, None, "0000:05:00"),))


@pytest.fixture
def tool(tmp_path, monkeypatch):
    """Installs a command that prints a warning, then what belongs to its first argument."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def install(name, outputs):
        for argument, output in outputs.items():
            (folder / f"{name}.{argument}").write_text(json.dumps(output))
        (folder / name).write_text('#!/bin/sh\necho "WARNING: [low power]"\ncat "$0.$1"\n')
        (folder / name).chmod(0o755)

    return install


@pytest.fixture
def amdsmi(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    )
    return (tmp_path / "amdsmi.py").write_text


def first_news(environment=NODE):
    monitor = Monitor(environment)
    try:
        return wait_for(monitor.poll)
    finally:
        monitor.close()


def test_amdsmi_comes_first_and_its_gaps_stay_gaps(amdsmi):
    amdsmi(FAKE_AMDSMI)
    sweep = first_news()
    (sample,) = sweep.samples
    assert sweep.source == "amdsmi"
    assert sample.metrics == {
        "utilisation_percent": 97,
        "clock_mhz": 1250,
        "memory_clock_mhz": 900,
        "power_w": 301,
        "power_cap_w": 750,
        "memory_used_bytes": 1 << 30,
        "memory_total_bytes": 2 << 30,
    }
    assert (sample.processes, sample.counters) == (
        [GpuProcess(7, "vllm", True)],
        {"ticks": 50, "power": 7},
    )


@pytest.mark.parametrize("fault", ["raise KeyError('libamd_smi.so')", "import os; os.abort()"])
def test_a_broken_library_gives_way_to_the_next_source(amdsmi, tool, fault):
    amdsmi(fault)
    tool("amd-smi", {})
    tool("rocm-smi", {"--showuse": {"card3": {"PCI Bus": "0000:C5:00.0", "GPU use (%)": "12"}}})
    sweep = first_news()
    assert (sweep.source, sweep.samples[0].metrics) == ("rocm-smi", {"utilisation_percent": 12})


def test_with_no_source_it_says_why_once(amdsmi):
    amdsmi(FAKE_AMDSMI)
    absent = replace(NODE, devices=(Device(0, None, "00ff:ff:00"),))
    assert first_news(absent).startswith(
        "no telemetry (amdsmi: it does not list the GPU; amd-smi: "
    )


@pytest.mark.parametrize("wrap", [lambda entries: entries, lambda entries: {"gpu_data": entries}])
def test_amd_smi_json_of_both_generations(tool, wrap):
    def leaf(value):
        return {"value": value, "unit": "x"}

    busy = {
        "gpu": 0,
        "usage": {"gfx_activity": leaf(88)},
        "clock": {
            "gfx_0": {"clk": leaf(1400)},
            "gfx_1": {"clk": "N/A"},
            "mem_0": {"clk": leaf(1300)},
        },
        "temperature": {"edge": "N/A", "hotspot": leaf(71)},
        "throttle": {"accumulation_counter": 9, "ppt_accumulated": 2, "hbm_thermal_accumulated": 1},
    }
    outputs = {
        "list": [{"gpu": gpu, "bdf": f"0000:c5:00.{gpu}"} for gpu in (0, 1)],
        "static": wrap([{"gpu": 0, "limit": {"socket_power": leaf(750)}}]),
        "metric": wrap([busy, {"gpu": 1, "usage": "N/A", "clock": "N/A"}]),
        "process": [
            {"gpu": 0, "process_list": [{"process_info": "No running processes detected"}]}
        ],
    }
    tool("amd-smi", outputs)
    first, partition = AmdSmiCommand().read()
    assert list(first.metrics.values()) == [88, 1400, 1300, 750, 71]
    assert (first.counters, first.processes, partition.metrics) == (
        {"ticks": 9, "power": 2, "heat": 1},
        [],
        {},
    )


@pytest.mark.parametrize(("in_force", "cap_w"), [({"value": 700}, 700), ("N/A", 750)])
def test_amd_smi_gives_the_sustained_power_cap_of_rocm_7_2(tool, in_force, cap_w):
    limit = {
        "ppt0": {"max_power_limit": {"value": 750}, "socket_power_limit": in_force},
        "ppt1": {"socket_power_limit": {"value": 900}},
    }
    gpus = [{"gpu": 0}]
    static = {"gpu_data": [{"gpu": 0, "limit": limit}]}
    tool("amd-smi", {"list": gpus, "static": static, "metric": gpus, "process": gpus})
    assert [each.metrics for each in AmdSmiCommand().read()] == [{"power_cap_w": cap_w}]


def test_a_real_rocm_smi_capture(tool, shared_data):
    capture = shared_data / "telemetry/rocm-smi_mi100_rocm6.0.2.json"
    tool("rocm-smi", {"--showuse": json.loads(capture.read_text())})
    samples = RocmSmiCommand().read()
    assert (len(samples), telemetry.locate(Device(3, None, "0000:83:00"), samples)) == (4, 0)
    assert list(samples[0].metrics.values()) == [0, 300, 1200, 36, 290, 55, 6750208, 34342961152]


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
    readings = telemetry.Interpreter(NODE).readings("test", samples, set(), [])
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
    (reading,) = telemetry.Interpreter(NODE).readings("test", [sample], {1}, [OURS] * we_are_idle)
    assert (len(reading.other_processes), reading.disturbance) == (others, disturbance)


def test_the_power_cap_is_normal_and_heat_is_not():
    interpreter, found = telemetry.Interpreter(NODE), []
    for ticks, power, heat in ((1000, 500, 90), (1100, 580, 90), (1200, 580, 120)):
        sample = SensorSample(
            {}, "0000:c5:00.0", counters={"ticks": ticks, "power": power, "heat": heat}
        )
        (reading,) = interpreter.readings("test", [sample], set(), [])
        found.append((reading.metrics.get("power_throttle_percent"), reading.disturbance))
    assert found == [(None, None), (80, None), (0, "thermal throttling")]


def test_work_on_one_of_our_partitions_is_no_foreign_load_on_the_first():
    first, second = (Device(i, f"GPU-{i + 1:016x}", "0000:c5:00") for i in range(2))
    interpreter = telemetry.Interpreter(replace(NODE, devices=(first, second), other_devices=()))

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
