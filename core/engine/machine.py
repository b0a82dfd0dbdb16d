"""Finds this machine's GPUs and stack and reads their sensors, without ever blocking its caller.

torch and the vendors' libraries are loaded only in workers, and a machine with no GPU needs none.
"""

from dataclasses import dataclass, field, replace

from rocmtune.core.engine.sensor_monitor import SensorMonitor, SensorSweep
from rocmtune.core.hardware import host, stacks
from rocmtune.core.hardware.telemetry import SensorInterpreter
from rocmtune.core.io.display import first_line
from rocmtune.core.session.records import Environment, Reading
from rocmtune.core.session.settings import Settings
from rocmtune.core.workers.hardware_jobs import InspectJob
from rocmtune.core.workers.process import HERE, Done, Ending, JobProcess

_LIBRARIES = ("torch", "triton")
_PLATFORMS = {"hip": "ROCm", "cuda": "CUDA"}


@dataclass(frozen=True)
class Machine:
    """This is what is known of the machine so far."""

    environment: Environment | None = None
    """It is None until the devices have been found, and stays so if they cannot be used."""
    stacks: dict[str, str] = field(default_factory=dict)
    """Maps each installed serving stack, and AITER, to its version."""
    libraries: dict[str, str] = field(default_factory=dict)
    readings: list[Reading] = field(default_factory=list)
    problem: str | None = None


class MachineWatcher:
    """A watcher learns more of the machine at each poll. After `close`, a poll starts it again."""

    def __init__(self) -> None:
        installed = [
            name for name in (*stacks.SERVING_STACKS, "aiter") if stacks.is_installed(name)
        ]
        self.machine = Machine(
            None if host.gpu_count() or host.amd_gpu_folders() else host.environment(),
            {name: stacks.version_of(name) or "" for name in installed},
            {name: version for name in _LIBRARIES if (version := stacks.version_of(name))},
        )
        self._inspector: JobProcess | None = None
        self._sensors: SensorMonitor | None = None

    def poll(self) -> Machine:
        environment = self.machine.environment
        if environment is None and self.machine.problem is None:
            self._inspect()
        elif environment and environment.kind != "cpu":
            self._read_sensors(environment)
        return self.machine

    def close(self) -> None:
        if self._inspector:
            self._inspector.kill()
        if self._sensors:
            self._sensors.close()
        self._inspector = self._sensors = None

    def _inspect(self) -> None:
        if self._inspector is None:
            timeout_s = Settings().start_timeout_s
            self._inspector = HERE.start([], timeout_s)
            self._inspector.submit(InspectJob("auto"), timeout_s)
        if ending := self._inspector.poll():
            # While it lives it holds the GPUs open, and a session would take it for a rival.
            self.close()
            self.machine = _inspected(self.machine, ending)

    def _read_sensors(self, environment: Environment) -> None:
        self._sensors = self._sensors or SensorMonitor(environment)
        sweep = self._sensors.poll()
        if isinstance(sweep, SensorSweep):
            readings = SensorInterpreter(environment).readings(sweep.source, sweep.samples, (), ())
            readings.sort(key=lambda reading: reading.device)
            self.machine = replace(self.machine, readings=readings)
        elif sweep:
            self.machine = replace(self.machine, readings=[], problem=sweep)


def _inspected(machine: Machine, ending: Ending) -> Machine:
    if not isinstance(ending, Done):
        return replace(machine, problem=first_line(ending.text))
    assert isinstance(ending.value, tuple)
    environment, warnings = ending.value
    platform = {
        name: ".".join(map(str, environment.version_of(tool)))
        for tool, name in _PLATFORMS.items()
        if tool in environment.toolchain
    }
    return replace(
        machine,
        environment=environment,
        libraries=machine.libraries | platform,
        problem=next(iter(warnings), None),
    )
