"""Splits shell text into tokens, and has tree-sitter-bash find the statements that they form.

The grammar sees only an outline, in which each word is a number. It would otherwise break up words
such as `$A/x$B-$C` unnoticed, and it knows nothing of what pasting does to a command: prompts, lost
backslashes, and comments between continued lines.
"""

import functools
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rocmtune.core.serving.deployments.text import Text
from rocmtune.core.session.origin import WordSite

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

PLACEHOLDER = re.compile(r"<(?=[\w ./|-]*[A-Za-z])(\w(?:[\w ./|-]{0,60}\w)?)>")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[([^\]]*)\])?(\+?)=")
_RESERVED = (
    *("if", "then", "elif", "else", "fi", "for", "do", "done", "while", "until", "case", "esac"),
    *("function", "{", "}", "!"),
)
_BLANK = re.compile(r"(?:[^\S\n]|\u200b|`#[^`]*`)+")
_CONTINUATION = re.compile(r"\\(?:[^\S\n]+(?:#.*)?)?(?:\n|\Z)((?:[^\S\n]*#.*\n)*)")
_FLAG_LINE = re.compile(r"(?:#.*)?\n(?:[^\S\n]*(?:#.*)?\n)*[^\S\n]*(?=--?[A-Za-z])(?![\w|=*-]+\))")
_INDENTED_LINE = re.compile(r"\n[^\S\n]+(?=\S+[^\S\n]*(?:\\?$|-))", re.MULTILINE)
_PROMPT = re.compile(
    r"[^\S\n]*(?:\([\w.-]+\) )?(?:[$%\u276f]|[\w.-]+@[\w.-]+:[^\s$#]*[$#]|\[\S+@[^\]\n]+\][$#])"
    r"[^\S\n]+"
)
_TYPED_LINE = re.compile(r"\s|export |\w+=|(?:vllm|python3?|docker|fi|done|esac|else)\b|[-}]")
_REDIRECTION = re.compile(r"(?:\d?(?:<<<|<<-?|>>|>&|<&|>\||[<>])|&>>?)(?!\()[^\S\n]*")
_OPERATOR = re.compile(r"&&|\|\||;;&?|;&|\|&|[;&|()\n]")
_CLOSERS = {"(": ")", "{": "}", '"': '"', "`": "`", "'": "'"}


class ShellSyntaxError(Exception):
    """The text is not shell. `at` is the text from the fault onwards."""

    def __init__(self, cause: str, at: Text) -> None:
        super().__init__(cause)
        self.at = at


@dataclass
class Token:
    """A token is a word as it is written, or an operator."""

    text: Text
    is_word: bool = True
    site: WordSite | None = None
    items: "list[Token] | None" = None
    """An assignment of an array holds the words between its parentheses."""
    is_redirected: bool = False
    stdin: Text | None = None
    """This is the here-document that follows the word."""
    is_stdin_literal: bool = False

    @property
    def value(self) -> str:
        return self.text.value


@dataclass
class Script:
    """A script holds its tokens, the tree of its statements, and the damage that was made good."""

    tokens: list[Token]
    root: "Node"
    repairs: list[Text] = field(default_factory=list)

    def words_of(self, node: "Node | None") -> list[Token]:
        numbers = re.findall(rb"w(\d+)", node.text or b"") if node else []
        return [self.tokens[int(number)] for number in numbers]


def parse(text: Text) -> Script:
    """Returns the script in a text, or raises ShellSyntaxError."""
    scanner = _Scanner(text)
    tokens = scanner.tokens()
    outline = _outline(tokens)
    node = root = _parser().parse(" ".join([*outline, "\n"]).encode()).root_node
    if root.has_error:
        while inner := next((child for child in node.children if child.has_error), None):
            node = inner
        index = " ".join(outline)[: node.start_byte].count(" ")
        raise ShellSyntaxError("this is not valid shell", tokens[min(index, len(tokens) - 1)].text)
    return Script(tokens, root, scanner.repairs)


