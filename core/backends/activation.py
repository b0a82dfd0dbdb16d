"""The steps that make a stack load an export, and the shell text that is rendered from them."""

import json
import os
import re
import shlex
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from rocmtune.core.errors import InputError
from rocmtune.core.io.files import read_text

SCRIPT_NAME = "activate.sh"
SCRIPT_SUFFIX = ".prepare.py"
"""The name of a script that `RunScript` runs ends in this, so that a bundle can find it."""
_ONCE_PREFIX = "# once: "
_FLAG_LINE = re.compile(r"# add to `[^`]+`: (--\S+) (\S+)\s*")


class Step(ABC):
    """A step is one thing that must be done before a stack loads an export.

    Steps are compared by value, and are pickled for the worker that checks an export.
    """

    kind: ClassVar[Literal["shell", "once", "python"]] = "shell"
    """Its lines are shell for every start, shell to run once, or Python for the user's program."""

    @abstractmethod
    def lines(self) -> list[str]:
        """Returns the lines that a user runs to take this step."""

    @abstractmethod
    def apply(self) -> None:
        """Takes the step in this process, without changing anything that is installed."""


@dataclass(frozen=True)
class SetVariable(Step):
    """This step sets an environment variable."""

    name: str
    value: str

    def lines(self) -> list[str]:
        return [f"export {self.name}={shlex.quote(self.value)}"]

    def apply(self) -> None:
        os.environ[self.name] = self.value


@dataclass(frozen=True)
class ExtendPath(SetVariable):
    """This step adds a folder to the end of a variable that lists folders."""

    def lines(self) -> list[str]:
        return [f'export {self.name}="{_earlier_part(self.name)}"{shlex.quote(self.value)}']

    def apply(self) -> None:
        os.environ[self.name] = joined(os.environ.get(self.name, ""), self.value)


def joined(*lists: str) -> str:
    """Returns one list of folders with the entries of all these, each once."""
    entries = (entry for each in lists for entry in each.split(os.pathsep))
    return os.pathsep.join(dict.fromkeys(filter(None, entries)))


def _earlier_part(name: str) -> str:
    """Returns shell for a list as it is, with the separator that one more entry needs."""
    return f"${{{name}:+${name}:}}"


@dataclass(frozen=True)
class RunScript(Step):
    """This step runs a Python script that prepares a table, and that fails if it is unsafe."""

    path: Path
    guarded_variables: tuple[str, ...]
    """The shell unsets these if the script fails, so that the stack does not load the table."""

    def lines(self) -> list[str]:
        variables = " ".join(self.guarded_variables)
        return [f"python3 {shlex.quote(str(self.path))} || unset {variables}"]

    def apply(self) -> None:
        subprocess.run([sys.executable, str(self.path)], check=True)


@dataclass(frozen=True)
class AddFlag(Step):
    """This step adds a flag to the server's command, which only the user can do."""

    program: str
    flag: str
    value: str

    @property
    def words(self) -> str:
        return f"{self.flag} {shlex.quote(self.value)}"

    def lines(self) -> list[str]:
        return [f"# add to `{self.program}`: {self.words}"]

    def apply(self) -> None:
        """Does nothing, as a flag is no part of a process's state."""


@dataclass(frozen=True)
class LeaveFlag(Step):
    """This step says that a flag is best as it is, whatever an earlier export has advised."""

    flag: str

    def lines(self) -> list[str]:
        return []

    def apply(self) -> None:
        """Does nothing, as a flag is no part of a process's state."""


@dataclass(frozen=True)
class _Commented(Step):
    step: Step

    def lines(self) -> list[str]:
        return [f"# {line}" for line in ("in Python, before compiling:", *self.step.lines())]

    def apply(self) -> None:
        self.step.apply()


def for_shell(steps: Iterable[Step]) -> list[Step]:
    """Returns the same steps, with any Python rendered as comments, so that a shell can run all."""
    return [_Commented(step) if step.kind == "python" else step for step in steps]


def lines_of(steps: Iterable[Step]) -> list[str]:
    """Returns the lines that a user runs to take all of the steps, in order."""
    return [line for step in steps for line in step.lines()]


def variables_of(steps: Iterable[Step]) -> dict[str, str]:
    """Returns the environment variables that the steps set."""
    return {step.name: step.value for step in steps if isinstance(step, SetVariable)}


def flags_of(steps: Iterable[Step]) -> dict[str, str]:
    """Returns the flags that the steps add to a server's command."""
    return {step.flag: step.value for step in steps if isinstance(step, AddFlag)}


def script_text(steps: Sequence[Step], path: Path) -> str:
    """Returns the text of the activation script at `path`, which is sourced before every start.

    Steps that are to be taken once become comments. The lines that the file has already are kept
    unless a step replaces them, so that another session's tables stay active.
    """
    lines = [
        _ONCE_PREFIX + line if step.kind == "once" else line
        for step in steps
        for line in step.lines()
    ]
    replaced = {line.partition("=")[0] for line in lines}
    decided = {step.flag for step in steps if isinstance(step, AddFlag | LeaveFlag)}

    def is_kept(line: str) -> bool:
        if flag := _FLAG_LINE.fullmatch(line):
            return flag[1] not in decided
        return bool(line.strip()) and line[0] != "#" and line.partition("=")[0] not in replaced

    earlier = read_text(path).splitlines() if path.is_file() else []
    return "".join(f"{line}\n" for line in (*filter(is_kept, earlier), *lines))


def read_flags(script: Path) -> dict[str, str]:
    """Returns the flags that an activation script asks the user to add to the server's command."""
    found = map(_FLAG_LINE.fullmatch, read_text(script).splitlines())
    return {each[1]: each[2] for each in found if each}


def read_variables(script: Path) -> dict[str, str]:
    """Returns the variables that an activation script sets, without running it.

    It serves `verify --change`, which is given a folder and no session. Raises InputError if the
    export cannot be switched on for one launch alone.
    """
    lines = [line.removeprefix(_ONCE_PREFIX) for line in read_text(script).splitlines()]
    if any(line.startswith("cp ") for line in lines):
        raise InputError(
            f"{script} needs a file copied into AITER's package, which the baseline would read "
            "too; tune without those winners: rocmtune prune DIR provider=triton"
        )
    variables = {}
    for line in [line for line in lines if line.startswith("export ")]:
        try:
            name, _, value = shlex.split(line)[1].partition("=")
        except (ValueError, IndexError):
            raise InputError(f"{script.parent}: cannot read the line {json.dumps(line)}") from None
        variables[name] = value.removeprefix(_earlier_part(name))
    return variables
