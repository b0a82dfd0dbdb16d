"""Expands the words of a script as bash would: quotes, variables, arrays and arithmetic."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from rocmtune.core import secrets
from rocmtune.core.serving.deployments import conditions
from rocmtune.core.serving.deployments.shell_syntax import PLACEHOLDER, Token, end_of_group
from rocmtune.core.serving.deployments.state import Reading, Scope, Variable
from rocmtune.core.serving.deployments.text import UNSET, Place, Text, Word, unset
from rocmtune.core.session.origin import WordSite

Context = Literal["word", "double", "heredoc", "compose"]

_NAME = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!])")
_PARAMETER = re.compile(r"([#!](?=.))?(\w+|[@*#?$!])(?:\[([^\]]*)\])?(:?[-=+?]|##?|%%?|//?|:)?")
_WHOLE_ARRAY = re.compile(r'(?:\$\{\w+\[@\]:?\+)?"?\$(?:(@)|\{(@)\}|\{(\w+)\[@\](?::?-)?\})"?\}?')
_BRACES = re.compile(r"([\w./:=-]*)\{(?:(\d{1,4})\.\.(\d{1,4})|([\w.-]*,[\w.,-]*))\}([\w./:=-]*)")
_QUOTED_PLACEHOLDER = re.compile(r"""(["'])<((?:your|path|model|YOUR|PATH|MODEL)[\w ./-]*)>\1""")
_ORDINARY = re.compile(r"""[^\\$`'"<]+|.""", re.DOTALL)
_ESCAPABLE = {"double": '$`"\\\n', "heredoc": "$`\\\n", "compose": ""}
_C_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_LONGEST_TO_MATCH = 1000


class _Piece(NamedTuple):
    text: Text
    splits: bool = False


class Expander:
    """An expander gives words their values in one scope."""

    def __init__(self, reading: Reading, scope: Scope, output_of: Callable[[Text], str]) -> None:
        self.reading, self.scope, self._output_of = reading, scope, output_of

    def words(self, token: Token) -> list[Word]:
        """Returns the arguments that one written word yields."""
        whole = _WHOLE_ARRAY.fullmatch(token.value)
        items = self._items(whole[3] or "@") if whole else None
        if whole and items is not None and '"' in token.value:
            self.reading.spend(sum(len(item.value) + 1 for item in items))
            return [replace(item, tail=token.site) if whole[3] else item for item in items]
        if braces := _BRACES.fullmatch(token.value):
            head, low, high, listed, rest = braces.groups()
            middles = listed.split(",") if listed else range(int(low), int(high) + 1)
            return [Word(Text.of(f"{head}{m}{rest}"), token.site, token.site) for m in middles]
        fields: list[list[Text]] = [[]]
        for text, splits in self._pieces(token.text, "word"):
            for match in re.finditer(r"([ \t\n]+)|[^ \t\n]+", text.value) if splits else ():
                if match[1]:
                    fields.append([])
                else:
                    fields[-1].append(text[match.start() : match.end()])
            fields[-1] += [] if splits else [text]
        texts, splits = [Text.joined(field) for field in fields if field], '"' not in token.value
        return [
            Word(
                text, (len(texts) > 1 and _site_in_a_value(text)) or token.site, token.site, splits
            )
            for text in texts
        ]

    def text(self, text: Text, context: Context = "word") -> Text:
        """Returns the value of a text that is not split into words, such as an assignment's."""
        return Text.joined(piece.text for piece in self._pieces(text, context))

    def value_of(self, name: str) -> Text | None:
        """Returns a variable's value, or None if it is not set."""
        self.reading.used.add(name)
        if variable := self.scope.variables.get(name):
            if variable.slot and not self.scope.is_in_a_container:
                self.reading.used_slots.add(variable.slot)
            first = next(iter((variable.items or {}).values()), None)
            return first.text if first else variable.text
        if name in ("0", "BASH_SOURCE"):
            return Text.of(str(self.reading.path or "./script"))
        if name.isdecimal():
            return next((word.text for word in self.scope.arguments[int(name) - 1 :]), None)
        if name == "#":
            return Text.of(str(len(self.scope.arguments)))
        if name == "PWD":
            return Text.of(os.path.abspath(self.scope.folder))  # noqa: PTH100
        if name in ("?", "$", "!", "RANDOM"):
            return Text.of(self.reading.open_value(f"OUTPUT_OF_${name}", f"stands for ${name}"))
        value = self.scope.inherited(name)
        if value and secrets.is_secret(name) and secrets.holds_a_secret(name, value):
            value = secrets.reference(name)
        return None if value is None else Text.of(value)

    def arithmetic(self, text: Text) -> str:
        """Returns the value of `$((…))`, or the marks of what it depends on."""

        def number(match: re.Match[str]) -> str:
            value = self.value_of(match[0])
            return unset(match[0]) if value is None else value.value or "0"

        parts = re.split("(\0[^\0]*\0)", self.text(text, "double").value)
        expression = "".join(
            part if "\0" in part else re.sub(r"\b[A-Za-z_]\w*", number, part) for part in parts
        )
        if marks := re.findall("\0[^\0]*\0", expression):
            return "".join(marks).replace("\0?", "\0")
        result = conditions.calculate(expression)
        if result is None:
            return self.reading.open_value("OUTPUT_OF_ARITHMETIC", "cannot be worked out")
        return str(result)

    def _items(self, name: str) -> list[Word] | None:
        if name in ("@", "*"):
            return list(self.scope.arguments)
        self.reading.used.add(name)
        variable = self.scope.variables.get(name)
        if variable is None:
            return None if self.value_of(name) else []
        return None if variable.items is None else list(variable.items.values())

    def _pieces(self, text: Text, context: Context) -> Iterator[_Piece]:
        value, at, is_bare = text.value, 0, context == "word"
        if is_bare and re.match(r"~(/|$)", value):
            home = self.value_of("HOME") or Text.of("~")
            yield _Piece(Text.of(home.value))
            at = 1
        while at < len(value):
            end, pieces = self._next_pieces(text, at, context)
            self.reading.spend(sum(len(piece.text.value) for piece in pieces))
            yield from pieces
            at = end

    def _next_pieces(self, text: Text, at: int, context: Context) -> tuple[int, list[_Piece]]:
        """Returns the end of the quote, expansion or plain run at `at`, and its pieces."""
        value, is_bare = text.value, context == "word"

        def computed(result: str, end: int, *, splits: bool = False) -> tuple[int, list[_Piece]]:
            return end, [_Piece(Text.of(result, text[at:end].within(context).place), splits)]

        if value[at] == "\\" and (is_bare or value[at + 1 : at + 2] in _ESCAPABLE[context]):
            escaped = value[at + 1 : at + 2]
            return (at + 2, []) if escaped == "\n" else computed(escaped or "\\", at + 2)
        if context == "compose" and value.startswith("$$", at):
            return computed("$", at + 2)
        if is_bare and (
            gap := PLACEHOLDER.match(value, at) or _QUOTED_PLACEHOLDER.match(value, at)
        ):
            name = "YOUR_" + re.sub(r"(?i)^your\W*_?", "", gap.groups()[-1]).upper()
            return computed(self.reading.open_value(name, "is a placeholder"), gap.end())
        if is_bare and value.startswith(("'", '"', "$'"), at):
            end = end_of_group(text, at)
            return end, self._quoted(text[at:end])
        if context != "compose" and value.startswith(("$(", "`"), at):
            end = end_of_group(text, at)
            if value.startswith("$((", at) and value.endswith("))", at, end):
                return computed(self.arithmetic(text[at + 3 : end - 2]), end)
            inner = text[at + 1 + (value[at] == "$") : end - 1]
            return computed(self._output_of(inner), end, splits=is_bare)
        if (named := _NAME.match(value, at)) or value.startswith("${", at):
            end = named.end() if named else end_of_group(text, at)
            inner = text[at + 1 : end] if named else text[at + 2 : end - 1]
            place = text[at:end].within(context).place
            return end, [_placed(piece, place) for piece in self._parameter(inner, context)]
        plain = _ORDINARY.match(value, at)
        assert plain
        return plain.end(), [_Piece(text[at : plain.end()].within(context))]

    def _quoted(self, text: Text) -> list[_Piece]:
        if text.value[0] == "'":
            return [_Piece(text[1:-1].within("single"))]
        if text.value[0] == "$":
            decoded = re.sub(r"\\(.)", lambda m: _C_ESCAPES.get(m[1], m[1]), text.value[2:-1])
            return [_Piece(Text.of(decoded))]
        pieces = list(self._pieces(text[1:-1], "double"))
        return pieces if "@" in text.value and not pieces else [_Piece(Text()), *pieces]

    def _parameter(self, inner: Text, context: Context) -> list[_Piece]:
        """Returns the pieces of `$NAME`, or of `${NAME…}` with any of its operators."""
        match, is_bare = _PARAMETER.match(inner.value), context == "word"
        if match is None:
            raise self.reading.error("a ${…} here names no variable")
        prefix, name, index, operator = match.groups()
        operand = inner[match.end() :]
        items = self._items(name) if name in ("@", "*") or index in ("@", "*") else None
        if items is not None and operator == ":" and operand.value.isdecimal():
            items, operator = items[max(int(operand.value) - (name in "@*"), 0) :], None
            operand = Text()
        if items is None:
            value = self._element(name, index)
        else:
            value = Text.joined((item.text for item in items), " ") if items else None
        if prefix == "!" and value:
            name, value = value.value, self.value_of(value.value)
        is_missing = value is None or UNSET.fullmatch(value.value) is not None
        # A script that insists on a value usually takes it as ${NAME:-}, and then tests it.
        is_required = self.reading.is_exploring and operator in ("-", ":-") and not operand.value
        if operator and operator[-1] in "-=+" and not is_required:
            is_empty = is_missing or (operator[0] == ":" and not (value and value.value))
            if is_empty != (operator[-1] == "+"):
                return self._alternative(name, operator[-1], operand, context)
            if operator[-1] == "+":
                return []
        if prefix == "#":
            length = len(items) if items is not None else len(value.value) if value else 0
            return [_Piece(value if value and "\0" in value.value else Text.of(str(length)))]
        if items is not None and "@" in (name, index):
            apart = _Piece(Text.of(" "), splits=True)
            return [p for item in items for p in (apart, _Piece(item.text, is_bare))][1:]
        if value is None:
            if name.isdecimal():
                name = f"ARGUMENT_{name}"
                self.reading.open_value(name, "is an argument of the script")
            missing = secrets.reference(name) if secrets.is_secret(name) else unset(name)
            return [] if items is not None else [_Piece(Text.of(missing))]
        is_changed = operator[-1] not in "-=?" if operator else operand.value
        if is_changed and "\0" not in value.value:
            value = Text.of(self._changed(name, value.value, operator or "", operand))
        return [_Piece(value, is_bare)]

    def _element(self, name: str, index: str | None) -> Text | None:
        variable = self.scope.variables.get(name)
        if index is None or variable is None or variable.items is None:
            return self.value_of(name)
        key = self.text(Text.of(index)).value
        if key not in variable.items and "\0" not in key and self.value_of(key):
            key = self.arithmetic(Text.of(key))
        item = variable.items.get(key)
        return Text.of(key) if "\0" in key else item.text if item else None

    def _alternative(self, name: str, sign: str, operand: Text, context: Context) -> list[_Piece]:
        """Returns the word after `:-`, `:=` or `:+`, which is to be used."""
        pieces: list[_Piece] = []
        at = 0
        while at < len(operand.value):
            is_quoted = operand.value[at] in {"word": "'\"\\", "double": '"'}.get(context, "")
            at, found = self._next_pieces(operand, at, "word" if is_quoted else context)
            splits = context == "word" and not is_quoted
            pieces += [_Piece(piece.text, piece.splits or splits) for piece in found]
        value = Text.joined(piece.text for piece in pieces)
        if sign != "+":
            self.reading.mind(name, value.value)
        if sign == "=":
            self.scope.variables[name] = Variable(value, is_exported=False)
        return pieces

    def _changed(self, name: str, value: str, operator: str, operand: Text) -> str:
        """Returns a value with a part cut off or replaced, or with its case changed."""
        argument = self.text(operand).value
        cases = {"^^": value.upper(), ",,": value.lower()}
        if not operator and argument in cases:
            return cases[argument]
        if operator == ":" and (part := re.fullmatch(r" ?(-?\d+)(?::(\d+))?", argument)):
            return value[int(part[1]) :][: int(part[2]) if part[2] else None]
        is_simple = len(value) <= _LONGEST_TO_MATCH and "\0" not in argument
        if is_simple and operator in ("#", "##", "%", "%%"):
            cuts = range(len(value) + 1)
            if operator[0] == "#":
                rests = [value[i:] for i in cuts if fnmatch.fnmatchcase(value[:i], argument)]
            else:
                rests = [value[:i] for i in cuts if fnmatch.fnmatchcase(value[i:], argument)]
            return (min if len(operator) == 2 else max)(rests, key=len, default=value)
        if is_simple and operator in ("/", "//"):
            halves = re.match(r"((?:\\.|.)(?:\\.|[^/])*)/?(.*)", operand.value, re.DOTALL)
            old, new = (self.text(Text.of(h)).value for h in (halves.groups() if halves else "**"))
            if not re.search(r"[*?\[]|^[#%]", old):
                return value.replace(old, new, -1 if operator == "//" else 1)
        return self.reading.open_value(f"OUTPUT_OF_{name}", "cannot be worked out")


def _site_in_a_value(word: Text) -> WordSite | None:
    """Returns where a word is written within a value that holds several, as in FLAGS="-tp 8"."""
    if (place := word.place) is None or place.quoting[:1] not in (("single",), ("double",)):
        return None
    start, end, quoting = place
    return WordSite(start=start, end=end, quoting=("split", *quoting), cut=(start, end))


def _placed(piece: _Piece, place: Place | None) -> _Piece:
    """Gives a value the place of its reference, unless it holds words with places of their own."""
    has_words = " " in piece.text.value and any(piece.text.places)
    return piece if has_words else _Piece(Text.of(piece.text.value, place), piece.splits)
