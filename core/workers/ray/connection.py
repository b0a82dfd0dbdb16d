"""Connects to a Ray cluster, and puts an agent on each node that has something free."""

import logging
import os
import socket
from collections.abc import Callable

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rocmtune.core.errors import InputError
from rocmtune.core.io.display import first_line
from rocmtune.core.workers.compile_pool import MOST_PROCESSES_ON_A_NODE
from rocmtune.core.workers.process import JobProcess, WorkerProcess
from rocmtune.core.workers.ray.agent import Agent
from rocmtune.core.workers.ray.remote import RemoteNode

_CONNECT_TIMEOUT_S = 10


def connect(address: str) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        if address != "auto":
            # Ray itself would go on trying for many minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        cause = getattr(error, "strerror", None) or first_line(str(error))
        raise InputError(f"--ray {address}: cannot join a Ray cluster there: {cause}") from None


def take_nodes(
    *, on_cpus: bool, start_child: Callable[..., JobProcess] = WorkerProcess
) -> dict[RemoteNode, int]:
    """With the number of workers that each can have. A CPU has one, as timings share its cores."""
    free, taken = available_resources_per_node(), {}
    for node in sorted(ray.nodes(), key=lambda each: each["NodeManagerHostname"]):
        has = free.get(node["NodeID"], {}) if node["Alive"] else {}
        cores, gpus = int(has.get("CPU", 0)), 0 if on_cpus else int(has.get("GPU", 0))
        if cores if on_cpus else gpus:
            cores = cores if on_cpus else min(cores, MOST_PROCESSES_ON_A_NODE + gpus + 1)
            agent = (
                ray.remote(Agent)
                .options(
                    num_cpus=cores,
                    num_gpus=gpus,
                    max_concurrency=2,
                    scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
                )
                .remote(start_child)
            )
            name = f"{node['NodeManagerHostname']}/{node['NodeID'][:6]}"
            taken[RemoteNode(name, cores, agent)] = gpus or 1
    if not taken:
        advice = "" if on_cpus else "; --device cpu tunes CPU candidates on its nodes"
        raise InputError(f"the Ray cluster has no free {'CPU' if on_cpus else 'GPU'}{advice}")
    return taken
