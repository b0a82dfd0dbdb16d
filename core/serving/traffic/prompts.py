"""Defines the kinds of prompt, and the conversations that are made of them.

Every prompt can list its blocks, which tell what it shares with another without a tokenizer.
"""

import json
import random
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from rocmtune.core.serving.traffic.words import TokenScale, random_words, scrambled, words_of

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
BYTES_PER_TOKEN = 4
"""Real text is taken to have this many bytes in a token, until a server has counted it."""

_MARK_WORDS = 4
_BLOCK_CHARACTERS = 64
_TOKENS_AROUND_A_MESSAGE = 4
_TOKENS_OF_AN_IMAGE = 256

Message = dict[str, Any]


@dataclass(frozen=True)
class Blocks:
    """Blocks are the parts of a prompt. Two have the same key if all up to them is the same."""

    keys: NDArray[np.uint64]
    tokens: NDArray[np.int32]

    @classmethod
    def chained(cls, names: Sequence[int], tokens: Sequence[int], scope: int = 0) -> "Blocks":
        """Returns the blocks with these names. Equal names match only within one scope."""
        places = scrambled(np.arange(len(names), dtype=np.uint64) + np.uint64(scope << 24))
        named = scrambled(np.array(names, dtype=np.uint64)) ^ places
        return cls(np.cumsum(scrambled(named)), np.array(tokens, dtype=np.int32))

    def first(self, count: int) -> "Blocks":
        return Blocks(self.keys[:count], self.tokens[:count])


@dataclass(frozen=True)
class Wording:
    """A wording turns prompts into text that no server has in its cache.

    Prompts of one wording share what they are meant to share. Those of two share nothing, because
    a cache matches from the start and their first few words differ. The rest is the same.
    """

    scale: TokenScale = field(default_factory=TokenScale)
    salt: int = field(default_factory=lambda: random.SystemRandom().getrandbits(62))
    keeps_real_text: bool = False
    """If true, real text is sent as it is, with a `cache_salt` that has the same effect."""

    def of_copy(self, copy: int) -> "Wording":
        return replace(self, salt=self.salt + copy * _MARK_WORDS)

    def marked(self, text: str) -> str:
        if self.keeps_real_text:
            return text
        return f"{random_words(_MARK_WORDS, random.Random(self.salt)).strip()}\n{text}"

    @property
    def fields(self) -> dict[str, Any]:
        """Returns the fields that go with real text."""
        return {"cache_salt": f"{self.salt:x}"} if self.keeps_real_text else {}


class Prompt(ABC):
    """A prompt is what one request asks."""

    route: ClassVar[str] = COMPLETIONS
    is_real_text: ClassVar[bool] = True

    @property
    @abstractmethod
    def blocks(self) -> Blocks:
        """Returns its blocks, whose tokens are an estimate if the text is real."""

    @abstractmethod
    def cut(self, count: int) -> "Prompt":
        """Returns a valid prompt that begins with the first `count` of its blocks."""

    @abstractmethod
    def fields(self, wording: Wording, replies: Mapping[int, str]) -> dict[str, Any]:
        """Returns its part of a request's body.

        `replies` holds what the server has answered in this conversation, by `reply_index`.
        """

    @property
    def tokens(self) -> int:
        return int(self.blocks.tokens.sum())

    @property
    def reply_index(self) -> int | None:
        """Returns the place that its reply takes in later prompts, if it takes one."""
        return None

    @property
    def blocks_with_the_reply(self) -> int:
        """Returns how many blocks of the next prompt the server has met once it has replied."""
        return 0

    @property
    def may_end_early(self) -> bool:
        """Returns whether a grammar ends its reply, so that no length can be forced on it."""
        return False


@dataclass(frozen=True)
class MadeUpPrompt(Prompt):
    """A made-up prompt is random words, of which each block always gives the same."""

    own_blocks: Blocks
    is_real_text: ClassVar[bool] = False

    @property
    def blocks(self) -> Blocks:
        return self.own_blocks

    def cut(self, count: int) -> Prompt:
        return MadeUpPrompt(self.blocks.first(count))

    def fields(self, wording: Wording, replies: Mapping[int, str]) -> dict[str, Any]:
        scale = wording.scale
        ends = np.rint((np.cumsum(self.blocks.tokens) - scale.overhead) / scale.per_word)
        counts = np.diff(np.maximum(ends, 1).astype(np.int64), prepend=0)
        seeds = np.repeat(self.blocks.keys, counts.astype(np.intp))
        seeds += np.arange(len(seeds), dtype=np.uint64)
        seeds[:_MARK_WORDS] += np.uint64(wording.salt)
        return {"prompt": words_of(seeds)}


@dataclass(frozen=True)
class TextPrompt(Prompt):
    """A text prompt is real text that is completed without a chat template."""

    text: str
    options: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def blocks(self) -> Blocks:
        return _blocks_of(_pieces_of_text(self.text))

    def cut(self, count: int) -> Prompt:
        return TextPrompt(self.text[: count * _BLOCK_CHARACTERS])

    def fields(self, wording: Wording, replies: Mapping[int, str]) -> dict[str, Any]:
        return {**self.options, **wording.fields, "prompt": wording.marked(self.text)}

    @property
    def may_end_early(self) -> bool:
        return _has_a_grammar(self.options)


