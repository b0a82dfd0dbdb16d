"""A server's run as flags or a form give it, in the shape of a run file's tables."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.serving.argv import setting_value
from rocmtune.core.serving.run_file import Tables
from rocmtune.core.session.settings import Value

_PLAIN = {
    **{name: ("server", name) for name in ("command", "framework", "model", "gpus")},
    **{name: ("search", name) for name in ("objective", "allow_lossy")},
    "isl": ("load", "input_tokens"),
    "osl": ("load", "output_tokens"),
}
NAMES = (*_PLAIN, "prompts", "concurrency", "rate", "ttft", "tpot", "space")
_LIMIT = re.compile(r"(?:(mean|median|p[\d.]+)[:=])?(\d+(?:\.\d+)?) ?(?:ms)?")
# Not the commas inside a JSON value.
_VALUE = re.compile(r"\{.*?\}(?=,|$)|\[.*?\](?=,|$)|[^,]+")


def as_tables(values: Mapping[str, Any]) -> Tables:
    given = {name: value for name, value in values.items() if value not in (None, False, ())}
    tables: Tables = {name: {} for name in ("server", "load", "limits", "search", "space")}
    for name, value in given.items():
        if name in _PLAIN:
            tables[_PLAIN[name][0]][_PLAIN[name][1]] = value
        elif name == "prompts":
            tables["load"][name] = os.path.abspath(os.path.expanduser(value))  # noqa: PTH100, PTH111
        elif name in ("concurrency", "rate"):
            tables["load"][name] = _values(value.replace(" ", ","))
        elif name == "space":
            tables["space"] = dict(map(_space_entry, value))
        else:
            tables["limits"] |= _limits(name, value)
    return {name: table for name, table in tables.items() if table}


def _values(text: str) -> list[Value]:
    return [setting_value(value.strip()) for value in _VALUE.findall(text)]


def _space_entry(text: str) -> tuple[str, list[Value]]:
    name, equals, values = text.partition("=")
    if not equals:
        raise InputError(f"--space {text}: write NAME=VALUE,VALUE, such as max_seqs=64,128")
    return name.strip(), _values(values)


def _limits(kind: str, texts: Sequence[str]) -> dict[str, float]:
    found = {}
    for text in texts:
        match = _LIMIT.fullmatch(text.strip().lower())
        if match is None:
            raise InputError(f"{kind} {text!r} is not a limit in ms, such as 500 or p99:2000")
        found[f"{kind}_{match[1] or 'mean'}_ms"] = float(match[2])
    return found
