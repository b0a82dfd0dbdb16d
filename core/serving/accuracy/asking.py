"""Scores a server on a file of questions, each in one greedy request that is not streamed."""

import asyncio
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

from rocmtune.core.io.display import shortened
from rocmtune.core.serving.accuracy import grading
from rocmtune.core.serving.accuracy.jobs import MOST_SHARE_UNANSWERED, ScoreJob
from rocmtune.core.serving.accuracy.questions import LETTERS, Question
from rocmtune.core.serving.load import replies
from rocmtune.core.session.accuracy import Score

_ROUTES = {True: "/v1/chat/completions", False: "/v1/completions"}
_TRIES = 2
_QUESTIONS_TO_TRY_A_ROUTE = 3
_LONGEST_ERROR, _LONGEST_EXAMPLE = 300, 80
_SHARE_CUT_WORTH_A_REMARK = 0.2
_HOW_TO_ANSWER = {
    "choice": 'End your reply with "Answer: " and the letter of the right option.',
    "number": 'End your reply with "Answer: " and the number alone.',
    "boolean": 'End your reply with "Answer: " and yes or no, or true or false.',
    "text": 'End your reply with "Answer: " and the answer alone.',
}


@dataclass(frozen=True)
class _Reply:
    text: str = ""
    is_cut: bool = False
    error: str | None = None


def score(job: ScoreJob, questions: Sequence[Question]) -> Score | str:
    """Returns the server's score, or a text that says why it has none."""
    return asyncio.run(_score(job, questions))


async def _score(job: ScoreJob, questions: Sequence[Question]) -> Score | str:
    found: dict[int, _Reply] = {}
    errors: list[str] = []
    waiting, most_errors = iter(enumerate(questions)), MOST_SHARE_UNANSWERED * len(questions)

    async def stream(http: aiohttp.ClientSession, *, is_chat: bool) -> None:
        for number, question in waiting:
            if len(errors) > most_errors:
                return
            reply = await _ask(http, job, question, is_chat=is_chat)
            if reply.error:
                errors.append(reply.error)
            else:
                found[number] = reply

    async with replies.client(job.silence_s) as http:
        is_chat = await _takes_chat(http, job, questions)
        await asyncio.gather(*(stream(http, is_chat=is_chat) for _ in range(job.streams)))
    if len(errors) > most_errors:
        return (
            f"over {MOST_SHARE_UNANSWERED:.0%} of its requests to {_ROUTES[is_chat]} failed, the "
            f"first with {errors[0]}"
        )
    outcomes = {
        number: _is_right(questions[number], found[number], is_chat=is_chat)
        for number in sorted(found)
    }
    wrong = [(questions[number], found[number]) for number, ok in outcomes.items() if not ok]
    return Score(
        value=statistics.fmean(outcomes.values()),
        outcomes={str(number): float(ok) for number, ok in outcomes.items()},
        is_chat=is_chat,
        remark=_remark(job, wrong, is_chat=is_chat) if wrong else None,
    )


async def _takes_chat(
    http: aiohttp.ClientSession, job: ScoreJob, questions: Sequence[Question]
) -> bool:
    """Returns whether to use the chat route, which a model without a template refuses."""
    if job.is_chat is not None:
        return job.is_chat
    for question in questions[:_QUESTIONS_TO_TRY_A_ROUTE]:
        if not (await _ask(http, job, question, is_chat=True, max_tokens=1)).error:
            return True
    return False


def _is_right(question: Question, reply: _Reply, *, is_chat: bool) -> bool:
    return grading.is_right(
        reply.text, question.answers, question.kind, question.options, is_continuation=not is_chat
    )


def _remark(job: ScoreJob, wrong: Sequence[tuple[Question, _Reply]], *, is_chat: bool) -> str:
    question, reply = wrong[0]
    said, wanted = (
        shortened(" ".join(text.split()), _LONGEST_EXAMPLE)
        for text in (reply.text, question.answers[0])
    )
    remarks = [f"for example, it replied {said!r} where {wanted!r} is right"]
    if sum(each.is_cut for _, each in wrong) > _SHARE_CUT_WORTH_A_REMARK * len(wrong):
        remarks.append(f"many wrong replies were cut at max_tokens = {job.max_tokens}")
    if is_chat:
        remarks.append("a model that is not trained for chat needs chat = false")
    return "; ".join(remarks)


def fields_of(question: Question, *, is_chat: bool) -> dict[str, object]:
    """Returns the fields of a request that put the question."""
    if question.messages and is_chat:
        return {"messages": question.messages}
    if question.messages:
        turns = [f"{each['role']}: {_text_of(each['content'])}" for each in question.messages]
        return {"prompt": "\n".join([*turns, "assistant:"]), "stop": ["\nuser:"]}
    options = (f"{letter}. {text}" for letter, text in zip(LETTERS, question.options, strict=False))
    text = "\n".join([question.text, *options])
    is_whole = question.is_verbatim and not question.options
    if is_chat:
        content = text if is_whole else f"{text}\n\n{_HOW_TO_ANSWER[question.kind]}"
        return {"messages": [{"role": "user", "content": content}]}
    # Left to itself, the model would go on to make up further questions, and answer those.
    stop = ["\nQuestion:", "\nQ:"]
    return {"prompt": text if is_whole else f"Question: {text}\nAnswer:", "stop": stop}


def _text_of(content: object) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return str(content or "")


async def _ask(
    http: aiohttp.ClientSession,
    job: ScoreJob,
    question: Question,
    *,
    is_chat: bool,
    max_tokens: int | None = None,
) -> _Reply:
    body = {"temperature": 0, **fields_of(question, is_chat=is_chat), **job.request}
    body |= {"model": job.model, "max_tokens": max_tokens or job.max_tokens, "stream": False}
    for _ in range(_TRIES):
        reply = await _send(http, job.url + _ROUTES[is_chat], json.dumps(body).encode())
        if not reply.error:
            break
    return reply


async def _send(http: aiohttp.ClientSession, url: str, body: bytes) -> _Reply:
    try:
        async with http.post(url, data=body, allow_redirects=False) as response:
            status, text = response.status, (await response.read()).decode(errors="replace")
    except asyncio.TimeoutError:
        return _Reply(error=f"no reply in {http.timeout.sock_read:g} s")
    except (aiohttp.ClientError, OSError) as error:
        return _Reply(error=f"a broken connection ({type(error).__name__})")
    summary = shortened(" ".join(text.split()), _LONGEST_ERROR)
    if status != 200:
        return _Reply(error=f"HTTP {status}: {summary}")
    try:
        choice: Any = json.loads(text)["choices"][0]
        content = choice["message"].get("content") if "message" in choice else choice["text"]
        return _Reply(_text_of(content), choice.get("finish_reason") == "length")
    except (ValueError, LookupError, TypeError, AttributeError):
        return _Reply(error=f"a reply that is not an OpenAI completion: {summary}")
