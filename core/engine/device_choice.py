"""Chooses a session's devices: the idle GPUs of this machine, or the nodes of a Ray cluster.

The chosen devices are all of one kind, so that their timings can be compared.
"""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from rocmtune.core import __version__
from rocmtune.core.engine.sensor_monitor import SensorMonitor, SensorSweep
from rocmtune.core.errors import InputError
from rocmtune.core.hardware import stacks, telemetry
from rocmtune.core.hardware.sensors.sample import SensorSample
from rocmtune.core.io.display import first_line
from rocmtune.core.kernels import registry
from rocmtune.core.session.records import Device, Environment
from rocmtune.core.workers.executor import GpuLocks
from rocmtune.core.workers.hardware_jobs import InspectJob
from rocmtune.core.workers.jobs import Heartbeat
from rocmtune.core.workers.process import Done, Ending, JobProcess

_LONGEST_WAIT_S = 15
_POLL_S = 0.05
# Above what a driver reserves. A server with no requests shows no load, but holds its weights.
_HELD_FROM_BYTES = 2 << 30


def read_sensors(
    node: Environment, wait: Callable[[Sequence[JobProcess], float], None]
) -> list[SensorSample]:
    """Returns one sample of each GPU, or none if no source answers in time."""
    deadline = time.monotonic() + _LONGEST_WAIT_S
    with contextlib.closing(SensorMonitor(node)) as monitor:
        while (news := monitor.poll()) is None and time.monotonic() < deadline:
            wait(monitor.children, _POLL_S)
    return news.samples if isinstance(news, SensorSweep) else []


def choose_gpus(
    node: Environment,
    samples: Sequence[SensorSample],
    describe: Callable[[Device], Environment],
    recorded: Environment | None,
) -> tuple[list[Device], list[str]]:
    """Returns the GPUs that `--device auto` takes, and a note on why it leaves the others.

    `recorded` is what a resumed session was timed on.
    """
    kinds: dict[tuple[object, ...], list[Device]] = {}
    reasons: dict[Device, str] = {}
    taken_cards: set[int | None] = set()
    for device in sorted((*node.devices, *node.other_devices), key=lambda each: each.index):
        card = telemetry.locate(device, samples)
        if reason := _reason_to_leave(device, None if card is None else samples[card]):
            reasons[device] = reason
        elif card in taken_cards:
            # Partitions share their card's power and memory, and would disturb each other.
            reasons[device] = "on a card that is taken"
        else:
            taken_cards.add(card)
            kinds.setdefault(_kind(describe(device)), []).append(device)
    most: list[Device] = max(kinds.values(), key=len, default=[])
    chosen = kinds.get(_kind(recorded), []) if recorded else most
    reasons |= {d: "of another kind" for kind in kinds.values() if kind != chosen for d in kind}
    left = "; ".join(
        f"GPU {','.join(str(d.index) for d in reasons if reasons[d] == reason)} {reason}"
        for reason in dict.fromkeys(reasons.values())
    )
    if not chosen:
        return list(node.devices), [f"no GPU is known to be idle ({left}), so GPU 0 is used"]
    return chosen, [f"left alone: {left}; --device overrides this"] if left else []


def _kind(gpu: Environment) -> tuple[object, ...]:
    return gpu.name, gpu.arch, gpu.compute_units, gpu.partition


def _reason_to_leave(device: Device, sample: SensorSample | None) -> str | None:
    metrics = sample.metrics if sample else {}
    if "utilisation_percent" not in metrics or "memory_used_bytes" not in metrics:
        return "without telemetry"
    if metrics["utilisation_percent"] >= telemetry.BUSY_FROM_PERCENT:
        return "busy"
    if metrics["memory_used_bytes"] >= _HELD_FROM_BYTES:
        return "holding memory"
    with contextlib.closing(GpuLocks()) as locks:
        return None if locks.take(device) else "in another session"


@dataclass(frozen=True)
class InspectedNode:
    """This is what an inspection has found on one node, or on the chosen nodes together."""

    environment: Environment
    warnings: list[str]


@dataclass(frozen=True)
class InspectNodeJob:
    """This job inspects a node. Its stack is the one that counts, and not the engine's."""

    device_option: str
    stack: str
    engine_version: str = __version__

    def run(self, heartbeat: Heartbeat) -> InspectedNode:
        if self.engine_version != __version__:
            raise InputError(f"it has rocmtune {__version__}, and not {self.engine_version}")
        found, warnings = InspectJob(self.device_option).run(heartbeat)
        found, more = stacks.with_stack(replace(found, providers=registry.revisions()), self.stack)
        return InspectedNode(found, warnings + more)


def choose_nodes(endings: Mapping[str, Ending], recorded: Environment | None) -> InspectedNode:
    """Returns the devices of the nodes to use, given the inspection of each node by its name.

    `recorded` is what a resumed session was timed on.
    """
    found: dict[str, InspectedNode] = {}
    reasons: dict[str, str] = {}
    for name, ending in endings.items():
        if not isinstance(ending, Done):
            reasons[name] = first_line(ending.text)
        elif isinstance(ending.value, InspectedNode):
            found[name] = ending.value
    if not found:
        name, reason = next(iter(reasons.items()))
        raise InputError(f"no node of the Ray cluster can be used; {name}: {reason}")

    def like(kind: Environment) -> dict[str, InspectedNode]:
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
    return InspectedNode(environment, first.warnings + left)
