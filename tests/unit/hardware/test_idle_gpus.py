"""`--device auto` on a made-up node of several GPUs."""

import contextlib
import os
from dataclasses import replace

import pytest
from support.commands import wait_for
from support.made_up_node import FAKE_AMDSMI
from support.sessions import amd_environment

from rocmtune.core.engine import idle_gpus
from rocmtune.core.hardware.sensors.sample import SensorSample
from rocmtune.core.session.records import Device
from rocmtune.core.workers.executor import GpuLocks

MI300X, MI355X = amd_environment("gfx942"), amd_environment("gfx950")
IDLE = {"utilisation_percent": 0, "memory_used_bytes": 283 << 20}
BUSY = IDLE | {"utilisation_percent": 97}
LOADED = IDLE | {"memory_used_bytes": 150 << 30}


@pytest.fixture
def gpus(tmp_path):
    return [Device(n, f"{tmp_path.name}-{n}", f"0000:{n + 1:02x}:00") for n in range(4)]


def chosen(gpus, states, kinds=(MI300X,) * 4, recorded=None):
    node = replace(kinds[0], devices=(gpus[0],), other_devices=tuple(gpus[1:]))
    samples = [
        SensorSample(state, gpu.pci_address) for gpu, state in zip(gpus, states, strict=False)
    ]
    devices, notes = idle_gpus.choose(node, samples[::-1], lambda d: kinds[d.index], recorded)
    return [device.index for device in devices], "".join(notes)


def test_an_idle_node_is_taken_whole(gpus):
    assert chosen(gpus, [IDLE] * 4) == ([0, 1, 2, 3], "")


def test_gpus_that_others_use_are_left_alone_by_name(gpus):
    with contextlib.closing(GpuLocks()) as other_session:
        other_session.take(gpus[3])
        numbers, note = chosen(gpus, [BUSY, LOADED, IDLE, IDLE])
    assert numbers == [2]
    assert "GPU 0 busy; GPU 1 holding memory; GPU 3 in another session" in note


@pytest.mark.parametrize(("states", "reason"), [([BUSY] * 4, "busy"), ([], "without telemetry")])
def test_with_none_known_to_be_idle_only_the_first_is_used(gpus, states, reason):
    numbers, note = chosen(gpus, states)
    assert numbers == [0] and f"GPU 0,1,2,3 {reason}" in note


def test_the_commonest_kind_is_taken_unless_the_session_began_on_another(gpus):
    kinds = MI355X, MI300X, MI300X, MI300X
    numbers, note = chosen(gpus, [IDLE] * 4, kinds)
    assert numbers == [1, 2, 3] and "GPU 0 of another kind" in note
    assert chosen(gpus, [IDLE] * 4, kinds, recorded=MI355X)[0] == [0]


def test_one_partition_of_each_card_is_taken(gpus):
    partitions = [replace(gpu, pci_address=gpus[gpu.index // 2].pci_address) for gpu in gpus]
    assert chosen(partitions, [IDLE] * 4)[0] == [0, 2]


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
