"""Computes what one call of a model's layer costs on one rank, for the batch of a step."""

import functools
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.model_blocks import (
    Attention,
    Block,
    CachedBlock,
    Experts,
    KvCache,
    Mamba,
    Projection,
    Rank,
    Reach,
    RecurrentBlock,
)
from rocmtune.core.inputs.model_layers import Linear, expert_scheme, linears_of
from rocmtune.core.inputs.model_structure import structure_of
from rocmtune.core.inputs.quantisation import WEIGHTS_ONLY, Scheme
from rocmtune.core.kernels.gemm.shape import ELEMENT_BYTES, GemmShape, experts_touched
from rocmtune.core.profiles import costs
from rocmtune.core.profiles.served_model import ServedModel
from rocmtune.core.profiles.steps import Batch, Lengths, Requests
from rocmtune.core.profiles.trace import OpDescription, TracedOp
from rocmtune.core.session.records import Cost, Params

NO_LENGTHS = "the steps' labels give no context lengths"
EXPERT_PARALLEL = "experts that are spread over ranks cannot be tuned"
BY_PLACE = "a kernel without shapes belongs to the layer that its place in the step suggests"
_NOT_PLAIN_ATTENTION = "attention is tuned only if every layer reads a whole, plain 16-bit cache"
_GEMMS_OF_A_LAYER = 3
_USUAL_TPS = (1, 2, 4, 8, 16)
_ACTIVATION_BYTES = 2
# Every 32 values of MXFP4 have a scale of one byte. Other types' scales are negligible or larger.
_WEIGHT_BYTES = ELEMENT_BYTES | {"fp4": 0.5 + 1 / 32}
_POSITIONS_SAMPLED = 64
_ROUTING_REACH = 2


def size_class(count: float) -> int:
    """Returns a number that counts from one power of two up to the next have in common."""
    return (round(count) - 1).bit_length()


