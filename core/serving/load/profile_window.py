"""Has a server's own profiler record a stretch of its steady state under load."""

import asyncio
import contextlib
import itertools
import math
import time
from dataclasses import replace

import aiohttp

from rocmtune.core.serving.load import load_generator, replies
from rocmtune.core.serving.load.jobs import ProfileJob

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
        self._requests = itertools.cycle(load_generator.plan_of(job.load))
        self._replies = 0
        self._error: str | None = None

    async def run(self) -> str | None:
        async with replies.client(self._load.silence_s) as http:
            count = await self._streams(http)
            streams = [asyncio.create_task(self._stream(http, i / count)) for i in range(count)]
            try:
                await self._until_reply(count)
                if problem := self._error or await self._post(http, "start", self._job.request):
                    return problem
                # From one reply's end to another's, so that prompts have their true share.
                started_at = time.monotonic()
                await asyncio.sleep(self._job.least_s)
                longest_s = _LONGEST_WINDOW_FACTOR * self._job.least_s
                await self._until_reply(self._replies + 1, started_at + longest_s)
                return self._error or await self._post(http, "stop", None)
            finally:
                for stream in streams:
                    stream.cancel()
                await asyncio.gather(*streams, return_exceptions=True)

    async def _streams(self, http: aiohttp.ClientSession) -> int:
        """Returns the number of streams. For a rate, one request's time gives those in flight."""
        if not self._load.run.traffic.is_open_loop:
            return int(self._load.load)
        for _ in range(2):
            started_at = time.monotonic()
            await self._send(http, 1)
        self._replies = 0
        return math.ceil(self._load.load * (time.monotonic() - started_at))

    async def _stream(self, http: aiohttp.ClientSession, head_start: float) -> None:
        """Sends requests one after another. The first is cut short, to put streams out of step."""
        await self._send(http, 1 - head_start)
        self._replies += 1
        while not self._error:
            await self._send(http, 1)
            self._replies += 1

    async def _send(self, http: aiohttp.ClientSession, share: float) -> None:
        request = next(self._requests)
        request = replace(request, output_tokens=math.ceil(request.output_tokens * share))
        [body] = load_generator.bodies_of(self._load, [request])
        reply = await replies.complete(http, self._load.endpoint.url, body, request.output_tokens)
        self._error = self._error or reply.error

    async def _until_reply(self, number: int, deadline: float = math.inf) -> None:
        while self._replies < number and not self._error and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)

    async def _post(self, http: aiohttp.ClientSession, verb: str, body: object) -> str | None:
        route = f"/{verb}_profile"
        with contextlib.suppress(aiohttp.ClientError, OSError, asyncio.TimeoutError):
            url = self._load.endpoint.url + route
            async with http.post(url, json=body, allow_redirects=False) as response:
                text = replies.message_in(await response.read())
                return (
                    None
                    if response.status == 200
                    else f"{route} gave HTTP {response.status}: {text}"
                )
        return f"{route} gave no answer"
