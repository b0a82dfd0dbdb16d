"""Records the telemetry, and acts on it: disturbed timings, and the roof at the sustained clock."""

from collections import deque

from rocmtune.core.engine.disturbances import Disturbances
from rocmtune.core.engine.monitor import Monitor
from rocmtune.core.hardware import probe_cache, roofline, telemetry
from rocmtune.core.measure.child import Child
from rocmtune.core.session.records import Environment, Metrics
from rocmtune.core.session.store import Writer

_READINGS_FOR_A_CLOCK = 10
_READINGS_KEPT = 600


class Watcher:
    def __init__(self, writer: Writer, environment: Environment) -> None:
        self._writer = writer
        self._environment = environment
        self._monitor = Monitor(environment)
        self._interpreter = telemetry.Interpreter(environment)
        self._probe = probe_cache.find(environment)
        self._recent: deque[Metrics] = deque(maxlen=_READINGS_KEPT)
        # A CPU is never ours alone: the engine and the console run on it too.
        is_gpu = environment.kind != "cpu"
        self.disturbances = Disturbances(writer, environment.devices, is_watched=is_gpu)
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
    def children(self) -> list[Child]:
        return self._monitor.children

    def poll(self, worker_pids: set[int]) -> bool:
        """True if measurements were flagged, so that there may be new work."""
        sweep = self._monitor.poll()
        if isinstance(sweep, str):
            self.disturbances.stop_watching()
            self._writer.log(sweep, "warning")
        if sweep is None or isinstance(sweep, str):
            return False
        idle = self.disturbances.idle_devices(sweep.asked_at)
        readings = self._interpreter.readings(sweep.source, sweep.samples, worker_pids, idle)
        ours = {device.index for device in self._environment.devices}
        self._recent.extend(r.metrics for r in readings if r.device in ours and not r.disturbance)
        with self._writer.transaction():
            self._writer.save(*readings)
            self._set_roof()
            return self.disturbances.take_in(readings, sweep.asked_at)

    def close(self) -> None:
        self._monitor.close()

    def _set_roof(self) -> None:
        run = self._writer.session.run
        has_history = len(self._recent) >= _READINGS_FOR_A_CLOCK
        clock_mhz = roofline.sustained_clock_mhz(self._recent) if has_history else None
        roof = roofline.roof_of(self._environment, self._probe, clock_mhz)
        if roof != run.roof:
            run.roof = roof
            self._writer.save(run)
