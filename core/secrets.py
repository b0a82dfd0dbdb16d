"""Keeps passwords, keys and tokens out of everything that is stored, shown or sent.

A `Withholder` replaces each secret of a server's description with a reference, `${NAME}`, as the
description is read. The values live only in the memory and the environment of running processes.
`scrubbed` does the same for text that other programs write, such as a server's log.
"""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence

from rocmtune.core.errors import InputError

NOTIFY_VARIABLE = "ROCMTUNE_NOTIFY"
API_KEY_VARIABLES = (
    *("VLLM_API_KEY", "SGLANG_ADMIN_API_KEY"),
    *("LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE"),
)
UNKNOWN_VALUE = "\0"
"""Marks text whose value is not known yet, because it uses a variable that is not exported."""

# These match a name in lower case, with underscores between its words.
_SECRET_NAME = re.compile(
    r"(.*_)?(\w*(password|passwd|passphrase|secret|apikey|token|credential)|credentials|secrets"
    r"|key|api_keys|access_key_id|pass|auth|authorization|cookie|signature|sig|sas|pat|dsn)(_\d+)?"
    r"|.*_pwd(_\d+)?|(.*_)?(secret|password)_.*|(.*_)?webhooks?(_ur[li]s?)?(_\d+)?"
)
_HARMLESS_NAME = re.compile(
    r"(.*_)?((per|eos|bos|pad|stop|unk|sep|cls|mask|image|start|end|max|min|first|next)_?token"
    r"|(fusion|custom|pre|post|graph|forward|single|multi|one|two)_pass"
    r"|(cache|sort|hash|routing|public|prompt|text|input|output)_key|file|path|dir)(_\d+)?"
)
_EVERYDAY_WORDS = ("key", "token", "pass", "auth", "sig", "signature", "pat")
_NO_SECRET = re.compile(r"(?i)[01]?|true|false|on|off|none|null")
# SGLang logs each step's sizes as in "#new-token: 128".
_COUNT = re.compile(r"#[a-z-]+: \d{1,9}(?=[,\s]|$)")
_REFERENCE = re.compile(r"\$\{(\w+)\}")
_QUOTED = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_NAME = re.compile(r"""(?<![\w.-])([\w.-]{1,200})(\\?["']?[ \t]*[:=][ \t]*)""")
_VALUE = re.compile(
    rf"""\[\s*(?:(?:{_QUOTED})[\s,]*)+\]|{_QUOTED}|\\"[^"\\]*\\"|\$\{{\w+\}}"""
    r"""|(?:(?i:bearer|basic|token)(?: |%20))?(\$\{\w+\}|[^\s,;&"'\\{}\[\]()<>]+)"""
)
_USER_IN_URL = re.compile(
    r"""://(?:[^\s/:@"']*:(?!\d+/)((?:(?!://)[^\s"']){1,999})|([^\s/:@"']{12,999}))@"""
)
# A proxy is often written without its scheme. An image's tag and digest look the same.
_USER_BEFORE_A_HOST = re.compile(
    r"""(?<![\w:/@.%+-])[\w.%+-]{1,64}:(?!//)([^\s/"']{1,256})@(?!sha\d+:)[\w\[]"""
)
_KNOWN_TOKEN = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gh[pousr]_\w{30,}|A[KS]IA[A-Z0-9]{16})\b"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?:(?<=hooks\.slack\.com/services/)|(?<=/api/webhooks/))[\w/-]{8,}"
)
_SHORTEST_TO_SEARCH_FOR = 8

_remembered: dict[str, str] = {}


