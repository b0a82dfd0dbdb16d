"""Reads prompts as people keep them: in lines of text, tables, and JSON records or chats."""

import csv
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.io.csv_table import DELIMITERS, CsvReader, lines_in
from rocmtune.core.io.files import read_text
from rocmtune.core.io.json_limits import LONGEST_VALUE_BYTES
from rocmtune.core.io.json_text import is_json, json_entries
from rocmtune.core.session import places

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
CHAT_KEYS = ("messages", "conversations", "conversation", "turns")
LIST_KEYS = ("prompts", "data", "instances")
SYSTEM_KEYS = ("system", "system_prompt")
# The first of these that a record has is what it asks, and the keys beside it complete that. A
# record with an instruction often has a `text` too, which holds the answer as well.
ASKING_KEYS = {
    "prompt": (),
    "instruction": ("input", "context"),
    "question": ("context",),
    "input": ("context",),
    **dict.fromkeys(("text", "query", "problem", "content", "value", "inputs"), ()),
}
USER_ROLES = ("user", "human", "prompter")
SYSTEM_ROLES = ("system", "developer")
ANSWERING_ROLES = ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai")


def read_prompts(path: Path) -> list[str]:
    """Returns the prompts of a text file, a table or JSON. Raises InputError if there are none."""
    found = _prompts_in(read_text(path, unpack=True), path)
    if not (prompts := [prompt for prompt in found if prompt.strip()]):
        raise InputError(f"{path}: it holds no prompts")
    return prompts


def digest_of(prompts: Sequence[str]) -> str:
    return places.digest(json.dumps(prompts).encode())


def _prompts_in(text: str, path: Path) -> list[str]:
    """Returns the prompts in a file's text. An entry that asks nothing gives an empty one."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in JSON_SUFFIXES or _looks_like_json(text):
        return list(_of_json(text, path))
    if suffix in TABLE_SUFFIXES:
        return list(_of_table(text, path))
    return [line.strip() for line in lines_in(text)]


def _looks_like_json(text: str) -> bool:
    """Returns whether a text is JSON. Prose may begin with a bracket, so it must also parse."""
    start = text.lstrip()
    return start.startswith(("{", "[")) and (is_json(start.splitlines()[0]) or is_json(text))


def _of_json(text: str, path: Path) -> Iterator[str]:
    entries = list(json_entries(text, path))
    values = [value for _, value in entries]
    if values and all(map(role_of, values)) and len(set(map(role_of, values))) > 1:
        # The whole file is one chat, whose answers must not be sent as prompts.
        yield _opening_of(values, str(path))
        return
    for place, entry in entries:
        keys = LIST_KEYS if isinstance(entry, dict) and len(entries) == 1 else ()
        if key := next((key for key in keys if isinstance(entry.get(key), list)), None):
            numbered = enumerate(entry[key], start=1)
            yield from (prompt_in(each, f"{path}, entry {n} of {key}") for n, each in numbered)
        else:
            yield prompt_in(entry, place)


def _of_table(text: str, path: Path) -> Iterator[str]:
    """Yields a table's prompts. Its header is the first row that names a column of prompts."""
    if text.lstrip().startswith("```") and text.rstrip().endswith("\n```"):
        # It was pasted with the fence of a Markdown code block.
        text = text.rstrip().removesuffix("```")
    delimiters = ("\t" if ".tsv" in path.name.lower() else ",", *DELIMITERS)

    def header_delimiter(line: str) -> str | None:
        return next((d for d in delimiters if ASKING_KEYS.keys() & _columns_in(line, d)), None)

    reader = CsvReader(path, lines_in(text), header_delimiter, within=10)
    if reader.header_line is None:
        raise InputError(
            f"{path}, line 1: a table needs a header that names its column of prompts `prompt`; "
            "for a prompt on each line, end the file's name in .txt"
        )
    delimiter = reader.delimiter
    columns = _columns_in(reader.header_line, delimiter)
    limit = csv.field_size_limit(LONGEST_VALUE_BYTES)
    try:
        for _, cells in reader.rows():
            place = reader.place
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise InputError(
                    f"{place}: {len(cells)} values under a header of {len(columns)} columns; "
                    f"put a prompt that holds {delimiter!r} in double quotes"
                )
            row = dict.fromkeys(columns, "") | dict(zip(columns, cells, strict=False))
            if [cell.strip().lower() for cell in cells] != columns:
                yield prompt_in({name: cell.strip() for name, cell in row.items()}, place)
    finally:
        csv.field_size_limit(limit)


