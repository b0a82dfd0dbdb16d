"""The jobs that ask about the hardware, which a driver could crash or hang."""

from dataclasses import dataclass

from rocmtune.core.hardware import host, telemetry
from rocmtune.core.hardware.sensors.sample import SensorSample
from rocmtune.core.session.records import Environment
from rocmtune.core.workers.jobs import Heartbeat


@dataclass(frozen=True)
class InspectJob:
    device_option: str

    def run(self, heartbeat: Heartbeat) -> tuple[Environment, list[str]]:
        from rocmtune.core.hardware import identity

        return identity.inspect(self.device_option)


@dataclass(frozen=True)
class InspectHostJob:
    """For a server on the CPU, where importing torch would only take time."""

    def run(self, heartbeat: Heartbeat) -> tuple[Environment, list[str]]:
        return host.environment(), []


@dataclass(frozen=True)
class SensorJob:
    source: str

    def run(self, heartbeat: Heartbeat) -> list[SensorSample]:
        return telemetry.open_source(self.source).read()
