"""Splits a command as the operator would type it, without running a shell."""

import os
import re
import shlex

from rocmtune.core.errors import InputError
from rocmtune.core.serving import secrets

_PIECE = re.compile(r"""'[^']*'|\\.|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*|.""", re.DOTALL)
_REFERENCE = re.compile(r"\\.|\$(?:\{(\w+)\}|([A-Za-z_]\w*))|(\$[({]|`)", re.DOTALL)
_MARKED = re.compile("\0(\\w+)\0")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_OUT_OF_REACH = ("docker", "podman", "nerdctl", "sudo", "ssh", "kubectl", "sbatch", "systemd-run")


def split(text: str) -> tuple[list[str], dict[str, str]]:
    """The words, and the variables that are set in front of them. `$NAME` and `~/` are expanded."""
    try:
        words = shlex.split(_with_references_marked(text))
    except ValueError as error:
        raise InputError(f"the command has {str(error).lower()}") from None
    env: dict[str, str] = {}
    while words and (words[0] in ("env", "nohup", "exec") or _ASSIGNMENT.fullmatch(words[0])):
        if match := _ASSIGNMENT.fullmatch(words.pop(0)):
            env[match[1]] = "" if secrets.is_secret(match[1]) else _expanded(match[2])
    return [_expanded(word) for word in secrets.withheld(words)], env


def check_program(command: list[str]) -> None:
    if not command:
        raise InputError("the command names no program")
    program = command[0].rpartition("/")[2]
    if program in _OUT_OF_REACH:
        raise InputError(
            f"a server started through {program} is not our child, so it could outlive a trial; "
            "run rocmtune where the server runs, and give the server's own command"
        )


def _with_references_marked(text: str) -> str:
    if "\0" in text:
        raise InputError("the command holds a NUL character")
    marked, bare = [], ""
    for piece in [*_PIECE.findall(text.replace("\r\n", "\n")), ""]:
        if piece in tuple("|&;<>"):
            raise InputError(
                f"the command holds `{piece}`, but no shell runs it; give only the server's own "
                "words, with any NAME=value in front"
            )
        if len(piece) == 1 and piece != "#":
            # A command that is copied from a web page can hold no-break spaces.
            bare += " " if piece.isspace() else piece
            continue
        marked.append(_REFERENCE.sub(_mark, bare))
        bare = ""
        if piece.startswith('"'):
            marked.append(_REFERENCE.sub(_mark, piece))
        elif piece != "\\\n" and not (piece.startswith("#") and not "".join(marked)[-1:].strip()):
            marked.append(piece)
    return "".join(marked)


def _mark(match: re.Match[str]) -> str:
    if match[3]:
        raise InputError(f"the command holds {match[3]}, but no shell runs it; write the value out")
    name = match[1] or match[2]
    return f"\0{name}\0" if name else match[0]


def _expanded(word: str) -> str:
    def value_of(match: re.Match[str]) -> str:
        if secrets.is_secret(match[1]):
            raise InputError(f"${match[1]} looks like a secret, which would be stored; export it")
        if match[1] not in os.environ:
            raise InputError(f"the command uses ${match[1]}, which is not exported")
        return os.environ[match[1]]

    home = os.path.expanduser(word) if word.startswith("~/") else word  # noqa: PTH111
    return _MARKED.sub(value_of, home)
