"""Finds a server's command and variables in what people paste or keep in a file. Nothing is run."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rocmtune.core import secrets
from rocmtune.core.errors import InputError
from rocmtune.core.io.display import counted, printable, shortened, without_escapes
from rocmtune.core.io.files import read_text
from rocmtune.core.serving import adapters, setting_kinds
from rocmtune.core.serving.deployments import launchers, manifests, origins, shell
from rocmtune.core.serving.deployments.shell_syntax import ShellSyntaxError
from rocmtune.core.serving.deployments.state import Command, Reading, Scope
from rocmtune.core.serving.deployments.text import UNKNOWN, Text, shown, unknown
from rocmtune.core.session.origin import Origin

_FENCED = re.compile(r"^[ \t]*```[^`\n]*\n(.*?)(?:^[ \t]*```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)
_STARTS_AS_YAML = re.compile(
    r"""(?:[^\S\n]*(?:#.*)?\n)*\s*(?:---|\{\s*"|\{\{|(?:- +)?["']?[\w.-]+["']?:\s)"""
)
_TYPOGRAPHY = re.compile(r"[\u2018\u2019\u201c\u201d]|-?[\u2010-\u2015\u2212]")
_OUT_OF_REACH = ("docker", "podman", "nerdctl", "sudo", "ssh", "kubectl", "sbatch", "systemd-run")
_NEED_A_SHELL = ("source", ".", "ulimit", "alias", "eval")
_IMPORT_IT = "`rocmtune init --from-command` takes the server's own command out of such a text"
_MOST_LISTED = 8


class SeveralServersError(InputError):
    """The source starts servers, and the operator has yet to say which one is meant."""


@dataclass(frozen=True)
class Deployment:
    """A deployment holds a server's words, and what its source sets up before it starts.

    A value that the source leaves open is marked in its word, as `text.UNKNOWN` describes.
    """

    words: list[str]
    env: dict[str, str] = field(default_factory=dict, repr=False)
    unset: tuple[str, ...] = ()
    folder: str = "."
    why_unknown: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    """These say what was left out."""
    origin: Origin | None = None

    def open_values(self, *texts: str) -> dict[str, str]:
        """Returns the name of each value that these texts leave open, with the reason."""
        names = [name.lstrip("*") for name in UNKNOWN.findall(" ".join(texts))]
        return {name: self.why_unknown.get(name, "is not exported") for name in names}


def from_file(path: Path, framework: str | None = None, choice: str | None = None) -> Deployment:
    """Returns the server that a script or a manifest starts. `choice` picks one of several."""
    return _imported(read_text(path, shell.LARGEST_SOURCE_BYTES), path, framework, choice)


def from_text(text: str, framework: str | None = None, choice: str | None = None) -> Deployment:
    """Returns the server that a pasted text starts. `choice` picks one of several."""
    return _imported(text, None, framework, choice)


def from_command(text: str) -> Deployment:
    """Reads a run file's command, which is started as it is written.

    Raises InputError for anything that only a shell could carry out, such as a pipe.
    """
    reading = _read(Reading(_with_plain_lines(text), _read_document, is_literal=True))
    for command in reading.commands:
        check_program(command.values)
    if reading.left_out:
        what = reading.left_out[0][1]
        raise InputError(f"the command holds {what}, but no shell runs it; {_IMPORT_IT}")
    if len(reading.commands) > 1:
        raise InputError(
            f"`{_program_of(reading.commands[0])}` is followed by a second command, and no shell "
            f"runs them; {_IMPORT_IT}"
        )
    if not reading.commands:
        raise InputError("the command names no program")
    [command] = reading.commands
    for why in reading.why_unknown.values():
        what = "$(…)" if "output" in why else f"a value that {why}"
        raise InputError(f"the command holds {what}, but no shell runs it; write the value out")
    if "\0" in command.scope.folder:
        raise InputError(f"the folder {shown(command.scope.folder)} is not known; write it out")
    return _deployment(reading, command, [*reading.notes, *_unused_settings(reading, command)])


def check_program(words: Sequence[str]) -> None:
    """Raises InputError if the program needs a shell, or starts the server out of our reach."""
    if not words:
        raise InputError("the command names no program")
    program = words[0].rpartition("/")[2]
    if program in _OUT_OF_REACH:
        raise InputError(
            f"a server started through {program} is not our child, so it could outlive a trial; "
            f"run rocmtune where the server runs. {_IMPORT_IT}"
        )
    if words[0] in _NEED_A_SHELL:
        raise InputError(f"the command holds `{program}`, but no shell runs it; {_IMPORT_IT}")


def _with_plain_lines(text: str) -> str:
    if len(text) > shell.LARGEST_SOURCE_BYTES:
        raise InputError(
            f"the text is larger than the limit of {shell.LARGEST_SOURCE_BYTES >> 20} MiB"
        )
    if "\0" in text:
        raise InputError("the command holds a NUL character")
    return re.sub(r"\r\n?", "\n", without_escapes(text.removeprefix("\ufeff")))


def _imported(
    text: str, path: Path | None, framework: str | None, choice: str | None
) -> Deployment:
    source = _with_plain_lines(text)
    reading = _read(Reading(source, _read_document, path, framework))
    servers = _servers(reading)
    if not servers:
        explored = _read(Reading(source, _read_document, path, framework, is_exploring=True))
        if servers := _servers(explored):
            reading = explored
            reading.notes.append(
                "it starts no server without arguments or variables, so those are left open"
            )
    server = _chosen(reading, servers or _other_programs(reading), choice)
    check_program(server.values)
    notes = [*server.scope.notes, *reading.notes, *_left_out(reading, server)]
    notes += _unused_settings(reading, server)
    # A lone command has no other form than the one that serve.sh gives it.
    has_a_form = path or notes or "\n" in source.strip()
    newline = "\r\n" if "\r\n" in text else "\n"
    origin = origins.origin_of(reading, server, servers, newline) if has_a_form else None
    return _deployment(reading, server, notes, origin)


def _read(reading: Reading) -> Reading:
    text = Text.of_source(reading.source)
    blocks = [text[slice(*match.span(1))] for match in _FENCED.finditer(text.value)]
    scope = Scope()
    try:
        for block in blocks if blocks and not text.value.startswith("#!") else [text]:
            _read_document(reading, block, scope)
    except ShellSyntaxError as error:
        reading.move_to(error.at)
        raise reading.error(str(error)) from None
    except RecursionError:
        raise reading.error("it is nested too deeply; give the server's lines alone") from None
    return reading


def _read_document(reading: Reading, text: Text, scope: Scope) -> None:
    is_a_manifest = not reading.is_literal and _STARTS_AS_YAML.match(text.value)
    (manifests.read if is_a_manifest else shell.read)(reading, text, scope)


def _servers(reading: Reading) -> list[Command]:
    """Returns the distinct servers, so that one which a loop restarts counts once."""
    distinct: dict[str, Command] = {}
    for command in filter(launchers.is_a_server, reading.commands):
        distinct.setdefault(repr((command.values, command.env, command.scope.label)), command)
    return list(distinct.values())


def _other_programs(reading: Reading) -> list[Command]:
    """Returns the commands that may be a server of which rocmtune does not know the name."""
    found = [each for each in reading.commands if "{port}" in " ".join(each.env.values())]
    if not found and reading.framework:
        found = [each for each in reading.commands if not launchers.is_a_helper(each)]
    if found:
        return found
    where = f"{reading.path}: " if reading.path else ""
    raise InputError(
        f"{where}there is no command that starts a vLLM, SGLang, ATOM or llama.cpp server"
        + (f", only {_listed(reading.commands)}" if reading.commands else "")
        + ". For another program, name its framework, or write {host} and {port} where it takes "
        "its address" + printable("".join(f"; {note}" for note in reading.notes[:_MOST_LISTED]))
    )


def _chosen(reading: Reading, servers: list[Command], choice: str | None) -> Command:
    matching = [
        server
        for number, server in enumerate(servers, start=1)
        if choice in (None, str(number), server.scope.label)
    ]
    if len(matching) == 1:
        return matching[0]
    where = f"{reading.path}: " if reading.path else ""
    lines = [
        f"{where}it starts {counted(len(servers), 'server')}; give one alone, or pick one (--pick):"
    ]
    for number, server in enumerate(servers[:_MOST_LISTED], start=1):
        label = f" or {server.scope.label}" if server.scope.label else ""
        words = shown(" ".join(origins.withheld_words(reading, server)))
        lines.append(f"  {number}{label}, on line {server.line}: {shortened(words, 70)}")
    raise SeveralServersError(printable("\n".join(lines)))


def _deployment(
    reading: Reading, server: Command, notes: list[str], origin: Origin | None = None
) -> Deployment:
    words, env = origins.with_secrets_by_name(reading, server)
    folder = server.scope.folder
    for index, word in enumerate(server.words):
        if _TYPOGRAPHY.match(word.value):
            reading.move_to(word.text)
            raise reading.error(
                f"a word starts with {word.value.lstrip('-')[0]}, which a word processor has put "
                "in place of a plain quote or dash; type it again"
            )
        if word.splits and (mark := UNKNOWN.fullmatch(word.value)):
            words[index] = unknown(f"*{mark[1]}")
    if "\0" in folder:
        notes.append(f"the folder {shown(folder)} is not known; set `folder` in the run file")
        folder = "."
    return Deployment(
        words,
        env,
        tuple(name for name in server.scope.unset if name not in env),
        folder,
        reading.why_unknown,
        tuple(dict.fromkeys(printable(shown(note)) for note in notes)),
        origin,
    )


def _program_of(command: Command) -> str:
    return shortened(secrets.scrubbed(shown(command.values[0])).rpartition("/")[2], 30)


def _listed(commands: Sequence[Command]) -> str:
    """Names programs with their lines. Their arguments may hold secrets, and are not shown."""
    first_lines: dict[str, int] = {}
    for command in commands:
        first_lines.setdefault(_program_of(command), command.line)
    names = [f"`{name}` (line {line})" for name, line in first_lines.items()]
    more = len(names) - _MOST_LISTED
    return printable(", ".join(names[:_MOST_LISTED])) + (f" and {more} more" if more > 0 else "")


def _left_out(reading: Reading, server: Command) -> list[str]:
    others = [each for each in reading.commands if each is not server]
    notes = [f"other commands are left out: {_listed(others)}"] if others else []
    if syntax := dict.fromkeys(what for line, what in reading.left_out if line >= server.line):
        notes.append(
            f"left out, as rocmtune starts the server and keeps its log: {', '.join(syntax)}"
        )
    return notes


def _unused_settings(reading: Reading, server: Command) -> list[str]:
    """Warns of a setting that never reaches the server, which its author may not have noticed."""
    prefixes = adapters.detect(server.values).env_prefixes
    names = [
        name
        for name in reading.assigned
        if name not in {*server.env, *reading.used, *server.scope.unset}
        and setting_kinds.is_setting(name, prefixes)
    ]
    cause = "set, but not exported to the server, so left out"
    return [f"{cause}: {shlex.join(names)}"] if names else []
