"""Turns one record of a traffic file into conversations: a chat, a logged request or a trace's."""

import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.io.json_text import is_json
from rocmtune.core.serving.traffic import prompt_files
from rocmtune.core.serving.traffic.messages import messages_of
from rocmtune.core.serving.traffic.prompt_files import role_of
from rocmtune.core.serving.traffic.prompts import (
    BYTES_PER_TOKEN,
    Blocks,
    Chat,
    ChatPrompt,
    Conversation,
    MadeUpPrompt,
    TextPrompt,
    Turn,
)

INPUT_KEYS = (
    *("input_length", "contexttokens", "input_tokens", "prompt_tokens", "request_tokens"),
    *("num_prefill_tokens", "input_len", "prompt_len", "prompt_tokens_count", "isl", "in"),
    "context_tokens",
)
OUTPUT_KEYS = (
    *("output_length", "generatedtokens", "output_tokens", "completion_tokens", "response_tokens"),
    *("num_decode_tokens", "output_len", "output_tokens_count", "osl", "out"),
    "generated_tokens",
)
MOST_TOKENS = 10_000_000
_LIMIT_KEYS = ("max_completion_tokens", "max_tokens", "max_new_tokens", "max_output_tokens")
_TIME_KEYS = (
    *("timestamp", "timestamp_ms", "timestamp_s", "arrival_time", "arrived_at", "time", "ts"),
    *("created", "created_at", "t"),
)
_ANSWER_KEYS = ("output", "response", "completion", "answer")
_WRITTEN_KEYS = (
    *("body", "choices", "output", "message", "content", "text", "reasoning", "reasoning_content"),
    *("tool_calls", "function", "name", "arguments"),
)
_WRAPPING_KEYS = ("request", "body", "request_body", "payload")
# A log's other fields stay behind. `stop` and `n` would change how many tokens a reply has.
_OPTIONS = (
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "chat_template_kwargs"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_BLOCK_SIZES = (512, 256, 128, 64, 32, 16, 8, 4, 2, 1, 1024, 2048, 4096)
_DATE = re.compile(r"(\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d)(?:[.,](\d+))? ?(Z|UTC|[+-]\d\d:?\d\d)?")
_EPOCH_UNITS = ((1e17, 1e-9), (1e14, 1e-6), (1e11, 1e-3), (1e9, 1.0))

_ROUTE_KEYS = ("url", "endpoint", "path", "route")
_ROUTE = re.compile(r"/v\d+/([\w/.:-]+)")
_ROUTES_THAT_GENERATE = ("completions", "responses", "messages")

Record = Mapping[str, Any]


class Row(dict[str, str]):
    """A row is a record that comes from a table, so all of its values are text."""


def is_an_agent_session(record: Record) -> bool:
    """Returns whether the record is one session of an agent's trace, as WEKA publishes them."""
    requests = record.get("requests")
    first = requests[0] if isinstance(requests, list) and requests else None
    return isinstance(first, dict) and bool({"in", "requests"} & first.keys())


def block_size_of(sample: Sequence[Any]) -> int:
    """Returns the tokens in a block of `hash_ids`, which a trace such as Mooncake's does not state.

    It is the size at which most of these records' ids cover their lengths.
    """
    counts = [
        (record["input_length"], len(record["hash_ids"]))
        for record in sample
        if isinstance(record, dict) and isinstance(record.get("hash_ids"), list)
        if isinstance(record.get("input_length"), int | float)
    ]
    return max(_BLOCK_SIZES, key=lambda size: sum(abs(n / size - ids) < 1 for n, ids in counts))


class RecordReader:
    """A record reader holds what the records of one file have in common."""

    def __init__(self, output_tokens: int, block_size: int, other_routes: Counter[str]) -> None:
        """A request that tells nothing of its reply's length gets `output_tokens`.

        A log's requests that write no text, such as embeddings, are counted in `other_routes`.
        """
        self._output_tokens, self._block_size = output_tokens, block_size
        self._requests = self._sessions = 0
        self._other_routes = other_routes

    def conversations_in(self, entry: Any, place: str) -> Iterator[Conversation]:
        """Yields the record's conversations. Times are in seconds, from any origin."""
        if not isinstance(entry, dict):
            entry = {"messages" if isinstance(entry, list) else "prompt": entry}
        elif role_of(entry):
            entry = {"messages": [entry]}
        record = _with_its_body(entry)
        if route := _other_route_of(record):
            self._other_routes[route] += 1
            return
        if is_an_agent_session(record):
            self._sessions += 1
            scope = 0 if record.get("hash_id_scope") == "global" else self._sessions
            size = _count_in(record, ["block_size"], place) or 64
            yield from self._of_session(record["requests"], 0.0, size, scope, place)
            return
        due_s = _time_in(entry, place)
        record = _with_its_messages(record)
        key = next((k for k in prompt_files.CHAT_KEYS if isinstance(record.get(k), list)), None)
        if key:
            turns = list(self._of_chat(record, key, due_s, place))
        elif record.keys() & set(INPUT_KEYS) and not _has_text(record):
            size = _count_in(record, ["block_size"], place) or self._block_size
            turns = list(self._of_lengths(record, due_s, size, 0, place))
        else:
            turns = list(self._of_text(record, due_s, place))
        yield Conversation(turns)

    def _of_session(
        self, requests: list[Any], start_s: float, size: int, scope: int, place: str
    ) -> Iterator[Conversation]:
        """Yields an agent's conversation, and one for each agent that it has started beside it."""
        turns: list[Turn] = []
        beside: list[Conversation] = []
        for number, request in enumerate(requests, start=1):
            where = f"{place}, request {number}"
            if not isinstance(request, dict):
                raise InputError(f"{where}: expected an object with `in` and `out`")
            due_s = _time_in(request, where)
            if is_an_agent_session(request):
                # Its own times count either from its start or from the session's.
                first_s = _time_in(request["requests"][0], where) or 0.0
                offset_s = start_s + (due_s if due_s and first_s < due_s else 0.0)
                beside += self._of_session(request["requests"], offset_s, size, scope, where)
            elif "requests" not in request:
                due_s = None if due_s is None else start_s + due_s
                turns += self._of_lengths(request, due_s, size, scope, where)
        yield from (Conversation(turns), *beside)

    def _of_lengths(
        self, record: Record, due_s: float | None, size: int, scope: int, place: str
    ) -> Iterator[Turn]:
        tokens, output_tokens = (_count_in(record, k, place) for k in (INPUT_KEYS, OUTPUT_KEYS))
        if tokens is None or (output_tokens is None and set(record).isdisjoint(_LIMIT_KEYS)):
            raise InputError(
                f"{place}: the length of its prompt or of its reply is missing; give them as "
                "input_tokens and output_tokens"
            )
        if tokens == 0:  # A trace records a request that failed like this.
            return
        names = _block_names(record, place)[: math.ceil(tokens / size)]
        lengths = [min(size, tokens - index * size) for index in range(len(names))]
        if rest := tokens - sum(lengths):
            self._requests += 1
            names, lengths = [*names, (1 << 63) + self._requests], [*lengths, rest]
        prompt = MadeUpPrompt(Blocks.chained(names, lengths, scope))
        yield Turn(prompt, self._length_of(record, None, place), due_s)

    def _of_text(self, record: Record, due_s: float | None, place: str) -> Iterator[Turn]:
        if (text := prompt_files.prompt_in(dict(record), place)).strip():
            prompt = TextPrompt(text, _options_of(record))
            yield Turn(prompt, self._length_of(record, _answer_tokens(record), place), due_s)

    def _of_chat(self, record: Record, key: str, due_s: float | None, place: str) -> Iterator[Turn]:
        """Yields a turn for each answer of a transcript, or the one turn of a logged request."""
        messages = messages_of(record, key, place)
        roles = [message["role"] for message in messages]
        if "user" not in roles:
            return
        chat = Chat(messages, _options_of(record))
        is_a_transcript = key != "messages" or roles[-1] == "assistant"
        asking = [
            index + 1
            for index, role in enumerate(roles)
            if role in ("user", "tool") and roles[index + 1 : index + 2] in ([], ["assistant"])
        ] or [len(messages)]
        for count in asking if is_a_transcript else [len(messages)]:
            recorded = chat.tokens_of(count) if count < len(messages) else _answer_tokens(record)
            length = self._length_of(record, recorded, place, is_last=count == asking[-1])
            yield Turn(ChatPrompt(chat, count), length, due_s)
            due_s = None

    def _length_of(
        self, record: Record, recorded: int | None, place: str, *, is_last: bool = True
    ) -> int:
        """Returns a reply's length: as counted, or as its text suggests, or its request's limit."""
        response = record.get("response")
        holders = [record, *([_with_its_body(response)] if isinstance(response, dict) else [])]
        usages = [each["usage"] for each in holders if isinstance(each.get("usage"), dict)]
        counts = (_count_in(each, OUTPUT_KEYS, place) for each in (*usages, record))
        counted = next((count for count in counts if count is not None), None)
        if counted is not None and (is_last or not recorded):
            return max(1, counted)
        limit = _count_in(record, _LIMIT_KEYS, place, least=-1) or 0
        return min((n for n in (recorded, limit) if n and n > 0), default=self._output_tokens)


def _with_its_body(record: Record) -> Record:
    """Returns a log's record with the fields of the request that it wraps."""
    for key in _WRAPPING_KEYS:
        inner = record.get(key)
        if isinstance(inner, str) and inner.startswith("{") and is_json(inner):
            inner = json.loads(inner)
        if isinstance(inner, dict):
            return {**record, **_with_its_body(inner)}
    return record


def _other_route_of(record: Record) -> str | None:
    """Returns a logged request's route, if that is one which writes no text."""
    named = (_ROUTE.search(value) for k in _ROUTE_KEYS if isinstance(value := record.get(k), str))
    route = next(filter(None, named), None)
    is_a_request = any(key in record for key in _WRAPPING_KEYS) or "method" in record
    is_another = route and is_a_request and not route[1].rstrip("/").endswith(_ROUTES_THAT_GENERATE)
    return route[0][:40] if route and is_another else None


def _with_its_messages(record: Record) -> Record:
    """Returns a record whose chat is under `messages`, also if it is of OpenAI's Responses API."""
    for key in ("prompt", "input"):
        if isinstance(record.get(key), list) and any(map(role_of, record[key])):
            record = {**record, "messages": record[key]}
    if isinstance(record.get("instructions"), str):
        asked = [{"role": "user", "content": record.get("input")}]
        chat = {"messages": asked} if isinstance(record.get("input"), str) else {}
        return {**chat, **record, "system": record["instructions"]}
    return record


def _answer_tokens(record: Record) -> int:
    """Returns the estimated length of the answer that is recorded beside a request, or 0."""
    sizes = (_written_bytes(record.get(key)) for key in (*_ANSWER_KEYS, "choices"))
    return math.ceil(next(filter(None, sizes), 0) / BYTES_PER_TOKEN)


def _written_bytes(answer: Any) -> int:
    """Returns how much the model wrote in a response, leaving out its ids and other envelopes."""
    if isinstance(answer, str):
        return len(answer.encode(errors="replace"))
    if isinstance(answer, dict):
        answer = [answer[key] for key in _WRITTEN_KEYS if key in answer]
    return sum(map(_written_bytes, answer)) if isinstance(answer, list) else 0


def _has_text(record: Record) -> bool:
    return any(isinstance(record.get(key), str | list) for key in prompt_files.ASKING_KEYS)


def _options_of(record: Record) -> dict[str, Any]:
    if isinstance(record, Row):
        return {}
    options = {name: record[name] for name in _OPTIONS if record.get(name) not in (None, [], "")}
    if isinstance(tools := options.get("tools"), str) and is_json(tools):
        # Data sets keep them as text, and without the wrapper that a request needs.
        options["tools"] = tools = json.loads(tools)
    if isinstance(tools, list) and tools:
        options["tools"] = [*map(_wrapped_tool, tools)]
    elif tools is not None:
        del options["tools"]
    return options


def _wrapped_tool(tool: Any) -> Any:
    if (
        not isinstance(tool, dict)
        or "function" in tool
        or tool.get("type", "function") != "function"
    ):
        return tool
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}