def _columns_in(header: str, delimiter: str) -> list[str]:
    return [cell.strip(' "\t\n').lower() for cell in header.split(delimiter)]


def prompt_in(entry: object, place: str) -> str:
    """Returns what a record asks, as plain text. Raises InputError if that cannot be told."""
    if isinstance(entry, str):
        return entry
    if isinstance(entry, list):
        return _opening_of(entry, place)
    if not isinstance(entry, dict):
        raise InputError(
            f"{place}: expected a prompt's text, a record or a chat, not {entry!r:.40}"
        )
    if isinstance(entry.get("body"), dict):  # A request in OpenAI's batch format.
        return prompt_in(entry["body"], place)
    if role_of(entry):
        return _opening_of([entry], place)
    chat = next((entry[key] for key in CHAT_KEYS if isinstance(entry.get(key), list)), None)
    key = next((key for key in ASKING_KEYS if isinstance(entry.get(key), str | list)), None)
    if chat is not None and key != "prompt":
        parts = [_opening_of(chat, place)]
    elif key is not None:
        beside = [_text_of(entry.get(other), place) for other in ASKING_KEYS[key]]
        asked = prompt_in(entry[key], place)
        parts = [asked, *beside] if key == "instruction" else [*beside, asked]
    else:
        is_a_trace = entry.keys() & {"input_length", "hash_ids", "input_tokens"}
        found = f"only {', '.join(entry)[:80] or 'braces'}"
        found = "lengths and no text, so give it as --traffic" if is_a_trace else found
        raise InputError(
            f'{place}: expected a string, or an object with "prompt" or "messages"; it has {found}'
        )
    system = [_text_of(entry.get(key), place) for key in SYSTEM_KEYS]
    return "\n".join(filter(None, [*system, *parts])) if any(parts) else ""


def role_of(turn: object) -> str:
    """Returns who speaks in a turn of a chat, or an empty text for anything else."""
    if not isinstance(turn, dict) or not turn.keys() & {"content", "value", "text", "parts"}:
        return ""
    return str(turn.get("role") or turn.get("from") or "").lower()


def _opening_of(turns: list[Any], place: str) -> str:
    """Returns a chat up to the model's first answer. It is empty if no user speaks before that."""
    if turns and not any(map(role_of, turns)):
        # The user's turns alone, as in MT-Bench: each later one follows an answer.
        return _text_of(turns[0], place)
    said, has_asked = [], False
    for turn in turns:
        role = role_of(turn)
        if role not in (*USER_ROLES, *SYSTEM_ROLES):
            if has_asked or role in ANSWERING_ROLES:
                break
            raise InputError(
                f"{place}: a turn is from {role[:40]!r}; write system, user or assistant"
            )
        has_asked |= role in USER_ROLES
        said.append(_text_of(turn, place))
    return "\n".join(filter(None, said)) if has_asked else ""


def _text_of(content: object, place: str) -> str:
    """Returns the text of a turn, of its content, or of one part of that content."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "\n".join(_text_of(part, place) for part in content)
    if isinstance(content, dict):
        for key in ("content", "value", "text", "parts"):
            if key in content:
                return _text_of(content[key], place)
        kind = f"a part of type {content.get('type')!r:.40}"
    else:
        kind = "numbers, such as token ids"
    raise InputError(f"{place}: it holds {kind}, and only text can be sent as a prompt")
