"""Finds the server behind the programs that start it, such as `docker run`, `srun` or `bash -c`."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rocmtune.core.io.files import read_text
from rocmtune.core.serving import adapters
from rocmtune.core.serving.deployments.state import Command, Reading, Scope, Variable
from rocmtune.core.serving.deployments.text import (
    Text,
    Word,
    removal_of,
    shown,
    slot_at,
    slot_before,
)
from rocmtune.core.session.origin import Slot, WordSite

ReadShell = Callable[[Reading, Text, Scope], None]

MENTIONS_A_SERVER = re.compile(r"vllm|sglang|atom\.entrypoints|llama[-.](server|cpp)|\{port\}")
SHELLS = ("bash", "sh", "zsh", "dash", "ash")
_ENGINES = ("docker", "podman", "nerdctl")
_SCHEDULERS = ("srun", "sbatch", "salloc")
_PINNERS = ("numactl", "taskset", "nice", "stdbuf", "chrt")
_ONLY_MENTION = ("echo", "printf", "pkill", "pgrep", "grep", "man", "which", "git", "log", "watch")
_HOUSEKEEPING = ("tee", "mkdir", "rm", "sleep", "wait", "curl", "pip", "ulimit", "cat", "trap")
_LARGEST_ENV_FILE_BYTES = 1 << 20
_GAP = re.compile(r"[ \t]*\\{0,2}\n[ \t]*")


@dataclass(frozen=True)
class _Syntax:
    """Says which of a launcher's options take a value, and how many operands follow them."""

    valued: str = ""
    switches: str | None = None
    """If this is given, every other option takes a value."""
    operands: int = 0

    def takes_a_value(self, option: str) -> bool:
        if self.switches is None:
            return option in self.valued.split()
        return option not in self.switches.split()


_DOCKER = _Syntax(
    switches="-d -i -t -P -q --detach --interactive --tty --rm --privileged --init --read-only "
    "--publish-all --quiet --no-healthcheck --oom-kill-disable --sig-proxy --use-api-socket "
    "--disable-content-trust --replace --rmi --env-host --no-hosts --http-proxy --tls-verify "
    "--read-only-tmpfs --unsetenv-all --rootfs",
    operands=1,
)
_APPTAINER = _Syntax(
    "-B --bind --env --env-file -H --home --pwd --cwd -W --workdir -o --overlay --mount --no-mount",
    operands=1,
)
_SLURM = _Syntax(
    switches="-l -u -v -Q -K -k -O -s -H -E -X -Z --label --unbuffered --verbose --quiet --pty "
    "--exclusive --overlap --exact --overcommit --oversubscribe --kill-on-bad-exit --no-kill "
    "--contiguous --parsable --requeue --no-requeue --preserve-env --spread-job "
    "--container-writable "
    "--container-mount-home --no-container-mount-home --container-remap-root --container-readonly "
    "--no-container-remap-root --container-entrypoint --no-container-entrypoint --wait --whole"
)
_LAUNCHERS = {
    "exec": _Syntax("-a"),
    "nohup": _Syntax(),
    "env": _Syntax("-u --unset -C --chdir"),
    "time": _Syntax("-f -o"),
    "setsid": _Syntax(),
    "timeout": _Syntax("-s --signal -k --kill-after", operands=1),
    "sudo": _Syntax("-u --user -g --group -D -p"),
    "ssh": _Syntax("-p -i -l -o -F -J -L -R -D", operands=1),
    "screen": _Syntax("-S -Logfile"),
    "tmux": _Syntax("-s -n -c -t"),
    **dict.fromkeys(_SCHEDULERS, _SLURM),
}
_IN_PLACE = ("exec", "nohup", "env")
"""These launchers become the program that they start, so nothing is lost without them."""


def is_a_helper(command: Command) -> bool:
    """Returns whether a command is one that scripts run around a server, and is never one."""
    return command.values[0] in (*_ONLY_MENTION, *_HOUSEKEEPING)


