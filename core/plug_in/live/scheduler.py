"""Changes the limits of a running server's scheduler, and watches that its steps keep to them."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .. import hooks
from . import sockets


@dataclass(frozen=True)
class Setting:
    """A setting is read and written in the running server."""

    read: Callable[[], float]
    write: Callable[[float], object]
    sizes_buffers: bool = False
    """The server has allocated for the value that it was launched with, so it takes no more."""


class Control:
    """A control answers requests for one scheduler, whose settings it names by flag."""

    def __init__(self, settings: dict[str, Setting], is_busy: Callable[[], bool]) -> None:
        self._settings, self._is_busy = settings, is_busy
        self._ceilings = {flag: s.read() for flag, s in settings.items() if s.sizes_buffers}
        self._peaks: dict[str, float] = {}

    def note_a_step(self, used: dict[str, float]) -> None:
        """Keeps the most that a step has used of each limit, which shows whether that holds."""
        for flag, amount in used.items():
            if amount > self._peaks.get(flag, 0):
                self._peaks[flag] = amount

    def answer(self, request: dict[str, Any]) -> dict[str, object]:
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
    controls: dict[int, Control | None] = {}

    def watched(step: Callable[..., Any], scheduler: Any, *arguments: Any, **named: Any) -> Any:
        result = step(scheduler, *arguments, **named)
        with hooks.stepping_aside("the scheduler"):
            if id(scheduler) not in controls:
                controls[id(scheduler)] = None
                controls[id(scheduler)] = made = control_of(scheduler)
                sockets.listen("scheduler", made.answer)
            if control := controls[id(scheduler)]:
                control.note_a_step(used_by(scheduler, arguments, result))
        return result

    hooks.around(scheduler_class, step_method, watched)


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


def install(framework: str) -> None:
    """vLLM has one scheduler at any TP. SGLang has one in each rank, and all change when idle."""
    if framework == "vllm":
        hooks.when_imported(
            "vllm.v1.core.sched.scheduler",
            lambda module: _attach(module.Scheduler, "schedule", _vllm_control, _vllm_step),
        )
    else:
        hooks.when_imported(
            "sglang.srt.managers.scheduler",
            lambda module: _attach(module.Scheduler, "run_batch", _sglang_control, _sglang_step),
        )
