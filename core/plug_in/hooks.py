"""Attaches the plug-in to other packages' code, and keeps its faults from stopping the server."""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any

LOG_PREFIX = "rocmtune's plug-in"

_capture_contexts: list[Callable[[Any], contextlib.AbstractContextManager[object]]] = []
_said: set[str] = set()


def say_once(text: str) -> None:
    """Writes a line to the server's log. The frameworks hide other packages' loggers."""
    if text not in _said:
        _said.add(text)
        sys.stderr.write(f"{LOG_PREFIX} {text}\n")
        sys.stderr.flush()


@contextlib.contextmanager
def stepping_aside(subject: str) -> Iterator[None]:
    """Logs any error in the block and goes on, since a release may differ in any way."""
    try:
        yield
    except Exception as error:
        say_once(f"steps aside from {subject}: {type(error).__name__}: {error}")


def when_imported(name: str, attach: Callable[[Any], None]) -> None:
    """Calls `attach` with a module as soon as the server has imported it.

    Importing it here could initialise a GPU in a process that forks later, or start a build.
    """

    def guarded(module: Any) -> None:
        with stepping_aside(name):
            attach(module)

    if name in sys.modules:
        guarded(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, guarded))


class _ImportWatcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, attach: Callable[[Any], None]) -> None:
        self._name, self._attach, self._is_searching = name, attach, False

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_attach(module: Any) -> None:
                execute(module)
                self._attach(module)

            loader.exec_module = execute_and_attach
        return spec


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function or method by `wrapper`, which is given the original first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **named: Any) -> Any:
        return wrapper(original, *arguments, **named)

    setattr(owner, name, wrapped)


class Relaunched:
    """This stands for a Triton kernel, and passes each of its launches through a function."""

    def __init__(self, kernel: Any, launch: Callable[..., Any]) -> None:
        self._kernel, self._launch = kernel, launch

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        return functools.partial(self._launch, self._kernel, grid)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    @property
    def fn(self) -> Any:
        """Returns the kernel, under the name that Triton's own wrappers give to theirs."""
        return self._kernel


def during_captures(context: Callable[[Any], contextlib.AbstractContextManager[object]]) -> None:
    """Enters `context(graph)` before each graph is captured, and leaves it afterwards."""
    if not _capture_contexts:
        when_imported("torch.cuda.graphs", _watch_captures)
    _capture_contexts.append(context)


def _watch_captures(module: Any) -> None:
    entered = contextlib.ExitStack()

    def begin(original: Callable[..., None], graph: Any, *arguments: Any, **named: Any) -> None:
        entered.close()  # A capture that failed to begin has had no end.
        for context in _capture_contexts:
            with stepping_aside("the capture of graphs"):
                entered.enter_context(context(graph))
        original(graph, *arguments, **named)

    def end(original: Callable[..., None], graph: Any) -> None:
        with entered:
            original(graph)

    around(module.CUDAGraph, "capture_begin", begin)
    around(module.CUDAGraph, "capture_end", end)
