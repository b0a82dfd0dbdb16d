"""The agent is the Ray actor on each node. It keeps that node's workers and their deadlines.

A candidate never runs in the actor, so a crash or a hang costs one worker, as it does without Ray.
The workers end with the actor, and the actor with the engine.
"""

import os
import pickle
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rocmtune.core.workers.jobs import Heartbeat
from rocmtune.core.workers.process import Done, Ending, JobProcess, WorkerProcess

_LONGEST_SILENCE_S = 1.0
_DEADLINES_EVERY_MS = 100
_ABANDONED_AFTER_S = 300.0


@dataclass(frozen=True)
class SealedJob:
    """This job stays pickled until it is in its worker, so the actor imports none of its code."""

    pickled: bytes

    def run(self, heartbeat: Heartbeat) -> object:
        return pickle.loads(self.pickled).run(heartbeat)


@dataclass(frozen=True)
class Start:
    """This order starts a worker process."""

    preload: Sequence[str]
    timeout_s: float
    niceness: int


@dataclass(frozen=True)
class Submit:
    """This order gives a worker a job."""

    job: SealedJob
    timeout_s: float


@dataclass(frozen=True)
class Interrupt:
    """This order cancels a worker's job, or with `is_for_good`, kills the worker."""

    is_for_good: bool


Order = Start | Submit | Interrupt
News = Ending | int
"""A piece of news is how a job ended, or a new worker's process id."""


class Agent:
    """The agent carries out the engine's orders on one node, and reports what its workers do.

    `tell` and `listen` are called at the same time, so only `listen` touches the workers.
    """

    def __init__(self, start_worker: Callable[..., JobProcess] = WorkerProcess) -> None:
        self._start_worker = start_worker
        self._workers: dict[int, JobProcess] = {}
        self._orders: deque[tuple[int, Order]] = deque()
        self._wake_reader, self._wake_writer = os.pipe()
        self._asked_at = time.monotonic()
        threading.Thread(target=self._leave_once_abandoned, daemon=True).start()

    def _leave_once_abandoned(self) -> None:
        """Exits once the raylet or the engine is gone.

        Ray can leave an actor running after its raylet is killed, and the GPUs would then stay
        held.
        """
        raylet = os.getppid()
        while os.getppid() == raylet and time.monotonic() - self._asked_at < _ABANDONED_AFTER_S:
            time.sleep(_LONGEST_SILENCE_S)
        os._exit(1)

    def tell(self, orders: Sequence[tuple[int, Order]]) -> None:
        self._orders.extend(orders)
        os.write(self._wake_writer, b".")

    def listen(self) -> list[tuple[int, News]]:
        """Returns the news. It also returns with none now and then, which shows that the node
        lives.
        """
        news: list[tuple[int, News]] = []
        self._asked_at = time.monotonic()
        deadline = self._asked_at + _LONGEST_SILENCE_S
        while not news and time.monotonic() < deadline:
            waiting = select.poll()
            for each in (
                self._wake_reader,
                *(worker.fileno() for worker in self._workers.values()),
            ):
                waiting.register(each, select.POLLIN)
            if any(
                descriptor == self._wake_reader
                for descriptor, _ in waiting.poll(_DEADLINES_EVERY_MS)
            ):
                os.read(self._wake_reader, 1 << 16)
            while self._orders:
                key, order = self._orders.popleft()
                if (item := self._carry_out(key, order)) is not None:
                    news.append((key, item))
            for key, worker in list(self._workers.items()):
                if ending := worker.poll():
                    news.append((key, ending))
                if worker.is_dead:
                    del self._workers[key]
        return news

    def _carry_out(self, key: int, order: Order) -> News | None:
        if isinstance(order, Start):
            self._workers[key] = self._start_worker(
                order.preload, order.timeout_s, niceness=order.niceness
            )
            return self._workers[key].pid
        if (worker := self._workers.get(key)) is None:
            return None  # The news of its death is on its way.
        if isinstance(order, Submit):
            worker.submit(order.job, order.timeout_s)
        elif order.is_for_good:
            self._workers.pop(key).kill()
        elif worker.cancel():
            return Done(None)
        return None
