"""Reads a command as the operator would type or paste it, without running a shell."""

import os
import re
import shlex
from dataclasses import dataclass, field

from rocmtune.core import secrets
from rocmtune.core.errors import InputError
from rocmtune.core.serving.argv import is_flag

_PIECE = re.compile(r"""'[^']*'|\\.|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*|&&|.""", re.DOTALL)
_REFERENCE = re.compile(
    r"\\.|\$(?:\{(\w+)(?::?-([^{}$`\"' ]*))?\}|([A-Za-z_]\w*))|(\$[({]|`)", re.DOTALL
)
# No command holds a NUL, so it marks a variable, and its default, until the words are split.
_MARKED = re.compile("\0(\\w+)(?:=([^\0]*))?\0")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SEPARATORS = ("\n", ";", "&&")
_PREFIXES = ("env", "nohup", "exec")
_OUT_OF_REACH = ("docker", "podman", "nerdctl", "sudo", "ssh", "kubectl", "sbatch", "systemd-run")
_NEED_A_SHELL = ("source", ".", "if", "for", "while", "case", "function", "ulimit", "alias", "eval")


@dataclass
class PastedCommand:
    """A pasted command holds a server's words, and what the lines before them set up."""

    words: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    unset: list[str] = field(default_factory=list)
    folder: str = "."


def split(text: str) -> PastedCommand:
    """Reads a command, before which lines of `export`, `unset`, `cd`, `set` or assignments may
    come.

    A variable that is not exported stays marked in the result, since it may be a secret's value.
    `require_known` refuses the others.
    """
    found, in_shell = PastedCommand(), dict(os.environ)
    statements = _statements(text)
    used = {match[1] for _, words in statements for match in _MARKED.finditer(" ".join(words))}

    def expanded(word: str) -> str:
        def value_of(match: re.Match[str]) -> str:
            name, default = match.groups()
            is_given_here = in_shell.get(name) != os.environ.get(name)
            if (
                secrets.is_secret(name)
                and not is_given_here
                and (in_shell.get(name) or not default)
            ):
                return secrets.reference(name)
            value = in_shell.get(name) or (in_shell.get(name) if default is None else default)
            return match[0] if value is None else value

        home = os.path.expanduser(word) if word.startswith("~/") else word  # noqa: PTH111
        return _MARKED.sub(value_of, home)

    def assign(word: str, *, is_exported: bool) -> None:
        name, equals, value = word.partition("=")
        in_shell[name] = expanded(value) if equals else in_shell.get(name, "")
        if is_exported or name in os.environ or secrets.is_secret(name):
            found.env[name] = in_shell[name]

    for separator, words in statements:
        first, rest = words[0], words[1:]
        if found.words:
            _check_continuation(found.words, separator, first)
            found.words += map(expanded, words)
        elif first == "export":
            for word in (word for word in rest if not word.startswith("-")):
                assign(word, is_exported=True)
        elif first == "unset":
            found.unset += rest
            for name in rest:
                in_shell.pop(name, None)
                found.env.pop(name, None)
        elif first == "cd" and len(rest) == 1:
            found.folder = os.path.join(found.folder, expanded(rest[0]))  # noqa: PTH118
        elif all(map(_ASSIGNMENT.fullmatch, words)):
            # One that the command never uses can only be meant for the server.
            for word in words:
                assign(word, is_exported=word.partition("=")[0] not in used)
        elif first != "set":
            while words and (words[0] in _PREFIXES or _ASSIGNMENT.fullmatch(words[0])):
                if match := _ASSIGNMENT.fullmatch(words.pop(0)):
                    found.env[match[1]] = expanded(match[2])
            found.words = list(map(expanded, words))
            if found.words:
                check_program(found.words)
    return found


def require_known(*texts: str) -> None:
    """Raises InputError if a text still uses a variable that is not exported."""
    if match := _MARKED.search(" ".join(texts)):
        raise InputError(f"the command uses ${match[1]}, which is not exported")


def check_program(command: list[str]) -> None:
    """Raises InputError if the program needs a shell, or starts the server out of our reach."""
    if not command:
        raise InputError("the command names no program")
    program = command[0].rpartition("/")[2]
    if program in _OUT_OF_REACH:
        raise InputError(
            f"a server started through {program} is not our child, so it could outlive a trial; "
            "run rocmtune where the server runs, and give the server's own command"
        )
    if command[0] in _NEED_A_SHELL:
        raise InputError(
            f"the command holds `{program}`, but no shell runs it; run that line yourself first, "
            "and give the server's own command"
        )


def _check_continuation(so_far: list[str], separator: str, word: str) -> None:
    """Refuses a second command, but not a line whose backslash was lost in pasting."""
    awaits_a_value = is_flag(so_far[-1]) or so_far[-1] == "serve"
    is_a_statement = word in ("export", "unset", "cd")
    if separator != "\n" or is_a_statement or not (is_flag(word) or awaits_a_value):
        raise InputError(
            f"`{os.path.basename(so_far[0])}` is followed by a second command, and no shell runs "  # noqa: PTH119
            "them; give only the server's own, with any `export` lines before it"
        )


def _statements(text: str) -> list[tuple[str, list[str]]]:
    """Returns the words of each statement, with the separator that came before it."""
    if "\0" in text:
        raise InputError("the command holds a NUL character")
    found, marked, bare, separator = [], [], "", "\n"
    for piece in [*_PIECE.findall(text.replace("\r\n", "\n")), "\n"]:
        if piece in tuple("|&<>"):
            raise InputError(
                f"the command holds `{piece}`, but no shell runs it; give only the server's own "
                "words, with any NAME=value in front"
            )
        if len(piece) == 1 and piece not in ("#", *_SEPARATORS):
            # A command that is copied from a web page can hold no-break spaces.
            bare += " " if piece.isspace() else piece
            continue
        marked.append(_REFERENCE.sub(_mark, bare))
        bare = ""
        if piece in _SEPARATORS:
            try:
                words = shlex.split("".join(marked))
            except ValueError as error:
                raise InputError(f"the command has {str(error).lower()}") from None
            if words:
                found.append((separator, words))
            marked, separator = [], piece if words or piece != "\n" else separator
        elif piece.startswith('"'):
            marked.append(_REFERENCE.sub(_mark, piece))
        elif piece != "\\\n" and not (piece.startswith("#") and not "".join(marked)[-1:].strip()):
            marked.append(piece)
    return found


def _mark(match: re.Match[str]) -> str:
    if match[4]:
        raise InputError(f"the command holds {match[4]}, but no shell runs it; write the value out")
    name, default = match[1] or match[3], "" if match[2] is None else f"={match[2]}"
    return f"\0{name}{default}\0" if name else match[0]
