"""The Ray actor on each node. It keeps that node's child processes, and their deadlines.

A candidate never runs in the actor, so a crash or a hang costs one child, as it does without Ray.
The children end with the actor, and the actor with the engine.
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
    """Only the child opens it, so the actor imports nothing that a job needs."""

    pickled: bytes

    def run(self, heartbeat: Heartbeat) -> object:
        return pickle.loads(self.pickled).run(heartbeat)


@dataclass(frozen=True)
class Start:
    preload: Sequence[str]
    timeout_s: float
    niceness: int


@dataclass(frozen=True)
class Submit:
    job: SealedJob
    timeout_s: float


@dataclass(frozen=True)
class Interrupt:
    is_for_good: bool


Order = Start | Submit | Interrupt
News = Ending | int
"""How a job ended, or a new child's process id."""


class Agent:
    """`tell` and `listen` are called at the same time; only `listen` touches the children."""

    def __init__(self, start_child: Callable[..., JobProcess] = WorkerProcess) -> None:
        self._start_child = start_child
        self._children: dict[int, JobProcess] = {}
        self._orders: deque[tuple[int, Order]] = deque()
        self._bell, self._bell_rope = os.pipe()
        self._asked_at = time.monotonic()
        threading.Thread(target=self._leave_once_abandoned, daemon=True).start()

    def _leave_once_abandoned(self) -> None:
        """Ray can leave an actor running after its raylet is killed, and with it the GPUs held."""
        raylet = os.getppid()
        while os.getppid() == raylet and time.monotonic() - self._asked_at < _ABANDONED_AFTER_S:
            time.sleep(_LONGEST_SILENCE_S)
        os._exit(1)

    def tell(self, orders: Sequence[tuple[int, Order]]) -> None:
        self._orders.extend(orders)
        os.write(self._bell_rope, b".")

    def listen(self) -> list[tuple[int, News]]:
        """Also returns with no news now and then, which shows that the node is alive."""
        news: list[tuple[int, News]] = []
        self._asked_at = time.monotonic()
        deadline = self._asked_at + _LONGEST_SILENCE_S
        while not news and time.monotonic() < deadline:
            waiting = select.poll()
            for each in (self._bell, *(child.fileno() for child in self._children.values())):
                waiting.register(each, select.POLLIN)
            if any(descriptor == self._bell for descriptor, _ in waiting.poll(_DEADLINES_EVERY_MS)):
                os.read(self._bell, 1 << 16)
            while self._orders:
                key, order = self._orders.popleft()
                if (item := self._carry_out(key, order)) is not None:
                    news.append((key, item))
            for key, child in list(self._children.items()):
                if ending := child.poll():
                    news.append((key, ending))
                if child.is_dead:
                    del self._children[key]
        return news

    def _carry_out(self, key: int, order: Order) -> News | None:
        if isinstance(order, Start):
            self._children[key] = self._start_child(
                order.preload, order.timeout_s, niceness=order.niceness
            )
            return self._children[key].pid
        if (child := self._children.get(key)) is None:
            return None  # The news of its death is on its way.
        if isinstance(order, Submit):
            child.submit(order.job, order.timeout_s)
        elif order.is_for_good:
            self._children.pop(key).kill()
        elif child.cancel():
            return Done(None)
        return None