@dataclass(frozen=True)
class Chat:
    """A chat holds all the messages of a conversation, and the tools and options that go along."""

    messages: Sequence[Message]
    options: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def layout(self) -> tuple[Blocks, list[int]]:
        """Returns the blocks, and where each message starts among them, and the last one ends."""
        # Templates put the tools in the first message, or before it.
        tools = self.options.get("tools")
        pieces = [_whole(json.dumps(tools))] if tools else []
        starts = []
        for message in self.messages:
            starts.append(len(pieces))
            pieces.append((zlib.crc32(message["role"].encode()), _TOKENS_AROUND_A_MESSAGE))
            for part in _parts_of(message):
                pieces += _pieces_of_part(part)
            if calls := message.get("tool_calls"):
                pieces.append(_whole(json.dumps(calls)))
        return _blocks_of(pieces), [*starts, len(pieces)]

    def tokens_of(self, index: int) -> int:
        """Returns the estimated length of one message's content."""
        blocks, starts = self.layout
        return int(blocks.tokens[starts[index] + 1 : starts[index + 1]].sum())


@dataclass(frozen=True)
class ChatPrompt(Prompt):
    """A chat prompt is the first `count` messages of a chat, for the server's own template."""

    chat: Chat
    count: int
    route: ClassVar[str] = CHAT

    @property
    def blocks(self) -> Blocks:
        blocks, starts = self.chat.layout
        return blocks.first(starts[self.count])

    def cut(self, count: int) -> Prompt:
        starts = self.chat.layout[1]
        kept = []
        for index, message in enumerate(self.chat.messages[: self.count]):
            if starts[index + 1] <= count:
                kept.append(message)
            elif starts[index] + 1 < count:
                kept.append(_start_of(message, count - starts[index] - 1))
        if not kept or kept[-1]["role"] not in ("user", "tool"):
            kept.append({"role": "user", "content": "."})
        return ChatPrompt(Chat(kept, self.chat.options), len(kept))

    def fields(self, wording: Wording, replies: Mapping[int, str]) -> dict[str, Any]:
        messages = list(self.chat.messages[: self.count])
        for index, text in replies.items():
            # The recorded results of tools answer the recorded calls, so those calls must stay.
            if text and index < self.count and not messages[index].get("tool_calls"):
                messages[index] = {"role": "assistant", "content": text}
        if not wording.keeps_real_text:
            messages[0] = _marked(messages[0], wording)
        return {**self.chat.options, **wording.fields, "messages": messages}

    @property
    def reply_index(self) -> int:
        return self.count

    @property
    def blocks_with_the_reply(self) -> int:
        return self.chat.layout[1][min(self.count + 1, len(self.chat.messages))]

    @property
    def may_end_early(self) -> bool:
        return _has_a_grammar(self.chat.options)


@dataclass(frozen=True)
class Turn:
    """A turn is one request of a conversation."""

    prompt: Prompt
    output_tokens: int
    due_s: float | None = None
    """It is not sent before this time, nor before the reply to the turn before it has ended."""


@dataclass(frozen=True)
class Conversation:
    """A conversation is one client's requests, which follow one another. Many have only one."""

    turns: Sequence[Turn]
    copy: int = 0
    """Conversations with different numbers here are worded so that they share no prefix."""


def _has_a_grammar(options: Mapping[str, Any]) -> bool:
    is_free_text = options.get("response_format") in (None, {"type": "text"})
    return not is_free_text or options.get("tool_choice") not in (None, "auto", "none")


def _parts_of(message: Message) -> list[Message]:
    content = message.get("content") or ""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _whole(text: str) -> tuple[int, int]:
    data = text.encode(errors="replace")
    return zlib.crc32(data), max(1, round(len(data) / BYTES_PER_TOKEN))


def _pieces_of_text(text: str) -> Iterator[tuple[int, int]]:
    for start in range(0, len(text), _BLOCK_CHARACTERS):
        yield _whole(text[start : start + _BLOCK_CHARACTERS])


def _pieces_of_part(part: Message) -> list[tuple[int, int]]:
    if part["type"] == "text":
        return list(_pieces_of_text(part["text"]))
    return [(_whole(json.dumps(part))[0], _TOKENS_OF_AN_IMAGE)]


def _blocks_of(pieces: Iterable[tuple[int, int]]) -> Blocks:
    names, tokens = zip(*pieces, strict=True)
    return Blocks.chained(names, tokens)


def _start_of(message: Message, count: int) -> Message:
    """Returns a message with only the first `count` blocks of its content."""
    parts = []
    for part in _parts_of(message):
        if count > 0:
            is_text = part["type"] == "text"
            parts.append(
                part | {"text": part["text"][: count * _BLOCK_CHARACTERS]} if is_text else part
            )
        count -= len(_pieces_of_part(part))
    was_a_list = isinstance(message.get("content"), list)
    start = {name: value for name, value in message.items() if name != "tool_calls"}
    return start | {"content": parts if was_a_list else parts[0]["text"]}


def _marked(message: Message, wording: Wording) -> Message:
    content = message.get("content") or ""
    if isinstance(content, str):
        return message | {"content": wording.marked(content)}
    if content[0]["type"] != "text":
        content = [{"type": "text", "text": ""}, *content]
    first = content[0] | {"text": wording.marked(content[0]["text"])}
    return message | {"content": [first, *content[1:]]}
