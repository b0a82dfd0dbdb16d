"""Makes the record of where a server is written in its source, and keeps secrets out of it."""

import bisect
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from rocmtune.core import secrets
from rocmtune.core.errors import InputError
from rocmtune.core.io.files import read_text
from rocmtune.core.serving import adapters
from rocmtune.core.serving.argv import is_flag
from rocmtune.core.serving.deployments import launchers
from rocmtune.core.serving.deployments.state import Command, Reading
from rocmtune.core.serving.deployments.text import Place, Text, shown
from rocmtune.core.session.origin import WITHHELD, Origin, Slot, Span, WordSite

SpanT = TypeVar("SpanT", bound=Span)
Range = tuple[int, int]

_LONG_SECRET = 8
_REFERENCE = re.compile(r"\$[({]?\w*[)}]?")
_SHORT_PASSWORD_FLAG = re.compile(r"\b(?:login|sshpass)\b[^;&|\n]*? -p *([^\s;&|]+)")


def read(path: Path) -> Origin:
    """Returns the origin that `init` has written beside a run file."""
    try:
        return Origin.model_validate_json(read_text(path))
    except ValidationError:
        raise InputError(
            f"{path} is damaged, or is from a later rocmtune; run `rocmtune init` again, or take "
            "`origin` out of the run file"
        ) from None


def with_secrets_by_name(reading: Reading, server: Command) -> tuple[list[str], dict[str, str]]:
    """Returns the server's words and variables, in which a `Withholder` will find every secret.

    A script's secret can reach a flag or variable whose own name does not give it away. There it
    becomes a reference to the script's variable.
    """
    left = [*secrets.Withholder().in_command(server.values)]
    left += secrets.Withholder().in_variables(server.env)[0].values()
    missed = {
        value: name
        for value, name in reading.secret_values.items()
        if any(value in t for t in left)
    }
    words = [_without(missed, word.text) for word in server.words]
    env = {name: _without(missed, each.text) for name, each in server.scope.variables.items()}
    named = secrets.references_in(" ".join([*words, *env.values()]))
    return words, env | {name: value for value, name in missed.items() if name in named}


def withheld_words(reading: Reading, server: Command) -> list[str]:
    """Returns one word for each of the server's, with references in place of secrets."""
    known = _secrets_of(reading, [server])
    return [shown(_without(known, word.text)) for word in server.words]


def _occurrences(secret: str, text: Text) -> Iterator[Range]:
    """Yields where a secret stands in a text.

    A short one can be a part of another word by chance, so it counts only as a whole value, or
    where a variable has put it.
    """
    for match in re.finditer(re.escape(secret), text.value):
        start, end = match.span()
        neighbours = text.value[start - 1 : start] + text.value[end : end + 1]
        place = text.places[start]
        is_expanded = place is None or place.end - place.start > 1
        if len(secret) >= _LONG_SECRET or is_expanded or not re.search(r"[\w./-]", neighbours):
            yield start, end


def _without(names: Mapping[str, str], text: Text) -> str:
    """Returns the text with a reference in place of each secret, given the secrets' names."""
    for secret, name in names.items():
        for start, end in reversed(list(_occurrences(secret, text))):
            reference = Text.of(secrets.reference(name), Place(start, start))
            text = Text.joined([text[:start], reference, text[end:]])
    return text.value


def origin_of(
    reading: Reading, server: Command, servers: Sequence[Command], newline: str
) -> Origin:
    """Returns the server's origin. What it shares with another server is not to be changed."""
    tail = server.words[-1].tail
    others = [each for each in servers if each.words[-1].tail != tail]
    shared = {word.site for other in others for word in other.words}
    shared_slots = {each.slot for other in others for each in other.scope.variables.values()}
    shared_slots |= {*reading.used_slots, *(other.scope.new_variables for other in others)}
    words = withheld_words(reading, server)
    sites = [
        None if word.site in shared or secrets.references_in(text) else word.site
        for word, text in zip(server.words, words, strict=True)
    ]
    slots = {
        name: None if variable.slot in shared_slots else variable.slot
        for name, variable in server.scope.variables.items()
        if not secrets.holds_a_secret(name, variable.text.value)
    }
    new_variables = server.scope.new_variables
    new_variables = None if new_variables in shared_slots else new_variables
    excerpt = _Excerpt(reading, [*sites, tail, *slots.values(), new_variables], server)
    flags = [word.site for word in server.words if is_flag(word.value) and word.site == word.tail]
    return Origin(
        name=reading.path.name if reading.path else "",
        text=excerpt.text,
        newline="\r\n" if newline == "\r\n" else "\n",
        is_in_a_container=server.scope.is_in_a_container,
        words=tuple(words),
        sites=tuple(map(excerpt.moved, sites)),
        tail=excerpt.moved(tail),
        flag_gap=_flag_gap(reading, flags, tail),
        variables={name: excerpt.moved(slot) for name, slot in slots.items()},
        new_variables=excerpt.moved(new_variables),
    )


