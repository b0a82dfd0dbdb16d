"""How busy does one engine keep many workers?

    python -m benchmarks.workers LANDSCAPE.csv.gz [--nodes 8] [--targets 256] [--trials 32] [--ray]

The scheduler, the search and the store are real, with 8 workers on each node. Workers and compilers
only wait for as long as the landscape's recorded costs say. With --ray, the nodes are those of a
real cluster on loopback, whose processes then share this machine's cores with the engine.
"""

import argparse
import contextlib
import os
import select
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from rocmtune.core.engine.__main__ import THREAD_TURN_S
from rocmtune.core.hardware import host
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.gemm.shape import GemmShape
from rocmtune.core.search.surrogate import preload_libraries
from rocmtune.core.session import store
from rocmtune.core.session.records import Device, Run
from rocmtune.core.session.settings import Settings
from rocmtune.core.tuning.interference import InterferenceMonitor
from rocmtune.core.tuning.kernels.scheduler import KernelScheduler
from rocmtune.core.workers.executor import Executor, start_worker
from rocmtune.core.workers.hardware_jobs import InspectHostJob
from rocmtune.core.workers.process import JobProcess, Node

from . import loopback_cluster
from .recorded_costs import LANDSCAPE_VARIABLE, RecordedProvider, Sleeper

WORKERS_ON_A_NODE, CORES_ON_A_NODE = 8, 41


class SleepingNode(Node):
    """A node whose workers are all `Sleeper`s."""

    cores = CORES_ON_A_NODE

    def __init__(self, name: str) -> None:
        self.name = name

    def start(self, preload: Sequence[str], timeout_s: float, *, niceness: int = 0) -> JobProcess:
        return Sleeper(preload, timeout_s)


def ray_nodes(count: int, cleanup: contextlib.ExitStack) -> Iterable[Node]:
    cluster = cleanup.enter_context(loopback_cluster.started())
    for _ in range(count):
        cluster.add_node(num_cpus=CORES_ON_A_NODE, num_gpus=WORKERS_ON_A_NODE)
    # Only now, as Ray reads the cluster's variables when it is imported.
    from rocmtune.core.workers.ray import connection

    connection.connect(cluster.address)
    return connection.take_nodes(on_cpus=False, start_worker=Sleeper)


def started_workers(nodes: Iterable[Node], settings: Settings) -> dict[Node, JobProcess]:
    workers: dict[Node, JobProcess] = {node: start_worker(settings, node) for node in nodes}
    for worker in workers.values():
        worker.submit(InspectHostJob(), settings.start_timeout_s)
        while worker.poll() is None:
            time.sleep(0.1)
    return workers


def tune(folder: Path, workers: dict[Node, JobProcess], settings: Settings, targets: int) -> None:
    places = [(node.name, index) for node in workers for index in range(WORKERS_ON_A_NODE)]
    devices = tuple(Device(i, None, None, *place) for i, place in enumerate(places))
    environment = replace(host.environment(), kind="rocm", devices=devices)
    run = Run(inputs=[], settings=settings, created_by="benchmark", environment=environment)
    store.create(folder, [run, *(GemmShape(1 + m, 64, 64).target("") for m in range(targets))])
    writer, executor = store.Writer(folder), Executor(devices, workers)
    scheduler = KernelScheduler(
        writer, environment, executor, InterferenceMonitor(writer, devices, is_watched=False)
    )
    started_at, progress = time.monotonic(), []
    while scheduler.has_work:
        wait_ms = 0 if scheduler.tick() else 100
        busy_s = scheduler.account.in_jobs.seconds["timing"]
        progress.append((time.monotonic() - started_at, busy_s))
        waiting = select.poll()
        for descriptor in {worker.fileno() for worker in scheduler.children}:
            waiting.register(descriptor, select.POLLIN)
        waiting.poll(wait_ms)
    wall_s, busy_s = progress[-1]
    first, last = (next(p for p in progress if p[1] >= share * busy_s) for share in (0.1, 0.9))
    steady = (last[1] - first[1]) / (last[0] - first[0]) / len(devices)
    trials = len(writer.session.trials)
    print(
        f"{len(devices)} workers, {trials} trials of {busy_s / trials * 1000:.0f} ms in "
        f"{wall_s:.0f} s ({trials / wall_s:.0f} a second): {busy_s / wall_s / len(devices):.1%} "
        f"busy, and {steady:.1%} without the first and last tenth of the work"
    )
    print(scheduler.account_text(0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("landscape", type=Path)
    for name, default in (("nodes", 8), ("targets", 256), ("trials", 32)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--ray", action="store_true")
    arguments = parser.parse_args()
    os.environ[LANDSCAPE_VARIABLE] = str(arguments.landscape.absolute())
    sys.setswitchinterval(THREAD_TURN_S)
    preload_libraries()
    family = registry.family("gemm")
    family.baseline, family.providers = RecordedProvider("first"), [RecordedProvider("recorded")]
    settings = Settings(trials=arguments.trials, warm_start=False)
    with contextlib.ExitStack() as cleanup, tempfile.TemporaryDirectory() as folder:
        nodes: Iterable[Node] = [SleepingNode(str(index)) for index in range(arguments.nodes)]
        if arguments.ray:
            nodes = ray_nodes(arguments.nodes, cleanup)
        tune(Path(folder), started_workers(nodes, settings), settings, arguments.targets)


if __name__ == "__main__":
    main()
