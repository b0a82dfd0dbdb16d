"""Reads a file of questions with their answers, in the forms in which data sets are published."""

import ast
import contextlib
import json
import random
import re
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.io import csv_table
from rocmtune.core.io.display import shortened
from rocmtune.core.io.files import read_text
from rocmtune.core.io.json_text import json_entries
from rocmtune.core.serving.accuracy import grading

LETTERS = string.ascii_uppercase
# In each of these, the first name that an entry has is the one that counts.
_QUESTION_KEYS = (
    *("messages", "conversations", "question", "problem", "instruction", "query"),
    *("prompt", "input", "inputs", "text"),
)
_ANSWER_KEYS = (
    *("answerkey", "finalanswer", "correctanswer", "answer", "answers", "expected"),
    *("expectedanswer", "expectedoutput", "ideal", "target", "targets", "groundtruth"),
    *("gold", "reference", "label", "output", "completion", "response", "solution"),
)
_CONTEXT_KEYS = ("context", "passage", "article", "input")
_OPTION_COLUMN = re.compile(r"(?:option|choice)?([a-j])|(?:option|choice)(\d)")
_LETTER_ANSWER = re.compile(r"\(?([A-Za-z])[).]?")
_ROLES = {"human": "user", "gpt": "assistant"}
_HEADER_WITHIN_LINES = 20
_MMLU_COLUMNS = ("question", "a", "b", "c", "d", "answer")
_LONGEST_LIST_CELL = 10_000


@dataclass(frozen=True)
class Question:
    """A question has its text or its chat messages, and the answers that count as right."""

    text: str = ""
    messages: list[dict[str, Any]] = field(default_factory=list)
    is_verbatim: bool = False
    """The file gives a whole prompt, so nothing is added on how to answer."""
    answers: tuple[str, ...] = ()
    """For multiple choice, this holds the right option's letter."""
    options: tuple[str, ...] = ()
    kind: grading.Kind = "text"

    @property
    def key(self) -> str:
        return json.dumps([self.text, self.messages, self.options])


@dataclass(frozen=True)
class _Entry:
    place: str
    question: Question
    answer: Any
    labels: tuple[str, ...]
    """These are the file's own names for the options."""


def read_questions(path: Path, limit: int | None = None) -> list[Question]:
    """Returns a file's distinct questions, or the same sample of `limit` of them every time.

    A question that is asked twice is no further evidence, so only its first entry is kept.
    """
    entries = [_entry(place, fields) for place, fields in _records(path)]
    if not entries:
        raise InputError(f"{path}: it holds no question")
    with_options = [each for each in entries if each.question.options]
    found = dict(zip(map(id, with_options), _of_options(with_options), strict=True))
    others = [each for each in entries if not each.question.options]
    found |= dict(zip(map(id, others), _of_plain_answers(others), strict=True))
    distinct: dict[str, Question] = {}
    for question in (found[id(each)] for each in entries):
        distinct.setdefault(question.key, question)
    questions = list(distinct.values())
    if limit is None or limit >= len(questions):
        return questions
    return [questions[at] for at in sorted(random.Random(0).sample(range(len(questions)), limit))]


def chance_of(questions: Sequence[Question]) -> float:
    """Returns the score that guessing gets."""
    letters = {each.answers[0] for each in questions if each.kind == "choice" and not each.options}

    def chance(question: Question) -> float:
        if question.kind == "choice":
            return 1 / (len(question.options) or max(2, len(letters)))
        return 0.5 if question.kind == "boolean" else 0.0

    return sum(map(chance, questions)) / len(questions)