def split(text: Text) -> list[Token]:
    """Returns the words of a text in which only quotes and white space mean anything."""
    tokens: list[Token] = []
    for match in re.finditer(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\\S|[^\s\\])+""", text.value, re.S):
        word = text[match.start() : match.end()]
        tokens.append(Token(word, site=_site(word, tokens[-1] if tokens else None)))
    return tokens


def end_of_group(text: Text, start: int) -> int:
    """Returns the index after the quote, `$(…)`, `${…}` or parenthesis that opens at `start`."""
    value = text.value
    opening = start + (value[start] in "$<>")
    closer, index = _CLOSERS[value[opening]], opening + 1
    has_escapes = closer != "'" or opening > start
    while index < len(value):
        character = value[index]
        if character == closer:
            return index + 1
        if character == "\\" and has_escapes:
            index += 2
        elif closer not in "'`" and (
            value.startswith(("$(", "${", "`"), index)
            or (closer != '"' and character in ("'", '"', value[opening]))
        ):
            index = end_of_group(text, index)
        else:
            index += 1
    raise ShellSyntaxError(f"there is no closing {closer}", text[start:])


@functools.cache
def _parser() -> "Parser":
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    return Parser(Language(tree_sitter_bash.language()))


def _outline(tokens: list[Token]) -> list[str]:
    outline: list[str] = []
    for index, token in enumerate(tokens):
        is_first = not outline or not outline[-1].startswith("w") or outline[-1] == "while"
        two_back = outline[-2] if len(outline) > 1 else ""
        is_reserved = (is_first and token.value in _RESERVED) or (two_back, token.value) in (
            *(("for", "in"), ("case", "in"), ("for", "do"), ("function", "{")),
        )
        outline.append(token.value if is_reserved or not token.is_word else f"w{index}")
    return outline


def _site(word: Text, previous: Token | None) -> WordSite | None:
    if (place := word.place) is None:
        return None
    before = previous.site if previous and not previous.is_redirected else None
    is_next = before and before.quoting[1:] == place.quoting and before.end <= place.start
    return WordSite(
        start=place.start,
        end=place.end,
        quoting=("word", *place.quoting),
        cut=(before.end if before and is_next else place.start, place.end),
    )


class _Scanner:
    def __init__(self, text: Text) -> None:
        self._text, self._value, self._at = text, text.value, 0
        self._found: list[Token] = []
        self._heredocs: list[tuple[Token, str]] = []
        self._is_a_transcript = self._is_in_a_test = False
        self.repairs: list[Text] = []

    def tokens(self) -> list[Token]:
        self._start_a_line()
        while self._at < len(self._value):
            if not self._skip_space():
                self._read_token()
        return self._found

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._value, self._at):
            self._at = match.end()
        return match

    def _skip_line(self) -> None:
        end = self._value.find("\n", self._at)
        self._at = len(self._value) if end < 0 else end

    def _start_a_line(self) -> None:
        """Passes over a prompt, and over the output that a transcript has after a command."""
        if self._take(_PROMPT):
            self._is_a_transcript = True
        elif self._is_a_transcript and not _TYPED_LINE.match(self._value, self._at):
            self._skip_line()

    def _skip_space(self) -> bool:
        start, last = self._at, self._found[-1] if self._found else None
        if self._take(_BLANK):
            return True
        if match := self._take(_CONTINUATION):
            if match[0] not in ("\\\n", "\\"):
                self.repairs.append(self._text[start : self._at])
            if self._is_a_transcript and self._value.startswith("> ", self._at):
                self._at += 2
            return True
        if last and last.is_word and last.value not in (*_RESERVED, "in") and not self._heredocs:
            awaits_a_value = re.fullmatch(r"serve|--[\w.-]+", last.value) and not self._is_nested()
            if self._take(_FLAG_LINE) or (awaits_a_value and self._take(_INDENTED_LINE)):
                self.repairs.append(self._text[start : self._at])
                return True
        if self._value[start] == "#":
            self._skip_line()
        return self._at > start

    def _is_nested(self) -> bool:
        """Returns whether an indented line can be the next statement of a block."""
        return any(token.value in _RESERVED or token.value == "(" for token in self._found)

    def _read_token(self) -> None:
        start, last = self._at, self._found[-1] if self._found else None
        is_a_word = PLACEHOLDER.match(self._value, start) or self._value.startswith("((", start)
        if not is_a_word and not self._is_in_a_test and (match := self._take(_REDIRECTION)):
            self._redirect(match[0].strip(), last or Token(Text()))
        elif not is_a_word and not self._is_in_a_test and (match := self._take(_OPERATOR)):
            self._found.append(Token(self._text[start : self._at], is_word=False))
            if match[0] == "\n":
                self._read_heredocs()
                self._start_a_line()
        elif self._value[start] == "\n":
            self._at += 1
        else:
            self._found.append(token := self._word(last))
            if token.value == "]]" or (token.value == "[[" and "]]" in self._value[self._at :]):
                self._is_in_a_test = token.value == "[["

    def _redirect(self, operator: str, command: Token) -> None:
        target = self._word(None).value
        command.is_redirected = True
        if operator.lstrip("0") in ("<<", "<<-"):
            command.is_stdin_literal = any(quote in target for quote in "'\"\\")
            self._heredocs.append((command, re.sub(r"""['"\\]""", "", target)))

    def _read_heredocs(self) -> None:
        for command, delimiter in self._heredocs:
            ending = re.compile(rf"^[ \t]*{re.escape(delimiter)}[ \t]*$|\Z", re.MULTILINE)
            match = ending.search(self._value, self._at)
            assert match
            command.stdin, self._at = self._text[self._at : match.start()], match.end()
        self._heredocs.clear()

    def _word(self, previous: Token | None) -> Token:
        value, start, items = self._value, self._at, None
        while (at := self._at) < len(value):
            if value[at] == "\\":
                is_joined = value.startswith("\\\n", at) and value[at + 2 : at + 3].strip()
                if _CONTINUATION.match(value, at) and not is_joined:
                    break
                self._at += 2
            elif value.startswith(("'", '"', "`", "$(", "${", "$'", "<(", ">(", "(("), at):
                self._at = end_of_group(self._text, at)
            elif value[at] == "(" and ASSIGNMENT.fullmatch(value, start, at):
                items = self._array()
            elif self._take(PLACEHOLDER):
                continue
            elif (
                value[at].isspace()
                or (value[at] in ";&|()<>" and not self._is_in_a_test)
                or (value.endswith("]]", start, at) and value[at] in ";&|)")
            ):
                break
            else:
                self._at += 1
        text = self._text[start : self._at]
        return Token(text, site=_site(text, previous), items=items)

    def _array(self) -> list[Token]:
        opening, items = self._at, []
        self._at += 1
        while not self._value.startswith(")", self._at):
            if self._value.startswith("#", self._at):
                self._skip_line()
            elif self._value.startswith("\n", self._at):
                self._at += 1
            elif not (self._take(_BLANK) or self._take(_CONTINUATION)):
                items.append(self._word(None))
                if not items[-1].value:
                    raise ShellSyntaxError("there is no closing )", self._text[opening:])
        self._at += 1
        return items
