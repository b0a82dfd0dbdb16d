"""Carries the tiles of AITER's Triton GEMMs, which AITER reads only from inside its own package.

The tiles are replaced after AITER's cached lookup has answered, so no cache ever holds a winner.
The answer's flag `is_tuned` stays as it was, because vLLM and SGLang choose a layer's kernel by it.
"""

import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from . import hooks, winners

KIND = "aiter_tiles"
MODULE = "aiter.ops.triton.utils.gemm_config_utils"

_Tiles = Mapping[str, Any]


@dataclass
class _Trial:
    family: str
    tiles: _Tiles
    was_taken: bool = False


_trials: list[_Trial] = []


@functools.cache
def install() -> None:
    hooks.when_imported(MODULE, _attach)


@contextlib.contextmanager
def trying(family: str, tiles: _Tiles) -> Iterator[None]:
    """Gives these tiles to the family's kernel in the block, which is how a candidate is timed."""
    install()
    _trials[:] = [trial := _Trial(family, tiles)]
    try:
        yield
    finally:
        _trials.clear()
    if not trial.was_taken:
        raise RuntimeError(f"AITER ran the GEMM without looking up the tiles of {family}")


def entry_at(m: int, entries: Iterable[winners.Entry]) -> winners.Entry | None:
    """Returns which of one layer's entries runs at that token count.

    Of several in one bucket, it is the next one up, as AITER pads M up to a row of its tables.
    """
    fitting = [
        entry
        for entry in entries
        if entry["fewest_tokens"] <= m <= (entry["most_tokens"] or m) and m not in entry["not_at"]
    ]
    return min(fitting, key=lambda entry: (entry["M"] < m, abs(entry["M"] - m)), default=None)


def _attach(module: Any) -> None:
    # AITER's kernels import the public lookup by name, and that finds this one at every call.
    module._get_gemm_config_cached = _Lookup(module._get_gemm_config_cached)


class _Lookup:
    """This stands for AITER's cached lookup, whose cache SGLang clears through it."""

    def __init__(self, lookup: Any) -> None:
        self._lookup, self._names = lookup, list(inspect.signature(lookup).parameters)
        self._entries: tuple[winners.Entry, ...] = ()
        self._layers: dict[tuple[object, ...], list[winners.Entry]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lookup, name)

    def __call__(self, *ordered: Any, **named: Any) -> Any:
        answer = self._lookup(*ordered, **named)
        with hooks.stepping_aside("AITER's tiles"):
            if tiles := self._tiles_for(dict(zip(self._names, ordered, strict=False)) | named):
                return dict(tiles), answer[1]
        return answer

    def _tiles_for(self, asked: Mapping[str, Any]) -> _Tiles | None:
        # Gluon's kernels have the same families and functions, and other parameters.
        if asked.get("backend") not in (None, "triton"):
            return None
        if _trials and _trials[0].family == asked["config_name"]:
            _trials[0].was_taken = True
            return _trials[0].tiles
        layer = asked["config_name"], asked.get("B"), asked.get("N"), asked.get("K")
        entry = entry_at(asked["M"], self._by_layer().get(layer, ()))
        if entry is None or not _is_inside(entry["function"]):
            return None
        winners.note_a_use(entry)
        tiles: _Tiles = entry["tiles"]
        return tiles

    def _by_layer(self) -> Mapping[tuple[object, ...], list[winners.Entry]]:
        if (entries := winners.entries(KIND)) is not self._entries:
            layers: dict[tuple[object, ...], list[winners.Entry]] = defaultdict(list)
            for entry in entries:
                layers[entry["family"], entry["B"], entry["N"], entry["K"]].append(entry)
            self._entries, self._layers = entries, layers
        return self._layers


def _is_inside(function: str) -> bool:
    """Returns whether that function of AITER's is the one asking.

    Fused kernels read the same families, and the tiles were not measured on those. A stack also
    asks while it loads a layer, which is no use of a winner.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_aiters = str(frame.f_globals.get("__name__")).startswith("aiter.")
        if is_aiters and frame.f_code.co_name.rstrip("_") == function:
            return True
    return False
