"""Finds the answer in a reply, and says whether it is right.

Both servers are graded by the same rules, so a rule that is a little strict or a little lenient
moves both scores, and hardly their difference.
"""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

Kind = Literal["choice", "number", "boolean", "text"]

_REASONING_END = re.compile(r"</(?:think|thinking|reasoning)>")
_REASONING_START = re.compile(r"<(?:think|thinking|reasoning)>")
_MARKER = re.compile(r"####|\\boxed\{|\banswer[*_]*(?: is\b[*_]*:?| ?:)", re.IGNORECASE)
_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:e[-+]?\d+)?"
    r"(?:/\d+)?"
)
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_LATEX_NOISE = re.compile(r"\\(?:left|right|text(?:bf)?|mathrm|mathbf|[!,;()\[\]])|[{}$*`]|\\(?=%)")
_TRUTHS = {"yes": True, "true": True, "no": False, "false": False}
_TRUTH = re.compile(rf"\b({'|'.join(_TRUTHS)})\b", re.IGNORECASE)
_LEADING_LETTER = re.compile(r"\W*(?i:option |choice )?([A-Z])(?:[^\w\s']|[ \t]*$)", re.MULTILINE)
_LETTER_IN_PROSE = re.compile(r"\(([A-Z])\)|\b(?i:option|choice|is) ([A-Z])\b(?! [a-z])")
# Chinese and Japanese put no space between words, so each of their characters counts as one.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|[+=^<>#]|(?<!\w)-(?=\w)")
_ARTICLES = ("a", "an", "the")


def final_answer(text: str) -> str:
    """Returns what a worked solution or a reply marks as its answer, or else all of it."""
    marked = _marked(text)
    return text.strip() if marked is None else marked


def kind_of(answers: Sequence[str]) -> Kind:
    """Returns how a reply is compared with these answers, none of which is an option's letter."""
    plain = [_plain(each).strip(" .%") for each in answers]
    if all(_NUMBER.fullmatch(each) for each in plain):
        return "number"
    return "boolean" if all(each.lower() in _TRUTHS for each in plain) else "text"


def is_right(
    reply: str,
    answers: Sequence[str],
    kind: Kind,
    options: Sequence[str] = (),
    *,
    is_continuation: bool = False,
) -> bool:
    """Returns whether the reply gives one of the answers.

    A reply that merely continues its prompt begins with its answer, and may then wander off.
    """
    reply = _REASONING_END.split(reply)[-1]
    if _REASONING_START.search(reply):
        return False  # It ran out of tokens before it answered.
    marked = _marked(reply)
    said = _plain(reply if marked is None else marked).strip()
    if kind == "choice":
        return _letter_in(said, options, is_marked=marked is not None) in answers
    if kind == "boolean":
        word = _TRUTH.search(said)
        wanted = {_TRUTHS[_plain(each).strip(" .%").lower()] for each in answers}
        return word is not None and _TRUTHS[word[1].lower()] in wanted
    if kind == "number":
        numbers = _NUMBER.findall(said)
        leads = marked is not None or (is_continuation and _NUMBER.match(said))
        given = (numbers[:1] if leads else []) + (numbers[-1:] if marked is None else [])
        expected = [_value(_NUMBER.findall(_plain(each))[0]) for each in answers]
        return any(math.isclose(_value(a), b, rel_tol=1e-9) for a in given for b in expected)
    said = said.partition("\n")[0] if is_continuation else said
    return any(_holds(said, _plain(each) or each) for each in answers)


def _marked(text: str) -> str | None:
    """Returns the rest of the line after the last marker, such as `####` or `Answer:`."""
    for marker in reversed(list(_MARKER.finditer(text))):
        rest = text[marker.end() :]
        if marker[0].endswith("{"):
            return _up_to_the_closing_brace(rest).strip()
        # Markdown's fourth heading looks like GSM8K's marker, but more text follows it.
        if marker[0] == "####" and "\n" in rest.strip() and not _NUMBER.match(rest.strip()):
            continue
        lines = (line.strip() for line in rest.split("\n") if _plain(line).strip())
        if found := next(lines, None):
            return found
    return None


def _up_to_the_closing_brace(text: str) -> str:
    depth = 1
    for brace in re.finditer(r"[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[: brace.start()]
    return text


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    return _LATEX_NOISE.sub("", _FRACTION.sub(r"\1/\2", text))


def _value(number: str) -> float:
    top, _, bottom = re.sub(r"[,$]", "", number).partition("/")
    divisor = float(bottom or 1)
    return float(top) / divisor if divisor else math.nan


def _letter_in(said: str, options: Sequence[str], *, is_marked: bool) -> str | None:
    if leading := _LEADING_LETTER.match(said.upper() if len(said.strip("(). ")) == 1 else said):
        return leading[1]
    named = [at for at, option in enumerate(options) if _holds(said, option)]
    if in_prose := _LETTER_IN_PROSE.findall(said):
        return "".join(in_prose[0 if is_marked else -1])
    if len(named) == 1:
        return chr(ord("A") + named[0])
    return said[0] if is_marked and said[1:2] == " " else None


def _holds(said: str, answer: str) -> bool:
    """Returns whether the answer's words stand together in the text, whatever their case."""
    wanted, found = (_WORD.findall(each.casefold()) for each in (answer, said))
    if not wanted:
        return answer in said
    if set(wanted).difference(_ARTICLES):
        wanted, found = ([w for w in words if w not in _ARTICLES] for words in (wanted, found))
    return f" {' '.join(wanted)} " in f" {' '.join(found)} "
