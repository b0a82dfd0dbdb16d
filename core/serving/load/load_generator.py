"""Puts one load on a server, from as many processes as it takes not to be the bottleneck."""

import asyncio
import contextlib
import gc
import itertools
import math
import multiprocessing
import random
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path

import aiohttp
import numpy as np

from rocmtune.core.hardware import host
from rocmtune.core.serving.adapters import ADAPTERS
from rocmtune.core.serving.load import metrics, replies
from rocmtune.core.serving.load.jobs import LoadJob, LoadReport
from rocmtune.core.serving.load.replies import Reply
from rocmtune.core.serving.traffic import prompts
from rocmtune.core.session.traffic import Traffic

_STREAMS_PER_PROCESS = 128
_REQUESTS_PER_SECOND_PER_PROCESS = 8
_CORES_PER_PROCESS = 4
_WARM_UP_TOKENS = 8
_MOST_WARM_UP_STREAMS_IN_OPEN_LOOP = 32
_LAG_PROBE_S = 0.02
_BUSY_FROM = 0.85
_LAG_WORTH_SAYING_MS = 5.0
_LAG_SHARE_WORTH_SAYING = 0.05


@dataclass(frozen=True)
class _Request:
    input_tokens: int | None
    file_prompt: str | None
    output_tokens: int
    due_s: float = 0.0


@dataclass
class _Outcome:
    replies: list[Reply] = field(default_factory=list)
    lags_s: list[float] = field(default_factory=list)
    cpu_share: float = 0.0


def request_count(traffic: Traffic, load: float) -> int:
    if traffic.is_open_loop:
        return max(2, round(load * traffic.duration_s))
    return int(load) * traffic.requests_per_stream


def warm_up(job: LoadJob) -> str | None:
    """Sends one wave at this load, as servers build and capture on meeting a new batch size.

    Returns what was wrong with the replies, if anything was.
    """
    allow_many_sockets()
    is_open_loop = job.run.traffic.is_open_loop
    wave = (
        min(math.ceil(job.load), _MOST_WARM_UP_STREAMS_IN_OPEN_LOOP)
        if is_open_loop
        else int(job.load)
    )
    requests = [
        replace(r, output_tokens=min(r.output_tokens, _WARM_UP_TOKENS)) for r in plan_of(job)
    ]
    warmed = asyncio.run(_drive(job, requests[:wave], wave, lambda: None))
    rejection = metrics.rejection_reason(warmed.replies, blank_share_allowed=1)
    adapter = ADAPTERS[job.run.framework]
    return None if adapter.tells_of_a_broken_character(rejection) else rejection


def measure(job: LoadJob) -> LoadReport:
    """Puts the job's load on its server, and returns the figures or the reason for having none."""
    if not job.is_warm and (rejection := warm_up(job)):
        return LoadReport(rejection)
    for _ in range(replies.ATTEMPTS_AT_WHOLE_CHARACTERS):
        report = _measure_once(job)
        if not ADAPTERS[job.run.framework].tells_of_a_broken_character(report.rejection_reason):
            return report
    return LoadReport(f"the model keeps writing text that is not UTF-8: {report.rejection_reason}")


def _measure_once(job: LoadJob) -> LoadReport:
    traffic = job.run.traffic
    allow_many_sockets()
    requests = plan_of(job)
    streams = None if traffic.is_open_loop else int(job.load)
    allowed_blank = ADAPTERS[job.run.framework].blank_replies_allowed
    outcomes = _in_processes(job, requests, streams)
    taken = sorted((r for outcome in outcomes for r in outcome.replies), key=lambda r: r.sent_at)
    if rejection := metrics.rejection_reason(taken, allowed_blank):
        return LoadReport(rejection)
    found = metrics.summarise(taken, job.gpus, job.run.limits_ms)
    lags_ms = [1000 * lag_s for outcome in outcomes for lag_s in outcome.lags_s] or [0.0]
    found["client_cpu_share"] = max(outcome.cpu_share for outcome in outcomes)
    found["client_lag_ms"] = float(np.mean(lags_ms))
    started_at = time.time() - time.monotonic() + taken[0].sent_at
    return LoadReport(
        metrics=found,
        requests={n: values.round(3).tolist() for n, values in metrics.per_request(taken).items()},
        window=(started_at, started_at + found["duration_s"]),
        warning=bottleneck_warning(found),
    )


def bottleneck_warning(found: dict[str, float]) -> str | None:
    """Returns a warning if the generator was so busy or late that it may have limited the figures.

    A late timestamp goes whole into TTFT, and is spread over a reply's tokens in TPOT.
    """
    lag_ms, share = found["client_lag_ms"], found["client_cpu_share"]
    tolerable_ms = max(_LAG_WORTH_SAYING_MS, _LAG_SHARE_WORTH_SAYING * found["ttft_mean_ms"])
    if share < _BUSY_FROM and lag_ms < tolerable_ms:
        return None
    return (
        f"the load generator may be the bottleneck: a process of it used {share:.0%} of a core, "
        f"and its timestamps were {lag_ms:.1f} ms late on average; free some cores"
    )