@functools.lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Returns whether the name of a flag, variable, JSON key or header says that it is secret."""
    last = name.rpartition(".")[2]
    words = re.sub(r"\W+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", last)).strip("_").lower()
    is_named_so = _SECRET_NAME.fullmatch(words) and not _HARMLESS_NAME.fullmatch(words)
    return name == NOTIFY_VARIABLE or bool(is_named_so)


def holds_a_secret(name: str, value: str) -> bool:
    """Returns whether a variable or flag is secret by its name, or has a secret in its value."""
    if is_secret(name):
        return not value or not _NO_SECRET.fullmatch(value)
    return Withholder().in_text(value, name) != value


def reference(name: str) -> str:
    return f"${{{name}}}"


def references_in(text: str) -> list[str]:
    return [name for name in _REFERENCE.findall(text) if is_secret(name)]


def with_references_replaced(text: str, replacement: Callable[[str], str]) -> str:
    return _REFERENCE.sub(lambda at: replacement(at[1]) if is_secret(at[1]) else at[0], text)


def remember(values: Mapping[str, str]) -> None:
    """Lets this process use the secrets that were withheld from a description."""
    _remembered.update(values)


def value_of(name: str) -> str | None:
    return _remembered.get(name) or os.environ.get(name) or None


def revealed(text: str) -> str:
    """Puts the secrets back, for the server itself. The result must never be stored."""

    def required(name: str) -> str:
        if (value := value_of(name)) is None:
            raise InputError(
                f"the server needs the secret ${name}, which is never stored; export it, and run "
                "the same command again"
            )
        return value

    return with_references_replaced(text, required)


class Withholder:
    """Takes the secrets out of one server's description, and gives each a variable of its own."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.values: dict[str, str] = {}
        """Holds the secrets that were written out, by the name of their variable."""
        self._names: dict[str, str] = {}

    def in_command(self, command: Sequence[str], whole: Callable[[str], str] = str) -> list[str]:
        """Returns the command with a reference in place of each secret.

        `whole` gives the flag that an abbreviation stands for.
        """
        words: list[str] = []
        flag, taken = "", 0
        for word in command:
            wants_a_value = is_secret(flag) and not taken
            if word.startswith("--") or (word.startswith("-") and not wants_a_value):
                written, equals, value = word.partition("=")
                flag, taken = whole(written), len(equals)
                if equals and is_secret(flag):
                    words += [written, self._of_flag(flag, value)]
                else:
                    words.append(self.in_text(written) + equals + self.in_text(value, flag))
                continue
            is_another_key = flag.replace("_", "-") == "--api-key" and not word.startswith("{")
            if wants_a_value or is_another_key:
                words.append(self._of_flag(flag, word))
            else:
                words.append(self.in_text(word, "" if taken else flag))
            taken += 1
        return words

    def in_variables(self, variables: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
        """Returns the plain variables, and the names of those that are withheld whole."""
        plain, withheld = {}, []
        for name, value in variables.items():
            if not holds_a_secret(name, value) and value != reference(name):
                plain[name] = value
                continue
            withheld.append(name)
            if value and value != reference(name):
                self._names[name] = value
                self._keep(name, value)
        return plain, withheld

    def in_text(self, text: str, holder: str = "") -> str:
        """Returns the text with a reference in place of each secret.

        `holder` is the flag or variable that has this text. A password in a URL is named after it.
        """

        def withheld(name: str | None, value: str) -> str:
            return self._withheld(name or f"{holder or 'URL'}_password", value)

        return _with_secrets_replaced(text, withheld)

    def _of_flag(self, flag: str, value: str) -> str:
        if _NO_SECRET.fullmatch(value) or re.fullmatch(r"\{\w+\}", value):
            return value
        return self._withheld(flag.rpartition(".")[2], value)

    def _withheld(self, name: str, value: str) -> str:
        stem = re.sub(r"\W+", "_", self._prefix + name, flags=re.ASCII).strip("_").upper()
        if not (stem.isidentifier() and is_secret(stem)):
            stem = f"SERVER_{stem}_SECRET"
        variable, count = stem, 1
        while self._names.setdefault(variable, value) != value:
            count += 1
            variable = f"{stem}_{count}"
        self._keep(variable, value)
        return reference(variable)

    def _keep(self, variable: str, value: str) -> None:
        known = with_references_replaced(value, lambda each: value_of(each) or UNKNOWN_VALUE)
        if UNKNOWN_VALUE not in known:
            self.values[variable] = known


def known_values() -> dict[str, str]:
    """Returns each secret that this process knows, with the name to show in its place."""
    found: dict[str, str] = {}
    for name, value in [*os.environ.items(), *_remembered.items()]:
        found |= _parts_of(name, value)
    return found


@functools.lru_cache(maxsize=1024)
def _parts_of(name: str, value: str) -> dict[str, str]:
    inside = Withholder()
    inside.in_text(value, name)
    parts = [*([value, *value.split()] if is_secret(name) else []), *inside.values.values()]
    return {part: name for part in parts if len(part) >= _SHORTEST_TO_SEARCH_FOR}


def scrubbed(text: str, known: Mapping[str, str] | None = None) -> str:
    """Returns the text without the `known` secrets, and without whatever is written like one."""
    known = known_values() if known is None else known
    for value in sorted((value for value in known if value in text), key=len, reverse=True):
        text = text.replace(value, f"<{known[value]}>")
    return _with_secrets_replaced(text, lambda name, value: "<secret>", is_prose=True)


def _with_secrets_replaced(
    text: str, replacement: Callable[[str | None, str], str], *, is_prose: bool = False
) -> str:
    """Finds the passwords in URLs, and the values that follow a secret's name."""

    def replaced(name: str | None, value: str) -> str:
        is_hidden = value.startswith("<") or references_in(value) == [value[2:-1]]
        return value if is_hidden or _NO_SECRET.fullmatch(value) else replacement(name, value)

    def in_group(match: re.Match[str], name: str | None) -> str:
        start, end = (at - match.start() for at in match.span(match.lastindex or 0))
        return match[0][:start] + replaced(name, match[0][start:end]) + match[0][end:]

    def in_quotes(value: str, name: str) -> str:
        if value.startswith("["):
            return re.sub(_QUOTED, lambda each: in_quotes(each[0], name), value)
        width = 2 if value.startswith("\\") else 1
        return value[:width] + replaced(name, value[width:-width]) + value[-width:]

    for pattern in (_USER_IN_URL, _USER_BEFORE_A_HOST):
        text = pattern.sub(lambda match: in_group(match, None), text)
    pieces, done = [], 0
    for named in _NAME.finditer(text):
        name, separator = named.groups()
        # In a sentence, "missing key: x" names no secret.
        is_a_word = is_prose and name.lower() in _EVERYDAY_WORDS and separator.strip() == ":"
        is_a_count = is_prose and _COUNT.match(text, max(0, named.start() - 1))
        if named.start() < done or is_a_word or is_a_count or not is_secret(name):
            continue
        if value := _VALUE.match(text, named.end()):
            name = name.rpartition(".")[2]
            is_quoted = value[0][0] in "\"'[\\"
            hidden = in_quotes(value[0], name) if is_quoted else in_group(value, name)
            pieces += [text[done : value.start()], hidden]
            done = value.end()
    text = "".join([*pieces, text[done:]])
    return _KNOWN_TOKEN.sub(lambda match: replaced("access_token", match[0]), text)