def is_a_server(command: Command) -> bool:
    """Returns whether a command starts a server, rather than installing, timing or ending one."""
    values = command.values
    # A Dockerfile's CMD, or what is left of a systemd unit's ExecStart, is no program.
    if re.fullmatch(r"[A-Z]+|-.*", values[0]) or is_a_helper(command):
        return False
    if "--help" in values or "--version" in values:
        return False
    start = adapters.detect(values).first_argument(values)
    if adapters.detect(values) is adapters.TEMPLATE or start is None:
        return any("{port}" in value for value in values)
    last = values[start - 1].rpartition("/")[2]
    if last == "serve" or start == 1:
        return "serve" in last
    has_a_model = any(re.match(r"-(m|hf|-model|-hf-repo)\b", value) for value in values[start:])
    return "server" in last and (values[start - 2] == "-m" or has_a_model)


def start(
    reading: Reading, words: Sequence[Word], scope: Scope, stdin: Text | None, read_shell: ReadShell
) -> None:
    """Adds the command that these words would start in the end to the reading."""
    line, words = reading.line, list(words)
    while words:
        program = words[0].value.rpartition("/")[2]
        if reading.is_literal and program not in _IN_PLACE:
            break
        if program in SHELLS and (script := _script_of(words, scope, stdin)):
            read_shell(reading, script, scope)
            return
        inner = _unwrapped(reading, program, words, scope)
        if not inner:
            break
        words = inner
    if words:
        reading.commands.append(Command([*scope.wrappers, *words], scope, line))
    if stdin and not reading.is_literal and MENTIONS_A_SERVER.search(stdin.value):
        is_a_program = words and re.search(r"python[\d.]*$", words[0].value)
        if not is_a_program and not re.search(r"(?im)^\s*usage\b", stdin.value):
            reading.read_document(reading, stdin, scope)


def in_a_container(scope: Scope, what: str) -> None:
    """Makes a scope that of a container, which gets nothing from the shell that starts it."""
    scope.variables, scope.unset, scope.folder, scope.wrappers = {}, (), ".", ()
    scope.is_in_a_container, scope.new_variables = True, None
    scope.notes += (
        f"{what} is left out, with its devices, mounts and ports; run rocmtune inside that "
        "container, as the command's paths are the container's",
    )


def with_entry_point(reading: Reading, image: str, words: list[Word], scope: Scope) -> list[Word]:
    """Returns a container's arguments behind the image's entry point, if that is a server."""
    first = words[0].value if words else "-"
    if first.rpartition("/")[2] in (*SHELLS, "vllm", "sleep", "env") or "python" in first:
        return words
    # A flag cannot be a program, so the image must have an entry point that takes it.
    has_one = first.startswith("-") and bool(words)
    if "vllm-openai" in image or (has_one and "vllm" in image):
        program = ["vllm"] if first == "serve" else ["vllm", "serve"]
    elif re.search(r"llama\.cpp:server", image):
        program = ["llama-server"]
    elif has_one and (adapter := adapters.ADAPTERS.get(reading.framework or "")):
        program = [word for word in adapter.program if not word.startswith("--")]
    else:
        if has_one:
            reading.note(f"the entry point of {shown(image)} is not known; --framework names it")
        return words
    scope.notes += (f"the entry point of {shown(image)} is taken to be `{' '.join(program)}`",)
    return [*map(Word.of, program), *words] if words else []


def read_env_file(reading: Reading, name: str, *, has_quotes: bool) -> dict[str, Variable]:
    """Returns the variables in a file of NAME=value lines. Only Compose takes quotes off them."""
    paths = [] if "\0" in name else [reading.home / name, Path(name)]
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        reading.note(f"there is no {shown(name)} here, so its variables are left out")
        return {}
    found = {}
    text = read_text(path, _LARGEST_ENV_FILE_BYTES)
    reading.spend(len(text))
    for variable, value in re.findall(r"(?m)^\s*(?:export )?([A-Za-z_]\w*) *=([^\r\n]*)", text):
        if has_quotes:
            quoted = re.match(r"""\s*(["'])(.*)\1""", value)
            value = quoted[2] if quoted else value.partition(" #")[0].strip()
        reading.mind(variable, value)
        found[variable] = Variable(Text.of(value))
    return found


def gap_before(reading: Reading, site: WordSite | None) -> str:
    """Returns the line break before a word, with its indent, or else its usual separator."""
    if site is None:
        return " "
    before = reading.source[site.cut[0] : site.start]
    return before if _GAP.fullmatch(before) else site.gap


