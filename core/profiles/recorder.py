"""Runs the user's program under the profiler. It needs only torch, not rocmtune."""

import json
import runpy
import socket
import sys
from pathlib import Path
from typing import Any

import torch


class Recorder:
    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        self._profiler: Any = None
        self._mark: Any = None
        self._depth = 0
        self._steps_seen = 0
        self._hooks: list[Any] = []

    def begin(self) -> None:
        if not self._request["skip"] and not self._request["steps"]:
            self._start()
            return
        modules = torch.nn.modules.module
        self._hooks = [
            modules.register_module_forward_pre_hook(self._before_module),
            modules.register_module_forward_hook(self._after_module, always_call=True),
        ]

    def finish(self) -> None:
        for hook in self._hooks:
            hook.remove()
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

    def _before_module(self, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        self._depth += 1
        if self._depth > 1:
            return
        if self._steps_seen == self._request["skip"]:
            self._start()
        if self._profiler is not None:
            self._mark = torch.profiler.record_function(f"ProfilerStep#{self._steps_seen}")
            self._mark.__enter__()

    def _after_module(self, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        self._depth -= 1
        if self._depth > 0:
            return
        self._steps_seen += 1
        if self._mark is not None:
            self._mark.__exit__(None, None, None)
            self._mark = None
        if self._steps_seen - self._request["skip"] == self._request["steps"]:
            self.finish()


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
    recorder = Recorder(json.loads(sys.argv[1]))
    recorder.begin()
    try:
        _run_program(*sys.argv[2:])
    finally:
        recorder.finish()
