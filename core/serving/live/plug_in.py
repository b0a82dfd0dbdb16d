"""Runs inside a server, and lets its owner change the scheduler's limits between loads.

This file is copied into a private folder, from which the server loads it as an entry point. The
server's Python may not have rocmtune, so it imports only the standard library and the framework.

Each `Control` listens on a socket of its own in that folder. A scheduler is the only kind so far.
Anything else that can change, such as a worker's kernels, would be another control.
"""

import contextlib
import functools
import importlib
import json
import logging
import os
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Setting:
    """A setting is read and written in the running server."""

    read: Callable[[], float]
    write: Callable[[float], object]
    sizes_buffers: bool = False
    """The server has allocated for the value that it was launched with, so it takes no more."""


class Control:
    """A control answers requests for one part of a server, whose settings it names by flag."""

    def __init__(self, settings: dict[str, Setting], is_busy: Callable[[], bool]) -> None:
        self._settings, self._is_busy = settings, is_busy
        self._ceilings = {flag: s.read() for flag, s in settings.items() if s.sizes_buffers}
        self._peaks: dict[str, float] = {}

    def note_a_step(self, used: dict[str, float]) -> None:
        """Keeps the most that a step has used of each limit, which shows whether that holds."""
        for flag, amount in used.items():
            if amount > self._peaks.get(flag, 0):
                self._peaks[flag] = amount

    def listen(self) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(Path(__file__).with_name(f"{os.getpid()}-{id(self):x}.sock")))
        listener.listen()
        # The thread sleeps in `accept`, so it takes no time from a step.
        threading.Thread(target=self._serve, args=(listener,), daemon=True).start()

    def _serve(self, listener: socket.socket) -> None:
        while True:
            connection, _ = listener.accept()
            with contextlib.suppress(OSError), connection, connection.makefile("rb") as lines:
                try:
                    reply = self._answer(json.loads(lines.readline()))
                except Exception as error:  # A release may differ in any way.
                    reply = {"error": f"{type(error).__name__}: {error}"}
                connection.sendall(json.dumps(reply).encode() + b"\n")

    def _answer(self, request: dict[str, Any]) -> dict[str, object]:
        ours = {f: value for f, value in request.get("set", {}).items() if f in self._settings}
        # A scheduler asserts its limits, so they must not fall below what it is running.
        if ours and self._is_busy():
            return {"is_busy": True}
        for flag, value in ours.items():
            if flag in self._ceilings and not 0 < value <= self._ceilings[flag]:
                raise ValueError(f"{flag} must be from 1 to {self._ceilings[flag]}")
        for flag, value in ours.items():
            self._settings[flag].write(value)
        if ours:
            self._peaks = {}
        values = {flag: setting.read() for flag, setting in self._settings.items()}
        return {"values": values, "ceilings": self._ceilings, "peaks": dict(self._peaks)}


def _attribute(owner: object, *names: str, sizes_buffers: bool = False) -> Setting:
    """Returns a setting that is held in the first attribute, and in the others that exist."""

    def write(value: float) -> None:
        for name in names:
            if hasattr(owner, name):
                setattr(owner, name, value)

    return Setting(lambda: getattr(owner, names[0]), write, sizes_buffers)


def _attach(
    scheduler_class: Any,
    step_method: str,
    control_of: Callable[[Any], Control],
    used_by: Callable[[Any, Any, Any], dict[str, float]],
) -> None:
    """Gives each scheduler a control at its first step, when it is certainly complete.

    `used_by` is given the scheduler, the step's arguments and its result.
    """
    step = getattr(scheduler_class, step_method)
    controls: dict[int, Control | None] = {}

    @functools.wraps(step)
    def watched(scheduler: Any, *arguments: Any, **named: Any) -> Any:
        result = step(scheduler, *arguments, **named)
        try:
            if id(scheduler) not in controls:
                controls[id(scheduler)] = made = control_of(scheduler)
                made.listen()
            if control := controls[id(scheduler)]:
                control.note_a_step(used_by(scheduler, arguments, result))
        except Exception:  # The server must serve whatever becomes of the plug-in.
            controls[id(scheduler)] = None
            logging.getLogger(__name__).exception("rocmtune's plug-in does not fit this release")
        return result

    setattr(scheduler_class, step_method, watched)


def _vllm_control(scheduler: Any) -> Control:
    config, settings = scheduler.scheduler_config, {}
    # Where a limit is not simply its flag's value, writing that value would not equal a launch.
    if getattr(scheduler, "max_num_active_reqs", config.max_num_seqs) == config.max_num_seqs:
        settings["--max-num-seqs"] = _attribute(
            scheduler, "max_num_running_reqs", "max_num_active_reqs", sizes_buffers=True
        )
    if config.enable_chunked_prefill:
        settings["--long-prefill-token-threshold"] = _attribute(
            config, "long_prefill_token_threshold"
        )
        if scheduler.max_num_scheduled_tokens == config.max_num_batched_tokens:
            settings["--max-num-batched-tokens"] = _attribute(
                scheduler, "max_num_scheduled_tokens", sizes_buffers=True
            )
    return Control(settings, scheduler.has_unfinished_requests)


def _vllm_step(scheduler: Any, arguments: Any, output: Any) -> dict[str, float]:
    return {
        "--max-num-seqs": len(scheduler.running),
        "--max-num-batched-tokens": output.total_num_scheduled_tokens,
    }


def vllm() -> None:
    """Is vLLM's entry point. Its scheduler is in one process, whatever the TP."""
    module = importlib.import_module("vllm.v1.core.sched.scheduler")
    _attach(module.Scheduler, "schedule", _vllm_control, _vllm_step)


def _sglang_control(scheduler: Any) -> Control:
    context = importlib.import_module("sglang.srt.runtime_context")
    messages = importlib.import_module("sglang.srt.managers.io_struct")

    def writer(key: str) -> Callable[[float], object]:
        return lambda value: scheduler.set_internal_state(
            messages.SetInternalStateReq(server_args={key: value})
        )

    def threshold(key: str) -> Setting:
        return Setting(lambda: getattr(context.get_spec(), key), writer(key))

    settings = {
        f"--{key.replace('_', '-')}": threshold(key)
        for key in ("speculative_accept_threshold_single", "speculative_accept_threshold_acc")
    }
    parallel = context.get_parallel()
    # Attention replicas divide both limits between them, and pipeline stages have others.
    if parallel.attn_dp_size == parallel.pp_size == 1:
        settings["--max-running-requests"] = Setting(
            scheduler.get_max_running_requests, writer("max_running_requests_cap"), True
        )
        if scheduler.chunked_prefill_size:
            settings["--chunked-prefill-size"] = _attribute(
                scheduler, "chunked_prefill_size", sizes_buffers=True
            )
    return Control(settings, lambda: not scheduler.is_fully_idle())


def _sglang_step(scheduler: Any, arguments: Any, output: Any) -> dict[str, float]:
    batch = arguments[0]
    is_prefill = batch.forward_mode.name == "EXTEND"
    return {
        "--max-running-requests": batch.batch_size(),
        "--chunked-prefill-size": (batch.extend_num_tokens or 0) if is_prefill else 0,
    }


def sglang() -> None:
    """Is SGLang's entry point. Each rank has a scheduler, and all change while they are idle."""
    module = importlib.import_module("sglang.srt.managers.scheduler")
    _attach(module.Scheduler, "run_batch", _sglang_control, _sglang_step)