def _script_of(words: list[Word], scope: Scope, stdin: Text | None) -> Text | None:
    for index, word in enumerate(words[1:-1], start=1):
        if re.fullmatch(r"-[a-z]*c[a-z]*", word.value):
            script, *arguments = [each for each in words[index + 1 :] if each.value != "--"] or [
                word
            ]
            scope.arguments = tuple(arguments[1:])
            return script.text
    return stdin if all(word.value.startswith("-") for word in words[1:]) else None


@dataclass(frozen=True)
class _Option:
    name: str
    value: Text
    slot: Slot | None
    """If the option sets a variable, this is where that is written."""


def _options(words: list[Word], syntax: _Syntax) -> Iterator[_Option]:
    """Takes the options off the front of the words."""
    while words and words[0].value.startswith("-") and (word := words.pop(0)).value != "--":
        if word.value.startswith("--"):
            name, equals, _ = word.value.partition("=")
            attached = word.text[len(name) + 1 :] if equals else None
        else:
            letters = [f"-{letter}" for letter in word.value[1:]] or ["-"]
            at = next((i for i, each in enumerate(letters) if syntax.takes_a_value(each)), None)
            name, attached = letters[-1], None
            if at is not None and at + 1 < len(letters):
                name, attached = letters[at], word.text[at + 2 + (letters[at + 1] == "-=") :]
        if attached:
            removal = removal_of(word.site)
            yield _Option(name, attached, slot_at(word.site, f"{name} {{pair}}", removal))
        elif syntax.takes_a_value(name) and words:
            value = words.pop(0)
            removal = (word.site.cut[0], value.site.end, "") if word.site and value.site else None
            is_its_own = value.site != word.site
            slot = slot_at(value.site, "{pair}", removal) if is_its_own else None
            yield _Option(name, value.text, slot)
        else:
            yield _Option(name, Text(), None)


def _set(reading: Reading, scope: Scope, pair: Text, slot: Slot | None) -> None:
    name = pair.value.partition("=")[0]
    value = pair[len(name) + 1 :]
    reading.mind(name, value.value)
    if slot and name in scope.variables:
        slot = slot.model_copy(update={"removal": None})
    scope.variables[name] = Variable(value, slot=slot)


def _unwrapped(reading: Reading, program: str, words: list[Word], scope: Scope) -> list[Word]:
    """Returns the words that a launcher starts, and changes the scope as it would.

    The result is empty for any other program.
    """
    values, rest = [word.value for word in words], words[1:]
    if program in (*_ENGINES, "apptainer", "singularity"):
        verb = next((i for i, v in enumerate(values[:5]) if v in ("run", "create", "exec")), 0)
        is_ours = verb and "compose" not in values[:verb]
        return (
            _container(reading, program, values[verb], words[verb + 1 :], scope) if is_ours else []
        )
    if program in ("kubectl", "oc") and "--" in values:
        in_a_container(scope, f"`{program}`")
        return words[values.index("--") + 1 :]
    if program in _PINNERS:
        inner = next((i for i, v in enumerate(values) if v in (*SHELLS, "env", *_ENGINES)), 0)
        if not inner or is_a_server(Command(words[:inner], scope, 0)):
            return []
        scope.wrappers += tuple(words[:inner])
        return words[inner:]
    if program not in _LAUNCHERS:
        return []
    syntax, rest = _LAUNCHERS[program], rest[1:] if program == "tmux" else rest
    for option in _options(rest, syntax):
        if program in _SCHEDULERS:
            rest = _slurm_option(reading, option, scope) or rest
        elif program == "env" and option.name in ("-u", "--unset"):
            scope.remove(option.value.value)
        elif program == "env" and option.name in ("-C", "--chdir"):
            scope.folder = str(Path(scope.folder, option.value.value))
        elif program == "env" and option.name in ("-i", "--ignore-environment", "-"):
            scope.variables = {}
    rest = rest[syntax.operands :]
    keeps_variables = any(re.match(r"-[a-zA-Z]*E|--preserve-env", value) for value in values)
    if program == "sudo" and scope.variables and not keeps_variables:
        reading.note("sudo may hide exported variables from the server; they are kept here")
    if program in ("env", "sudo", "time"):
        while rest and re.match(r"[A-Za-z_]\w*=", rest[0].value):
            site = rest[0].site
            _set(reading, scope, rest.pop(0).text, slot_at(site, "{pair}", removal_of(site)))
        gap = gap_before(reading, rest[0].site) if rest else " "
        scope.new_variables = slot_before(rest[0].site, f"{{pair}}{gap}") if rest else None
    if rest and program not in _IN_PLACE:
        where = "; run rocmtune within the job" if program in _SCHEDULERS else ""
        scope.notes += (f"`{program}` and its options are left out{where}",)
    if program == "ssh":
        scope.variables, scope.folder = {}, "."
    if rest and (program == "ssh" or (program == "tmux" and " " in rest[0].value)):
        script = Text.joined((word.text for word in rest[: None if program == "ssh" else 1]), " ")
        return [Word.of("sh"), Word.of("-c"), Word(script)]
    return rest


