"""Reads and writes a run file's [accuracy] table, and the flags that stand for its values."""

import contextlib
import json
import os
import re
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from rocmtune.core import secrets
from rocmtune.core.errors import InputError
from rocmtune.core.io.display import parse_duration_s
from rocmtune.core.io.files import LARGEST_INPUT_BYTES
from rocmtune.core.serving.accuracy import noninferiority, questions
from rocmtune.core.serving.toml_tables import Table, toml_line
from rocmtune.core.session import places
from rocmtune.core.session.accuracy import USUAL_MAX_LOSS, Gate, points_text

_KEY_OF_FLAG = {"accuracy": "questions", "accuracy_command": "command", "max_loss": "max_loss"}
FLAGS = tuple(_KEY_OF_FLAG)
_OF_QUESTIONS = ("limit", "chat", "max_tokens", "concurrency", "request")
_MOST_LOSS = 0.25
# This is an assumption for advice, and decides nothing.
_USUAL_SHARE_FLIPPING = 0.05
_SHELL_OPERATORS = re.compile(r"\|\|?|&&?|;|\d?>>?(&\d)?|<")
_DEFINITIONS = (".py", ".yaml", ".yml", ".jsonl")

At = Callable[[str, str], contextlib.AbstractContextManager[None]]
"""Gives an InputError that is raised in its block the place of a table's key."""


class AccuracyTable(Table):
    """The [accuracy] table names the gate that a lossy change must pass."""

    questions: str | None = None
    command: str | list[str] | None = None
    max_loss: float | str = USUAL_MAX_LOSS
    limit: int | None = Field(None, ge=1)
    chat: bool | None = None
    max_tokens: int | None = Field(None, ge=1)
    concurrency: int | None = Field(None, ge=1, le=512)
    request: dict[str, Any] = Field(default_factory=dict)
    timeout: float | str | None = None
    folder: str = "."


def entry_of_flag(name: str, value: str) -> dict[str, Any]:
    """Returns a flag's keys. Its paths are relative to the working folder, not to a run file."""
    if name == "accuracy":
        return {"questions": os.path.abspath(os.path.expanduser(value))}  # noqa: PTH100, PTH111
    folder = {"folder": str(Path.cwd())} if name == "accuracy_command" else {}
    return {_KEY_OF_FLAG[name]: value, **folder}


def keys_replaced_by(given: Mapping[str, Any]) -> list[str]:
    if "command" in given:
        return ["questions", *_OF_QUESTIONS]
    return ["command", "timeout", "folder"] if "questions" in given else []


def gate_of(
    table: AccuracyTable, home: Path, withholder: secrets.Withholder, at: At
) -> Gate | None:
    """Returns the gate that the table describes, or None if the table is empty."""
    given = table.model_fields_set
    if not given:
        return None
    kind = "command" if table.questions is None else "questions"
    with at("accuracy", "command" if table.command else next(iter(given))):
        if (table.questions is None) == (table.command is None):
            raise InputError(
                "an accuracy gate needs either questions (--accuracy) or a command "
                "(--accuracy-command)"
            )
    for key in given.intersection(keys_replaced_by({kind: True})):
        with at("accuracy", key):
            raise InputError(f"{key} does not apply to a gate that has {kind} = …")
    with at("accuracy", "max_loss"):
        fields: dict[str, Any] = {"max_loss": _max_loss(table.max_loss)}
    if table.questions is not None:
        fields["questions"] = str(home / os.path.expanduser(table.questions))  # noqa: PTH111
        fields |= table.model_dump(include=set(_OF_QUESTIONS))
        with at("accuracy", "request"):
            try:
                request = json.dumps(table.request, allow_nan=False)
            except (TypeError, ValueError) as error:
                raise InputError(f"request: {error}") from None
        fields["request"] = json.loads(withholder.in_text(request))
    else:
        folder = (home / os.path.expanduser(table.folder)).resolve()  # noqa: PTH111
        with at("accuracy", "command"):
            words = _words_of(table.command or "", folder)
        fields |= {"command": tuple(withholder.in_command(words)), "folder": str(folder)}
        if table.timeout is not None:
            with at("accuracy", "timeout"):
                fields["timeout_s"] = parse_duration_s(str(table.timeout))
    return as_it_is_now(Gate(**fields))


