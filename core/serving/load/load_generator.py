"""Puts one load on a server, from as many processes as it takes not to be the bottleneck."""

import asyncio
import contextlib
import itertools
import math
import multiprocessing
import resource
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait

import numpy as np

from rocmtune.core.hardware import host
from rocmtune.core.serving.adapters import ADAPTERS
from rocmtune.core.serving.load import counters, metrics, precision, replies
from rocmtune.core.serving.load.jobs import LoadJob, LoadReport
from rocmtune.core.serving.load.replies import Reply
from rocmtune.core.serving.load.sender import Sender, first_turn_of
from rocmtune.core.serving.traffic.prompts import Conversation, Turn, Wording
from rocmtune.core.serving.traffic.sources import LoadPlan, PlanRequest, source_of
from rocmtune.core.serving.traffic.words import TokenScale
from rocmtune.core.workers.garbage import no_collection

_STREAMS_PER_PROCESS = 128
_REQUESTS_PER_SECOND_PER_PROCESS = 8
_CORES_PER_PROCESS = 4
_WARM_UP_TOKENS, _SETTLING_TOKENS = 8, 128
_LONGEST_RECORDED_PROMPT_IN_WARM_UP_TOKENS = 8192
_MOST_WARM_UP_STREAMS_IN_OPEN_LOOP = 32
_MOST_PRIMING_STREAMS = 16
_LAG_PROBE_S = 0.02
_PROGRESS_EVERY_S = 0.25
_BUSY_FROM = 0.85
_LAG_WORTH_SAYING_MS = 5.0
_LAG_SHARE_WORTH_SAYING = 0.05
_LENGTH_TOLERANCE, _LENGTH_SLACK_TOKENS = 0.02, 3

Progress = Callable[[int, int], None]
"""This is told now and then how many requests have ended, and how many there are."""


@dataclass
class _Outcome:
    replies: list[Reply] = field(default_factory=list)
    lags_s: list[float] = field(default_factory=list)
    cpu_share: float = 0.0
    better_scale: TokenScale | None = None


def plan_of(job: LoadJob) -> LoadPlan:
    """Returns a load's requests. They are the same in every launch, so they add no noise."""
    context_tokens = job.run.capacities.get("context") or job.endpoint.capacities.get("context")
    request = PlanRequest(
        job.load, job.seed, job.endpoint.scale, context_tokens, job.is_from_the_start, job.first
    )
    plan = source_of(job.run.traffic).plan(request)
    return replace(plan, conversations=plan.conversations[: job.most_requests])


def fresh_wording(job: LoadJob) -> Wording:
    """Returns a wording whose prompts no server has seen, in this launch or in any other."""
    return Wording(job.endpoint.scale, keeps_real_text=job.endpoint.takes_a_cache_salt)


def warm_up(job: LoadJob, settling_s: float = 0.0) -> str | None:
    """Sends one wave at this load, as servers build and capture on meeting a new batch size.

    The load's own requests then follow for `settling_s`, or until all are sent. Their steps have
    the many sizes that a wave's lack. Returns what was wrong with the replies, if anything was.
    """
    allow_many_sockets()
    traffic, conversations = job.run.traffic, plan_of(job).conversations
    streams = math.ceil(job.load)
    if traffic.is_open_loop:
        streams = min(streams, _MOST_WARM_UP_STREAMS_IN_OPEN_LOOP)

    def cut(whole: Sequence[Conversation], tokens: int) -> list[Conversation]:
        first = [first_turn_of(each, min(each.turns[0].output_tokens, tokens)) for each in whole]
        return [_shortened(each) for each in first] if traffic.file else first

    wave = cut(conversations[:streams], _WARM_UP_TOKENS)
    taken = asyncio.run(_drive(job, fresh_wording(job), wave, streams)).replies
    if settling_s and not any(reply.error for reply in taken):
        settling = cut(conversations, _SETTLING_TOKENS)
        taken = asyncio.run(_send_for(settling_s, job, settling, streams))
    if not metrics.served(taken):
        return None
    rejection = metrics.rejection_reason(taken, blank_share_allowed=1)
    adapter = ADAPTERS[job.run.framework]
    return None if adapter.tells_of_a_broken_character(rejection) else rejection


