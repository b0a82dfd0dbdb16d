"""A cluster's node and its children, as the engine sees them. No call waits for the network."""

import contextlib
import itertools
import os
import pickle
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import ray

from rocmtune.core.io.display import first_line
from rocmtune.core.measure.contracts import Failure
from rocmtune.core.measure.jobs import Job
from rocmtune.core.workers.node import Node
from rocmtune.core.workers.process import Died, Ending
from rocmtune.core.workers.ray.agent import Interrupt, Order, SealedJob, Start, Submit

# An agent can be held up for 30 s by a child that is stuck in a GPU driver.
_LONGEST_SILENCE_S = 120.0


class RemoteNode(Node):
    def __init__(self, name: str, cores: int, agent: Any) -> None:
        self.name, self._cores, self._agent = name, cores, agent
        self.children: dict[int, RemoteChild] = {}
        self.orders: queue.SimpleQueue[tuple[int, Order]] = queue.SimpleQueue()
        self.bell, self._bell_rope = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._news: deque[Any] = deque()
        self._rings: deque[None] = deque()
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
    ) -> "RemoteChild":
        key = next(self._keys)
        self.children[key] = RemoteChild(self, key)
        self.orders.put((key, Start(preload, timeout_s, niceness)))
        return self.children[key]

    def hand_out_news(self) -> None:
        while self._rings:
            self._rings.pop()
            os.read(self.bell, 1)
        while self._news:
            key, news = self._news.popleft()
            if child := self.children.get(key):
                if isinstance(news, int):
                    child.pid = news
                else:
                    child.endings.append(news)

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
        self._ring()

    def _send_orders(self) -> None:
        """One call at a time, since Ray may reorder them."""
        orders = [self.orders.get()]
        while not self.orders.empty():
            orders.append(self.orders.get())
        ray.get(self._agent.tell.remote(orders), timeout=_LONGEST_SILENCE_S)

    def _fetch_news(self) -> None:
        if news := ray.get(self._agent.listen.remote(), timeout=_LONGEST_SILENCE_S):
            self._news.extend(news)
            self._ring()

    def _ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._bell_rope, b".")
            self._rings.append(None)


class RemoteChild:
    def __init__(self, node: RemoteNode, key: int) -> None:
        self._node, self._key = node, key
        self.endings: deque[Ending] = deque()
        self.pid = self.jobs_run = 0
        self.is_dead = self.is_working = False

    def fileno(self) -> int:
        return self._node.bell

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
            del self._node.children[self._key]
            self._node.orders.put((self._key, Interrupt(is_for_good=True)))
