"""Requests one streamed completion. Its bytes are timestamped as they come, and parsed later."""

import asyncio
import json
import re
import time
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from rocmtune.core.io.display import shortened

_LONGEST_ERROR = 300
# Parsing a long reply in one go would hold up the timestamps of every other stream.
_EVENTS_BETWEEN_BREAKS = 64
ATTEMPTS_AT_WHOLE_CHARACTERS = 4
_TOKEN_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")
# These are the words of vLLM, SGLang, ATOM and llama.cpp.
_TOO_LONG = re.compile(
    r"context (length|size|window)|maximum (allowed|model) length|max_model_len", re.IGNORECASE
)


@dataclass
class Reply:
    """A reply holds the times and token counts of one streamed completion, or its error."""

    sent_at: float
    wanted_tokens: int
    status: int | None = None
    error: str | None = None
    first_at: float | None = None
    last_at: float | None = None
    gaps_s: "array[float]" = field(default_factory=lambda: array("f"))
    input_tokens: int | None = None
    output_tokens: int | None = None
    has_text: bool = False
    content: list[str] = field(default_factory=list)
    """These are the pieces of a chat's answer. Clients do not send its reasoning back."""
    finish_reason: str | None = None
    cached_tokens: int | None = None
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    intended_tokens: int | None = None
    """A made-up prompt was written to have this many tokens."""
    may_end_early: bool = False
    is_too_long: bool = False
    """The server has refused a recorded request for its length, which fails no load."""


def client(silence_s: float, api_key: str | None = None) -> aiohttp.ClientSession:
    """Returns a client that opens a connection for each request.

    A kept connection can be closed by the server just as it is used.
    """
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=silence_s, sock_read=silence_s),
        headers=headers | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
        read_bufsize=1 << 20,
    )


async def complete(
    http: aiohttp.ClientSession,
    url: str,
    body: bytes,
    wanted_tokens: int,
    choices: list[Any] | None = None,
) -> Reply:
    """Posts one request to a route's URL. A failure is in the reply, and is not raised.

    If `choices` is given, it is filled with what the events hold, which a load has no use for.
    """
    now, arrivals = time.monotonic, []
    reply = Reply(now(), wanted_tokens)
    try:
        async with http.post(url, data=body, allow_redirects=False) as response:
            reply.status = response.status
            if response.status != 200:
                reply.error = f"HTTP {response.status}: {message_in(await response.read())}"
                return reply
            read = response.content.readany
            while data := await read():
                arrivals.append((now(), data))
    except asyncio.TimeoutError:
        reply.error = f"no data for {http.timeout.sock_read:g} s"
    except (aiohttp.ClientError, OSError) as error:
        reply.error = f"the connection broke ({type(error).__name__})"
    try:
        for count, (arrived_at, event) in enumerate(_events(arrivals), start=1):
            _take(reply, arrived_at, event)
            if choices is not None:
                choices += event.get("choices") or ()
            if count % _EVENTS_BETWEEN_BREAKS == 0:
                await asyncio.sleep(0)
    except (ValueError, TypeError, AttributeError, LookupError):
        reply.error = reply.error or "the stream is not OpenAI completion events"
    return reply


def _events(arrivals: Sequence[tuple[float, bytes]]) -> Iterator[tuple[float, Any]]:
    rest = b""
    for arrived_at, data in [*arrivals, *((at, b"\n") for at, _ in arrivals[-1:])]:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                yield arrived_at, json.loads(payload.decode(errors="replace"))
            elif line.startswith(b"error:"):
                yield arrived_at, {"error": line[6:].decode(errors="replace")}


def _take(reply: Reply, arrived_at: float, event: Any) -> None:
    if error := event.get("error"):
        reply.error = f"the stream reported: {message_in(json.dumps(error).encode())}"
    if usage := event.get("usage"):
        reply.input_tokens = int(usage["prompt_tokens"])
        reply.output_tokens = int(usage["completion_tokens"])
    _take_counts(reply, event)
    if not (choices := event.get("choices")):
        return
    delta, finish_reason = choices[0].get("delta") or {}, choices[0].get("finish_reason")
    has_text = bool(choices[0].get("text") or any(map(delta.get, _TOKEN_FIELDS)))
    if delta.get("role") and not (has_text or finish_reason):
        return  # A chat opens with its role, which some servers send before they have a token.
    if isinstance(content := delta.get("content"), str):
        reply.content.append(content)
    # ATOM and llama.cpp close with a chunk that holds no token.
    is_closing = not has_text and (usage or finish_reason)
    reply.has_text |= has_text
    reply.finish_reason = finish_reason or reply.finish_reason
    if reply.last_at is None:
        reply.first_at = arrived_at
    elif not is_closing:
        reply.gaps_s.append(arrived_at - reply.last_at)
    reply.last_at = arrived_at


def _take_counts(reply: Reply, event: Any) -> None:
    """Notes the cached and drafted tokens, in OpenAI's, llama.cpp's or SGLang's words."""
    details = (event.get("usage") or {}).get("prompt_tokens_details") or {}
    timings, extension = event.get("timings") or {}, event.get("sglext") or {}
    if (cached := details.get("cached_tokens", timings.get("cache_n"))) is not None:
        reply.cached_tokens = int(cached)
    elif tiers := extension.get("cached_tokens_details"):
        reply.cached_tokens = sum(int(tiers.get(t) or 0) for t in ("device", "host", "storage"))
    drafts = extension.get("spec_tokens_details") or {}
    if drafted := timings.get("draft_n") or drafts.get("spec_num_proposed_drafts"):
        accepted = timings.get("draft_n_accepted") or drafts.get("spec_num_correct_drafts")
        reply.drafted_tokens, reply.accepted_tokens = int(drafted), int(accepted or 0)


def tells_of_too_long_a_request(error: str | None) -> bool:
    return bool(error and _TOO_LONG.search(error))


def message_in(body: bytes) -> str:
    """Returns the message in the body of an error, on one short line."""
    found: Any = body.decode(errors="replace")
    try:
        found = json.loads(found)
        for key in ("error", "message", "detail"):
            found = found.get(key, found) if isinstance(found, dict) else found
    except ValueError:
        pass
    return shortened(" ".join(str(found).split()), _LONGEST_ERROR)