async def _send_for(
    duration_s: float, job: LoadJob, conversations: Sequence[Conversation], streams: int
) -> list[Reply]:
    """Begins no request after that time, and cancels none, since a server may go on with it."""
    sender, until = Sender(job, fresh_wording(job)), time.monotonic() + duration_s
    due = itertools.takewhile(lambda _: time.monotonic() < until, conversations)
    async with replies.client(job.silence_s, job.endpoint.api_key) as http:
        await sender.in_streams(http, due, streams)
    return sender.replies


def _shortened(conversation: Conversation) -> Conversation:
    """Cuts a long prompt, since a wave of an agent's would take as long as the load itself."""
    [turn] = conversation.turns
    ends = np.cumsum(turn.prompt.blocks.tokens)
    count = max(1, int((ends <= _LONGEST_RECORDED_PROMPT_IN_WARM_UP_TOKENS).sum()))
    if count == len(ends):
        return conversation
    return replace(conversation, turns=[Turn(turn.prompt.cut(count), turn.output_tokens)])


def measure(job: LoadJob, progress: Progress = lambda done, total: None) -> LoadReport:
    """Puts the job's load on its server, and returns the figures or the reason for having none."""
    if not job.is_warm and (rejection := warm_up(job)):
        return LoadReport(rejection)
    allow_many_sockets()
    plan = plan_of(job)
    for _ in range(replies.ATTEMPTS_AT_WHOLE_CHARACTERS):
        report = _measure_once(job, plan, progress)
        if not ADAPTERS[job.run.framework].tells_of_a_broken_character(report.rejection_reason):
            return report
    return LoadReport(f"the model keeps writing text that is not UTF-8: {report.rejection_reason}")


def _measure_once(job: LoadJob, plan: LoadPlan, progress: Progress) -> LoadReport:
    wording, priming_from = fresh_wording(job), time.monotonic()
    asyncio.run(prime(job, wording, plan))
    priming_s = time.monotonic() - priming_from
    before = asyncio.run(_read_counters(job))
    outcomes = _in_processes(job, wording, plan, lambda done: progress(done, plan.requests))
    if scale := next((each.better_scale for each in outcomes if each.better_scale), None):
        return LoadReport("its prompts had the wrong lengths", better_scale=scale)
    taken = sorted((r for outcome in outcomes for r in outcome.replies), key=lambda r: r.sent_at)
    allowed_blank = ADAPTERS[job.run.framework].blank_replies_allowed
    if rejection := metrics.rejection_reason(taken, allowed_blank):
        return LoadReport(rejection)
    served = metrics.served(taken)
    found = metrics.summarise(served, job.gpus, job.run.limits_ms)
    found["prefix_hit_rate_intended"] = plan.prefix_hit_rate
    growth = counters.Growth(before, asyncio.run(_read_counters(job)) if before else {})
    found |= counters.metrics_of(served, growth, job.endpoint.graph_tokens)
    if job.most_requests is None and not job.is_from_the_start:
        found |= precision.enough_requests(job.run, job.load, served, job.gpus)
    if job.run.traffic.file:
        found["requests_left_out"] = plan.left_out
        found["requests_refused"] = len(taken) - len(served)
    if plan.primers:
        found["priming_s"] = priming_s
    lags_ms = [1000 * lag_s for outcome in outcomes for lag_s in outcome.lags_s] or [0.0]
    found["client_cpu_share"] = max(outcome.cpu_share for outcome in outcomes)
    found["client_lag_ms"] = float(np.mean(lags_ms))
    started_at = time.time() - time.monotonic() + served[0].sent_at
    return LoadReport(
        metrics=found,
        requests={n: values.round(3).tolist() for n, values in metrics.per_request(served).items()},
        window=(started_at, started_at + found["duration_s"]),
        warning=bottleneck_warning(found),
    )