def as_it_is_now(gate: Gate) -> Gate:
    """Returns the gate with the digests of what its files hold now."""
    if gate.questions is None:
        asked: object = gate.command
        found: dict[str, object] = {"files": _files_named_by(gate)}
    else:
        listed = questions.read_questions(Path(gate.questions), gate.limit)
        asked = [[(q.key, q.answers) for q in listed], gate.chat, gate.max_tokens, gate.request]
        found = {"count": len(listed), "chance": questions.chance_of(listed)}
    digest = places.digest(json.dumps(asked, sort_keys=True).encode())
    return gate.model_copy(update={"digest": digest, **found})


def check_the_size(gate: Gate, confidence: float) -> list[str]:
    """Refuses a file that could pass nothing, and notes one that would seldom pass a change."""
    if gate.count is None:
        return []
    alpha = noninferiority.alpha_for(confidence, 0)
    if reason := noninferiority.why_too_few(gate.count, gate.max_loss, alpha):
        raise InputError(reason)
    needed = noninferiority.questions_needed(gate.max_loss, _USUAL_SHARE_FLIPPING, alpha)
    if gate.count >= needed:
        return []
    chance = noninferiority.chance_to_pass(gate.count, gate.max_loss, _USUAL_SHARE_FLIPPING, alpha)
    return [
        f"the accuracy gate is small: on {gate.count} questions, a harmless change that flips "
        f"{_USUAL_SHARE_FLIPPING:.0%} of the answers passes about {chance:.0%} of the time; "
        f"{needed} questions would make that {noninferiority.POWER:.0%}"
    ]


def lines_of(gate: Gate | None, home: Path) -> list[str]:
    """Returns the table for a run file that is to lie in the folder `home`."""
    path, command = gate and gate.questions, gate and shlex.join(gate.command)
    max_loss = gate.max_loss if gate else USUAL_MAX_LOSS
    is_elsewhere = gate and command and Path(gate.folder) != home.resolve()
    return [
        "[accuracy]",
        "# With a gate, lossy settings such as fp8 are searched too, and kept if they pass it.",
        toml_line("questions", path or "gsm8k.jsonl", "with their answers", is_set=bool(path)),
        toml_line(
            "command",
            command or "python score.py {url} {model}",
            "prints a score, in place of questions",
            is_set=bool(command),
        ),
        *([toml_line("folder", gate.folder, "where it runs")] if gate and is_elsewhere else []),
        toml_line(
            "max_loss",
            max_loss,
            f"a loss of over {points_text(max_loss)} must be ruled out",
            is_set=gate is not None,
        ),
    ]


def _max_loss(given: float | str) -> float:
    text = str(given).strip()
    with contextlib.suppress(ValueError):
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 1e-6 <= share <= _MOST_LOSS:
            return share
    raise InputError(
        f"max_loss is {text}; it should be above 0 and at most {_MOST_LOSS}, such as 0.02 or 2% "
        "for two points of the score"
    )


def _words_of(command: str | Sequence[str], folder: Path) -> list[str]:
    try:
        words = shlex.split(command.replace("\\\n", " ")) if isinstance(command, str) else command
    except ValueError as error:
        raise InputError(f"the gate's command cannot be read: {str(error).lower()}") from None
    if operator := next(filter(_SHELL_OPERATORS.fullmatch, words), None):
        raise InputError(f"no shell runs the gate's command, so put its {operator} into a script")
    if not any("{url}" in word or "{port}" in word for word in words):
        raise InputError(
            "the gate's command must take {url} or {port}, as every launch has another address"
        )
    words = [os.path.expanduser(word) for word in words]  # noqa: PTH111
    program = next((word for word in words if not re.match(r"\w+=", word)), "")
    if not shutil.which(folder / program if "/" in program else program):
        raise InputError(f"the gate's program {program!r} is not found, or is not executable")
    return words if program == words[0] else ["env", *words]


def _files_named_by(gate: Gate) -> dict[str, str]:
    """Returns a digest of each file that the command names, and of the tasks in a named folder."""
    found = {}
    for name in (part for word in gate.command for part in re.split(r"[=,]", word) if part):
        with contextlib.suppress(OSError, ValueError):
            path = Path(gate.folder, name)
            inside = path.iterdir() if path.is_dir() else ()
            for file in [path, *sorted(each for each in inside if each.suffix in _DEFINITIONS)]:
                if file.is_file() and file.stat().st_size <= LARGEST_INPUT_BYTES:
                    found[str(file)] = places.digest(file.read_bytes())
    return found
