"""Sends conversations to a server as their clients would: each turn after the reply before it."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import aiohttp

from rocmtune.core.serving.load import replies
from rocmtune.core.serving.load.jobs import Endpoint, LoadJob
from rocmtune.core.serving.load.replies import Reply
from rocmtune.core.serving.traffic.prompts import CHAT, Conversation, Turn, Wording

_MOST_PREPARED_BYTES = 256 << 20
_LONGEST_WRITTEN_IN_THE_LOOP_TOKENS = 8192
# Servers count a few tokens of their own towards the context.
_CONTEXT_SLACK_TOKENS = 8


class Sender:
    """A sender sends one wording of a load's conversations, and collects their replies."""

    def __init__(self, job: LoadJob, wording: Wording) -> None:
        self._job, self._wording = job, wording
        self._prepared: dict[tuple[int, int], bytes] = {}
        self.replies: list[Reply] = []
        self.has_failed = False

    def prepare(self, conversations: Iterable[Conversation]) -> None:
        """Writes the bodies that depend on no reply, so that this takes none of the load's time."""
        size = 0
        for conversation in conversations:
            for number, turn in enumerate(conversation.turns):
                if size > _MOST_PREPARED_BYTES:
                    return
                if number == 0 or turn.prompt.reply_index is None:
                    body = self._body_of(turn, conversation.copy, {})
                    self._prepared[id(turn), conversation.copy] = body
                    size += len(body)

    async def in_streams(
        self, http: aiohttp.ClientSession, conversations: Iterable[Conversation], streams: int
    ) -> None:
        """Keeps this many conversations going, until all have been held."""

        async def stream(waiting: Iterator[Conversation]) -> None:
            for conversation in waiting:
                await self.converse(http, conversation)

        waiting = iter(conversations)
        await asyncio.gather(*(stream(waiting) for _ in range(streams)))

    async def on_arrival(
        self, http: aiohttp.ClientSession, conversations: Sequence[Conversation]
    ) -> None:
        """Begins each conversation at its own time, however many are still going on."""
        started_at, tasks = time.monotonic(), []
        try:
            for conversation in sorted(conversations, key=lambda each: each.turns[0].due_s or 0):
                await _sleep_until(started_at + (conversation.turns[0].due_s or 0))
                tasks.append(asyncio.create_task(self.converse(http, conversation, started_at)))
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def converse(
        self, http: aiohttp.ClientSession, conversation: Conversation, started_at: float = 0.0
    ) -> None:
        """Holds one conversation. The times of its turns count from `started_at`."""
        answered: dict[int, str] = {}
        ready_at = 0.0
        for turn in conversation.turns:
            body = self._prepared.pop((id(turn), conversation.copy), None)
            if body is None and turn.prompt.tokens > _LONGEST_WRITTEN_IN_THE_LOOP_TOKENS:
                body = await asyncio.to_thread(self._body_of, turn, conversation.copy, answered)
            body = body or self._body_of(turn, conversation.copy, answered)
            await _sleep_until(max(ready_at, started_at + (turn.due_s or 0)))
            url = self._job.endpoint.url + turn.prompt.route
            reply = await replies.complete(http, url, body, turn.output_tokens)
            if turn.prompt.reply_index is not None:
                answered[turn.prompt.reply_index] = "".join(reply.content)
            self._take(turn, reply)
            ready_at = time.monotonic() + self._job.run.traffic.think_time_s

    def _body_of(self, turn: Turn, copy: int, answered: Mapping[int, str]) -> bytes:
        fields = turn.prompt.fields(self._wording.of_copy(copy), answered)
        if turn.prompt.may_end_early:
            fields["ignore_eos"] = False
        return self._job.endpoint.body_with(fields, turn.output_tokens)

    def _take(self, turn: Turn, reply: Reply) -> None:
        job = self._job
        reply.content = []
        reply.may_end_early = turn.prompt.may_end_early or _lets_chats_end(job.endpoint, turn)
        if not turn.prompt.is_real_text:
            reply.intended_tokens = turn.prompt.tokens
        if job.run.traffic.file:
            # Recorded traffic has its share of requests that no server of this context can take.
            reply.is_too_long = replies.tells_of_too_long_a_request(reply.error)
            reply.may_end_early |= _has_filled_the_context(reply, job.endpoint)
        self.has_failed |= bool(reply.error) and not reply.is_too_long
        self.replies.append(reply)


def first_turn_of(conversation: Conversation, output_tokens: int) -> Conversation:
    """Returns the conversation's first request alone, at once and with a reply of this length."""
    return replace(conversation, turns=[Turn(conversation.turns[0].prompt, output_tokens)])


def _lets_chats_end(endpoint: Endpoint, turn: Turn) -> bool:
    """Returns whether the operator has turned `ignore_eos` off, which some chat formats need."""
    return turn.prompt.route == CHAT and endpoint.request.get("ignore_eos") is False


def _has_filled_the_context(reply: Reply, endpoint: Endpoint) -> bool:
    """Returns whether a reply was cut at the context's end, where llama.cpp does not refuse."""
    tokens = (reply.input_tokens or 0) + (reply.output_tokens or 0) + _CONTEXT_SLACK_TOKENS
    return reply.finish_reason == "length" and tokens >= endpoint.capacities.get("context", 0)


async def _sleep_until(moment: float) -> None:
    if (left_s := moment - time.monotonic()) > 0:
        await asyncio.sleep(left_s)
