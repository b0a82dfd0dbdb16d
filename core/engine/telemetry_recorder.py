"""Records the telemetry, flags the timings that it shows disturbed, and keeps the roof current."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from rocmtune.core.engine.sensor_monitor import SensorMonitor, SensorSweep
from rocmtune.core.hardware import probe_cache, roofline, telemetry
from rocmtune.core.session.records import Device, Environment, Metrics, Reading
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.interference import InterferenceMonitor
from rocmtune.core.workers.process import HERE, JobProcess, Node

_READINGS_FOR_A_CLOCK = 10
_READINGS_KEPT = 600


class _NodeSensors:
    def __init__(self, node: Node, environment: Environment) -> None:
        self.node = node
        self.devices = tuple(d for d in environment.devices if d.node == node.name)
        seen_there = replace(environment, devices=tuple(d.as_its_node_has_it for d in self.devices))
        self.monitor = SensorMonitor(seen_there, node)
        self._interpreter = telemetry.SensorInterpreter(seen_there)

    def readings(
        self, sweep: SensorSweep, worker_pids: set[int], idle: list[Device]
    ) -> list[Reading]:
        idle_there = [device.as_its_node_has_it for device in idle if device in self.devices]
        found = self._interpreter.readings(sweep.source, sweep.samples, worker_pids, idle_there)
        if self.node.name is None:
            return found
        numbers = {device.index_on_node: device.index for device in self.devices}
        return [
            replace(r, device=numbers[r.device], name=f"{r.name[:3]} {numbers[r.device]}")
            for r in found
            if r.device in numbers
        ]


class TelemetryRecorder:
    """A recorder stores the readings of every node, and passes them to the interference monitor."""

    def __init__(
        self, writer: Writer, environment: Environment, nodes: Sequence[Node] = (HERE,)
    ) -> None:
        self._writer = writer
        self._environment = environment
        self._nodes = [_NodeSensors(node, environment) for node in nodes]
        self._probe = probe_cache.find(environment)
        self._recent: deque[Metrics] = deque(maxlen=_READINGS_KEPT)
        # A CPU is never ours alone: the engine and the console run on it too.
        is_gpu = environment.kind != "cpu"
        self.interference = InterferenceMonitor(writer, environment.devices, is_watched=is_gpu)
        self._set_roof()
        profile, roof = writer.session.profile, writer.session.run.roof
        if profile and roof and profile.roof.part != roof.part:
            writer.log(
                f"the profile is from {profile.roof.part}, and this is {roof.part}: shares and "
                "untunable rows show the profile's figures, and targets are tuned for this machine",
                "warning",
            )
        self.lacks_a_measured_roof = is_gpu and self._probe is None

    @property
    def children(self) -> list[JobProcess]:
        return [child for sensors in self._nodes for child in sensors.monitor.children]

    def poll(self, worker_pids: set[int]) -> bool:
        """Stores new readings, and returns whether they flagged a measurement for a retake."""
        return any([self._poll(sensors, worker_pids) for sensors in list(self._nodes)])  # noqa: C419

    def hurry(self) -> None:
        for sensors in self._nodes:
            sensors.monitor.hurry()

    def close(self) -> None:
        for sensors in self._nodes:
            sensors.monitor.close()

    def _poll(self, sensors: _NodeSensors, worker_pids: set[int]) -> bool:
        sweep = "" if sensors.node.loss else sensors.monitor.poll()
        if isinstance(sweep, str):
            sensors.monitor.close()
            self._nodes.remove(sensors)
            self.interference.stop_watching(sensors.devices)
            if sweep:
                where = f"node {sensors.node.name}: " if sensors.node.name else ""
                self._writer.log(where + sweep, "warning")
        if sweep is None or isinstance(sweep, str):
            return False
        readings = sensors.readings(
            sweep, worker_pids, self.interference.idle_devices(sweep.asked_at)
        )
        ours = {device.index for device in sensors.devices}
        self._recent.extend(r.metrics for r in readings if r.device in ours and not r.disturbance)
        with self._writer.transaction():
            self._writer.save(*readings)
            self._set_roof()
            return self.interference.take_in(readings, sweep.asked_at, sensors.devices)

    def _set_roof(self) -> None:
        run = self._writer.session.run
        has_history = len(self._recent) >= _READINGS_FOR_A_CLOCK
        clock_mhz = roofline.sustained_clock_mhz(self._recent) if has_history else None
        roof = roofline.roof_of(self._environment, self._probe, clock_mhz)
        if roof != run.roof:
            run.roof = roof
            self._writer.save(run)
