"""This module works out what fits in one replica's memory, and how long its steps take."""

import math
from collections import Counter
from collections.abc import Callable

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


def sharding_of(model: Architecture, framework: Framework, layout: Layout) -> Sharding:
    """Returns how the layout divides the model. Raises `InputError` if it cannot."""
    is_shared = model.experts is not None and framework.shards_experts_over_replicas
    ranks = layout.tp * (layout.dp if is_shared else 1)
    is_spread = layout.ep and ranks > 1 and model.experts is not None
    if layout.tp > GPUS_IN_A_NODE:
        raise InputError(f"tp={layout.tp} would leave the node, which has {GPUS_IN_A_NODE} GPUs")
    if layout.pp > model.layers:
        raise InputError(f"pp={layout.pp} is more than the model's {model.layers} layers")
    if model.experts and (model.experts.count if is_spread else model.experts.width) % ranks:
        raise InputError(f"the experts cannot be divided among {ranks} GPUs")
    model.linears(layout.tp)
    return Sharding(layout.tp, ranks, is_spread, layout.kv_dtype)


class Replica:
    """A replica is one copy of the model, on the GPUs of its tensor and pipeline ranks."""

    def __init__(
        self, model: Architecture, kernels: KernelModel, framework: Framework, layout: Layout
    ) -> None:
        self.model, self.framework, self.layout = model, framework, layout
        self.kernels, self.constants = kernels, kernels.constants
        self.sharding = sharding_of(model, framework, layout)
        self.token_budget = layout.max_batched_tokens or framework.max_batched_tokens
        self.peers = self.sharding.expert_ranks // layout.tp
        """This many replicas, itself included, share its experts and take their steps together."""
        # The longest stage sets the pipeline's pace.
        self._stage_share = math.ceil(model.layers / layout.pp) / model.layers
        self.weight_bytes = model.weight_bytes(*self.sharding[:2]) * self._stage_share
        self._times_us: dict[tuple[object, ...], tuple[float, float]] = {}

    def request_kv_bytes(self, tokens: float) -> float:
        return self.model.kv_bytes(tokens, self.layout.tp, self.layout.kv_dtype) * self._stage_share

    def capacity(self, tokens: float) -> float:
        """Returns how many requests of this length it holds. Raises `DoesNotFitError` if none."""
        model, system = self.model, self.kernels.system
        fraction = self.layout.memory_fraction or self.framework.memory_fraction
        allowed = system.memory_bytes * fraction
        free = allowed - self.weight_bytes
        if self.framework.fraction_covers_activations:
            inner = [e.n for e in model.linears(self.layout.tp) if e.name != "lm_head"]
            values = _HIDDEN_STATES_ALIVE * model.hidden + 1.5 * max(inner)
            free -= _RUNTIME_BYTES + 2 * values * self.token_budget
        requests = free * _KV_CACHE_IN_USE / self.request_kv_bytes(tokens)
        if requests < 1:
            raise DoesNotFitError(
                f"it does not fit: {self.weight_bytes / _GB:,.0f} GB of weights on each GPU leave "
                f"no room for one request, of the {allowed / _GB:,.0f} GB that it may use"
            )
        return min(requests, self.layout.max_seqs or self.framework.max_seqs, self.token_budget)

    def decode_us(self, batch: float, context: float) -> float:
        """Returns the time from one token of a request to its next.

        A pipeline carries a micro-batch on each stage. With fewer requests than stages, some stages
        stand idle.
        """

        def step_us(size: int) -> float:
            attention_us = self._sum(operations.decode, size, round(context))[0]
            gpu_us = self._sum(operations.per_token, size, size, self.peers)[0] + attention_us
            return self._through_the_stages_us(gpu_us, size) + self._host_us(size)

        return _between_counts(step_us, batch / self.layout.pp)

    def shared_with_prefill_us(self) -> float:
        """Returns what a decode step saves by joining a prefill, which reads the same weights."""
        if not self.framework.mixes_prefill_with_decode:
            return 0.0
        return self._sum(operations.per_token, 1, 1, self.peers)[0] + self.constants.step_us

    def prefill_us(self, prompts: float, tokens: float, busy_peers: int = 1) -> float:
        """Returns the time for prompts that arrive together, in as many steps as they need."""

        def all_us(count: int) -> float:
            steps = math.ceil(count * tokens / self.token_budget)
            size, sampled = math.ceil(count * tokens / steps), math.ceil(count / steps)
            gpu_us, launches = self._sum(operations.per_token, size, sampled, busy_peers)
            gpu_us += self._sum(operations.prefill, round(tokens))[0] * count / steps
            # The host launches while the GPU works, and the slower of the two mostly decides.
            step_us = math.hypot(gpu_us, launches * self.constants.eager_launch_us)
            step_us = self._through_the_stages_us(step_us, size) + self._host_us(sampled)
            return step_us * (1 + (steps - 1) / self.layout.pp)

        return _between_counts(all_us, prompts)

    def origins(self, batch: float, context: float, prompt_tokens: float) -> dict[str, float]:
        """Returns the share of one request's kernel time that each origin accounts for."""
        size = max(1, round(batch / self.layout.pp))
        chunks = math.ceil(prompt_tokens / self.token_budget)
        subject = self.model, self.sharding
        steps = 2 * (context - prompt_tokens) / size
        shares: Counter[str] = Counter()
        for work, times in (
            (operations.decode(*subject, size, round(context)), steps),
            (operations.per_token(*subject, size, size, self.peers), steps),
            (operations.prefill(*subject, round(prompt_tokens)), 1),
            (operations.per_token(*subject, math.ceil(prompt_tokens / chunks), 1, 1), chunks),
        ):
            for op, count in work:
                answer = self._time_of(op)
                shares[answer.origin] += answer.time_us * count * times  # type: ignore[assignment]
        return {origin: time_us / shares.total() for origin, time_us in shares.most_common()}

    def _host_us(self, sequences: int) -> float:
        return self.constants.step_us + self.constants.sequence_us * sequences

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
        hybrid mode a timing of theirs is capped by the empirical time.
        """
        answer = self.kernels.time_of(op)
        if self.kernels.mode == "hybrid" and answer.surface and not answer.surface.is_served:
            return min(
                answer, KernelTime(self.kernels.empirical_us(op), "empirical"), key=lambda a: a[0]
            )
        return answer

    def _sum(self, work_of: Callable[..., Work], *sizes: int) -> tuple[float, float]:
        """Returns the time of some work, and its number of kernels."""
        if (found := self._times_us.get((work_of, *sizes))) is None:
            time_us = launches = 0.0
            for op, count in work_of(self.model, self.sharding, *sizes):
                time_us, launches = time_us + self._time_of(op).time_us * count, launches + count
            found = self._times_us[(work_of, *sizes)] = time_us, launches
        return found


def _between_counts(time_of: Callable[[int], float], count: float) -> float:
    """Returns the time at a mean count, as a mixture of the two whole counts around it."""
    low = max(1, math.floor(count))
    share = max(0.0, count - low)
    return time_of(low) * (1 - share) + (time_of(low + 1) * share if share else 0)
