"""Reads the TOML file that describes a server's run, and the flags that stand for its values."""

import contextlib
import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, ValidationError

from rocmtune.core.errors import InputError
from rocmtune.core.io.files import read_text, read_toml
from rocmtune.core.secrets import NOTIFY_VARIABLE
from rocmtune.core.serving.accuracy import gate_table
from rocmtune.core.serving.accuracy.gate_table import AccuracyTable
from rocmtune.core.serving.argv import setting_value
from rocmtune.core.serving.toml_tables import Listed, Table
from rocmtune.core.serving.traffic import load_table
from rocmtune.core.serving.traffic.load_table import LoadTable
from rocmtune.core.session.settings import Value

FORMAT_VERSION = 1
TomlTables = dict[str, dict[str, Any]]


_PLAIN_FLAGS = {
    **{name: ("server", name) for name in ("command", "framework", "model", "gpus")},
    **{name: ("search", name) for name in ("objective", "allow_lossy", "knobs")},
}
RUN_FLAGS = (*_PLAIN_FLAGS, *load_table.FLAGS, *gate_table.FLAGS, "ttft", "tpot", "space")
_LIMIT = re.compile(r"(?:(mean|median|p[\d.]+)[:=])?(\d+(?:\.\d+)?) ?(?:ms)?")
# Not the commas inside a JSON value.
_VALUE = re.compile(r"\{.*?\}(?=,|$)|\[.*?\](?=,|$)|[^,]+")


class ServerTable(Table):
    """The [server] table gives the baseline's command, and where and on what it runs."""

    command: str | list[str] | None = None
    framework: str | None = None
    model: str | None = None
    gpus: int | list[int] | None = None
    env: dict[str, Value] = Field(default_factory=dict)
    folder: str = "."
    origin: str | None = None
    check_flags: bool = True


class SearchTable(Table):
    """The [search] table says what is sought. It also takes any of `rocmtune settings`."""

    model_config = ConfigDict(extra="allow")
    objective: str = "tok_s_per_gpu"
    time: str | float | None = None
    default_space: bool | None = None
    knobs: str | None = None
    allow_lossy: bool = False


class RunFile(Table):
    """A run file holds its tables, whose keys and types are checked."""

    server: ServerTable = Field(default_factory=ServerTable)
    load: LoadTable = Field(default_factory=LoadTable)
    limits: dict[str, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)
    accuracy: AccuracyTable = Field(default_factory=AccuracyTable)
    search: SearchTable = Field(default_factory=SearchTable)
    space: dict[str, Annotated[Listed[Value], Field(min_length=1)]] = Field(default_factory=dict)


_KEYS = {
    "server": list(ServerTable.model_fields),
    "load": list(LoadTable.model_fields),
    "search": list(SearchTable.model_fields),
    "accuracy": list(AccuracyTable.model_fields),
}
_OTHER_NAMES = {"isl": "input_tokens", "osl": "output_tokens", "rates": "rate", "slo": "limits"}


def is_run_file(name: str) -> bool:
    return name.lower().endswith(".toml")


def suggestion(name: str, known: Sequence[str]) -> str:
    """Returns the known name that was probably meant, or else all of them, as part of a message."""
    close = difflib.get_close_matches(_OTHER_NAMES.get(name, name.lower()), known, n=1)
    return f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"


class Source:
    """A source is a run file, with whatever the command line puts in place of its values."""

    def __init__(self, path: Path | None, given: TomlTables) -> None:
        self.path, self._given = path, given
        self._text = "\n".join(read_text(path).splitlines()) if path else ""
        tables = read_toml(path, FORMAT_VERSION) if path else {}
        for table, values in given.items():
            if isinstance(found := tables.setdefault(table, {}), dict):
                for name in load_table.keys_replaced_by(values) if table == "load" else ():
                    found.pop(name, None)
                for name in gate_table.keys_replaced_by(values) if table == "accuracy" else ():
                    found.pop(name, None)
                found |= values
        self.tables = self._validated(tables)

    @contextlib.contextmanager
    def at(self, table: str, key: str = "") -> Iterator[None]:
        """Gives an InputError that is raised in the block the place of this key."""
        try:
            yield
        except InputError as error:
            raise self.error(table, key, str(error)) from None

    def is_given(self, table: str, key: str) -> bool:
        """Returns whether the command line has put a value in place of this key's."""
        return key in self._given.get(table, {})

    def error(self, table: str, key: str, cause: str) -> InputError:
        """Returns an error that names the key's line, if its value came from the file."""
        if self.path is None or self.is_given(table, key):
            return InputError(cause)
        heading = re.search(rf"^[ \t]*\[? *{re.escape(table)}\b", self._text, re.MULTILINE)
        pattern = re.compile(rf"""^[ \t]*["']?{re.escape(key)}["']?[ \t]*[=.]""", re.MULTILINE)
        found = (key and heading and pattern.search(self._text, heading.start())) or heading
        line = f", line {self._text.count(chr(10), 0, found.start()) + 1}" if found else ""
        return InputError(f"{self.path}{line}: {cause}")

    def _validated(self, tables: Mapping[str, Any]) -> RunFile:
        try:
            return RunFile.model_validate(tables)
        except ValidationError as error:
            problem = error.errors()[0]
        table, key = (*map(str, problem["loc"]), "")[:2]
        if problem["type"] == "extra_forbidden":
            raise self.error(table, key, _unknown(table, key))
        cause = problem["msg"].replace("Input should", "should").partition(" or instance of")[0]
        if table == "space" and key:
            cause = "should be a list of numbers, strings or booleans, with one at least"
        elif key == "env":
            cause = "should be a table of strings or numbers"
        elif key == "gpus":
            cause = "should be a count, or a list of GPU numbers"
        raise self.error(table, key, f"{key or table}: {cause[0].lower()}{cause[1:]}")


def _unknown(table: str, key: str) -> str:
    name = key or table
    if name.startswith("notif"):
        return f"notification addresses are secrets, so they go in ${NOTIFY_VARIABLE}, not here"
    home = next((other for other, keys in _KEYS.items() if name in keys), None)
    # The table [limit] is a misspelt [limits], and not the accuracy gate's key.
    if home and (key or f"{table}s" not in RunFile.model_fields):
        return f"{name} belongs under [{home}]"
    if key:
        return f"[{table}] has no key {key!r}; {suggestion(key, _KEYS[table])}"
    return f"there is no table {table!r}; {suggestion(table, list(RunFile.model_fields))}"


def tables_of_flags(values: Mapping[str, Any]) -> TomlTables:
    """Returns the values of flags or of a form in the shape of a run file's tables."""
    given = {name: value for name, value in values.items() if value not in (None, False, ())}
    tables: TomlTables = {name: {} for name in RunFile.model_fields}
    for name, value in given.items():
        if name in _PLAIN_FLAGS:
            tables[_PLAIN_FLAGS[name][0]][_PLAIN_FLAGS[name][1]] = value
        elif name in load_table.FLAGS:
            tables["load"] |= load_table.entry_of_flag(name, value)
        elif name in gate_table.FLAGS:
            tables["accuracy"] |= gate_table.entry_of_flag(name, value)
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
