"""Defines an entry of a catalogue. docs/knobs.md describes each key for users."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from rocmtune.core.serving.knobs.conditions import plain
from rocmtune.core.serving.toml_tables import Listed, Table
from rocmtune.core.session.settings import Value

Limit = Literal[
    "host",
    "queue",
    "cache",
    "prefill",
    "decode",
    "attention",
    "experts",
    "gemm",
    "small kernels",
    "collectives",
]
"""A limit is what can hold a server back, and what a knob may therefore relieve."""
Cost = Literal["live", "launch", "compile", "build"]
"""A change can be made in a running server, or it takes a launch, or a launch that compiles the
model again, or one that may build kernels."""

USUAL_GAIN = 0.03
"""This gain is expected of a value that the operator asks for, or lists without a gain."""
_Gain = Annotated[float, Field(gt=0, le=10)]
_Release = Annotated[str, Field(pattern=r"^\d{1,9}(\.\d{1,9})*$")]
_Values = Annotated[Listed[Value], Field(max_length=64)]


def release_numbers(release: str) -> tuple[int, ...]:
    """Returns the leading numbers of a version, such as (0, 36, 0) for 0.36.0+rocm720."""
    match = re.match(r"\d+(\.\d+)*", release)
    return tuple(map(int, match[0].split("."))) if match else ()


class Case(BaseModel):
    """A case holds values that are worth trying under the same conditions."""

    model_config = Table.model_config
    values: _Values = []
    """A value that begins with `$` names values that are derived from the machine and the load."""
    gain: _Gain | None = None
    """Trying one of the values is expected to gain this share, where a loss counts as nothing."""
    why: str = ""
    where: Listed[str] = []
    """These must hold of the machine, the model, the load and the operator's command."""
    since: _Release | None = None
    before: _Release | None = None
    needs: Listed[str] = []
    """The server does not run with one of the values unless these hold of its other settings."""
    excludes: Listed[str] = []
    """Nor does it run if one of these holds."""
    idle_without: Listed[str] = []
    """The server runs, but the knob has no effect, unless these hold."""
    goes_with: dict[str, Value] = {}
    """These settings are changed together with one of the values, when that is first tried."""
    default: Value | None = None
    """The server takes this value where the knob is not set, so no launch is spent on it."""

    def is_in(self, release: str | None) -> bool:
        """Returns whether a release has this. An unknown release is taken for the newest."""
        if not (numbers := release_numbers(release or "")):
            return self.before is None
        is_too_early = self.since is not None and numbers < release_numbers(self.since)
        is_too_late = self.before is not None and numbers >= release_numbers(self.before)
        return not (is_too_early or is_too_late)


class Knob(Case):
    """A knob is a flag, a key of a JSON flag, or a variable. Its conditions bind all its cases."""

    name: Annotated[str, Field(max_length=200)]
    label: Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")] | None = None
    """This short name stands for a long one, in a space and wherever a trial is shown."""
    cases: Annotated[list[Case], Field(max_length=64)] = []
    lossy: bool | None = None
    """If this is not stated, the patterns for any framework decide by the name."""
    exact: _Values | None = None
    """A lossy knob changes no answer at these values."""
    addresses: Listed[Limit] = []
    cost: Cost = "launch"
    source: Listed[str] = []
    """The first file defines the knob, and any others its values."""

    @property
    def all_cases(self) -> list[Case]:
        return [self, *self.cases]

    def binding(self, value: Value) -> list[Case]:
        """Returns the knob and those of its cases whose conditions bind this value."""
        return [self, *(case for case in self.cases if plain(value) in map(plain, case.values))]


class LossyPattern(Table):
    """A pattern marks as lossy every setting that has it in its name, in any framework."""

    pattern: str
    exact: list[Value]
    why: str


class CatalogueFile(BaseModel):
    """A catalogue's file lists knobs, and may take in other files beside it."""

    model_config = Table.model_config
    include: list[str] = []
    knob: list[Knob] = []
    lossy: list[LossyPattern] = []