def _block_names(record: Record, place: str) -> list[int]:
    ids = record.get("hash_ids") or []
    if isinstance(ids, str):
        ids = [int(n) if n.isdecimal() else n for n in re.findall(r"[\w-]{1,64}", ids)]
    if isinstance(ids, list) and float in map(type, ids):  # A data frame has saved them.
        ids = [int(n) if isinstance(n, float) and n.is_integer() else n for n in ids]
    if not isinstance(ids, list) or not {*map(type, ids)} <= {int, str}:
        raise InputError(f"{place}: hash_ids should be a list of whole numbers")
    return [n % (1 << 63) if isinstance(n, int) else zlib.crc32(ascii(n).encode()) for n in ids]


def _number(value: Any) -> float | None:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _count_in(record: Record, keys: Sequence[str], place: str, least: int = 0) -> int | None:
    key = next((key for key in keys if record.get(key) not in (None, "")), None)
    if key is None:
        return None
    value = record[key]
    if isinstance(value, str) and re.fullmatch(r"\d{1,3}([,. '\u00a0\u202f]\d{3})+", value):
        value = re.sub(r"\D", "", value)  # A spreadsheet has grouped the digits.
    number = _number(value)
    if number is None or not number.is_integer() or not least <= number <= MOST_TOKENS:
        raise InputError(
            f"{place}: {key} should be a whole number of tokens up to {MOST_TOKENS:,}, "
            f"not {value!r:.40}"
        )
    return int(number)


