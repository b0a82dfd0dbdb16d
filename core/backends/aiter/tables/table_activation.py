"""The steps that make AITER load a table, and the script that makes it safe to do so.

Two kinds of row need more than AITER's variable. A CK or Opus row is compiled into one of its
modules, and a hipBLASLt row holds a number that means something to only one build of that library.
"""

import dataclasses
import json
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Annotated

from pydantic import StringConstraints, TypeAdapter, ValidationError

from rocmtune.core.backends.activation import SCRIPT_SUFFIX, RunScript, SetVariable, Step
from rocmtune.core.backends.aiter.tables import prepare_script
from rocmtune.core.backends.aiter.tables.kinds import TableKind
from rocmtune.core.backends.export import Export
from rocmtune.core.errors import InputError
from rocmtune.core.io.files import read_text

JIT_VARIABLE = "AITER_JIT_DIR"
_NEEDS_LINE = re.compile(r"^NEEDS = (.*)$", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Needs:
    """The needs are what a table's rows count on."""

    modules: list[Annotated[str, StringConstraints(pattern=r"^\w+$")]]
    """These modules must be built from the table."""
    built_in: str = ""
    """This is the operator's own AITER_JIT_DIR, if that is where the other modules are."""
    hipblaslt: dict[str, str] | None = None
    """This identifies the build that the table's solution numbers belong to."""


def script_beside(table: Path) -> Path:
    return table.with_name(table.name.removesuffix(".csv") + SCRIPT_SUFFIX)


def activation(kind: TableKind, table: Path, needs: Needs, taken_in: Sequence[Path]) -> Export:
    """Returns the steps that load a table, with the script to write beside it if it needs one.

    `taken_in` are the tables whose rows it includes, and so whose needs it inherits.
    """
    if table != Path("-") and ":" in str(table.absolute()):
        raise InputError(f"{table}: AITER splits a table's path at each `:`; write it elsewhere")
    table = table.absolute()
    if Path(needs.built_in).name == prepare_script.JIT_FOLDER:
        needs = dataclasses.replace(needs, built_in="")
    for other in taken_in:
        needs = _with_those_of(other, needs)
    steps: list[Step] = [SetVariable(kind.variable, str(table))]
    if not needs.modules and not needs.hipblaslt:
        return Export(steps=steps)
    variables = [kind.variable]
    if needs.modules:
        folder = table.parent / prepare_script.JIT_FOLDER
        steps.append(SetVariable(JIT_VARIABLE, str(folder)))
        variables.append(JIT_VARIABLE)
    script = script_beside(table)
    steps.append(RunScript(script, tuple(variables)))
    return Export({script: _script_for(table, needs)}, steps)


def prepare(table: Path) -> None:
    """Does what the table's script would, without running a file that someone else wrote."""
    if needs := _needs_of(table):
        try:
            prepare_script.prepare(table, dataclasses.asdict(needs))
        except (prepare_script.UnsafeTableError, OSError) as error:
            raise InputError(f"{table} must not be used: {error}") from None


def _script_for(table: Path, needs: Needs) -> str:
    source = resources.files(__package__).joinpath("prepare_script.py").read_text()
    # JSON without null is Python too.
    literal = json.dumps(dataclasses.asdict(needs) | {"hipblaslt": needs.hipblaslt or {}})
    return f"{source}\n\nNEEDS = {literal}\nmain(Path(__file__).with_name({table.name!r}), NEEDS)\n"


def _needs_of(table: Path) -> Needs | None:
    script = script_beside(table)
    if not script.is_file():
        return None
    line = _NEEDS_LINE.search(read_text(script))
    try:
        return TypeAdapter(Needs).validate_json(line[1] if line else "")
    except ValidationError:
        raise InputError(f"{script} does not say what {table.name} needs; was it edited?") from None


def _with_those_of(table: Path, needs: Needs) -> Needs:
    if (theirs := _needs_of(table)) is None:
        return needs
    if needs.hipblaslt and theirs.hipblaslt and needs.hipblaslt != theirs.hipblaslt:
        raise InputError(
            f"{table} holds rows for another build of hipBLASLt, and no one build can run both "
            "sets; leave that table out, or write to a new place"
        )
    return Needs(
        sorted({*needs.modules, *theirs.modules}),
        needs.built_in or theirs.built_in,
        needs.hipblaslt or theirs.hipblaslt,
    )
