"""These jobs ask about the hardware. They run in a worker, since a driver may crash or hang."""

from dataclasses import dataclass

from rocmtune.core.hardware import host, telemetry
from rocmtune.core.hardware.sensors.sample import SensorSample
from rocmtune.core.session.records import Environment
from rocmtune.core.workers.jobs import Heartbeat


@dataclass(frozen=True)
class InspectJob:
    """This job finds the devices that `--device` selects, and returns them with any warnings."""

    device_option: str

    def run(self, heartbeat: Heartbeat) -> tuple[Environment, list[str]]:
        from rocmtune.core.hardware import identity

        return identity.inspect(self.device_option)


@dataclass(frozen=True)
class InspectHostJob:
    """This job describes the host without importing torch, for a server that runs on the CPU."""

    def run(self, heartbeat: Heartbeat) -> tuple[Environment, list[str]]:
        return host.environment(), []


@dataclass(frozen=True)
class SensorJob:
    """This job reads every GPU's sensors once, from one telemetry source."""

    source: str

    def run(self, heartbeat: Heartbeat) -> list[SensorSample]:
        return telemetry.open_source(self.source).read()
