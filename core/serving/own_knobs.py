"""Reads the file in which an operator adds to a framework's catalogue, or changes its entries."""

import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rocmtune.core.errors import InputError
from rocmtune.core.io.files import read_text, read_toml
from rocmtune.core.serving import argv, space
from rocmtune.core.serving.adapters.adapter import ROLES
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.knobs import conditions
from rocmtune.core.serving.knobs.catalogue import FORMAT_VERSION
from rocmtune.core.serving.knobs.context import FACTS
from rocmtune.core.serving.knobs.derived import DERIVED
from rocmtune.core.serving.knobs.knob import Case, Knob
from rocmtune.core.serving.run_file import suggestion
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.session.settings import Value

_MOST_KNOBS = 200
_HEADING = re.compile(r"^[ \t]*\[\[ *knob *\]\]", re.MULTILINE)


def with_knobs_of(run: ServerRun, path: Path) -> ServerRun:
    """Returns the run with a file's entries in it, so that its session does not need the file."""
    tables = read_toml(path, FORMAT_VERSION)
    entries = tables.pop("knob", [])
    if tables or not (isinstance(entries, list) and all(isinstance(e, dict) for e in entries)):
        raise InputError(f"{path}: each entry must begin with a line [[knob]]")
    if len(entries) > _MOST_KNOBS:
        raise InputError(f"{path}: it has {len(entries)} knobs, and {_MOST_KNOBS} is the limit")
    text = "\n".join(read_text(path).splitlines())
    lines = [text.count("\n", 0, match.start()) + 1 for match in _HEADING.finditer(text)]
    places = [f"{path}, line {line}" for line in lines] + [str(path)] * len(entries)
    found: dict[str, dict[str, Any]] = {}
    place, command = str(path), ServerCommand(run)
    try:
        for place, entry in zip(places, entries, strict=False):  # noqa: B007
            name = _name_of(command, entry)
            if name in found:
                raise InputError(f"{name} has two entries")
            found[name] = entry | {"name": name}
        update = {"knobs": tuple(found.values()), "knobs_file": str(path.absolute())}
        # One entry's conditions may name another's label, so these wait until all are known.
        command = ServerCommand(run.model_copy(update=update))
        for place, name in zip(places, found, strict=False):  # noqa: B007
            check(command, next(knob for knob in command.catalogue if knob.name == name))
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    return command.run


def _name_of(command: ServerCommand, entry: dict[str, Any]) -> str:
    """Returns the setting that an entry is about, once its keys and their types are checked."""
    if not isinstance(entry.get("name"), str):
        raise InputError('a knob needs a name, such as name = "--max-num-seqs"')
    name = command.setting_named(entry["name"])
    if argv.is_flag(name):
        same = (k.name for k in command.catalogue if command.dialect.is_same(k.name, name))
        name = next(same, name)
    try:
        Knob.model_validate(entry)
    except ValidationError as error:
        problem = error.errors()[0]
        path = [part for part in problem["loc"] if isinstance(part, str)]
        if problem["type"] == "extra_forbidden":
            keys = list((Case if len(path) > 1 else Knob).model_fields)
            raise InputError(
                f"there is no key {path[-1]!r}; {suggestion(path[-1], keys)}"
            ) from None
        cause = problem["msg"].replace("Input should", "should")
        if {"values", "default", "exact", "goes_with"} & set(path) and problem[
            "type"
        ] != "too_long":
            cause = "takes numbers, strings or booleans"
        raise InputError(f"{path[0]}: {cause[0].lower()}{cause[1:]}") from None
    return name


def check(command: ServerCommand, knob: Knob) -> None:
    """Raises InputError if a knob has a value or a condition that cannot be used."""
    is_shared = sum(other.label == knob.label for other in command.catalogue) > 1
    if knob.label and (is_shared or knob.label in (*FACTS, *ROLES)):
        raise InputError(f"the label {knob.label} already has a meaning")
    settings = [*command.short_names, *ROLES]
    for case in knob.all_cases:
        for value in case.values:
            _check_value(command, knob.name, value)
        for name, value in case.goes_with.items():
            _check_value(command, command.setting_named(name), value)
        for texts, known in (
            (case.where, [*FACTS, *settings]),
            (case.needs + case.excludes + case.idle_without, settings),
        ):
            for name in (name for text in texts for name in conditions.parse(text).names):
                if name in FACTS and name not in known:
                    raise InputError(f"{name} is not a setting, so it belongs under where")
                if not (name in known or argv.is_flag(name) or argv.is_variable(name)):
                    raise InputError(f"a condition names {name!r}; {suggestion(name, known)}")


def _check_value(command: ServerCommand, setting: str, value: Value) -> None:
    if not (isinstance(value, str) and re.fullmatch(r"\$[a-z_]+", value)):
        space.check_values(command, setting, (command.spelled(setting, value),))
    elif value not in DERIVED:
        raise InputError(f"no values are called {value}; {suggestion(value, list(DERIVED))}")
