"""Looks knobs up in a framework's catalogue, and tells which changes can alter answers."""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rocmtune.core.io.files import read_toml
from rocmtune.core.serving.argv import json_object
from rocmtune.core.serving.knobs.conditions import plain
from rocmtune.core.serving.knobs.knob import CatalogueFile, Knob, LossyPattern
from rocmtune.core.session.server_run import UNSET
from rocmtune.core.session.settings import Value

FORMAT_VERSION = 1
FOLDER = Path(__file__).parent
_FOR_ANY_FRAMEWORK = FOLDER / "lossy.toml"
_OFF: list[Value] = ["auto", "none", 0]


class Catalogue:
    """A catalogue holds what is known of one framework's settings."""

    def __init__(self, knobs: Sequence[Knob], patterns: Sequence[LossyPattern]) -> None:
        self._by_name = {knob.name: knob for knob in knobs}
        self._patterns = patterns
        self.labelled = {knob.label: knob.name for knob in self if knob.label}
        """This maps each label to its knob's name."""
        self.searched = {
            self.labelled.get(name, name)
            for knob in self
            for case in knob.all_cases
            if case.values
            for name in (knob.name, *case.goes_with)
        }
        """A default space can change these knobs. The others are only described."""

    def __iter__(self) -> Iterator[Knob]:
        return iter(self._by_name.values())

    def get(self, name: str) -> Knob | None:
        return self._by_name.get(name)

    def is_lossy(self, setting: str, value: Value) -> bool:
        """Returns whether changing a setting to this value can alter answers beyond rounding."""
        if (exact := self._exact_values(setting)) is not None:
            return plain(value) not in map(plain, exact)
        return any(
            self.is_lossy(f"{setting}.{key}", v if isinstance(v, Value) else json.dumps(v))
            for key, v in (json_object(value) or {}).items()
            if v is not None
        )

    def can_be_lossy(self, setting: str) -> bool:
        """Returns whether some value of a setting is lossy. A JSON flag's keys count apart."""
        return self._exact_values(setting) is not None

    def _exact_values(self, setting: str) -> list[Value] | None:
        """Returns the values at which a lossy setting is exact, or None if it is never lossy."""
        knob = self.get(setting)
        if knob and knob.lossy is False:
            return None
        if knob and knob.exact is not None:
            return [UNSET, *knob.exact]
        name = re.sub(r"\W+", "_", setting).strip("_").lower()
        for each in self._patterns:
            if re.search(each.pattern, name):
                return each.exact
        return [UNSET, *_OFF] if knob and knob.lossy else None


def catalogue_of(file: str | None, own_knobs: Sequence[Mapping[str, Any]] = ()) -> Catalogue:
    """Returns the catalogue in a file, with the operator's own entries laid over it."""
    return _catalogue(FOLDER / file if file else None, json.dumps(own_knobs))


@functools.cache
def _catalogue(path: Path | None, own_knobs: str) -> Catalogue:
    knobs = {knob.name: knob for knob in (_knobs_in(path) if path else ())}
    for entry in json.loads(own_knobs):
        knobs[entry["name"]] = _overlaid(knobs.get(entry["name"]), entry)
    return Catalogue(list(knobs.values()), _read(_FOR_ANY_FRAMEWORK).lossy)


def _overlaid(built_in: Knob | None, entry: Mapping[str, Any]) -> Knob:
    """Returns a knob with the entry's keys in place of its own.

    The entry's values replace those of the knob's cases too. A case that has one of them keeps its
    rules for it.
    """
    fields = built_in.model_dump(exclude_unset=True) if built_in else {}
    if "values" in entry:
        wanted = entry["values"] if isinstance(entry["values"], list) else [entry["values"]]
        for case in fields.get("cases", []):
            case["values"] = [value for value in case.get("values", []) if value in wanted]
    return Knob.model_validate(fields | dict(entry))


def _knobs_in(path: Path) -> list[Knob]:
    file = _read(path)
    return [*file.knob, *(k for name in file.include for k in _knobs_in(path.with_name(name)))]


@functools.cache
def _read(path: Path) -> CatalogueFile:
    return CatalogueFile.model_validate(read_toml(path, FORMAT_VERSION))
