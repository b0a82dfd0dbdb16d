"""Turns a recorded chat, in any of the forms that data sets have, into OpenAI's messages."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.io.json_text import is_json
from rocmtune.core.serving.traffic import prompt_files
from rocmtune.core.serving.traffic.prompt_files import role_of
from rocmtune.core.serving.traffic.prompts import Message

_MESSAGE_FIELDS = ("name", "tool_calls", "tool_call_id", "reasoning_content", "reasoning")
_RESULT_ROLES = ("observation", "function_response", "function")
_ROLES = {
    **dict.fromkeys(prompt_files.USER_ROLES, "user"),
    **dict.fromkeys(prompt_files.ANSWERING_ROLES, "assistant"),
    **{role: role for role in (*prompt_files.SYSTEM_ROLES, "tool")},
    # A result that follows no call which can be read is sent as a plain turn.
    "function_call": "assistant",
    **dict.fromkeys(_RESULT_ROLES, "user"),
}


def messages_of(record: Mapping[str, Any], key: str, place: str) -> list[Message]:
    """Returns a chat in OpenAI's form, without any answers before the user has spoken."""
    listed = record[key]
    if all(isinstance(each, str) for each in listed):
        # These are the user's turns alone, as in MT-Bench.
        pairs = ((("user", text), ("assistant", "")) for text in listed)
        listed = [{"role": role, "content": text} for pair in pairs for role, text in pair]
    messages = [_message_of(each, place) for each in listed]
    if key != "messages":
        messages = _with_tool_calls(listed, messages)
        first_user = next((i for i, m in enumerate(messages) if m["role"] == "user"), 0)
        opening = [each for each in messages[:first_user] if each["role"] != "assistant"]
        messages = _alternating(opening + messages[first_user:])
    system = next((record[k] for k in prompt_files.SYSTEM_KEYS if record.get(k)), None)
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, _message_of({"role": "system", "content": system}, place))
    return messages


def _with_tool_calls(turns: Sequence[Any], messages: Sequence[Message]) -> list[Message]:
    """Gives ShareGPT's calls and their results the ids that OpenAI's form has for them."""
    found: list[Message] = []
    for turn, message in zip(turns, messages, strict=True):
        speaker, text = role_of(turn), message["content"]
        call = json.loads(text) if isinstance(text, str) and _is_a_call(speaker, text) else None
        if isinstance(call, dict) and isinstance(call.get("name"), str):
            arguments = call.get("arguments", {})
            arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
            function = {"name": call["name"], "arguments": arguments}
            # Mistral's template takes only ids of nine letters and digits.
            calls = [{"id": f"call{len(found):05}", "type": "function", "function": function}]
            message = {"role": "assistant", "content": None, "tool_calls": calls}
        elif speaker in _RESULT_ROLES and found and found[-1].get("content", "") is None:
            message = message | {"role": "tool", "tool_call_id": f"call{len(found) - 1:05}"}
        found.append(message)
    return found


def _is_a_call(speaker: str, text: str) -> bool:
    return speaker == "function_call" and is_json(text)


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """Joins one speaker's consecutive texts, since many templates refuse two in a row."""
    joined: list[Message] = []
    for message in messages:
        pair = [*joined[-1:], message]
        are_plain = all(len(each) == 2 and isinstance(each["content"], str) for each in pair)
        if joined and are_plain and joined[-1]["role"] == message["role"]:
            joined[-1] = message | {"content": "\n".join(each["content"] for each in pair)}
        else:
            joined.append(message)
    return joined


def _message_of(turn: Any, place: str) -> Message:
    if not isinstance(turn, dict):
        raise InputError(f"{place}: expected a message with a role and content, not {turn!r:.40}")
    speaker = str(turn.get("role") or turn.get("from") or "").strip().lower()
    if speaker not in _ROLES:
        raise InputError(
            f"{place}: a message is from {speaker[:40]!r}; write system, user, assistant or tool"
        )
    content = next((turn[k] for k in ("content", "value", "text", "parts") if k in turn), None)
    if content is not None and not isinstance(content, str):
        listed = content if isinstance(content, list) else [content]
        content = [_part_of(each, place) for each in listed]
    fields = {name: turn[name] for name in _MESSAGE_FIELDS if turn.get(name)}
    role = _ROLES[speaker] if speaker != "tool" or "role" in turn else "user"
    return {"role": role, "content": content if "tool_calls" in fields else content or "", **fields}


def _part_of(part: Any, place: str) -> Message:
    part = {"text": part} if isinstance(part, str) else part
    if isinstance(part, dict):
        kind = part.get("type", "text")
        if kind in ("text", "input_text", "output_text") and isinstance(part.get("text"), str):
            return {"type": "text", "text": part["text"]}
        if kind != "text" and isinstance(kind, str):
            return part
    raise InputError(f"{place}: a message's content is neither text nor a list of parts")
