"""This module joins a Ray cluster, and shows its nodes and their workers to the engine.

Once the nodes are taken, no call waits for the network.
"""

import contextlib
import itertools
import logging
import os
import pickle
import queue
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rocmtune.core.errors import InputError
from rocmtune.core.io.display import first_line
from rocmtune.core.workers.compile_pool import MOST_PROCESSES_ON_A_NODE
from rocmtune.core.workers.jobs import Failure, Job
from rocmtune.core.workers.process import Died, Ending, JobProcess, Node, WorkerProcess
from rocmtune.core.workers.ray.agent import Agent, Interrupt, Order, SealedJob, Start, Submit

# An agent can be held up for 30 s by a worker that is stuck in a GPU driver.
_LONGEST_SILENCE_S = 120.0


class RemoteNode(Node):
    """A remote node talks to one agent from two threads, which send orders and fetch news."""

    def __init__(self, name: str, cores: int, agent: Any) -> None:
        self.name, self._cores, self._agent = name, cores, agent
        self.workers: dict[int, RemoteWorker] = {}
        self.orders: queue.SimpleQueue[tuple[int, Order]] = queue.SimpleQueue()
        self.wake_reader, self._wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._news: deque[Any] = deque()
        self._wakeups: deque[None] = deque()
        self._loss: str | None = None
        self._keys = itertools.count()
        for work in (self._send_orders, self._fetch_news):
            threading.Thread(target=self._until_lost, args=(work,), daemon=True).start()

    @property
    def cores(self) -> int:
        return self._cores

    @property
    def loss(self) -> str | None:
        return self._loss

    def start(
        self, preload: Sequence[str], timeout_s: float, *, niceness: int = 0
    ) -> "RemoteWorker":
        key = next(self._keys)
        self.workers[key] = RemoteWorker(self, key)
        self.orders.put((key, Start(preload, timeout_s, niceness)))
        return self.workers[key]

    def hand_out_news(self) -> None:
        while self._wakeups:
            self._wakeups.pop()
            os.read(self.wake_reader, 1)
        while self._news:
            key, news = self._news.popleft()
            if worker := self.workers.get(key):
                if isinstance(news, int):
                    worker.pid = news
                else:
                    worker.endings.append(news)

    def release(self, why: str = "it was released") -> None:
        self._loss = self._loss or why
        with contextlib.suppress(Exception):
            ray.kill(self._agent)

    def _until_lost(self, work: Callable[[], None]) -> None:
        try:
            while not self._loss:
                work()
        except ray.exceptions.GetTimeoutError:
            self.release(f"it has been silent for {_LONGEST_SILENCE_S:g} s")
        except ray.exceptions.RayActorError as error:
            lines = [line.strip() for line in str(error).splitlines()]
            missing = next((line for line in lines if line.startswith("ModuleNotFound")), None)
            self.release(missing or "it has left the cluster, or Ray ended our process there")
        except Exception as error:
            self.release(first_line(str(getattr(error, "cause", None) or error)))
        self._wake_the_engine()

    def _send_orders(self) -> None:
        """Sends all waiting orders in one call and waits for it, since Ray may reorder calls."""
        orders = [self.orders.get()]
        while not self.orders.empty():
            orders.append(self.orders.get())
        ray.get(self._agent.tell.remote(orders), timeout=_LONGEST_SILENCE_S)

    def _fetch_news(self) -> None:
        if news := ray.get(self._agent.listen.remote(), timeout=_LONGEST_SILENCE_S):
            self._news.extend(news)
            self._wake_the_engine()

    def _wake_the_engine(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_writer, b".")
            self._wakeups.append(None)


class RemoteWorker:
    """A remote worker stands for a `WorkerProcess` that an agent keeps on another node."""

    def __init__(self, node: RemoteNode, key: int) -> None:
        self._node, self._key = node, key
        self.endings: deque[Ending] = deque()
        self.pid = self.jobs_run = 0
        self.is_dead = self.is_working = False

    def fileno(self) -> int:
        return self._node.wake_reader

    def submit(self, job: Job, timeout_s: float) -> None:
        self.jobs_run += 1
        self.is_working = True
        self._node.orders.put((self._key, Submit(SealedJob(pickle.dumps(job)), timeout_s)))

    def cancel(self) -> bool:
        self._node.orders.put((self._key, Interrupt(is_for_good=False)))
        return False

    def poll(self) -> Ending | None:
        loss = self._node.loss
        self._node.hand_out_news()
        if self.endings:
            ending = self.endings.popleft()
        elif loss:
            ending = Died(Failure("crash", loss), with_its_node=True)
        else:
            return None
        self.is_working = False
        if isinstance(ending, Died):
            self.kill()
        return ending

    def kill(self) -> None:
        if not self.is_dead:
            self.is_dead = True
            del self._node.workers[self._key]
            self._node.orders.put((self._key, Interrupt(is_for_good=True)))


_CONNECT_TIMEOUT_S = 10


def connect(address: str) -> None:
    """Joins the cluster at that address, and raises InputError if there is none."""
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
    *, on_cpus: bool, start_worker: Callable[..., JobProcess] = WorkerProcess
) -> dict[RemoteNode, int]:
    """Puts an agent on each node with something free, and returns how many workers each can have.

    A node has only one worker on its CPUs, since timings would share its cores.
    """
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
                .remote(start_worker)
            )
            name = f"{node['NodeManagerHostname']}/{node['NodeID'][:6]}"
            taken[RemoteNode(name, cores, agent)] = gpus or 1
    if not taken:
        advice = "" if on_cpus else "; --device cpu tunes CPU candidates on its nodes"
        raise InputError(f"the Ray cluster has no free {'CPU' if on_cpus else 'GPU'}{advice}")
    return taken
