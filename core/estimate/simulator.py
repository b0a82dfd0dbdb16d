"""This module turns the times of steps into a server's latency and throughput under load."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from rocmtune.core.estimate.architecture import Architecture
from rocmtune.core.estimate.deployment import Demand, Framework, Layout
from rocmtune.core.estimate.kernel_model import KernelModel
from rocmtune.core.estimate.replica import Prompt, Replica
from rocmtune.core.estimate.speculation import tokens_per_step
from rocmtune.core.estimate.system import GPUS_IN_A_NODE, NETWORK_BYTES_S

METRICS = ("output_tok_s", "tpot_mean_ms", "ttft_mean_ms")
"""These metrics are predicted, and every triple of figures is in this order."""
_BISECTIONS = 14
_MOST_STREAMS = 1 << 16
_KEEPS_UP = 0.999
# A new request waits out the step under way, and the one that was scheduled ahead.
_STEPS_BEFORE_A_PREFILL = 1.5
# The last stream to end is this many standard deviations behind, as far as throughput feels it.
_STRAGGLER_DEVIATIONS = 1.2


@dataclass(frozen=True)
class Case:
    """A case is one model on one kind of GPU, with its framework, layout and load."""

    model: Architecture
    system: str
    framework: Framework
    layout: Layout
    demand: Demand

    @property
    def pair(self) -> tuple[str, str]:
        """Returns the GPU and the framework, which have constants of their own."""
        return self.system, self.framework.name

    @property
    def assumes_acceptance(self) -> bool:
        """Returns whether it drafts tokens without knowing how many of them are accepted."""
        return self.layout.draft_tokens > 0 and self.demand.draft_chance is None


@dataclass(frozen=True)
class Flow:
    """A flow holds the predicted throughput and mean latencies of a server."""

    output_tok_s: float
    tpot_ms: float
    ttft_ms: float
    batch: float
    """One replica is decoding this many requests."""
    capacity: float
    """One replica could hold this many requests."""


@dataclass(frozen=True)
class Observation:
    """An observation is a case with the values of `METRICS` that were measured for it."""

    case: Case
    measured: tuple[float | None, ...]
    sweep: str
    """Observations of one sweep share a launch, so they are left out of a fit together."""


class Simulator:
    """A simulator predicts the flow of any case from one kernel model."""

    def __init__(self, kernels: KernelModel) -> None:
        self.kernels = kernels
        self._replicas: dict[tuple[Architecture, str, Layout], Replica] = {}

    def flow(self, case: Case) -> Flow:
        layout = case.layout
        servers = layout.replicas, layout.prefill.dp if layout.prefill else 0
        return _flow_of(*self.replicas(case), case.demand, servers)

    def figures(self, case: Case) -> tuple[float, float, float]:
        flow = self.flow(case)
        return flow.output_tok_s, flow.tpot_ms, flow.ttft_ms

    def replicas(self, case: Case) -> tuple[Replica, Replica | None]:
        """Returns a replica that decodes, and one that only takes prompts if there are such."""
        layout = case.layout
        if layout.prefill is None:
            return self._replica(case, layout), None
        decoder = self._replica(case, replace(layout, dp=1, prefill=None))
        return decoder, self._replica(case, replace(layout.prefill, dp=1))

    def _replica(self, case: Case, layout: Layout) -> Replica:
        key = case.model, case.framework.name, layout
        if key not in self._replicas:
            self._replicas[key] = Replica(case.model, self.kernels, case.framework, layout)
        return self._replicas[key]


def _flow_of(
    decoder: Replica, prefiller: Replica | None, demand: Demand, servers: tuple[int, int]
) -> Flow:
    """Returns the flow. `servers` counts the replicas that decode, and those that only prefill."""

    def closed(demand: Demand) -> Flow:
        if prefiller:
            return _disaggregated(decoder, prefiller, demand, servers)
        used = min(servers[0], max(1.0, demand.load))
        one = _aggregated(decoder, replace(demand, load=demand.load / used))
        return replace(one, output_tok_s=one.output_tok_s * used)

    if not demand.is_rate:
        return closed(demand)
    # By Little's law, a rate is served as the number of streams that gives its throughput is.
    steady = replace(demand, is_rate=False, requests_per_stream=None, length_spread=1.0)
    wanted_tok_s = demand.load * demand.output_tokens
    doublings = _largest(
        lambda x: closed(replace(steady, load=2**x)).output_tok_s < wanted_tok_s,
        math.log2(_MOST_STREAMS),
    )
    found = closed(replace(steady, load=2**doublings))
    if found.batch < found.capacity or found.output_tok_s >= wanted_tok_s * _KEEPS_UP:
        return replace(found, output_tok_s=min(wanted_tok_s, found.output_tok_s))
    # The queue grows steadily while the rate lasts, and the mean request meets half of it.
    queued_ms = 500 * demand.duration_s * (wanted_tok_s / found.output_tok_s - 1)
    full = closed(replace(steady, load=found.capacity * servers[0]))
    return replace(found, ttft_ms=full.ttft_ms + queued_ms)


def prompt_at(replica: Replica, demand: Demand) -> Prompt:
    """Returns the mean prompt, with the part of it that this replica finds in its cache.

    A router between servers sends a request where its prefix is. The replicas within one server
    take requests regardless, so each computes a prefix that it has not met. If the number of times
    that a prefix is used is geometric, the share of misses then grows as below.
    """
    missed, replicas = 1 - demand.prefix_hit_rate, replica.layout.dp
    missed *= replicas / (1 + (replicas - 1) * missed)
    tokens = max(1, round(demand.input_tokens))
    # The last token is always computed, since the reply starts from it.
    return Prompt(tokens, min(tokens - 1, round(tokens * (1 - missed))))


def _aggregated(replica: Replica, demand: Demand) -> Flow:
    prompt, reply = prompt_at(replica, demand), demand.output_tokens
    capacity = replica.capacity(prompt.tokens + reply, demand.longest_request_tokens)
    batch = min(demand.load, capacity)
    step_us = replica.decode_us(batch, prompt.tokens + reply / 2)
    gained = tokens_per_step(replica.layout.draft_tokens, demand.draft_chance)
    token_us = step_us / gained
    if replica.kernels.mode == "sol":
        # No stall and no queue, and each prompt costs only its share of a full step.
        cheapest_us = replica.prefill_us(batch, prompt) / batch
        cycle_us = max(token_us * (reply - 1), cheapest_us * batch)
        lone_ms = replica.prefill_us(1, prompt) / 1000
        return Flow(batch * reply * 1e6 / cycle_us, token_us / 1000, lone_ms, batch, capacity)

    together = _arriving_together(replica, demand, batch, reply / gained)
    # A prefill holds up every replica that shares the experts, and every micro-batch behind it
    # in a pipeline.
    chance = min(1.0, batch / together / (reply / gained))
    stalls = (1 - (1 - chance) ** replica.peers) / chance
    prefill_us = replica.prefill_us(together, prompt, round(replica.peers / stalls))
    stall_us = max(0.0, prefill_us - replica.shared_with_prefill_us())
    waiting_us = _STEPS_BEFORE_A_PREFILL * step_us * min(1, batch - 1)
    steady_us = waiting_us + _first_token_us(replica, together, prompt)
    others_us = stall_us * (stalls * batch / together - 1)
    cycle_us = max(steady_us, prefill_us) + others_us + token_us * (reply - 1)

    first_share = _first_request_share(demand)
    burst_us = _first_token_us(replica, batch, prompt)
    served_us = steady_us + first_share * max(0.0, burst_us - steady_us)
    tpot_us = max(token_us, (cycle_us - served_us) / max(1, reply - 1))
    # Those for whom the KV cache has no room wait for others to end; the very first do not.
    queued_us = cycle_us * (demand.load / batch - 1) * (1 - first_share * batch / demand.load / 2)
    cold_us = _cold_us(replica, demand)
    output_tok_s = batch * reply * 1e6 / (cycle_us + cold_us) / _drain_factor(demand)
    ttft_us = served_us + queued_us + cold_us
    return Flow(output_tok_s, tpot_us / 1000, ttft_us / 1000, batch, capacity)


def _disaggregated(
    decoder: Replica, prefiller: Replica, demand: Demand, servers: tuple[int, int]
) -> Flow:
    decoders, prefillers = servers
    prompt, reply = prompt_at(prefiller, demand), demand.output_tokens
    capacity = decoder.capacity(prompt.tokens + reply, demand.longest_request_tokens)
    held = prefiller.capacity(prompt.tokens) // 1
    group = max(1, min(prefiller.token_budget // prompt.new, held))
    gained = tokens_per_step(decoder.layout.draft_tokens, demand.draft_chance)
    lone_us, busy_us = prefiller.prefill_us(1, prompt), prefiller.prefill_us(group, prompt) / group
    transfer_us = _transfer_us(decoder, prefiller, prompt.tokens, servers)
    unqueued_us = prefiller.constants.request_us + lone_us + transfer_us

    def token_us(decoding: float) -> float:
        return decoder.decode_us(decoding / decoders, prompt.tokens + reply / 2) / gained

    def rate_per_us(decoding: float) -> float:
        return decoding / (token_us(decoding) * max(1, reply - 1))

    def has_streams_for(decoding: float) -> bool:
        rate = rate_per_us(decoding)
        busy = rate * busy_us / prefillers
        if busy >= 1:
            return False
        # An M/D/1 queue at each prefill server, which only the other streams can fill.
        wait_us = busy_us * busy / (2 * (1 - busy)) * max(0, 1 - prefillers / demand.load)
        return decoding + rate * (unqueued_us + wait_us) <= demand.load

    most = min(demand.load, capacity * decoders)
    decoding = max(_largest(has_streams_for, most), most / 2**_BISECTIONS)
    rate = rate_per_us(decoding)
    steady_us = max(unqueued_us, (demand.load - decoding) / rate)
    burst_us = unqueued_us + busy_us * max(0, demand.load / prefillers - 1) / 2
    ttft_us = steady_us + _first_request_share(demand) * max(0.0, burst_us - steady_us)
    output_tok_s = rate * 1e6 * reply / _drain_factor(demand)
    return Flow(
        output_tok_s, token_us(decoding) / 1000, ttft_us / 1000, decoding / decoders, capacity
    )


def _transfer_us(
    decoder: Replica, prefiller: Replica, tokens: float, servers: tuple[int, int]
) -> float:
    """Returns the time to send one prompt's KV cache, over a link for each GPU of the narrower
    side.
    """
    sizes = decoder.layout.gpus, prefiller.layout.gpus
    is_one_node = sizes[0] * servers[0] + sizes[1] * servers[1] <= GPUS_IN_A_NODE
    bytes_s = decoder.kernels.system.link_bytes_s(2) if is_one_node else NETWORK_BYTES_S
    size_bytes = decoder.request_kv_bytes(tokens) * sizes[0]
    return size_bytes * 1e6 / (bytes_s * min(sizes) * decoder.constants.link_efficiency)


def _arriving_together(replica: Replica, demand: Demand, batch: float, steps: float) -> float:
    """Returns how many prompts arrive at once.

    Streams begin in step, and drift apart only as far as their replies differ in length.
    """
    rounds = demand.requests_per_stream or math.inf
    drift = demand.length_spread * math.sqrt(rounds / 2) if demand.length_spread else 0
    together = 1 + max(0, batch - 1) / max(1, steps * min(1, drift))
    if replica.framework.mixes_prefill_with_decode:
        # The first to be served decode while the rest wait, and so they also end sooner.
        return min(together, max(1, replica.token_budget / prompt_at(replica, demand).new))
    return together


def _first_token_us(replica: Replica, prompts: float, prompt: Prompt) -> float:
    """Returns the mean TTFT of prompts that arrive together.

    Each is answered when its own step ends.
    """
    in_a_step = min(prompts, max(1, replica.token_budget / prompt.new))
    ends_us = replica.prefill_us(in_a_step, prompt) + replica.prefill_us(prompts, prompt)
    return replica.constants.request_us + ends_us / 2


def _first_request_share(demand: Demand) -> float:
    """Returns the share of the requests that are the first of their stream."""
    return 1 / demand.requests_per_stream if demand.requests_per_stream else 0.0


def _cold_us(replica: Replica, demand: Demand) -> float:
    is_compiling = demand.is_cold and replica.model.dtype == "fp4"
    return (
        replica.constants.first_compile_us * _first_request_share(demand) if is_compiling else 0.0
    )


def _drain_factor(demand: Demand) -> float:
    """Returns how much longer a run takes because its streams do not all end at once."""
    deviation = demand.length_spread * math.sqrt(_first_request_share(demand) / 12)
    return 1 + _STRAGGLER_DEVIATIONS * deviation if demand.load > 1 else 1


def _largest(holds: Callable[[float], bool], most: float) -> float:
    """Returns the largest value from 0 to `most` that holds, given that all smaller ones do."""
    if holds(most):
        return most
    low, high = 0.0, most
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
