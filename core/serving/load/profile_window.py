"""Has a server's own profiler record a stretch of its steady state under load."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace

import aiohttp

from rocmtune.core.serving.load import load_generator, replies
from rocmtune.core.serving.load.jobs import ProfileJob
from rocmtune.core.serving.load.sender import Sender, first_turn_of
from rocmtune.core.serving.traffic.prompts import Conversation

_POLL_S = 0.01
# A trace grows by many megabytes a second, so a long reply is not waited for without end.
_LONGEST_WINDOW_FACTOR = 5


def record(job: ProfileJob) -> str | None:
    """Records a profile under load, and returns what went wrong, if anything did."""
    load_generator.allow_many_sockets()
    return asyncio.run(_Recording(job).run())


class _Recording:
    def __init__(self, job: ProfileJob) -> None:
        self._job, self._load = job, job.load
        self._plan = load_generator.plan_of(job.load)
        self._wording = load_generator.fresh_wording(job.load)
        self._sender = Sender(job.load, self._wording)
        self._waiting = self._without_end()

    async def run(self) -> str | None:
        await load_generator.prime(self._load, self._wording, self._plan)
        async with replies.client(self._load.silence_s) as http:
            count = await self._streams(http)
            ended = len(self._sender.replies)
            streams = [asyncio.create_task(self._stream(http, i / count)) for i in range(count)]
            try:
                await self._until_reply(ended + count)
                if problem := self._error or await self._post(http, "start", self._job.request):
                    return problem
                # From one reply's end to another's, so that prompts have their true share.
                started_at = time.monotonic()
                await asyncio.sleep(self._job.least_s)
                longest_s = _LONGEST_WINDOW_FACTOR * self._job.least_s
                await self._until_reply(len(self._sender.replies) + 1, started_at + longest_s)
                return self._error or await self._post(http, "stop", None)
            finally:
                for stream in streams:
                    stream.cancel()
                await asyncio.gather(*streams, return_exceptions=True)

    @property
    def _error(self) -> str | None:
        failed = (r.error for r in self._sender.replies if r.error and not r.is_too_long)
        return next(failed) if self._sender.has_failed else None

    def _without_end(self) -> Iterator[Conversation]:
        """Yields the plan's conversations over and over, each time in words that are not cached."""
        copies = 1 + max(each.copy for each in self._plan.conversations)
        for lap in itertools.count():
            for each in self._plan.conversations:
                turns = [replace(turn, due_s=None) for turn in each.turns]
                yield Conversation(turns, each.copy + lap * copies)

    async def _streams(self, http: aiohttp.ClientSession) -> int:
        """Returns the number of streams. For a rate, one request's time gives those in flight."""
        if not self._load.run.traffic.is_open_loop:
            return int(self._load.load)
        usual_tokens = math.ceil(self._load.run.traffic.shape.output_tokens)
        for _ in range(2):
            started_at = time.monotonic()
            await self._sender.converse(http, first_turn_of(next(self._waiting), usual_tokens))
        return math.ceil(self._load.load * (time.monotonic() - started_at))

    async def _stream(self, http: aiohttp.ClientSession, head_start: float) -> None:
        """Holds one conversation after another. The first reply is cut, to get out of step."""
        conversation = next(self._waiting)
        first, *rest = conversation.turns
        first = replace(first, output_tokens=math.ceil(first.output_tokens * (1 - head_start)))
        await self._sender.converse(http, replace(conversation, turns=[first, *rest]))
        while not self._error:
            await self._sender.converse(http, next(self._waiting))

    async def _until_reply(self, number: int, deadline: float = math.inf) -> None:
        while len(self._sender.replies) < number and not self._error:
            if time.monotonic() > deadline:
                return
            await asyncio.sleep(_POLL_S)

    async def _post(self, http: aiohttp.ClientSession, verb: str, body: object) -> str | None:
        route, key = f"/{verb}_profile", self._job.admin_key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        with contextlib.suppress(aiohttp.ClientError, OSError, asyncio.TimeoutError):
            url = self._load.endpoint.url + route
            async with http.post(
                url, json=body, headers=headers, allow_redirects=False
            ) as response:
                text = replies.message_in(await response.read())
                return (
                    None
                    if response.status == 200
                    else f"{route} gave HTTP {response.status}: {text}"
                )
        return f"{route} gave no answer"