def _time_in(record: Record, place: str) -> float | None:
    """Returns a record's time in seconds, from a date, a Unix time or a time since the start."""
    key = next((key for key in _TIME_KEYS if record.get(key) not in (None, "")), None)
    if key is None:
        return None
    value = record[key]
    number = _number(value.replace(",", ".") if isinstance(value, str) else value)
    if number is not None:
        # Mooncake's traces count milliseconds. Alibaba's, which link their turns, count seconds.
        is_mooncake = "input_length" in record and "parent_chat_id" not in record
        is_in_ms = key == "timestamp_ms" or (key == "timestamp" and is_mooncake)
        unit_s = next((unit for least, unit in _EPOCH_UNITS if number >= least), None)
        return number * (unit_s or (1e-3 if is_in_ms else 1.0))
    if date := _DATE.fullmatch(str(value).strip()):
        zone = "+00:00" if date[3] in (None, "Z", "UTC") else f"{date[3][:3]}:{date[3][-2:]}"
        try:
            moment = datetime.fromisoformat(date[1] + zone).astimezone(timezone.utc)
            return moment.timestamp() + float(f"0.{date[2] or 0}")
        except (ValueError, OverflowError):
            pass
    raise InputError(
        f"{place}: {key} should be a number of seconds, or a time such as 2023-11-16 18:15:46.68, "
        f"not {value!r:.40}"
    )