def _flag_gap(reading: Reading, flags: Sequence[WordSite | None], tail: WordSite | None) -> str:
    """Returns what goes before a new flag, which gets a line of its own if the others have."""
    if tail is None:
        return " "
    alike = [site for site in flags if site and site.quoting == tail.quoting]
    gaps = (launchers.gap_before(reading, site) for site in reversed(alike))
    return next((gap for gap in gaps if "\n" in gap), tail.gap)


def _secrets_of(reading: Reading, commands: Sequence[Command]) -> dict[str, str]:
    """Returns each secret of the source and of these commands, with a variable's name for it."""
    found = dict(reading.secret_values)
    for command in commands:
        withholder, words = secrets.Withholder(), [shown(value) for value in command.values]
        withholder.in_command(words, adapters.detect(words).dialect.canonical)
        for name, value in command.env.items():
            withholder.in_text(shown(value), name)
        found = {value: name for name, value in withholder.values.items()} | found
    return {value: found[value] for value in sorted(found, key=len, reverse=True) if value}


class _Excerpt:
    """An excerpt is the source without its secrets, and without the lines that hold no span."""

    def __init__(self, reading: Reading, spans: Sequence[Span | None], server: Command) -> None:
        source = reading.source
        starts = [0, *(match.end() for match in re.finditer("\n", source))]
        kept: set[int] = set()
        for start, end in (each for span in spans if span for each in _ranges_of(span)):
            kept.update(range(bisect.bisect(starts, start) - 1, bisect.bisect(starts, end)))
        lines = [(at, at + len(line)) for at, line in zip(starts, source.split("\n"), strict=True)]
        hidden = {at for each in _secret_ranges(reading, server) for at in range(*each)}
        pieces: list[str] = []
        self._offsets: list[int] = []
        length = 0
        for number, (start, end) in enumerate(lines):
            for at in range(start, end + 1):
                self._offsets.append(length)
                piece = source[at : at + 1]
                if at < end and number not in kept:
                    piece = ""
                elif at < end and at in hidden:
                    piece = "" if at > start and at - 1 in hidden else WITHHELD
                pieces.append(piece)
                length += len(piece)
        self.text = "".join(pieces)

    def moved(self, span: SpanT | None) -> SpanT | None:
        """Returns a span of the source as a span of the excerpt."""
        if span is None:
            return None
        at = self._offsets
        update: dict[str, object] = {"start": at[span.start], "end": at[span.end]}
        if isinstance(span, WordSite):
            update["cut"] = (at[span.cut[0]], at[span.cut[1]])
        if isinstance(span, Slot) and span.removal:
            update["removal"] = (at[span.removal[0]], at[span.removal[1]], span.removal[2])
        return span.model_copy(update=update)


def _ranges_of(span: Span) -> Iterator[Range]:
    yield span.start, span.end
    if isinstance(span, WordSite):
        yield span.cut
    if isinstance(span, Slot) and span.removal:
        yield span.removal[:2]


def _secret_ranges(reading: Reading, server: Command) -> Iterator[Range]:
    """Yields where the source spells out a secret, by its value or by what precedes it."""
    source, values = reading.source, list(_secrets_of(reading, reading.commands))
    withholder = secrets.Withholder()
    # In a manifest, `key:` names an entry of a ConfigMap.
    withholder.in_text(source.replace(" key: ", " "))
    written = [*withholder.values.values(), *_SHORT_PASSWORD_FLAG.findall(source)]
    whole = Text.of_source(source)
    found = [each for value in {*values, *written} for each in _occurrences(value, whole)]
    # Quotes and escapes can make a secret's spelling differ from its value.
    texts: list[Text] = [word.text for word in server.words]
    texts += [variable.text for variable in server.scope.variables.values()]
    for text, value in ((text, value) for text in texts for value in values):
        for start, end in _occurrences(value, text):
            found += [(place.start, place.end) for place in text.places[start:end] if place]
    yield from (each for each in found if not _REFERENCE.fullmatch(source, *each))
