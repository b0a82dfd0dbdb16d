"""Gives a running vLLM other tables of kernels, and has it capture its graphs again.

The engine's main thread asks every worker at once, since a capture runs their collectives.
"""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from .. import KERNELS_VARIABLE, hooks, winners
from . import sockets

VARIABLES = ("VLLM_TUNED_CONFIG_FOLDER", KERNELS_VARIABLE)
"""A server can take new values of these. It reads the other tables once, or builds them in."""

_Variables = Mapping[str, str | None]
_OUR_REQUEST = object()
_WORKER_METHOD = "rocmtune_take_tables"
_state: dict[str, object] = {}


def install() -> None:
    hooks.when_imported("vllm.v1.engine.core", _attach_to_the_engine)
    hooks.when_imported(
        "vllm.v1.worker.gpu_worker", lambda module: setattr(module.Worker, _WORKER_METHOD, _take)
    )


def _attach_to_the_engine(module: Any) -> None:
    hooks.around(module.EngineCoreProc, "_process_input_queue", _listen_and_wait)
    hooks.around(module.EngineCoreProc, "_handle_client_request", _handle)


def _listen_and_wait(original: Callable[..., Any], engine: Any) -> Any:
    def answer(request: dict[str, Any]) -> dict[str, object]:
        if "variables" in request:
            _state.update(is_working=True, failure=None)
            engine.input_queue.put((_OUR_REQUEST, request["variables"]))
        return dict(_state)

    if not _state:
        _state.update(is_working=False, failure=None)
        with hooks.stepping_aside("changes of tables"):
            sockets.listen("tables", answer)
    return original(engine)


def _handle(original: Callable[..., Any], engine: Any, kind: object, request: Any) -> Any:
    if kind is not _OUR_REQUEST:
        return original(engine, kind, request)
    failure = None
    try:
        if engine.scheduler.has_unfinished_requests():
            raise RuntimeError("it is still running requests")
        engine.collective_rpc(_WORKER_METHOD, args=(request,))
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
    _state.update(is_working=False, failure=failure)
    return None


def _take(worker: Any, variables: _Variables) -> None:
    from vllm import envs
    from vllm.compilation.cuda_graph import CUDAGraphWrapper

    for name, value in variables.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    if hasattr(envs.__getattr__, "cache_clear"):
        envs.__getattr__.cache_clear()
    if moe := sys.modules.get("vllm.model_executor.layers.fused_moe.fused_moe"):
        moe.get_moe_configs.cache_clear()
    winners.entries.cache_clear()
    winners.install()

    # The second of vLLM's model runners keeps its whole graphs itself.
    manager = getattr(worker.model_runner, "cudagraph_manager", None)
    tables = [each.concrete_cudagraph_entries for each in CUDAGraphWrapper._all_instances]
    tables += [manager.graphs] if manager else []
    # Their pool of memory would go with the last of them, and could then not be used again.
    old_graphs = [list(table.values()) for table in tables]
    for table in tables:
        table.clear()
    worker.model_runner.capture_model()
    del old_graphs
