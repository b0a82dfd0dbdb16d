"""The loader runs a user's file, only ever in a worker, and describes its targets."""

import base64
import functools
import importlib.util
import itertools
import json
import math
import os
import re
import sys
import traceback
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.kernels.custom.definitions import (
    Definition,
    TimedCommand,
    Tunable,
)
from rocmtune.core.kernels.space import Space
from rocmtune.core.session import places
from rocmtune.core.session.records import Params, Target, canonical, describe
from rocmtune.core.session.settings import Value

FAMILIES = {Tunable: "custom", TimedCommand: "command"}
_MOST_POINTS = 1_000_000
_MICROSECONDS = {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6}
_LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


def digest_of(file: str) -> str:
    try:
        return places.digest(Path(file).read_bytes())
    except OSError as error:
        raise InputError(f"{file}: cannot read it: {error.strerror}") from None


@functools.cache
def definitions_in(file: str, digest: str) -> dict[str, Definition]:
    """Runs the file once and returns its definitions by name. A changed file is refused."""
    if digest_of(file) != digest:
        raise InputError(f"{file} has changed since this target was made; tune it as a new input")
    name = f"rocmtune_user_{digest}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # As if it were run from its own folder.
    sys.path.insert(0, str(Path(file).parent))
    os.chdir(Path(file).parent)
    try:
        # Not through the loader, whose cached bytecode misses an edit made within the second.
        exec(compile(Path(file).read_bytes(), file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise explained(file, error) from None
    return {n: found for n, found in vars(module).items() if isinstance(found, Definition)}


def explained(file: str, error: BaseException) -> InputError:
    """Returns an InputError that gives the line of the user's file at which the error arose."""
    lines = [
        frame.lineno
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename == file
    ]
    lines += [error.lineno] if isinstance(error, SyntaxError) else []
    place = f"{file}, line {lines[-1]}" if lines else file
    return InputError(f"{place}: {type(error).__name__}: {error}")


def targets_of(
    file: str, digest: str, name: str, definition: Tunable | TimedCommand
) -> Iterator[Target]:
    autotuner = autotuner_of(definition)
    listed = (
        [settings_of(config) for config in autotuner.configs]
        if autotuner and not definition.space
        else []
    )
    choices = _choices(name, listed, definition)
    baseline = definition.baseline or (
        {} if autotuner else {n: next(iter(v)) for n, v in definition.space.items()}
    )
    if baseline and set(baseline) != set(choices):
        raise InputError(
            f"the baseline of {name} should set {', '.join(choices)}, and nothing else"
        )
    for given in definition.shapes:
        shape = dict(given)
        if both := shape.keys() & choices.keys():
            raise InputError(f"{both.pop()} is in both the space and a shape of {name}")
        require_plain(f"a shape of {name}", list(shape.values()))
        points = (
            dict(zip(choices, values, strict=True))
            for values in itertools.product(*choices.values())
        )
        is_valid = definition.is_valid or (lambda *_: True)
        valid = bytes(
            p != baseline and (not listed or p in listed) and bool(is_valid(p, shape))
            for p in points
        )
        spec: Params = {
            "definition": name,
            "shape": canonical(shape),
            "baseline": json.dumps(dict(baseline)),
            "_file": file,
            "_digest": digest,
            "_choices": json.dumps(choices),
            "_valid": base64.b85encode(zlib.compress(valid)).decode(),
        }
        if isinstance(definition, TimedCommand):
            spec["_command"] = json.dumps(_command_of(name, definition))
        family = FAMILIES[type(definition)]
        yield Target(
            family=family,
            spec=spec,
            name=f"{name} {describe(shape)}".strip(),
            source=Path(file).name,
        )


def _choices(
    name: str, listed: Sequence[Params], definition: Tunable | TimedCommand
) -> dict[str, list[Value]]:
    if any(point.keys() != listed[0].keys() for point in listed):
        raise InputError(f"the configurations of {name} set different names; give it a space")
    given = definition.space or {
        n: [point[n] for point in listed] for n in (listed[0] if listed else ())
    }
    choices = {}
    for key, values in given.items():
        if isinstance(values, str | int | float) or not len(values):
            raise InputError(f"{key} in the space of {name} should be a list of values")
        require_plain(f"{key} in the space of {name}", list(values))
        distinct = list(dict.fromkeys(values))
        choices[key] = distinct if any(isinstance(v, str) for v in distinct) else sorted(distinct)
    if not choices:
        raise InputError(f"{name} has no space")
    if math.prod(map(len, choices.values())) > _MOST_POINTS:
        raise InputError(f"the space of {name} has more than {_MOST_POINTS:,} points")
    return choices


def require_plain(what: str, values: Sequence[object]) -> None:
    for value in values:
        if not isinstance(value, bool | int | float | str):
            raise InputError(
                f"{what} holds {value!r}; only numbers, strings and booleans are stored"
            )


def _command_of(name: str, timed: TimedCommand) -> dict[str, object]:
    if isinstance(timed.command, str) or not timed.command:
        raise InputError(f"the command of {name} should be a list of words, as no shell runs it")
    if timed.unit not in _MICROSECONDS:
        raise InputError(f"the unit of {name} should be one of {', '.join(_MICROSECONDS)}")
    if re.compile(timed.pattern).groups != 1:
        raise InputError(f"the pattern of {name} should have one group, around the time")
    words, env = list(map(str, timed.command)), {n: str(value) for n, value in timed.env.items()}
    if unused := [
        key for key in timed.space if f"{{{key}}}" not in " ".join([*words, *env.values()])
    ]:
        raise InputError(
            f"the command of {name} has no {{{unused[0]}}}, so that could change nothing"
        )
    return {
        "words": words,
        "env": env,
        "pattern": timed.pattern,
        "unit_us": _MICROSECONDS[timed.unit],
    }


def autotuner_of(definition: Tunable | TimedCommand) -> Any:
    """Returns a definition's Triton autotuner from under any `@triton.heuristics`, or None."""
    kernel = given = getattr(definition, "autotuned", None)
    while kernel is not None and not hasattr(kernel, "configs"):
        kernel = getattr(kernel, "fn", None)
    if given is not None and kernel is None:
        raise InputError("`autotuned` should be a kernel under @triton.autotune")
    return kernel


def settings_of(config: Any) -> Params:
    options = {name: getattr(config, name, None) for name in _LAUNCH_OPTIONS}
    return {
        **config.kwargs,
        **{name: value for name, value in options.items() if value is not None},
    }


def triton_config(params: Params, known: Sequence[Any]) -> Any:
    """Returns a `triton.Config`, and the kernel's own if it has one, as that may carry a hook."""
    import triton

    if same := [config for config in known if settings_of(config) == params]:
        return same[0]
    settings = settings_of(known[0]) | params
    options = {name: settings.pop(name) for name in _LAUNCH_OPTIONS if name in settings}
    return triton.Config(settings, pre_hook=known[0].pre_hook, **options)


@functools.cache
def space_of(choices_text: str, valid_text: str) -> Space:
    """Returns the space that a spec stores.

    The engine never runs the file, so which points are valid was worked out beforehand.
    """
    choices: dict[str, list[Value]] = json.loads(choices_text)
    valid = zlib.decompressobj().decompress(base64.b85decode(valid_text), _MOST_POINTS)

    def is_valid(params: Params) -> bool:
        index = 0
        for name, values in choices.items():
            index = index * len(values) + values.index(params[name])
        return bool(valid[index])

    return Space(choices, is_valid)
