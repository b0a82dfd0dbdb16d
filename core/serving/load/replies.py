"""Requests one streamed completion. Its bytes are timestamped as they come, and parsed later."""

import asyncio
import json
import time
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from rocmtune.core.io.display import shortened

ROUTE = "/v1/completions"
_LONGEST_ERROR = 300
# Parsing a long reply in one go would hold up the timestamps of every other stream.
_EVENTS_BETWEEN_BREAKS = 64
ATTEMPTS_AT_WHOLE_CHARACTERS = 4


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


def client(silence_s: float) -> aiohttp.ClientSession:
    """Returns a client that opens a connection for each request.

    A kept connection can be closed by the server just as it is used.
    """
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=silence_s, sock_read=silence_s),
        headers={"Content-Type": "application/json", "Accept-Encoding": "identity"},
        read_bufsize=1 << 20,
    )


async def complete(
    http: aiohttp.ClientSession,
    url: str,
    body: bytes,
    wanted_tokens: int,
    choices: list[Any] | None = None,
) -> Reply:
    """Sends one request and returns its reply. A failure is in the reply, and is not raised.

    If `choices` is given, it is filled with what the events hold, which a load has no use for.
    """
    now, arrivals = time.monotonic, []
    reply = Reply(now(), wanted_tokens)
    try:
        async with http.post(url + ROUTE, data=body, allow_redirects=False) as response:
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
    if not (choices := event.get("choices")):
        return
    text = choices[0].get("text")
    # ATOM and llama.cpp close with a chunk that holds no token.
    is_closing = not text and (usage or choices[0].get("finish_reason"))
    reply.has_text = reply.has_text or bool(text)
    if reply.last_at is None:
        reply.first_at = arrived_at
    elif not is_closing:
        reply.gaps_s.append(arrived_at - reply.last_at)
    reply.last_at = arrived_at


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