def _name(key: str) -> str:
    return re.sub(r"[\W_]+", "", key).lower()


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    text = read_text(path, unpack=True)
    is_a_table = {".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes}
    if is_a_table or not text.lstrip().startswith(("{", "[")):
        yield from _rows(path, csv_table.lines_in(text))
        return
    entries = list(json_entries(text, path))
    if len(entries) == 1 and isinstance(whole := entries[0][1], dict):
        # The questions may be a list inside one object, as BIG-Bench's `examples` are.
        for inner in whole.values():
            if isinstance(inner, list) and inner and _has_a_question(inner[0]):
                entries = [(f"{path}, entry {n}", each) for n, each in enumerate(inner, start=1)]
                break
    yield from entries


def _has_a_question(entry: object) -> bool:
    return isinstance(entry, dict) and not set(map(_name, entry)).isdisjoint(_QUESTION_KEYS)


def _rows(path: Path, lines: list[str]) -> Iterator[tuple[str, dict[str, str]]]:
    def header_test(line: str) -> str | None:
        delimiter = csv_table.commonest_delimiter(line)
        names = set(map(_name, line.split(delimiter)))
        is_header = names & set(_QUESTION_KEYS) and names & set(_ANSWER_KEYS)
        return delimiter if is_header else None

    reader = csv_table.CsvReader(path, lines, header_test, _HEADER_WITHIN_LINES)
    has_a_header = reader.header_line is not None
    if not has_a_header:
        reader = csv_table.CsvReader(path, lines, lambda line: "," if line.strip() else None)
    rows = ((n, cells) for n, cells in reader.rows(with_header=True) if "".join(cells).strip())
    header = next(rows)[1] if has_a_header else list(_MMLU_COLUMNS)
    for number, cells in rows:
        place = f"{path}, line {number}"
        if not has_a_header and (len(cells) != len(header) or cells[-1].strip() not in set("ABCD")):
            raise InputError(
                f"{place}: this is neither JSON nor a table with a header that names a question "
                "and an answer, such as question,answer"
            )
        is_a_remark = not "".join(cells[1:]).strip() and csv_table.COMMENT.match(cells[0])
        if is_a_remark or cells == header:
            continue
        if "".join(cells[len(header) :]).strip():
            raise InputError(f"{place}: it has more cells than the header; put its text in quotes")
        yield place, dict(zip(header, cells, strict=False))


def _entry(place: str, record: Any) -> _Entry:
    if not isinstance(record, dict):
        raise InputError(f'{place}: expected an object, such as {{"question": …, "answer": …}}')
    fields = {_name(key): value for key, value in record.items() if not _is_blank(value)}
    named = {_name(key) for key in record}
    key = next((each for each in _QUESTION_KEYS if each in fields), None)
    if key is None:
        raise InputError(f"{place}: it has no question, prompt or messages")
    # An empty answer is a mistake, even if the entry has another field that could hold one.
    answer = fields.get(next((each for each in _ANSWER_KEYS if each in named), ""))
    if isinstance(asked := fields[key], list):
        messages = [_message(place, each) for each in asked]
        if messages[-1]["role"] == "assistant":
            reply = messages.pop()["content"]
            answer = reply if answer is None else answer
        if not messages:
            raise InputError(f"{place}: its messages ask nothing")
        question, labels = Question(messages=messages, is_verbatim=True), ()
    elif isinstance(asked, str):
        contexts = [fields.get(each) for each in _CONTEXT_KEYS if each != key]
        text = "\n\n".join([*(each for each in contexts if isinstance(each, str)), asked])
        text = text.replace("\r\n", "\n")
        is_verbatim = key == "prompt"
        question = Question(text if is_verbatim else text.strip(), is_verbatim=is_verbatim)
    else:
        raise InputError(f"{place}: its {key} is neither text nor a list of messages")
    if answer is None:
        raise InputError(f"{place}: it has no answer")
    labels, options = _options(place, fields)
    return _Entry(place, replace(question, options=options), answer, labels)


def _is_blank(value: object) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _message(place: str, given: Any) -> dict[str, Any]:
    if isinstance(given, dict) and isinstance(given.get("role"), str):
        return {"content": None, **given}
    if isinstance(given, dict) and isinstance(given.get("from"), str):
        return {"role": _ROLES.get(given["from"], given["from"]), "content": given.get("value")}
    raise InputError(f"{place}: each message needs a role and a content")


def _options(place: str, fields: Mapping[str, Any]) -> tuple[Any, tuple[str, ...]]:
    """Returns the labels and the texts of an entry's options, which are empty if it has none."""
    given = fields.get("choices", fields.get("options"))
    if given is None:
        columns = {m[1] or m[2]: fields[m[0]] for m in map(_OPTION_COLUMN.fullmatch, fields) if m}
        given = dict(sorted(columns.items())) if len(columns) > 1 else {}
    elif isinstance(given, str):
        given = _list_in(place, given)
    if isinstance(given, dict) and isinstance(given.get("text"), list):
        labels, given = given.get("label") or LETTERS, given["text"]
    elif isinstance(given, dict):
        labels, given = list(given), list(given.values())
    else:
        labels = LETTERS
    is_plain = isinstance(given, list) and all(isinstance(e, str | int | float) for e in given)
    if not is_plain or not isinstance(labels, str | list) or len(given) == 1:
        raise InputError(f"{place}: its choices should be a list of two or more texts")
    if len(given) > len(LETTERS):
        raise InputError(f"{place}: it has more choices than the limit of {len(LETTERS)}")
    names = tuple(str(each).upper() for each in labels[: len(given)])
    return names, tuple(str(each).strip() for each in given)


def _list_in(place: str, cell: str) -> object:
    """Reads the list that JSON, Python or NumPy has written into one cell."""
    if len(cell) <= _LONGEST_LIST_CELL:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            quoted = r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')\s*,?"""
            return ast.literal_eval(re.sub(quoted, r"\1,", cell.strip()))
    raise InputError(f'{place}: its choices should be a list, such as ["red", "green"]')


def _of_options(entries: Sequence[_Entry]) -> list[Question]:
    """Finds the right options, in the first way of naming them that fits the whole file.

    One entry could not tell: an answer of 2 may be an option's text, or its place from 0 or 1.
    """

    def given(entry: _Entry) -> str:
        return str(entry.answer).strip()

    def by_label(entry: _Entry) -> int:
        letter = _LETTER_ANSWER.fullmatch(given(entry))
        return entry.labels.index((letter[1] if letter else given(entry)).upper())

    ways: list[Callable[[_Entry], int]] = [
        by_label,
        lambda entry: entry.question.options.index(given(entry)),
        lambda entry: int(given(entry)),
        lambda entry: int(given(entry)) - 1,
        lambda entry: LETTERS.index(given(entry)[0]) if given(entry)[1:2] in ".)" else -1,
    ]
    furthest = 0
    for way in ways:
        found: list[Question] = []
        with contextlib.suppress(ValueError):
            for entry in entries:
                if not 0 <= (at := way(entry)) < len(entry.question.options):
                    break
                found.append(replace(entry.question, answers=(LETTERS[at],), kind="choice"))
        if len(found) == len(entries):
            return found
        furthest = max(furthest, len(found))
    entry = entries[furthest]
    raise InputError(
        f"{entry.place}: the answer {shortened(given(entry), 40)!r} names none of its choices, in "
        "the way that the other answers do"
    )


def _of_plain_answers(entries: Sequence[_Entry]) -> list[Question]:
    answers = [_answers_of(entry) for entry in entries]
    letters = [_LETTER_ANSWER.fullmatch(each[0]) for each in answers]
    # The options are then in the text. One letter among other answers, as `x`, is only text.
    are_choices = all(letters)
    found = []
    for entry, accepted, letter in zip(entries, answers, letters, strict=True):
        lists_it = letter and re.search(rf"^\s*\(?{letter[1]}[).:] ", entry.question.text, re.M)
        if letter and (are_choices or lists_it):
            found.append(replace(entry.question, answers=(letter[1].upper(),), kind="choice"))
        else:
            kind = grading.kind_of(accepted)
            found.append(replace(entry.question, answers=accepted, kind=kind))
    return found


def _answers_of(entry: _Entry) -> tuple[str, ...]:
    given = entry.answer
    if isinstance(given, dict):  # SQuAD and TriviaQA list the answers that they accept.
        given = given.get("text") or given.get("aliases") or given.get("value")
    listed = given if isinstance(given, list) else [given]
    if not all(isinstance(each, str | int | float) for each in listed):
        raise InputError(f"{entry.place}: its answer should be a text, a number or a list of them")
    if not (found := tuple(filter(None, (grading.final_answer(str(each)) for each in listed)))):
        raise InputError(f"{entry.place}: it has no answer")
    return found
