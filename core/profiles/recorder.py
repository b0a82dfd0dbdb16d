"""Runs the user's program under the profiler. It needs only torch, not rocmtune."""

import json
import runpy
import socket
import sys
import warnings
import weakref
from pathlib import Path
from typing import Any

import torch


class TraceRecorder:
    """Runs PyTorch's profiler over the whole program, or over the steps that were asked for."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        self._profiler: Any = None
        self._mark: Any = None
        self._depth = 0
        self._step = -1
        self._model: torch.nn.Module | None = None
        self._called: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._hooks: list[Any] = []

    def begin(self) -> None:
        if not self._request["skip"] and not self._request["steps"]:
            self._start()
            return
        warnings.filterwarnings("ignore", message=".*global hooks on modules.*")
        modules = torch.nn.modules.module
        self._hooks = [
            modules.register_module_forward_pre_hook(self._before_module),
            modules.register_module_forward_hook(self._after_module, always_call=True),
        ]

    def finish(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._end_step()
        if self._profiler is not None:
            profiler, self._profiler = self._profiler, None
            _synchronize()
            profiler.stop()
            profiler.export_chrome_trace(self._request["output"])

    def _start(self) -> None:
        _synchronize()
        self._profiler = torch.profiler.profile(record_shapes=True)
        self._profiler.start()
        self._profiler.add_metadata("rocmtune_host", socket.gethostname())
        if not torch.cuda.is_available():
            self._profiler.add_metadata_json(
                "rocmtune_cpu", json.dumps({"name": self._request["cpu"]})
            )

    def _before_module(self, module: torch.nn.Module, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        self._depth += 1
        if self._depth > 1 or not self._begins_a_step(module):
            return
        self._end_step()
        self._step += 1
        if self._step - self._request["skip"] == self._request["steps"]:
            self.finish()
        elif self._step == self._request["skip"]:
            self._start()
        if self._profiler is not None:
            self._mark = torch.profiler.record_function(f"ProfilerStep#{self._step}")
            self._mark.__enter__()

    def _after_module(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._depth -= 1

    def _begins_a_step(self, module: torch.nn.Module) -> bool:
        """Takes the first module that is called twice for the model, so a loss is in its step."""
        if self._model is None and module in self._called:
            self._model = module
        self._called.add(module)
        return self._step < 0 or module is self._model

    def _end_step(self) -> None:
        if self._mark is not None:
            self._mark.__exit__(None, None, None)
            self._mark = None


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _run_program(first: str, *rest: str) -> None:
    if first == "-m":
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv = [first, *rest]
        sys.path[0] = str(Path(first).resolve().parent)
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    recorder = TraceRecorder(json.loads(sys.argv[1]))
    recorder.begin()
    try:
        _run_program(*sys.argv[2:])
    finally:
        recorder.finish()