class LayerCosts:
    """This describes the layers of one rank of a served model."""

    def __init__(self, model: ServedModel, tp: int, world_size: int | None = None) -> None:
        self.model, self.structure = model, structure_of(model.config)
        self.rank = Rank(model.config, tp)
        self.replicas = max(1, (world_size or tp) // tp)
        """Unless they are a pipeline's stages, so many groups of ranks share the experts."""
        self.linears = linears_of(self.structure, tp)
        self.blocks: list[tuple[int, Block]] = sorted(
            ((layer, block) for block, layers in self.structure.blocks.items() for layer in layers),
            key=lambda placed: placed[0],
        )
        """Holds every block with its layer, in the order in which they run."""
        self.dtype = self.linears[-1].dtype if self.linears[-1].dtype == "fp16" else "bf16"

    @classmethod
    def fitted(
        cls, model: ServedModel, ops: Collection[TracedOp], world_size: int | None, notes: list[str]
    ) -> "LayerCosts | None":
        """Returns the rank that the trace's GEMMs fit, or None if they are another model's."""
        gemms = (costs.describe(op).gemm for op in ops)
        seen = {(gemm.n, gemm.k) for gemm in gemms if gemm and gemm.batch == 1}
        ranks = {model.tp or 1: cls(model, model.tp or 1, world_size)}
        for tp in {*_USUAL_TPS, world_size or 1} - ranks.keys():
            try:
                ranks[tp] = cls(model, tp, world_size)
            except InputError:
                continue  # The model cannot be divided so.
        fits = {tp: len(seen & {(e.n, e.k) for e in rank.linears}) for tp, rank in ranks.items()}
        best = max(fits, key=lambda tp: (fits[tp], tp == model.tp, tp == world_size, -tp))
        # Models of one family can have the same head, or the same attention, and nothing else.
        is_another = 2 * fits[best] < min(len(seen), len(ranks[best].linears))
        if len(seen) < _GEMMS_OF_A_LAYER:
            # Graphs hide all but the head, whose width servers pad in their own ways.
            is_another = bool(seen) and all(k != ranks[best].rank.hidden for _, k in seen)
        if is_another:
            notes.append(f"{model.config.label} is not used, as the trace has other GEMMs")
            return None
        if model.tp and best != model.tp:
            notes.append(
                f"the costs are for --tp {model.tp}, but the trace's GEMMs fit --tp {best}"
            )
        elif not model.tp and best > 1:
            notes.append(f"the trace is taken to be one rank of {best}; --tp changes that")
        return ranks[model.tp or best]

    def named(self, about: OpDescription) -> OpDescription:
        """Returns a traced GEMM with its layer's name, and with the scales that no op shows."""
        gemm = about.gemm
        assert gemm is not None
        alike = [each for each in self.linears if (each.n, each.k) == (gemm.n, gemm.k)]
        variants = {each.variant for each in alike if each.dtype == gemm.dtype}
        if len(variants) == 1 and not gemm.variant:
            gemm = replace(gemm, variant=variants.pop())
        names = " or ".join(dict.fromkeys(each.name for each in alike))
        return replace(about, gemm=gemm, layer=names or None)

    def linear(self, projection: Projection, layer: int) -> Linear:
        name, module, n, k, bias, batch = projection
        [scheme] = self.model.config.schemes_of(module, [layer])
        return Linear(name, n, k, scheme.dtype, bias, 1, scheme.variant, batch)

    def gemm(self, linear: Linear, tokens: int, assumption: str) -> OpDescription:
        shape = GemmShape(
            tokens, linear.n, linear.k, linear.dtype, linear.bias, linear.batch, linear.variant
        )
        cost = shape.cost
        if cost and (WEIGHTS_ONLY in linear.variant or linear.dtype == "int4"):
            cost = replace(cost, precision=self.dtype)
        return OpDescription(
            "gemm", shape.name, cost, shape, layer=linear.name, assumption=assumption
        )

    def streaming(self, kind: str, layer: str, tokens: int, values_moved: int) -> OpDescription:
        """Describes the kernels between two matrix products, which move so many values a token."""
        elements = tokens * values_moved
        return OpDescription(
            kind,
            f"{tokens} tokens",
            Cost(elements, elements * _ACTIVATION_BYTES, "fp32"),
            layer=layer,
            assumption=BY_PLACE,
            group=(layer, size_class(tokens)),
        )

    def all_reduce(self, tokens: int) -> OpDescription:
        tp, size = self.rank.tp, tokens * self.rank.hidden * _ACTIVATION_BYTES
        return OpDescription(
            "collective",
            f"{tokens}x{self.rank.hidden} {self.dtype} on {tp} ranks",
            Cost(size / _ACTIVATION_BYTES, 2 * size, "fp32", 2 * size * (tp - 1) / tp),
            layer="all_reduce",
            assumption="each call sums the hidden states in 16 bits, over all of a GPU's links",
            group=("all_reduce", size_class(tokens)),
        )

    def routing(self, block: Experts, tokens: int) -> OpDescription:
        """Describes choosing the experts: it reads the scores, and writes weights and numbers."""
        layer, traffic = f"{block.path}.routing", tokens * (2 * block.count + 6 * block.top_k)
        return OpDescription(
            "moe routing",
            f"{tokens} tokens, top {block.top_k} of {block.count}",
            Cost(tokens * block.count, traffic, "fp32"),
            layer=layer,
            group=(layer, size_class(tokens)),
        )

    @functools.cached_property
    def _expert_scheme(self) -> Scheme:
        return expert_scheme(self.structure) or Scheme(self.dtype)

    def experts(
        self,
        block: Experts,
        tokens: int,
        padded_tokens: int,
        precision: str | None,
        is_spread: bool,
        replicas: int,
    ) -> OpDescription:
        """Describes the routed experts. `precision` is the type that their kernels' names show.

        A rank has the same work whether it holds a slice of each expert or some of them whole. With
        `replicas` of the attention, `tokens` are those of all of them.
        """
        scheme = self._expert_scheme
        if precision == "fp8" and scheme.dtype == self.dtype:
            scheme = Scheme("fp8")  # The server has quantised them as it loaded them.
        is_weights_only = WEIGHTS_ONLY in scheme.variant or scheme.dtype == "int4"
        precision = precision or (self.dtype if is_weights_only else scheme.dtype)
        weights = block.parameters / (self.rank.tp * replicas)
        activations = 2 * tokens / replicas * block.input_dim * _ACTIVATION_BYTES
        routing = self._routing(block, padded_tokens) if replicas == 1 else {}
        active = routing.get("active") or experts_touched(block.count, block.top_k, tokens)
        usual, least = (
            Cost(
                2 * tokens * block.top_k * weights,
                touched * weights * _WEIGHT_BYTES[scheme.dtype] + activations,
                precision,
            )
            for touched in (active, block.top_k)
        )
        is_spread |= replicas > 1
        is_spread |= self.model.is_expert_parallel or block.width.value % self.rank.tp != 0
        width, layer = block.width.value // self.rank.tp, f"{block.path}.experts"
        spec: Params = {"M": padded_tokens, "N": width, "K": block.input_dim, "E": block.count}
        spec |= {"topk": block.top_k, "dtype": scheme.dtype, **routing}
        spec |= {"variant": scheme.variant} if scheme.variant else {}
        return OpDescription(
            "moe",
            f"{tokens} tokens, top {block.top_k} of {block.count} {scheme.dtype}",
            usual,
            family="moe" if block.is_gated and not is_spread else None,
            spec=tuple(spec.items()),
            layer=layer,
            assumption=(costs.RECORDED_ROUTING if routing else costs.UNIFORM_ROUTING)
            + ", and that each replica has this rank's batch" * (replicas > 1),
            least=(least, costs.SKEWED_ROUTING),
            group=(layer, size_class(padded_tokens)),
            reason=EXPERT_PARALLEL if is_spread else None,
        )

    def _routing(self, block: Experts, tokens: int) -> dict[str, int]:
        """Returns the spec of the routing that steps of about this size had, if any were seen."""
        seen = [each for each in self.model.routing if each.experts == block.count]
        if not any(1 / _ROUTING_REACH <= each.tokens / tokens <= _ROUTING_REACH for each in seen):
            return {}
        seen.sort(key=lambda each: each.tokens)
        at = functools.partial(np.interp, np.log(tokens), np.log([each.tokens for each in seen]))
        active = round(float(at([each.active_experts for each in seen])))
        return {
            "active": max(block.top_k, min(active, block.count, tokens * block.top_k)),
            "busiest_pct": max(1, round(100 * float(at([each.busiest_share for each in seen])))),
        }

    def attention(self, block: CachedBlock, batch: Batch, kv_dtype: str) -> OpDescription:
        cache, layer = block.cache(self.rank), _attention_name(block, self.rank)
        if batch.decode.tokens and not batch.decode.lengths:
            return OpDescription("attention", layer=layer, reason=NO_LENGTHS)
        phases = [each for each in (batch.prefill, batch.decode) if each.tokens and each.count]
        if not phases:
            return OpDescription("attention", layer=layer, reason=NO_LENGTHS)
        assumptions = []
        if not all(each.lengths for each in phases):
            assumptions.append("prompts are of equal length and not cached")
        elif cache.reach != Reach() and any(each.count > 1 for each in phases):
            assumptions.append("each request has the step's mean length")
        if kv_dtype != "fp8" and not self.model.kv_dtype:
            assumptions.append("the cache has 16 bits")
        assumptions.append("no two requests read the same cached tokens")
        flops = own_bytes = cached_bytes = shared_bytes = 0.0
        for requests in phases:
            pairs, entries = _pairs_and_entries(cache, requests)
            # In decoding, latent attention works on the cache's entries without expanding them.
            width = (requests is batch.decode and cache.latent_dim) or cache.head_dim
            flops += 4 * cache.heads * width * pairs
            own_bytes += 2 * requests.tokens * cache.heads * width * _ACTIVATION_BYTES
            read_bytes = entries * cache.values * ELEMENT_BYTES[kv_dtype]
            cached_bytes += read_bytes
            shared_bytes = max(shared_bytes, read_bytes / requests.count)
        count = sum(each.count for each in phases)
        context = round(sum(_lengths(each).k for each in phases) / count)
        phase = "mixed" if len(phases) > 1 else "prefill" if batch.prefill.tokens else "decode"
        precision = "fp8" if kv_dtype == "fp8" else self.dtype
        all_shared = (
            "all requests read the same cached tokens, the least possible, since the kernels are "
            "too fast for a cache of their own"
        )
        found = OpDescription(
            "attention",
            f"{phase} b{count} q{batch.tokens} kv{context} {kv_dtype}",
            Cost(flops, own_bytes + cached_bytes, precision),
            layer=layer,
            assumption=" and that ".join(
                filter(None, [", that ".join(assumptions[:-1]), assumptions[-1]])
            ),
            least=(Cost(flops, own_bytes + shared_bytes, precision), all_shared),
            group=(block, phase, size_class(batch.tokens), size_class(context)),
        )
        # The family has a plain cache of 16 bits.
        is_plain = isinstance(block, Attention) and block.head_dim == block.value_dim
        if not is_plain or cache.reach != Reach() or kv_dtype != self.dtype:
            return replace(found, reason=_NOT_PLAIN_ATTENTION)
        # A server has one back end for all layers, and the winner may lack what the others need.
        if len(self.structure.caches(self.rank.tp)) > 1:
            return replace(found, reason=_NOT_PLAIN_ATTENTION)
        # A step with prompts is tuned at their mean sizes, with the requests that decode in it.
        leading = phases[0]
        queries, keys = (
            round(sum_ / leading.count) for sum_ in (leading.tokens, _lengths(leading).k)
        )
        spec: Params = {"B": leading.count, "H": cache.heads, "HKV": cache.kv_heads, "M": queries}
        spec |= {"N": max(keys, queries), "K": cache.head_dim, "dtype": self.dtype}
        spec |= {"causal": queries > 1} | (
            {"decodes": batch.decode.count} if phase == "mixed" else {}
        )
        return replace(found, family="attention", spec=tuple(spec.items()))

    def recurrent(self, block: RecurrentBlock, batch: Batch) -> OpDescription:
        """Describes linear attention, which reads, updates and queries each request's state."""
        state, is_mamba = block.state(self.rank), isinstance(block, Mamba)
        # The delta rule also looks up what the state already holds for the new key.
        products = 2 if is_mamba else 3
        flops = 2 * products * batch.tokens * state.heads * state.key_dim * state.value_dim
        # A new prompt has no state to read.
        traffic = (batch.prefill.count + 2 * batch.decode.count) * state.bytes
        traffic += 2 * batch.tokens * state.heads * state.value_dim * _ACTIVATION_BYTES
        layer, count = (
            "mamba" if is_mamba else "linear_attn",
            batch.prefill.count + batch.decode.count,
        )
        return OpDescription(
            "linear attention",
            f"b{count} q{batch.tokens} h{state.heads} {state.key_dim}x{state.value_dim}",
            Cost(flops, traffic, self.dtype),
            layer=layer,
            assumption="the state has the type that the model's config gives it",
            group=(layer, bool(batch.prefill.tokens), size_class(batch.tokens)),
        )


def _attention_name(block: CachedBlock, rank: Rank) -> str:
    reach = block.cache(rank).reach
    traits = {
        "latent": not isinstance(block, Attention),
        f"window {reach.window}": reach.window,
        f"compressed {reach.tokens_per_entry}x": reach.tokens_per_entry > 1,
        f"top {reach.top_k}": reach.top_k,
    }
    return " ".join(["self_attn", *(name for name, has in traits.items() if has)])


def _lengths(requests: Requests) -> Lengths:
    """Returns the requests' sums, or else the least that prompts of so many tokens can have."""
    square = requests.tokens**2 // requests.count
    return requests.lengths or Lengths(requests.tokens, square, square)


def _pairs_and_entries(cache: KvCache, requests: Requests) -> tuple[float, float]:
    """Returns how many pairs of a query and a key are scored, and how many entries are read."""
    reach, lengths = cache.reach, _lengths(requests)
    if reach == Reach():
        # A new token does not see the new tokens after it.
        return lengths.q_times_k - (lengths.q_times_q - requests.tokens) / 2, lengths.k
    queries, context = requests.tokens / requests.count, lengths.k / requests.count
    first = max(context - queries + 1, 1)
    seen = np.mean([reach.read(at) for at in np.linspace(first, context, _POSITIONS_SAMPLED)])
    # Each further query moves the window on by one token.
    widened = replace(reach, window=round(reach.window + queries - 1)) if reach.window else reach
    return requests.tokens * float(seen), requests.count * widened.read(context)
