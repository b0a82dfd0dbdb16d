"""Asks a server the same prompts every time, greedily, so that its answers can be compared."""

import asyncio
import json
import math
import random
from typing import Any

import aiohttp

from rocmtune.core.serving.adapters import ADAPTERS
from rocmtune.core.serving.load import load_generator, replies
from rocmtune.core.serving.load.agreement import ANSWER_TOKENS, FIXED_PROMPTS, LEAD_INS
from rocmtune.core.serving.load.jobs import LoadJob
from rocmtune.core.serving.traffic.prompts import COMPLETIONS
from rocmtune.core.serving.traffic.sources import source_of
from rocmtune.core.serving.traffic.words import random_words
from rocmtune.core.session.records import Answer

_LEADING_TOKENS = 5
_IMPOSSIBLE = -30.0
_LONGEST_FOR_A_FILE_TOKENS = 8192


def ask(job: LoadJob) -> list[Answer] | str:
    """Returns the server's answers, or a text that says what went wrong.

    The prompts are sent `job.load` at a time, as a batch's size chooses its kernels.
    """
    load_generator.allow_many_sockets()
    return asyncio.run(_ask(job))


async def _ask(job: LoadJob) -> list[Answer] | str:
    texts, streams = _prompts_for(job), int(job.load)
    adapter, slots = ADAPTERS[job.run.framework], asyncio.Semaphore(streams)
    fields: dict[str, object] = {"temperature": 0, "logprobs": _LEADING_TOKENS}

    async def answer(http: aiohttp.ClientSession, number: int) -> Answer | str:
        body = json.dumps(
            json.loads(job.endpoint.body(texts[number], ANSWER_TOKENS)) | fields
        ).encode()
        url = job.endpoint.url + COMPLETIONS
        choices: list[Any] = []
        async with slots:
            reply = await replies.complete(http, url, body, ANSWER_TOKENS, choices)
        if choices and adapter.tells_of_a_broken_character(reply.error):
            reply.error = None  # Asking again would give the same, so its start is the answer.
        return reply.error or _answer_in(number, choices)

    async with replies.client(job.silence_s) as http:
        if isinstance(await answer(http, 0), str):
            del fields["logprobs"]  # Speculative decoding, for one, may refuse them.
        first = await answer(http, 0)
        count = len(FIXED_PROMPTS) if isinstance(first, Answer) and first.likeliest else len(texts)
        numbers = [index % count for index in range(max(streams, count))]
        found = await asyncio.gather(*(answer(http, number) for number in numbers))
    problem = next((each for each in found if isinstance(each, str)), None)
    return problem or [each for each in found if isinstance(each, Answer)]


def _prompts_for(job: LoadJob) -> list[str]:
    """Returns the prompts. Some are as long as the load's, as some faults need a long context."""
    traffic, generator = job.run.traffic, random.Random(0)
    own = source_of(traffic).texts
    # By words, since tokens are counted a little differently from launch to launch.
    words = max(0, _usual_prompt_tokens(job) * 3 // 4 - 2 * ANSWER_TOKENS)

    def long(start: str) -> str:
        return generator.choice(own) if own else f"{random_words(words, generator)}\n{start}"

    first = [start if index % 3 else long(start) for index, start in enumerate(FIXED_PROMPTS)]
    return first + [lead_in + start for lead_in in LEAD_INS[1:] for start in FIXED_PROMPTS]


def _usual_prompt_tokens(job: LoadJob) -> int:
    traffic = job.run.traffic
    if not traffic.file:
        return traffic.prefix_tokens + (traffic.input_tokens or 0)
    context_tokens = job.run.capacities.get("context") or job.endpoint.capacities.get("context")
    longest = min(_LONGEST_FOR_A_FILE_TOKENS, context_tokens or _LONGEST_FOR_A_FILE_TOKENS)
    return int(min(traffic.shape.input_tokens or 0, longest))


def _answer_in(number: int, choices: list[Any]) -> Answer:
    tokens, likeliest = [], []
    try:
        for logprobs in filter(None, (choice.get("logprobs") for choice in choices)):
            # llama.cpp gives them as a chat completion does.
            for entry in logprobs.get("content") or ():
                tokens.append(str(entry["token"]))
                likeliest.append(_finite({e["token"]: e["logprob"] for e in entry["top_logprobs"]}))
            tokens += map(str, logprobs.get("tokens") or ())
            likeliest += map(_finite, logprobs.get("top_logprobs") or ())
    except (AttributeError, LookupError, TypeError, ValueError):
        likeliest = []
    if likeliest and len(likeliest) == len(tokens) and all(likeliest):
        return Answer(number, tokens, likeliest)
    return Answer(number, [str(choice.get("text") or "") for choice in choices])


def _finite(leading: dict[str, Any]) -> dict[str, float]:
    values = {
        token: math.nan if value is None else float(value) for token, value in leading.items()
    }
    return {t: round(v, 4) if _IMPOSSIBLE < v <= 1 else _IMPOSSIBLE for t, v in values.items()}
