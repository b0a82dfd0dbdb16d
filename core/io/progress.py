"""Lets slow work say how far it is, to a caller that listens. Without one, it costs nothing."""

import contextlib
import io
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Task:
    """A task is one piece of slow work. `total` is in any unit, and is None if it is unknown."""

    text: str
    total: float | None = None
    done: float = 0.0


_listener: ContextVar[Callable[[Task], None]] = ContextVar("listener", default=lambda _: None)
_task: ContextVar[Task | None] = ContextVar("task", default=None)


@contextlib.contextmanager
def listening(listener: Callable[[Task], None]) -> Iterator[None]:
    """Calls the listener whenever a task begins or advances in this thread."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def task(text: str, total: float | None = None) -> Iterator[None]:
    token = _task.set(begun := Task(text, total))
    try:
        _listener.get()(begun)
        yield
    finally:
        _task.reset(token)


def counted_file(path: Path) -> io.BufferedReader:
    """Opens a file whose bytes, as they are read, advance the task that is under way."""
    return io.BufferedReader(_CountedFile(path))


class _CountedFile(io.FileIO):
    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        if under_way := _task.get():
            under_way.done += count
            _listener.get()(under_way)
        return count
