"""Which of a cluster's nodes a session uses: those of one kind, in hardware and in software."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from rocmtune.core import __version__
from rocmtune.core.errors import InputError
from rocmtune.core.hardware import stacks
from rocmtune.core.io.display import first_line
from rocmtune.core.kernels import registry
from rocmtune.core.session.records import Device, Environment
from rocmtune.core.workers.hardware_jobs import InspectJob
from rocmtune.core.workers.jobs import Heartbeat
from rocmtune.core.workers.process import Done, Ending


@dataclass(frozen=True)
class Inspected:
    environment: Environment
    warnings: list[str]


@dataclass(frozen=True)
class InspectNodeJob:
    """The stack that counts is the node's, and not that of the engine's machine."""

    device_option: str
    stack: str
    engine_version: str = __version__

    def run(self, heartbeat: Heartbeat) -> Inspected:
        if self.engine_version != __version__:
            raise InputError(f"it has rocmtune {__version__}, and not {self.engine_version}")
        found, warnings = InspectJob(self.device_option).run(heartbeat)
        found, more = stacks.with_stack(replace(found, providers=registry.revisions()), self.stack)
        return Inspected(found, warnings + more)


def choose(endings: Mapping[str, Ending], recorded: Environment | None) -> Inspected:
    """From each node's inspection, by name. `recorded` is what a resumed session was timed on."""
    found: dict[str, Inspected] = {}
    reasons: dict[str, str] = {}
    for name, ending in endings.items():
        if not isinstance(ending, Done):
            reasons[name] = first_line(ending.text)
        elif isinstance(ending.value, Inspected):
            found[name] = ending.value
    if not found:
        name, reason = next(iter(reasons.items()))
        raise InputError(f"no node of the Ray cluster can be used; {name}: {reason}")

    def like(kind: Environment) -> dict[str, Inspected]:
        return {n: each for n, each in found.items() if not kind.differences(each.environment)}

    kinds = [like(each.environment) for each in found.values()]
    most = max(kinds, key=lambda kind: sum(len(e.environment.devices) for e in kind.values()))
    # With no node like the recorded one, the session is then refused with the differences named.
    chosen = (recorded and like(recorded)) or most
    first = next(iter(chosen.values()))
    for name in found.keys() - chosen.keys():
        differences = "; ".join(first.environment.differences(found[name].environment))
        reasons[name] = f"it is of another kind ({differences}), and needs a session of its own"

    on_nodes = [(name, d) for name, each in chosen.items() for d in each.environment.devices]
    devices = tuple(
        Device(index, device.uuid, device.pci_address, name, device.index)
        for index, (name, device) in enumerate(on_nodes)
    )
    left = [f"node {name} is left alone: {reason}" for name, reason in sorted(reasons.items())]
    environment = replace(first.environment, devices=devices, other_devices=())
    return Inspected(environment, first.warnings + left)
