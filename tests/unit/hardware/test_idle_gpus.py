"""`--device auto` on a made-up node of several GPUs."""

import contextlib
from dataclasses import replace

import pytest
from support.sessions import amd_environment

from rocmtune.core.engine import device_choice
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
    devices, notes = device_choice.choose_gpus(
        node, samples[::-1], lambda d: kinds[d.index], recorded
    )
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
