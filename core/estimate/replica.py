"""This module works out what fits in one replica's memory, and how long its steps take."""

import math
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from rocmtune.core.errors import InputError
from rocmtune.core.estimate import operations
from rocmtune.core.estimate.architecture import Architecture
from rocmtune.core.estimate.deployment import Framework, Layout
from rocmtune.core.estimate.kernel_model import KernelModel, KernelTime
from rocmtune.core.estimate.operations import Op, Sharding, Work
from rocmtune.core.estimate.system import GPUS_IN_A_NODE, NETWORK_BYTES_S

_GB = 1e9
_RUNTIME_BYTES = 3 << 30
# Partly filled blocks, captured graphs, and the margin that a scheduler keeps.
_KV_CACHE_IN_USE = 0.95
_HIDDEN_STATES_ALIVE = 6


class DoesNotFitError(InputError):
    """A layout's weights leave no room for the KV cache of even one request."""

    pass


class Prompt(NamedTuple):
    """A prompt has this many tokens, of which the prefix cache holds the first few."""

    tokens: int
    cached: int

    @property
    def new(self) -> int:
        return self.tokens - self.cached


def shares_experts(model: Architecture, framework: Framework, layout: Layout) -> bool:
    """Returns whether a server's replicas divide the experts, and have only attention apart."""
    is_asked = layout.dp_attention or framework.shards_experts_over_replicas
    return is_asked and layout.dp > 1 and model.experts is not None


def sharding_of(model: Architecture, framework: Framework, layout: Layout) -> Sharding:
    """Returns how the layout divides the model. Raises `InputError` if it cannot."""
    ranks = layout.tp * (layout.dp if shares_experts(model, framework, layout) else 1)
    is_spread = layout.ep and ranks > 1 and model.experts is not None
    if layout.tp > GPUS_IN_A_NODE:
        raise InputError(f"tp={layout.tp} would leave the node, which has {GPUS_IN_A_NODE} GPUs")
    if layout.pp > model.layers:
        raise InputError(f"pp={layout.pp} is more than the model's {model.layers} layers")
    if model.experts and (model.experts.count if is_spread else model.experts.width.value) % ranks:
        raise InputError(f"the experts cannot be divided among {ranks} GPUs")
    model.linears(layout.tp)
    return Sharding(layout.tp, ranks, is_spread, layout.kv_dtype, framework.compiles_the_model)


