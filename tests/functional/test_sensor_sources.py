"""AMD's sensor library and commands, as stand-ins that are laid out as their source code has them.

None of these values is a measurement.
"""

import os
from dataclasses import replace

import pytest
from support.commands import wait_for
from support.made_up_node import FAKE_AMDSMI, NODE

from rocmtune.core.engine.sensor_monitor import SensorMonitor
from rocmtune.core.hardware import telemetry
from rocmtune.core.hardware.sensors.amd_commands import AmdSmiCommand, RocmSmiCommand
from rocmtune.core.hardware.sensors.sample import GpuProcess
from rocmtune.core.session.records import Device


@pytest.fixture
def amdsmi(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    )
    return (tmp_path / "amdsmi.py").write_text


def first_news(environment=NODE):
    monitor = SensorMonitor(environment)
    try:
        return wait_for(monitor.poll)
    finally:
        monitor.close()


THREE_GPUS_IN_THE_WORKER = """
import sys, types
if "rocmtune.core.measure.runner" in sys.orig_argv:
    import torch
    torch.version.hip = "7.0"
    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 3
    torch.cuda.get_device_properties = lambda n: types.SimpleNamespace(
        name="Made up", gcnArchName="gfx942", multi_processor_count=304, total_memory=1 << 37,
        uuid=f"made-up-{n}", pci_domain_id=0, pci_bus_id=n + 1, pci_device_id=0)
"""
THE_FIRST_IS_BUSY = """
def amdsmi_get_processor_handles(): return ["01", "02", "03"]
def amdsmi_get_gpu_metrics_info(handle): return {"average_gfx_activity": 97 * (handle == "01")}
"""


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


def test_an_engine_begins_on_the_idle_gpus(cli, tmp_path, monkeypatch):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(THREE_GPUS_IN_THE_WORKER)
    (site / "amdsmi.py").write_text(FAKE_AMDSMI + THE_FIRST_IS_BUSY)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    tuning = cli.tune_in_background(cli.shapes(), "--device", "auto", "--stack", "builtin")
    environment = wait_for(lambda: cli.load().run.environment)
    cli("stop", cli.session)
    tuning.communicate()
    assert [device.index for device in environment.devices] == [1, 2]
    assert any("left alone: GPU 0 busy" in event.text for event in cli.load().events)


def test_rocm_smi_gives_each_cards_sensors_without_their_units(tool):
    card = {
        **{"GPU use (%)": "7", "sclk clock speed:": "(500Mhz)", "mclk clock speed:": "(900Mhz)"},
        "Average Graphics Package Power (W)": "41.0",
        "Max Graphics Package Power (W)": "300.0",
        "Temperature (Sensor junction) (C)": "48.0",
        **{"VRAM Total Used Memory (B)": "1024", "VRAM Total Memory (B)": "4096"},
    }
    cards = {
        f"card{i}": card | {"PCI Bus": f"0000:{bus}:00.0"} for i, bus in enumerate(["05", "C5"])
    }
    tool("rocm-smi", {"--showuse": cards | {"system": {"Driver version": "1"}}})
    samples = RocmSmiCommand().read()
    assert (len(samples), telemetry.locate(NODE.devices[0], samples)) == (2, 1)
    assert list(samples[1].metrics.values()) == [7, 500, 900, 41, 300, 48, 1024, 4096]
