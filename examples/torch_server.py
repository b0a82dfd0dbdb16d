"""Serves completions from a PyTorch transformer, with what `rocmtune optimize` asks of a server.

    rocmtune optimize examples/torch_server.toml

On a GPU it has eight of Llama-3.1-8B's layers, and decodes in a graph; on a CPU it is tiny. Its
weights are random, so its words are noise, but they are the same noise at every start.
"""

import argparse
import asyncio
import json
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from aiohttp import web
from torch import Tensor
from torch.nn import functional

from rocmtune.core.api import load_linear

ON_GPU = torch.cuda.is_available()
HIDDEN, MLP, VOCABULARY, LAYERS = (4096, 14336, 32000, 8) if ON_GPU else (256, 896, 2048, 2)
KV_HEADS, GROUP = 8, 4
HEAD_DIM = HIDDEN // (KV_HEADS * GROUP)
PROMPTS_PADDED_TO, LEADING_TOKENS = 32, 5
PROFILE_FOLDER = os.environ.get("ROCMTUNE_PROFILE_DIR")

# The winners that $ROCMTUNE_WINNERS names, or else torch's own kernels.
linear = load_linear()


class Transformer:
    """This model has random weights, and a KV cache with one slot for each running request."""

    def __init__(self, slots: int, context: int) -> None:
        def weight(rows: int, columns: int) -> Tensor:
            return torch.randn(rows, columns).mul_(columns**-0.5)

        shapes = [((GROUP + 2) * KV_HEADS * HEAD_DIM, HIDDEN), (HIDDEN, HIDDEN)]
        shapes += [(2 * MLP, HIDDEN), (HIDDEN, MLP)]
        self.layers = [[weight(*shape) for shape in shapes] for _ in range(LAYERS)]
        self.words, self.places = torch.randn(VOCABULARY, HIDDEN), torch.randn(context, HIDDEN)
        self.head = weight(VOCABULARY, HIDDEN)
        self.cache = torch.zeros(LAYERS, 2, slots, KV_HEADS, context, HEAD_DIM)
        self.slots, self.context = torch.arange(slots), torch.arange(context)

    def prefill(self, tokens: list[int], slot: int) -> None:
        padded = torch.tensor(tokens + [0] * (-len(tokens) % PROMPTS_PADDED_TO))

        def attend(cache: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k, v = (each.transpose(0, 1) for each in (q, k, v))
            cache[0, slot, :, : len(padded)], cache[1, slot, :, : len(padded)] = k, v
            mixed = functional.scaled_dot_product_attention(
                q[None], k[None], v[None], is_causal=True, enable_gqa=True
            )
            return mixed[0].transpose(0, 1)

        self._through_the_layers(self.words[padded] + self.places[: len(padded)], attend)

    def decode(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Takes a step in every slot, in use or not, so that the shapes never change."""
        mask = (self.context <= positions[:, None])[:, None, None]

        def attend(cache: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            cache[0][self.slots, :, positions], cache[1][self.slots, :, positions] = k, v
            groups = q.unflatten(1, (KV_HEADS, GROUP))
            return functional.scaled_dot_product_attention(groups, cache[0], cache[1], mask)

        x = self._through_the_layers(self.words[tokens] + self.places[positions], attend)
        logits = linear(functional.rms_norm(x, [HIDDEN]), self.head)
        logprobs, leaders = logits.float().log_softmax(dim=-1).topk(LEADING_TOKENS)
        return logprobs, leaders

    def _through_the_layers(self, x: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        for (qkv, out, gate_up, down), cache in zip(self.layers, self.cache, strict=True):
            heads = linear(functional.rms_norm(x, [HIDDEN]), qkv).unflatten(-1, (-1, HEAD_DIM))
            mixed = attend(cache, *heads.split([GROUP * KV_HEADS, KV_HEADS, KV_HEADS], dim=1))
            x = x + linear(mixed.reshape(len(x), HIDDEN), out)
            gate, up = linear(functional.rms_norm(x, [HIDDEN]), gate_up).chunk(2, dim=-1)
            x = x + linear(functional.silu(gate) * up, down)
        return x


def stepper_of(model: Transformer) -> Callable[[list[list[int]]], tuple[Tensor, Tensor]]:
    """Returns a function from the slots' tokens and positions to the likeliest next tokens."""
    if not ON_GPU:
        return lambda state: model.decode(*torch.tensor(state))
    inputs = torch.zeros(2, len(model.slots), dtype=torch.long)
    model.decode(*inputs)
    graph, profiler = torch.cuda.CUDAGraph(), torch.profiler.profile(record_shapes=True)
    if PROFILE_FOLDER:
        profiler.start()
    with torch.cuda.graph(graph):
        outputs = model.decode(*inputs)
    if PROFILE_FOLDER:
        # A replayed kernel has no shapes; its launch in the capture does.
        profiler.stop()
        (folder := Path(PROFILE_FOLDER, "capture_traces")).mkdir()
        profiler.export_chrome_trace(str(folder / "decode.json"))

    def step(state: list[list[int]]) -> tuple[Tensor, Tensor]:
        inputs.copy_(torch.tensor(state, device="cpu"))
        graph.replay()
        return outputs

    return step


@dataclass
class Request:
    """A request holds its tokens so far, how many more it wants, and the queue of its replies."""

    tokens: list[int]
    left: int
    replies: "asyncio.Queue[dict[str, float]]" = field(default_factory=asyncio.Queue)


class Server:
    """The server gives each request a slot, and decodes all the slots in one batch."""

    def __init__(self, slots: int, context: int) -> None:
        self._model, self._context = Transformer(slots, context), context
        self._step = stepper_of(self._model)
        self._running: list[Request | None] = [None] * slots
        self._waiting: asyncio.Queue[Request] = asyncio.Queue()

    async def work(self) -> None:
        while True:
            while None in self._running and not (self._waiting.empty() and any(self._running)):
                request, slot = await self._waiting.get(), self._running.index(None)
                self._model.prefill(request.tokens, slot)
                self._running[slot] = request
            tokens = [each.tokens[-1] if each else 0 for each in self._running]
            positions = [len(each.tokens) - 1 if each else 0 for each in self._running]
            logprobs, leaders = (each.tolist() for each in self._step([tokens, positions]))
            for slot, running in enumerate(self._running):
                if running:
                    names = (f" w{token}" for token in leaders[slot])
                    running.replies.put_nowait(dict(zip(names, logprobs[slot], strict=True)))
                    running.tokens.append(leaders[slot][0])
                    running.left -= 1
                    self._running[slot] = running if running.left else None
            await asyncio.sleep(0)

    async def complete(self, asked: web.Request) -> web.StreamResponse:
        body = await asked.json()
        tokens = [0, *(zlib.crc32(word.encode()) % VOCABULARY for word in body["prompt"].split())]
        usage = {"prompt_tokens": len(tokens), "completion_tokens": body["max_tokens"]}
        if sum(usage.values()) + PROMPTS_PADDED_TO > self._context:
            raise web.HTTPBadRequest(text="the request is longer than --context")
        self._waiting.put_nowait(request := Request(tokens, body["max_tokens"]))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(asked)
        for _ in range(body["max_tokens"]):
            likeliest = await request.replies.get()
            choice: dict[str, Any] = {"text": next(iter(likeliest))}
            if body.get("logprobs"):
                choice["logprobs"] = {"tokens": [choice["text"]], "top_logprobs": [likeliest]}
            await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
        await response.write(f"data: {json.dumps({'choices': [], 'usage': usage})}\n\n".encode())
        return response

    async def start_profile(self, _: web.Request) -> web.Response:
        self._profiler = torch.profiler.profile(record_shapes=True)
        self._profiler.start()
        return web.Response()

    async def stop_profile(self, _: web.Request) -> web.Response:
        self._profiler.stop()
        self._profiler.export_chrome_trace(f"{PROFILE_FOLDER}/trace.json.gz")
        return web.Response()


async def serve(options: argparse.Namespace) -> None:
    server, app = Server(options.slots, options.context), web.Application()
    app.router.add_post("/v1/completions", server.complete)
    if PROFILE_FOLDER:
        app.router.add_post("/start_profile", server.start_profile)
        app.router.add_post("/stop_profile", server.stop_profile)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, options.host, options.port).start()
    await server.work()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--slots", type=int, default=16)
    parser.add_argument("--context", type=int, default=128)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    torch.set_default_device("cuda" if ON_GPU else "cpu")
    torch.set_grad_enabled(False)
    asyncio.run(serve(parser.parse_args()))
