"""Finds the trials whose weights alone are more than a GPU holds, so that none is launched.

This errs towards trying a layout. It leaves out the KV cache, and it does not believe a config
whose weights the baseline could not hold either.
"""

import functools
import itertools
import re
from collections.abc import Mapping

from rocmtune.core.errors import InputError
from rocmtune.core.estimate.architecture import architecture_of
from rocmtune.core.serving import layout_flags
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session.server_run import UNSET
from rocmtune.core.session.settings import Value

_GIB = 1 << 30
_DIVIDING_ROLES = ("tp", "pp", "dp", "dp_attention")
_QUANTISING = "--quantization"
# In a larger grid, each trial is still checked as it is proposed.
_MOST_LAYOUTS = 1000
_NARROWEST = "fp4"
# With these flags, the GPUs hold only a part of the model that the config describes.
_LOADS_LESS = re.compile(r"--[\w.-]*(offload[-_](gb|group)|hf[-_]overrides|model[-_]override)")


def why_too_large(command: ServerCommand, params: Mapping[str, Value]) -> str | None:
    """Returns why a trial's weights cannot fit on its GPUs, or None if they may."""
    run = command.run
    if not run.gpu_memory_gib or run.traits.config is None:
        return None
    changed = command.changes(params)
    if not any(command.role_of(name) in (*_DIVIDING_ROLES, "memory_fraction") for name in changed):
        return None
    if any(map(_LOADS_LESS.match, (*command.all_arguments, *changed))):
        return None
    for narrowest in (False, True):
        if not _excess(command, {}, narrowest=narrowest):
            return _excess(command, params, narrowest=narrowest)
    return None


def without_the_unfit(
    command: ServerCommand, choices: Mapping[str, tuple[Value, ...]]
) -> tuple[dict[str, tuple[Value, ...]], list[str]]:
    """Returns the choices without the values that fit beside no others, and a note on each."""
    names = [
        name for name in choices if command.role_of(name) in _DIVIDING_ROLES or name == _QUANTISING
    ]
    grid = itertools.islice(
        itertools.product(*(choices[name] for name in names)), _MOST_LAYOUTS + 1
    )
    points = [dict(zip(names, values, strict=True)) for values in grid]
    if len(points) > _MOST_LAYOUTS:
        return dict(choices), []
    reasons = [why_too_large(command, point) for point in points]
    kept, notes = dict(choices), []
    for name in names:
        for value in choices[name]:
            own = [why for point, why in zip(points, reasons, strict=True) if point[name] == value]
            if all(own):
                kept[name] = tuple(each for each in kept[name] if each != value)
                notes.append(f"{command.label(name)}={value} is not tried: {own[0]}")
    return {name: values for name, values in kept.items() if len(values) > 1}, notes


@functools.lru_cache(maxsize=256)
def _weight_bytes(config: str, weights: str | None, tp: int, expert_ranks: int) -> float:
    """Returns the size of one rank's weights, or 0 if it is not known."""
    try:
        return architecture_of(config, weights).weight_bytes(tp, expert_ranks)
    except InputError:
        return 0


def _excess(command: ServerCommand, params: Mapping[str, Value], *, narrowest: bool) -> str | None:
    layout, config = layout_flags.layout_of(command, params), command.run.traits.config
    method = params.get(_QUANTISING, command.baseline_value(_QUANTISING))
    # A method may only name what the checkpoint has already, so the smaller size counts.
    types = [None, *([] if method == UNSET else ["fp8" if "fp8" in str(method) else _NARROWEST])]
    sizes = layout.tp, layout.tp * (layout.dp if layout.dp_attention else 1)
    stored = (
        _weight_bytes(config, each, *sizes) for each in ([_NARROWEST] if narrowest else types)
    )
    held = min(stored) / layout.pp
    allowed = command.run.gpu_memory_gib * _GIB * (layout.memory_fraction or 1)
    if held <= allowed:
        return None
    return f"its weights take {held / 1e9:,.0f} GB on each GPU, which has {allowed / 1e9:,.0f} GB"
