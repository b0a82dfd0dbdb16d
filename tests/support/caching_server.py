"""A stand-in server with a prefix cache that never evicts. It runs in a thread of the test.

A token is a word. It keeps every request, so that a test can see the load as a server does.
"""

import asyncio
import json
import threading
import time
from dataclasses import dataclass, field

from aiohttp import web

BLOCK = 4


@dataclass
class Seen:
    route: str
    body: dict
    at: float
    tokens: int
    cached: int
    ended_at: float = 0.0


@dataclass
class CachingServer:
    tells: str = "usage"
    """Where it tells of its cache and drafts: usage, timings, sglext, metrics or nowhere."""
    context: int | None = None
    lists_its_context: bool = True
    tokens_per_word: int = 1
    reasons: int = 0
    key: str | None = None
    owner: str = "vllm"
    keeps_bodies: bool = True
    seen: list = field(default_factory=list)
    routes: list = field(default_factory=list)
    _cache: set = field(default_factory=set)
    _replies: int = 0

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        app = web.Application(client_max_size=1 << 28)
        app.router.add_route("*", "/{route:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def hit_rate(self, seen=None):
        seen = self.seen if seen is None else seen
        return sum(each.cached for each in seen) / sum(each.tokens for each in seen)

    async def _handle(self, request):
        self.routes.append(f"{request.method} {request.path}")
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.path == "/v1/models":
            context = self.context if self.lists_its_context else None
            model = {"id": "stand-in", "owned_by": self.owner, "max_model_len": context}
            return web.json_response({"data": [model]})
        if request.path == "/metrics" and self.tells == "metrics":
            return web.Response(text=self._metrics())
        if request.path in ("/v1/completions", "/v1/chat/completions"):
            return await self._complete(request, await request.json())
        return web.Response(status=404, text="<html>Not found</html>")

    def _metrics(self):
        # Earlier traffic has left its counts, and two engines share them.
        counts = {
            "prefix_cache_hits": 900 + sum(each.cached for each in self.seen),
            "prefix_cache_queries": 1000 + sum(each.tokens for each in self.seen),
            "num_preemptions": 5 + 2 * len(self.seen),
            "spec_decode_num_draft_tokens": 50 + 4 * len(self.seen),
            "spec_decode_num_accepted_tokens": 3 * len(self.seen),
        }
        steps = {"512.0": 7, "1024.0": 9, "+Inf": 10}
        histograms = [
            "# TYPE vllm:iteration_tokens_total histogram",
            *(
                f'vllm:iteration_tokens_total_bucket{{le="{edge}"}} {count * len(self.seen)}'
                for edge, count in steps.items()
            ),
            f"vllm:iteration_tokens_total_count {10 * len(self.seen)}",
            "# TYPE vllm:request_queue_time_seconds histogram",
            f"vllm:request_queue_time_seconds_sum {60 + len(self.seen) / 4}",
            f"vllm:request_queue_time_seconds_count {1 + len(self.seen)}\n",
        ]
        return "\n".join(histograms) + "".join(
            f"# TYPE vllm:{name}_total counter\n"
            + "".join(f'vllm:{name}_total{{engine="{n}"}} {count / 2}\n' for n in (0, 1))
            for name, count in counts.items()
        )

    def _store(self, words, salt):
        key, found, has_missed = hash(salt), 0, False
        for start in range(0, len(words) - BLOCK + 1, BLOCK):
            key = hash((key, *words[start : start + BLOCK]))
            has_missed = has_missed or key not in self._cache
            found += 0 if has_missed else BLOCK
            self._cache.add(key)
        return found

    async def _complete(self, request, body):
        is_chat, count = "messages" in body, body["max_tokens"]
        words = _templated(body) if is_chat else body["prompt"].split()
        tokens = len(words) * self.tokens_per_word
        if self.context and tokens + count > self.context:
            message = f"This model's maximum context length is {self.context} tokens."
            return web.json_response({"error": {"message": message}}, status=400)
        cached = self._store(words, body.get("cache_salt")) * self.tokens_per_word
        kept = body if self.keeps_bodies else {"max_tokens": count}
        self.seen.append(seen := Seen(request.path, kept, time.monotonic(), tokens, cached))
        self._replies += 1
        count = count if body["ignore_eos"] else 1
        said = [f"reply{self._replies}"] * count
        if is_chat:
            self._store(words + said[self.reasons :], body.get("cache_salt"))
            kinds = ["reasoning"] * self.reasons + ["content"] * count
            deltas = [{kind: f" {word}"} for kind, word in zip(kinds, said, strict=False)]
            choices = [{"delta": delta} for delta in [{"role": "assistant"}, *deltas]]
        else:
            choices = [{"text": f" {word}"} for word in said[:8]]
        events = [{"choices": [choice]} for choice in choices]
        events.append({"choices": [], **self._closing(tokens, count, cached)})
        response = web.StreamResponse()
        await response.prepare(request)
        seen.ended_at = time.monotonic()
        await response.write("".join(f"data: {json.dumps(e)}\n\n" for e in events).encode())
        return response

    def _closing(self, tokens, count, cached):
        usage = {"prompt_tokens": tokens, "completion_tokens": count}
        drafts = {"spec_num_proposed_drafts": 4, "spec_num_correct_drafts": 3}
        tiers = {"device": cached - cached // 2, "host": cached // 2} if cached else None
        return {"usage": usage} | {
            "usage": {"usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}}},
            "timings": {"timings": {"cache_n": cached, "draft_n": 4, "draft_n_accepted": 3}},
            "sglext": {"sglext": {"cached_tokens_details": tiers, "spec_tokens_details": drafts}},
        }.get(self.tells, {})


def _templated(body):
    words = json.dumps(body["tools"]).split() if "tools" in body else []
    for message in body["messages"]:
        content = message.get("content") or ""
        parts = [{"text": content}] if isinstance(content, str) else content
        words += [f"<{message['role']}>", *(w for p in parts for w in p.get("text", "<i>").split())]
    return [*words, "<assistant>"]