def plan_of(job: LoadJob) -> list[_Request]:
    """Returns a load's requests. They are the same in every launch, so they add no noise."""
    traffic, generator = job.run.traffic, random.Random(f"{job.seed} {job.load}")
    count = request_count(traffic, job.load)
    texts: Sequence[str | None] = [None]
    if traffic.prompts:
        listed = prompts.read_prompts(Path(traffic.prompts))
        texts = generator.sample(listed, min(count, len(listed)))
    # Given their number, the arrivals of a Poisson process are uniform over its time.
    times_s = sorted(generator.uniform(0, count / job.load) for _ in range(count))

    def length(most: int) -> int:
        return generator.randint(math.ceil(most * (1 - traffic.length_spread)), most)

    return [
        _Request(
            traffic.input_tokens and length(traffic.input_tokens),
            text,
            length(traffic.output_tokens),
            due_s - times_s[0],
        )
        for due_s, text in zip(times_s, itertools.cycle(texts))
    ]


def _in_processes(job: LoadJob, requests: list[_Request], streams: int | None) -> list[_Outcome]:
    per_process = _STREAMS_PER_PROCESS if streams else _REQUESTS_PER_SECOND_PER_PROCESS
    affordable = max(1, host.usable_cpu_count() // _CORES_PER_PROCESS)
    count = min(job.processes or min(math.ceil(job.load / per_process), affordable), len(requests))
    if count == 1:
        return [asyncio.run(_drive(job, requests, streams, lambda: None))]

    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(count)

    def work(shard: int, results: Connection) -> None:
        width = streams or count
        mine = [r for index, r in enumerate(requests) if index % width % count == shard]
        my_streams = streams and len(range(shard, streams, count))
        results.send(asyncio.run(_drive(job, mine, my_streams, barrier.wait)))

    receivers = []
    for shard in range(count):
        receiver, sender = context.Pipe(duplex=False)
        context.Process(target=work, args=(shard, sender), daemon=True).start()
        sender.close()
        receivers.append(receiver)
    outcomes = []
    # In the order in which they end, or the others would wait at the barrier for one that died.
    while receivers:
        for ended in [each for each in receivers if each in wait(receivers)]:
            receivers.remove(ended)
            outcomes.append(ended.recv())
    return outcomes


def bodies_of(job: LoadJob, requests: Sequence[_Request]) -> Iterator[bytes]:
    """Yields each request's body, with a prompt that no server has seen."""
    # Not seeded: no prompt may come again, in this launch or any other.
    fresh, endpoint = random.Random(), job.endpoint
    for request in requests:
        if request.file_prompt is not None:
            prompt = prompts.freshened(request.file_prompt, fresh)
        else:
            prompt = prompts.random_words(
                endpoint.scale.words_for(request.input_tokens or 1), fresh
            )
        yield endpoint.body(prompt, request.output_tokens)


async def _drive(
    job: LoadJob,
    requests: list[_Request],
    streams: int | None,
    wait_for_others: Callable[[], object],
) -> _Outcome:
    waiting = iter(list(zip(requests, bodies_of(job, requests), strict=True)))
    outcome = _Outcome()

    async def send(http: aiohttp.ClientSession, request: _Request, body: bytes) -> None:
        reply = await replies.complete(http, job.endpoint.url, body, request.output_tokens)
        outcome.replies.append(reply)
        if reply.error:
            failed.set()

    async def stream(http: aiohttp.ClientSession) -> None:
        for request, body in waiting:
            await send(http, request, body)

    async def arrive(http: aiohttp.ClientSession, request: _Request, body: bytes) -> None:
        await asyncio.sleep(started_at + request.due_s - time.monotonic())
        await send(http, request, body)

    failed = asyncio.Event()
    with _without_collection():
        wait_for_others()
        started_at, cpu_s = time.monotonic(), time.process_time()
        async with replies.client(job.silence_s) as http:
            if streams:
                senders = [stream(http) for _ in range(streams)]
            else:
                senders = [arrive(http, request, body) for request, body in waiting]
            sending = asyncio.gather(*senders)
            # One failure already keeps the load from ranking, so the rest need not be waited for.
            while not sending.done() and not failed.is_set():
                asked_at = time.monotonic()
                await asyncio.sleep(_LAG_PROBE_S)
                outcome.lags_s.append(time.monotonic() - asked_at - _LAG_PROBE_S)
            sending.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await sending
    outcome.cpu_share = (time.process_time() - cpu_s) / (time.monotonic() - started_at)
    return outcome


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Holds off the garbage collector, which would stop every stream to walk their chunks."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def allow_many_sockets() -> None:
    """Raises this process's limit on open files as far as it may."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
