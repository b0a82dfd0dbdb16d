"""Records the telemetry, and acts on it: disturbed timings, and the roof at the sustained clock."""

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


class _NodeWatch:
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
    def __init__(
        self, writer: Writer, environment: Environment, nodes: Sequence[Node] = (HERE,)
    ) -> None:
        self._writer = writer
        self._environment = environment
        self._watches = [_NodeWatch(node, environment) for node in nodes]
        self._probe = probe_cache.find(environment)
        self._recent: deque[Metrics] = deque(maxlen=_READINGS_KEPT)
        # A CPU is never ours alone: the engine and the console run on it too.
        is_gpu = environment.kind != "cpu"
        self.disturbances = InterferenceMonitor(writer, environment.devices, is_watched=is_gpu)
        self._set_roof()
        profile, roof = writer.session.profile, writer.session.run.roof
        if profile and roof and profile.roof.part != roof.part:
            writer.log(
                f"the profile is from {profile.roof.part}, and this is {roof.part}: shares and "
                "untunable rows show the profile's figures, and targets are tuned for this machine",
                "warning",
            )
        if self._probe is None and is_gpu and not writer.session.server_target:
            writer.log("this GPU has no measured roof, so tables stand in; see `rocmtune probe`")

    @property
    def children(self) -> list[JobProcess]:
        return [child for watch in self._watches for child in watch.monitor.children]

    def poll(self, worker_pids: set[int]) -> bool:
        """True if measurements were flagged, so that there may be new work."""
        return any([self._poll(watch, worker_pids) for watch in list(self._watches)])  # noqa: C419

    def hurry(self) -> None:
        for watch in self._watches:
            watch.monitor.hurry()

    def close(self) -> None:
        for watch in self._watches:
            watch.monitor.close()

    def _poll(self, watch: _NodeWatch, worker_pids: set[int]) -> bool:
        sweep = "" if watch.node.loss else watch.monitor.poll()
        if isinstance(sweep, str):
            watch.monitor.close()
            self._watches.remove(watch)
            self.disturbances.stop_watching(watch.devices)
            if sweep:
                where = f"node {watch.node.name}: " if watch.node.name else ""
                self._writer.log(where + sweep, "warning")
        if sweep is None or isinstance(sweep, str):
            return False
        readings = watch.readings(
            sweep, worker_pids, self.disturbances.idle_devices(sweep.asked_at)
        )
        ours = {device.index for device in watch.devices}
        self._recent.extend(r.metrics for r in readings if r.device in ours and not r.disturbance)
        with self._writer.transaction():
            self._writer.save(*readings)
            self._set_roof()
            return self.disturbances.take_in(readings, sweep.asked_at, watch.devices)

    def _set_roof(self) -> None:
        run = self._writer.session.run
        has_history = len(self._recent) >= _READINGS_FOR_A_CLOCK
        clock_mhz = roofline.sustained_clock_mhz(self._recent) if has_history else None
        roof = roofline.roof_of(self._environment, self._probe, clock_mhz)
        if roof != run.roof:
            run.roof = roof
            self._writer.save(run)
