"""Adds up wall time under the names of the pipeline's parts."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def spent(self, name: str) -> Iterator[None]:
        started_at = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - started_at

    def add(self, seconds: Mapping[str, float]) -> None:
        for name, duration_s in seconds.items():
            self.seconds[name] += duration_s