class Replica:
    """A replica is one copy of the model, on the GPUs of its tensor and pipeline ranks."""

    def __init__(
        self, model: Architecture, kernels: KernelModel, framework: Framework, layout: Layout
    ) -> None:
        self.model, self.framework, self.layout = model, framework, layout
        self.kernels, self.constants = kernels, kernels.constants
        self.sharding = sharding_of(model, framework, layout)
        sharers = (
            layout.dp if layout.dp_attention and framework.divides_limits_among_replicas else 1
        )
        usual_seqs = (
            layout.draft_tokens and framework.max_seqs_when_drafting
        ) or framework.max_seqs
        self._max_seqs = max(1, (layout.max_seqs or usual_seqs) // sharers)
        budget = layout.max_batched_tokens or framework.max_batched_tokens
        self.token_budget = max(1, budget // sharers)
        self.peers = self.sharding.expert_ranks // layout.tp
        """This many replicas, itself included, share its experts and take their steps together."""
        # The longest stage sets the pipeline's pace.
        self._stage_share = math.ceil(model.layers / layout.pp) / model.layers
        self.weight_bytes = model.weight_bytes(*self.sharding[:2]) * self._stage_share
        if layout.draft_tokens:
            self.weight_bytes += model.drafter.layer_bytes(*self.sharding[:2])
        self._times_us: dict[tuple[object, ...], tuple[float, float]] = {}

    def request_kv_bytes(self, tokens: float) -> float:
        """Returns the size of one request's KV cache and recurrent state on one rank."""
        model, tp, kv_dtype = self.model, self.layout.tp, self.layout.kv_dtype
        total = model.kv_bytes(tokens, tp, kv_dtype)
        if depth := self.layout.draft_tokens:
            # A recurrent state is all that an empty request has, and each draft needs a copy.
            total += depth * model.kv_bytes(0, tp, kv_dtype)
            total += model.drafter.kv_bytes(tokens, tp, kv_dtype)
        return total * self._stage_share

    def capacity(self, tokens: float, longest: float = 0) -> float:
        """Returns how many requests of this length it holds.

        Raises `DoesNotFitError` if it has no room for one, or for the longest of them.
        """
        requests = self.requests_in_memory(tokens)
        if requests < 1 or (longest > tokens and self.requests_in_memory(longest) < 1):
            raise DoesNotFitError(
                f"it does not fit: {self.weight_bytes / _GB:,.0f} GB of weights on each GPU leave "
                f"no room for one request of {max(tokens, longest):,.0f} tokens, of the "
                f"{self._allowed_bytes / _GB:,.0f} GB that it may use"
            )
        in_a_step = max(1, self.token_budget // (1 + self.layout.draft_tokens))
        return min(requests, self._max_seqs, in_a_step)

    def requests_in_memory(self, tokens: float) -> float:
        """Returns how many requests of this length the KV cache has room for."""
        return self._cache_bytes / max(1, self.request_kv_bytes(tokens))

    @property
    def _allowed_bytes(self) -> float:
        fraction = self.layout.memory_fraction or self.framework.memory_fraction
        return self.kernels.system.memory_bytes * fraction

    @cached_property
    def _cache_bytes(self) -> float:
        model, free = self.model, self._allowed_bytes - self.weight_bytes
        if self.framework.fraction_covers_activations:
            inner = [e.n for e in model.linears(self.layout.tp) if e.name != "lm_head"]
            values = _HIDDEN_STATES_ALIVE * model.hidden + 1.5 * max(inner)
            free -= _RUNTIME_BYTES + 2 * values * self.token_budget
        return free * _KV_CACHE_IN_USE

    def decode_us(self, batch: float, context: float) -> float:
        """Returns the time from one decode step of a request to its next.

        A pipeline carries a micro-batch on each stage. With fewer requests than stages, some stages
        stand idle.
        """
        model, queries = self.model, 1 + self.layout.draft_tokens

        def step_us(size: int) -> float:
            tokens = size * queries
            gpu_us, launches = self._sum(operations.per_token, model, tokens, tokens, self.peers)
            gpu_us += self._sum(operations.decode, model, size, round(context), queries)[0]
            if self.layout.pp > 1 and not self.framework.has_graphs_in_pipelines:
                gpu_us = self._eager_us(gpu_us, launches)
            drafting_us = self._drafting_us(size, round(context))
            return self._through_the_stages_us(gpu_us, tokens) + drafting_us + self._host_us(tokens)

        return _between_counts(step_us, batch / self.layout.pp)

    def _drafting_us(self, batch: int, context: int) -> float:
        """Returns the time to draft a step's tokens, one after another and outside any graph."""
        depth, total_us = self.layout.draft_tokens, 0.0
        # The first pass catches up on all the tokens that the model has just checked.
        for queries, passes in ((1 + depth, 1), (1, depth - 1)) if depth else ():
            drafter = self.model.drafter
            gpu_us, launches = self._sum(
                operations.per_token, drafter, batch * queries, batch, self.peers
            )
            gpu_us += self._sum(operations.decode, drafter, batch, context, queries)[0]
            total_us += passes * self._eager_us(gpu_us, launches)
        return total_us

    def _eager_us(self, gpu_us: float, launches: float) -> float:
        # The host launches while the GPU works, and the slower of the two mostly decides.
        return math.hypot(gpu_us, launches * self.constants.eager_launch_us)

    def shared_with_prefill_us(self) -> float:
        """Returns what a decode step saves by joining a prefill, which reads the same weights."""
        if not self.framework.mixes_prefill_with_decode:
            return 0.0
        weights_us = self._sum(operations.per_token, self.model, 1, 1, self.peers)[0]
        return weights_us + self.constants.step_us

    def prefill_us(self, prompts: float, prompt: Prompt, busy_peers: int = 1) -> float:
        """Returns the time for prompts that arrive together, in as many steps as they need."""
        models = [self.model, self.model.drafter] if self.layout.draft_tokens else [self.model]

        def all_us(count: int) -> float:
            steps = math.ceil(count * prompt.new / self.token_budget)
            size, sampled = math.ceil(count * prompt.new / steps), math.ceil(count / steps)
            gpu_us = launches = 0.0
            for model in models:
                rest = self._sum(operations.per_token, model, size, sampled, busy_peers)
                attention_us = self._sum(operations.prefill, model, *prompt)[0]
                gpu_us += rest[0] + attention_us * count / steps
                launches += rest[1]
            step_us = self._through_the_stages_us(self._eager_us(gpu_us, launches), size)
            return (step_us + self._host_us(sampled)) * (1 + (steps - 1) / self.layout.pp)

        return _between_counts(all_us, prompts)

    def origins(self, batch: float, prompt: Prompt, decode_steps: float) -> dict[str, float]:
        """Returns the share of one request's kernel time that each origin accounts for."""
        size, queries = max(1, round(batch / self.layout.pp)), 1 + self.layout.draft_tokens
        chunks = math.ceil(prompt.new / self.token_budget)
        subject, tokens = (self.model, self.sharding), size * queries
        context = round(prompt.tokens + decode_steps / 2)
        shares: Counter[str] = Counter()
        for work, times in (
            (operations.decode(*subject, size, context, queries), decode_steps / size),
            (operations.per_token(*subject, tokens, tokens, self.peers), decode_steps / size),
            (operations.prefill(*subject, *prompt), 1),
            (operations.per_token(*subject, math.ceil(prompt.new / chunks), 1, 1), chunks),
        ):
            for op, count in work:
                answer = self._time_of(op)
                shares[answer.origin] += answer.time_us * count * times  # type: ignore[assignment]
        return {origin: time_us / shares.total() for origin, time_us in shares.most_common()}

    def _host_us(self, sampled: int) -> float:
        return self.constants.step_us + self.constants.sequence_us * sampled

    def _through_the_stages_us(self, all_layers_us: float, tokens: int) -> float:
        layout = self.layout
        if layout.pp == 1:
            return all_layers_us
        is_one_node = layout.tp * layout.pp <= GPUS_IN_A_NODE
        bytes_s = self.kernels.system.link_bytes_s(2) if is_one_node else NETWORK_BYTES_S
        # The hidden state and the residual, of which each rank sends its share.
        sending_us = 4e6 * tokens * self.model.hidden / layout.tp / bytes_s
        hop_us = self.constants.collective_us + sending_us / self.constants.link_efficiency
        return layout.pp * (all_layers_us * self._stage_share + hop_us)

    def _time_of(self, op: Op) -> KernelTime:
        """Returns an op's time in a server.

        A server has kernels and collectives of its own where those beat torch's and RCCL's, so in
        hybrid mode a timing of theirs is capped by the empirical time. Its routing is also less
        even than that of a timed kernel.
        """
        kernels, answer = self.kernels, self.kernels.time_of(op)
        if kernels.mode in ("sol", "silicon"):
            return answer
        timed_us, served_us = kernels.empirical_us(op), kernels.empirical_us(op, is_served=True)
        if answer.surface and not answer.surface.is_served and timed_us < answer.time_us:
            return KernelTime(served_us, "empirical")
        return answer._replace(time_us=answer.time_us * served_us / timed_us)

    def _sum(
        self, work_of: Callable[..., Work], model: Architecture, *sizes: int
    ) -> tuple[float, float]:
        """Returns the time of some work, and its number of kernels."""
        key = work_of, model, *sizes
        if (found := self._times_us.get(key)) is None:
            if self.kernels.is_only_calibrated:
                work = operations.merged(work_of, model, self.sharding, *sizes)
                empirical_us = self.kernels.empirical_us
                time_us = sum(empirical_us(op, is_served=True) * count for op, count in work)
            else:
                work = work_of(model, self.sharding, *sizes)
                time_us = sum(self._time_of(op).time_us * count for op, count in work)
            found = self._times_us[key] = time_us, sum(count for _, count in work)
        return found


def _between_counts(time_of: Callable[[int], float], count: float) -> float:
    """Returns the time at a mean count, as a mixture of the two whole counts around it."""
    low = max(1, math.floor(count))
    share = max(0.0, count - low)
    return time_of(low) * (1 - share) + (time_of(low + 1) * share if share else 0)
