"""Counts which experts a server's steps really take, without adding a kernel to its graphs.

The router's output is kept from each capture, so it can be read after that graph is replayed. The
reading waits for the GPU, and is therefore done only on request, while nothing is being timed.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from .. import hooks
from . import sockets

_MOST_SAMPLES_OF_A_SIZE = 256

_Choice = tuple[Any, int]
"""A choice holds the experts of each token in one layer's step, and the number of experts."""
_being_captured: list[list[_Choice]] = []
_choices_in: "weakref.WeakKeyDictionary[Any, list[_Choice]]" = weakref.WeakKeyDictionary()
_samples: list[tuple[int, int, int, int]] = []
_sizes_seen: Counter[int] = Counter()
_state: dict[str, bool] = {}


def install(framework: str) -> None:
    def attach_to_vllm(module: Any) -> None:
        hooks.around(module.FusedMoERouter, "select_experts", _select_in_vllm)
        _watch_graphs()

    def attach_to_sglang(module: Any) -> None:
        hooks.around(module, "select_experts", _select_in_sglang)
        _watch_graphs()

    if framework == "vllm":
        router = "vllm.model_executor.layers.fused_moe.router.fused_moe_router"
        hooks.when_imported(router, attach_to_vllm)
    else:
        hooks.when_imported("sglang.srt.layers.moe.topk", attach_to_sglang)


def _watch_graphs() -> None:
    hooks.during_captures(_collecting)
    hooks.when_imported(
        "torch.cuda.graphs", lambda module: hooks.around(module.CUDAGraph, "replay", _replay)
    )


def _select_in_vllm(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    result = original(*arguments, **named)
    _note(result, named.get("router_logits"), arguments[2:])
    return result


def _select_in_sglang(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    result = original(*arguments, **named)
    _note(result, named.get("router_logits"), arguments[1:])
    return result


def _note(result: Any, scores: Any, later_arguments: tuple[Any, ...]) -> None:
    """Takes the router's weights and experts, and its scores by name or else by their place."""
    import torch

    if torch.compiler.is_compiling():
        return
    with hooks.stepping_aside("the routing of experts"):
        if not _state:
            _state["is_watching"] = False
            sockets.listen("routing", _answer)
        choice = result[1], (later_arguments[0] if scores is None else scores).shape[-1]
        if _being_captured:
            _being_captured[0].append(choice)
        elif _state["is_watching"]:
            _sample(*choice)


@contextlib.contextmanager
def _collecting(graph: Any) -> Iterator[None]:
    _being_captured.append(_choices_in.setdefault(graph, []))
    try:
        yield
    finally:
        _being_captured.clear()


def _replay(original: Callable[..., Any], graph: Any) -> None:
    original(graph)
    if _state.get("is_watching"):
        with hooks.stepping_aside("the routing of experts"):
            for choice in _choices_in.get(graph, ()):
                _sample(*choice)


def _sample(chosen: Any, experts: int) -> None:
    tokens = chosen.shape[0]
    if not tokens or _sizes_seen[tokens] >= _MOST_SAMPLES_OF_A_SIZE:
        return
    _sizes_seen[tokens] += 1
    # Padding may be routed nowhere, and a shared expert is numbered after the routed ones.
    numbers = chosen.cpu().long()
    counts = numbers[(numbers >= 0) & (numbers < experts)].bincount(minlength=1)
    _samples.append((tokens, experts, int(counts.count_nonzero()), int(counts.max())))


def _answer(request: dict[str, Any]) -> dict[str, object]:
    """Returns each sample's tokens, experts, experts in use, and busiest expert's tokens."""
    _state["is_watching"] = request["is_watching"]
    return {"samples": list(_samples)}