def _slurm_option(reading: Reading, option: _Option, scope: Scope) -> list[Word]:
    """Applies an option of `srun` or `sbatch`. Returns the command, if the option holds it."""
    if option.name == "--export":
        if "ALL" not in (listed := option.value.value.upper().split(",")):
            scope.variables = {n: v for n, v in scope.variables.items() if n.upper() in listed}
            scope.new_variables = None
        for match in re.finditer(r"(?:^|,)(\w+=.*?)(?=,\w+=|,ALL|$)", option.value.value):
            _set(reading, scope, option.value[match.start(1) : match.end(1)], None)
    elif option.name in ("-D", "--chdir", "--container-workdir"):
        scope.folder = str(Path(scope.folder, option.value.value))
    elif option.name == "--container-image":
        scope.notes += ("the job's container is left out; run rocmtune inside it",)
    elif option.name == "--wrap":
        return [Word.of("sh"), Word.of("-c"), Word(option.value)]
    return []


def _container(
    reading: Reading, engine: str, verb: str, words: list[Word], scope: Scope
) -> list[Word]:
    """Returns the command of `docker run` or its like, and makes the scope the container's."""
    host, is_docker = scope.copy(), engine in _ENGINES
    in_a_container(scope, f"`{engine} {verb}`")
    options = list(_options(words, _DOCKER if is_docker else _APPTAINER))
    if not is_docker:
        is_clean = any(o.name in ("-e", "--cleanenv", "-C", "--containall") for o in options)
        scope.folder, passed = host.folder, re.compile("^(APPTAINER|SINGULARITY)ENV_")
        scope.variables = {} if is_clean else dict(host.variables)
        for name in filter(passed.match, host.variables):
            scope.variables.pop(name, None)
            scope.variables[passed.sub("", name)] = replace(host.variables[name], slot=None)
    entry_point: list[Word] | None = None
    for option in sorted(options, key=lambda option: option.name != "--env-file"):
        value = option.value.value
        if option.name == "--env-file":
            scope.variables |= read_env_file(reading, value, has_quotes=not is_docker)
        elif option.name in ("-e", "--env") and "=" in value:
            _set(reading, scope, option.value, option.slot)
        elif option.name in ("-e", "--env") and value:
            text = host.variables[value].text if value in host.variables else None
            passed_on = text or Text.of(passed_through(reading, host, value))
            scope.variables[value] = Variable(passed_on, slot=option.slot)
        elif option.name in ("-w", "--workdir") if is_docker else option.name in ("--pwd", "--cwd"):
            scope.folder = value
        elif option.name == "--name":
            scope.label = shown(value)
        elif option.name == "--entrypoint":
            listed = re.findall(r'"([^"]*)"', value) if value.startswith("[") else [value]
            entry_point = [Word.of(each) for each in listed if each]
    if not words:
        return []
    image, *arguments = words
    gap = gap_before(reading, image.site)
    scope.new_variables = slot_before(image.site, f"{'-e' if is_docker else '--env'} {{pair}}{gap}")
    if entry_point is not None or verb == "exec":
        return [*(entry_point or []), *arguments]
    return with_entry_point(reading, image.value, arguments, scope)


def passed_through(reading: Reading, host: Scope, name: str) -> str:
    """Returns the value of a variable that a container takes from the shell that starts it."""
    value = host.inherited(name)
    return reading.open_value(name, "is taken from the shell") if value is None else value
