"""Keeps a worker's heart beating while a library builds or tunes, which can take an hour."""

import contextlib
import threading
import time
from collections.abc import Iterator

from rocmtune.core.measure.jobs import Cancelled, Heartbeat

_INTERVAL_S = 0.3


@contextlib.contextmanager
def keep_alive(heartbeat: Heartbeat, limit_s: float) -> Iterator[None]:
    """Past the limit, or once cancelled, the beats stop and the engine kills the worker."""
    is_over, deadline = threading.Event(), time.monotonic() + limit_s

    def beat() -> None:
        with contextlib.suppress(Cancelled):
            while not is_over.wait(_INTERVAL_S) and time.monotonic() < deadline:
                heartbeat()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
