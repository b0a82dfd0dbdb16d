"""Carries rocmtune's own RMSNorm with a residual into a server's graphs, in the place of AITER's.

AITER's function is replaced, and not the stack's layer, so a layer that pads, quantises or rounds
in its own way keeps doing so. As with our GEMM, that is only while a graph is being captured.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import checks, hooks, winners
from .gemm import COMPILER_OPTIONS

if TYPE_CHECKING:
    from torch import Tensor

KIND = "norm"
# vLLM looks the function up in AITER at each call. SGLang keeps it under a name of its own.
PLACES = (
    ("aiter", "rmsnorm2d_fwd_with_add"),
    ("sglang.srt.layers.layernorm", "fused_add_rms_norm"),
)
_CHECKED_EPS = 1e-6
_Choose = Callable[["Tensor"], Mapping[str, Any] | None]


def install() -> None:
    hooks.during_captures(lambda graph: intercepting("cuda"))


def intercepting(device_type: str) -> contextlib.AbstractContextManager[None]:
    """Gives the winners' steps to our kernel."""
    return replacing(functools.partial(_params_for, checks.passing(KIND, _check, device_type)))


@contextlib.contextmanager
def replacing(choose: _Choose) -> Iterator[None]:
    """Runs our kernel on each input for which `choose` returns its parameters."""
    package, function = PLACES[0]
    usual: Any = getattr(sys.modules.get(package), function, None)
    ours = functools.partial(_add_and_norm, choose, usual)
    with contextlib.ExitStack() as undoing:
        for module, name in [(sys.modules.get(module), name) for module, name in PLACES]:
            # Without AITER, SGLang has another function under that name, with other arguments.
            if usual and getattr(module, name, None) is usual:
                undoing.callback(setattr, module, name, usual)
                setattr(module, name, ours)
        yield


def _add_and_norm(choose: _Choose, usual: Callable[..., None], *ordered: Any, **named: Any) -> None:
    """Stands in for AITER's `(out, x, residual, sum, weight, eps)`.

    Any further argument that is set asks for another formula, such as Gemma's.
    """
    if len(ordered) >= 6 and not any([*ordered[6:], *named.values()]):
        out, x, residual, total, weight, eps = ordered[:6]
        shapes = [(out, x.shape), (x, x.shape), (residual, x.shape), (total, x.shape)]
        is_plain = all(checks.is_plain(*each, x) for each in [*shapes, (weight, x.shape[1:])])
        if is_plain and x.dim() == 2 and (params := choose(x)):
            return _launch(x, residual, weight, out, total, eps, params)
    return usual(*ordered, **named)


def _params_for(entries: Sequence[winners.Entry], x: Tensor) -> Mapping[str, Any] | None:
    tokens, width = x.shape
    for entry in entries:
        is_alike = (entry["N"], entry["dtype"]) == (width, winners.DTYPE_NAMES.get(str(x.dtype)))
        if is_alike and entry["fewest_tokens"] <= tokens <= entry["most_tokens"]:
            winners.note_a_use(entry)
            params: Mapping[str, Any] = entry["params"]
            return params
    return None


def _launch(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    out: Tensor,
    total: Tensor,
    eps: float,
    params: Mapping[str, Any],
) -> None:
    from . import reduction_kernels

    tokens, width = x.shape
    reduction_kernels.rms_norm[math.ceil(tokens / params["rows"]),](
        *(x, residual, weight, out, total, float(eps), tokens),
        N=width,
        ROWS=params["rows"],
        WIDTH=1 << (width - 1).bit_length(),
        STREAM=params["stream"],
        STACKED=0,
        **{name: params[name] for name in COMPILER_OPTIONS if name in params},
    )


def _check(entry: winners.Entry, device_type: str) -> None:
    """Runs a winner in place, as vLLM may, and compares both of its results with torch's."""
    normal, shape = checks.random_tensors(entry, device_type), (entry["most_tokens"], entry["N"])
    x, residual, weight = normal(shape), normal(shape), normal(entry["N"])
    total = x.float() + residual
    normed = total * (total.square().mean(-1, keepdim=True) + _CHECKED_EPS).rsqrt() * weight
    _launch(x, residual, weight, x, residual, _CHECKED_EPS, entry["params"])
    checks.require_alike(x, normed)
    checks.require_alike(residual, total)
