"""What a session's telemetry says of a server's GPUs during a load."""

import pytest
from support.servers import server_session
from support.simulated_server import NODE

from rocmtune.core.session.records import Reading
from rocmtune.core.tuning.server.gpu_sensors import GpuSensors


def sensors_after(tmp_path, percents):
    """Returns sensors that have read these utilisations, at 0.5 s, 1.5 s and so on."""
    writer = server_session(tmp_path / "s", {"server": {"command": "vllm serve m"}}, NODE)
    sensors = GpuSensors(writer.session, NODE.devices[:1])
    for second, percent in enumerate(percents):
        metrics = {"utilisation_percent": percent}
        writer.save(Reading(device=0, name="", source="", metrics=metrics, taken_at=second + 0.5))
        sensors.collect()
    return sensors


def test_the_pause_before_a_load_is_not_counted_as_its_idle_time(tmp_path):
    # An H200 gave these during a load of Llama-3.1-8B, and their plain mean is 80%.
    sensors = sensors_after(tmp_path, [0, 97, 100, 57, 97, 100, 90, 98])
    assert sensors.busy_share([(0, 8)]) == pytest.approx(0.913, abs=0.001)


def test_passes_that_are_each_too_short_to_tell_are_read_together(tmp_path):
    sensors = sensors_after(tmp_path, [0, 60, 40, 0, 50, 70])
    assert sensors.busy_share([(0, 3)]) is None
    assert sensors.busy_share([(0, 3), (3, 6)]) == pytest.approx(0.55)