async def prime(job: LoadJob, wording: Wording, plan: LoadPlan) -> None:
    """Fills the server's cache with what the load would have found there. Nothing is timed.

    What is needed first is sent last, so that a cache which has no room for all still has that.
    """
    async with replies.client(job.silence_s, job.endpoint.api_key) as http:
        streams = min(math.ceil(job.load), _MOST_PRIMING_STREAMS)
        await Sender(job, wording).in_streams(http, reversed(plan.primers), streams)


async def _read_counters(job: LoadJob) -> counters.Counters:
    async with replies.client(job.silence_s, job.endpoint.api_key) as http:
        return await counters.read(http, job.endpoint.url)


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


def _in_processes(
    job: LoadJob, wording: Wording, plan: LoadPlan, progress: Callable[[int], None]
) -> list[_Outcome]:
    conversations = plan.conversations
    streams = None if job.run.traffic.is_open_loop else int(job.load)
    per_process = _STREAMS_PER_PROCESS if streams else _REQUESTS_PER_SECOND_PER_PROCESS
    affordable = max(1, host.usable_cpu_count() // _CORES_PER_PROCESS)
    count = job.processes or min(math.ceil(job.load / per_process), affordable)
    if (count := min(count, len(conversations))) == 1:
        return [asyncio.run(_drive(job, wording, conversations, streams, progress))]

    context = multiprocessing.get_context("fork")
    barrier, done = context.Barrier(count), context.RawArray("q", count)

    def work(shard: int, results: Connection) -> None:
        def note(ended: int) -> None:
            done[shard] = ended

        width = streams or count
        mine = [each for index, each in enumerate(conversations) if index % width % count == shard]
        my_streams = streams and len(range(shard, streams, count))
        results.send(asyncio.run(_drive(job, wording, mine, my_streams, note, barrier.wait)))

    receivers = []
    for shard in range(count):
        receiver, sender = context.Pipe(duplex=False)
        context.Process(target=work, args=(shard, sender), daemon=True).start()
        sender.close()
        receivers.append(receiver)
    outcomes = []
    # In the order in which they end, or the others would wait at the barrier for one that died.
    while receivers:
        ready = wait(receivers, _PROGRESS_EVERY_S)
        for ended in [each for each in receivers if each in ready]:
            receivers.remove(ended)
            outcomes.append(ended.recv())
        progress(sum(done))
    return outcomes


async def _drive(
    job: LoadJob,
    wording: Wording,
    conversations: Sequence[Conversation],
    streams: int | None,
    progress: Callable[[int], None] = lambda done: None,
    wait_for_others: Callable[[], object] = lambda: None,
) -> _Outcome:
    sender = Sender(job, wording)
    sender.prepare(conversations)
    outcome = _Outcome(sender.replies)
    # A collection would stop every stream to walk their chunks.
    with no_collection():
        wait_for_others()
        started_at, cpu_s = time.monotonic(), time.process_time()
        async with replies.client(job.silence_s, job.endpoint.api_key) as http:
            sending = asyncio.create_task(
                sender.in_streams(http, conversations, streams)
                if streams
                else sender.on_arrival(http, conversations)
            )
            # One failure already keeps the load from ranking, so the rest need not be waited for.
            while not (sending.done() or sender.has_failed or outcome.better_scale):
                asked_at = time.monotonic()
                await asyncio.sleep(_LAG_PROBE_S)
                outcome.lags_s.append(time.monotonic() - asked_at - _LAG_PROBE_S)
                progress(len(sender.replies))
                if job.checks_the_scale and sender.replies:
                    outcome.better_scale = _scale_shown_by(sender.replies[0], wording.scale)
            sending.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await sending
    outcome.cpu_share = (time.process_time() - cpu_s) / (time.monotonic() - started_at)
    return outcome


def _scale_shown_by(reply: Reply, used: TokenScale) -> TokenScale | None:
    """Returns the server's own scale, if a made-up prompt has missed its length by much."""
    counted, intended = reply.input_tokens, reply.intended_tokens
    if not (counted and intended):
        return None
    if abs(counted - intended) <= _LENGTH_SLACK_TOKENS + _LENGTH_TOLERANCE * intended:
        return None
    return TokenScale(counted / used.words_for(intended))


def allow_many_sockets() -> None:
    """Raises this process's limit on open files as far as it may."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
