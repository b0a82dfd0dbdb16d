"""Waits for a real token, since ATOM's /health answers before its engine does."""

import asyncio
import random
from dataclasses import replace
from typing import Any, TypeVar

import aiohttp

from rocmtune.core.serving.adapters import ADAPTERS
from rocmtune.core.serving.adapters.adapter import Adapter
from rocmtune.core.serving.load import replies
from rocmtune.core.serving.load.jobs import Endpoint, ReadyJob
from rocmtune.core.serving.traffic.prompts import COMPLETIONS
from rocmtune.core.serving.traffic.sources import source_of
from rocmtune.core.serving.traffic.words import TokenScale, random_words
from rocmtune.core.session.traffic import Traffic

T = TypeVar("T")

_POLL_S = 0.2
# A server that is still loading answers 5xx or not at all; one that says 4xx means it.
_REFUSALS_BELIEVED = 10
_CALIBRATION_WORDS = (4, 64)


def wait_for_a_token(job: ReadyJob) -> Endpoint | str:
    """Returns the endpoint once it has given a token, or a text that says why it never will."""
    # A large traffic file is read here, while the server is still starting.
    source_of(job.run.traffic).check()
    return asyncio.run(_wait(job))


async def _wait(job: ReadyJob) -> Endpoint | str:
    adapter = ADAPTERS[job.run.framework]
    request = {**adapter.request, **(job.request or job.run.traffic.request)}
    refusals = 0
    async with replies.client(job.silence_s) as http:
        while True:
            listed = await _field(http, f"{job.url}/v1/models", str, "data", 0, "id")
            endpoint = Endpoint(job.url, listed or job.run.model, request)
            reply = await replies.complete(
                http, job.url + COMPLETIONS, endpoint.body("Hello", 1), 1
            )
            if reply.first_at is not None and not reply.error:
                break
            refusals += reply.status is not None and reply.status < 500
            if refusals >= _REFUSALS_BELIEVED:
                return f"it answers {COMPLETIONS} with {reply.error or 'no streamed token'}"
            await asyncio.sleep(_POLL_S)
        versions = [
            await _field(http, job.url + route, str, key)
            for route, key in adapter.version_routes.items()
        ]
        capacities: dict[str, int] = {}
        for report in adapter.capacity_reports:
            if found := await _field(http, job.url + report.route, int, *report.path):
                capacities[report.role] = min(found, capacities.get(report.role, found))
        endpoint = replace(endpoint, capacities=capacities)
        scale = await _token_scale(http, adapter, endpoint, job.run.traffic)
        version = next(filter(None, versions), None)
        return replace(endpoint, scale=scale, version=version)


async def _field(
    http: aiohttp.ClientSession, url: str, kind: type[T], *path: str | int
) -> T | None:
    try:
        async with http.get(url, allow_redirects=False) as response:
            found: Any = await response.json(content_type=None)
        for key in path:
            found = found[key]
    except (aiohttp.ClientError, OSError, asyncio.TimeoutError, ValueError, LookupError, TypeError):
        return None
    return found if isinstance(found, kind) else None


async def _token_scale(
    http: aiohttp.ClientSession, adapter: Adapter, endpoint: Endpoint, traffic: Traffic
) -> TokenScale:
    """Measures the scale on the same words in every launch, so that all get the same lengths."""
    if traffic.is_real_text:
        return TokenScale()
    few, many = _CALIBRATION_WORDS
    input_tokens = int(traffic.input_tokens or traffic.shape.input_tokens or 0)
    input_tokens = min(input_tokens, endpoint.capacities.get("context", input_tokens))
    many = max(many, min(input_tokens // 4, 512))
    counts = []
    for count in (few, many):
        body = endpoint.body(random_words(count, random.Random(count)), 1)
        for _ in range(replies.ATTEMPTS_AT_WHOLE_CHARACTERS):
            reply = await replies.complete(http, endpoint.url + COMPLETIONS, body, 1)
            if not adapter.tells_of_a_broken_character(reply.error):
                break
        if reply.input_tokens is None:
            return TokenScale()
        counts.append(reply.input_tokens)
    per_word = (counts[1] - counts[0]) / (many - few)
    return TokenScale(per_word, counts[0] - few * per_word) if per_word > 0 else TokenScale()
