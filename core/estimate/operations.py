"""This module lists the kernels that one rank runs in a step.

Most are targets too, so that they can be timed.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rocmtune.core.estimate.architecture import Architecture
from rocmtune.core.inputs.model_blocks import (
    Attention,
    Block,
    CompressedAttention,
    Experts,
    GatedDeltaNet,
    KimiDeltaAttention,
    KvCache,
    LatentAttention,
    Mamba,
    Mlp,
    RecurrentState,
)
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.gemm.shape import BLOCK_SCALES, ELEMENT_BYTES
from rocmtune.core.kernels.registry import COLLECTIVES
from rocmtune.core.session.records import Params, Target

_ACTIVATION_BYTES = 2
_SCORE_BYTES = 4
_FOLLOWED = "qkv_proj", "up_proj", "b_proj", "wq_b"
# These are the kernels of a block beside its norm, its GEMMs and its attention or experts. Those of
# plain attention and of experts are counted in profiles of vLLM and SGLang on AMD GPUs.
_SMALL_KERNELS: dict[type[Block], int] = {
    Attention: 2,
    LatentAttention: 6,
    CompressedAttention: 8,
    GatedDeltaNet: 4,
    KimiDeltaAttention: 4,
    Mamba: 3,
    Mlp: 1,
    Experts: 8,
}
_UNFUSED_KERNELS = 2
_VALUES_OF_A_SCALE = 128
# An indexer norms, rotates, quantises and stores its keys and queries, and picks by the scores.
_SMALL_KERNELS_OF_AN_INDEXER = 7
# A prompt's recurrence runs in chunks of tokens, in several kernels that each pass over them.
_CHUNK_TOKENS = 64
_KERNELS_OF_A_CHUNKED_RECURRENCE = 6


class Op(NamedTuple):
    """An op is one call of a kernel, with its sizes and its cost."""

    family: str
    dtype: str
    variant: str
    sizes: tuple[int, ...]
    """These are in the order of the family's names for them."""
    flops: float
    bytes: float
    scaled_blocks: float = 0
    """A GEMM with block scales applies them to this many blocks of K, one after another."""

    @property
    def kind(self) -> tuple[str, str, str]:
        """Returns what ops must share for their times to be interpolated together."""
        return self.family, self.dtype, self.variant

    @property
    def name(self) -> str:
        return " ".join(filter(None, (self.family, "x".join(map(str, self.sizes)), *self.kind[1:])))

    def target(self, source: str) -> Target | None:
        """Returns the target that times this op, or None if no kernel family can."""
        if not registry.sizes(self.family):
            return None
        return registry.family(self.family).target(_spec(*self[:4]), source)


Work = tuple[tuple[Op, float], ...]
"""Work pairs each op with the number of times that it runs."""


class Sharding(NamedTuple):
    """A sharding says how the weights and the experts are divided among ranks."""

    tp: int
    expert_ranks: int
    ep: bool
    kv_dtype: str
    is_compiled: bool = True


def _spec(family: str, dtype: str, variant: str, sizes: tuple[int, ...]) -> Params:
    spec: Params = {**dict(zip(registry.sizes(family), sizes, strict=True)), "dtype": dtype}
    if family.endswith("gemm"):
        spec["bias"] = False
    if family == "attention":
        return spec | {"causal": variant == "causal"}
    return spec | {"variant": variant} if variant else spec


@functools.lru_cache(maxsize=1 << 16)
def op(family: str, dtype: str, variant: str, *sizes: int) -> Op:
    if family in COLLECTIVES:
        ranks, size_bytes = sizes
        sent = size_bytes * (ranks - 1) / ranks * (2 if family == "all_reduce" else 1)
        return Op(family, dtype, variant, sizes, 0, sent)
    cost = registry.family(family).target(_spec(family, dtype, variant, sizes), "").cost
    assert cost is not None
    has_block_scales = family.endswith("gemm") and (variant == BLOCK_SCALES or dtype.endswith("4"))
    blocks = (
        sizes[registry.sizes(family).index("K")] / _VALUES_OF_A_SCALE if has_block_scales else 0
    )
    return Op(family, dtype, variant, sizes, cost.flops, cost.bytes, blocks)


def op_of(family: str, spec: Params) -> Op | None:
    """Returns a target's op, or None if no model runs such an op.

    A bias and a preshuffle cost little, and are ignored.
    """
    dtype = str(spec.get("dtype"))
    family = "rms_norm" if family == registry.SERVER_NORM else family
    if not registry.is_built_in(family) or dtype not in ELEMENT_BYTES:
        return None
    variant = BLOCK_SCALES if BLOCK_SCALES in str(spec.get("variant")) else ""
    if family == "attention" and int(spec["M"]) > 1:
        variant = "causal" if spec["causal"] else "whole"
    return op(family, dtype, variant, *(int(spec[name]) for name in registry.sizes(family)))


@functools.lru_cache(maxsize=1 << 14)
def decode(
    model: Architecture, sharding: Sharding, batch: int, context: int, queries: int = 1
) -> Work:
    """Returns the attention of one decode step. `per_token` has the rest of the step.

    Each request has `queries` new tokens, which is more than one when drafts are checked.
    """
    work: list[tuple[Op, float]] = []
    for cache, layers in model.structure.caches(sharding.tp):
        ops = _attention_over_a_cache(cache, sharding.kv_dtype, batch, queries, context)
        work += [(each, layers) for each in ops]
    for state, layers in model.structure.states(sharding.tp):
        # The state is read once, and written after each token, since any draft may be rejected.
        flops = 6.0 * batch * queries * state.heads * state.key_dim * state.value_dim
        moved = batch * (1 + queries) * state.bytes
        sizes = batch, state.heads, queries
        work.append((Op("linear_attention", "bf16", "", sizes, flops, moved), layers))
    return tuple(work)


def _attention_over_a_cache(
    cache: KvCache, kv_dtype: str, batch: int, queries: int, context: int
) -> Iterator[Op]:
    seen = max(1, round(cache.reach.read(context)))
    if cache.latent_dim:
        flops = 4.0 * batch * queries * cache.heads * seen * cache.latent_dim
        # With sparse attention, each query reads entries of its own choice.
        readers = batch * (queries if cache.reach.top_k else 1)
        read = readers * seen * cache.values * ELEMENT_BYTES[kv_dtype]
        yield Op("latent_attention", kv_dtype, "", (batch, cache.heads, seen), flops, read)
    else:
        sizes = batch, cache.heads, cache.kv_heads, queries, seen, cache.head_dim
        yield op("attention", kv_dtype, "whole" if queries > 1 else "", *sizes)
    yield from _scoring(cache, batch, queries, cache.reach.entries(context))


def _scoring(cache: KvCache, batch: int, queries: int, entries: float) -> Iterator[Op]:
    """Yields the indexer's scoring of the entries, if the layer has one."""
    if indexer := cache.indexer:
        scores = batch * queries * entries
        # The scores are written, and read again to pick the best.
        moved = batch * entries * indexer.head_dim + 2 * scores * _SCORE_BYTES
        flops = 2.0 * scores * indexer.heads * indexer.head_dim
        yield Op("indexer_attention", "fp8", "", (batch, queries, round(entries)), flops, moved)


@functools.lru_cache(maxsize=1 << 10)
def prefill(model: Architecture, sharding: Sharding, tokens: int, cached: int = 0) -> Work:
    """Returns the attention of one prompt, whose first `cached` tokens need no work."""
    work: list[tuple[Op, float]] = []
    for cache, layers in model.structure.caches(sharding.tp):
        ops = _attention_over_a_prompt(cache, sharding.kv_dtype, tokens, tokens - cached)
        work += [(each, layers) for each in ops]
    for state, layers in model.structure.states(sharding.tp):
        count = layers * _KERNELS_OF_A_CHUNKED_RECURRENCE
        work.append((_kernel_of_a_chunked_recurrence(state, tokens - cached), count))
    return tuple(work)


def _attention_over_a_prompt(cache: KvCache, kv_dtype: str, tokens: int, new: int) -> Iterator[Op]:
    reach = cache.reach
    if reach.read(tokens) == tokens:
        sizes = 1, cache.heads, cache.kv_heads, new, tokens, cache.head_dim
        yield op("attention", "bf16", "causal", *sizes)
        return
    positions = [tokens - new * (eighth + 0.5) / 8 for eighth in range(8)]
    seen = max(1, round(sum(map(reach.read, positions)) / len(positions)))
    if cache.latent_dim and reach.top_k:
        # No two queries share their entries, so each is attended to as in decoding.
        flops = 4.0 * new * cache.heads * seen * cache.latent_dim
        read = new * seen * cache.values * ELEMENT_BYTES[kv_dtype]
        yield Op("latent_attention", kv_dtype, "", (new, cache.heads, seen), flops, read)
    else:
        sizes = 1, cache.heads, cache.kv_heads, new, seen, cache.head_dim
        yield op("attention", "bf16", "whole", *sizes)
    yield from _scoring(cache, 1, new, reach.entries(tokens - new / 2))


def _kernel_of_a_chunked_recurrence(state: RecurrentState, tokens: int) -> Op:
    """Returns the mean of its kernels. Each chunk's state goes through memory."""
    widths, kernels = state.key_dim + state.value_dim, _KERNELS_OF_A_CHUNKED_RECURRENCE
    flops = (
        tokens * state.heads * (6 * state.key_dim * state.value_dim + 4 * _CHUNK_TOKENS * widths)
    )
    moved = 2 * tokens * state.heads * widths * _ACTIVATION_BYTES
    moved += 2 * math.ceil(tokens / _CHUNK_TOKENS) * state.bytes // kernels
    return Op("linear_attention", "bf16", "", (1, state.heads, tokens), flops / kernels, moved)


@functools.lru_cache(maxsize=1 << 14)
def per_token(
    model: Architecture, sharding: Sharding, tokens: int, sampled: int, replicas: int
) -> Work:
    """Returns all the work of a step but its attention.

    `replicas` is the number of replicas that each send this many tokens to the same experts.
    """
    structure = model.structure
    blocks = sum(map(len, structure.blocks.values()))
    work: list[tuple[Op, float]] = [(op("rms_norm", "bf16", "", tokens, model.hidden), blocks)]
    small_kernels = sum(_SMALL_KERNELS[type(b)] * len(its) for b, its in structure.blocks.items())
    if not sharding.is_compiled:
        unfused = (its for block, its in structure.blocks.items() if not isinstance(block, Mlp))
        small_kernels += _UNFUSED_KERNELS * sum(map(len, unfused))
    indexers = sum(layers for cache, layers in structure.caches(sharding.tp) if cache.indexer)
    small_kernels += _SMALL_KERNELS_OF_AN_INDEXER * indexers
    small_values = 0
    for layer in model.linears(sharding.tp):
        rows = sampled if layer.name == "lm_head" else tokens
        sizes = rows, layer.batch * layer.n, layer.k
        work.append((op("gemm", layer.dtype, model.variant_of(layer.dtype), *sizes), layer.count))
        # Rotary embedding or the activation takes a wide output, and quantising takes an input.
        is_quantised = ELEMENT_BYTES[layer.dtype] < _ACTIVATION_BYTES
        small_kernels += layer.count * is_quantised
        is_followed = layer.name.endswith(_FOLLOWED) or layer.name.startswith("in_proj")
        small_values += layer.count * (layer.n * is_followed + layer.k * is_quantised)
    if model.experts:
        work += _experts(model, sharding, tokens * replicas)
        small_values += model.expert_layers * model.experts.top_k * model.experts.input_dim
    # Each is taken for a norm that moves as much; a norm reads and writes two rows.
    width = 64 * max(1, round(small_values * 1.5 / 4 / small_kernels / 64))
    work.append((op("rms_norm", "bf16", "", tokens, width), small_kernels))
    if sharding.tp > 1:
        size_bytes = tokens * model.hidden * _ACTIVATION_BYTES
        work.append((op("all_reduce", "bf16", "", sharding.tp, size_bytes), blocks))
    return tuple(work)


def _experts(model: Architecture, sharding: Sharding, tokens: int) -> list[tuple[Op, float]]:
    experts, ranks = model.experts, sharding.expert_ranks
    assert experts is not None
    # Experts without a gate count as narrower ones with as many weights.
    width, inputs = experts.parameters // (3 * experts.input_dim) or 1, experts.input_dim
    sizes = tokens, math.ceil(width / ranks), inputs, experts.count, experts.top_k
    if sharding.ep:
        # The step waits for the rank that chance has given the most tokens.
        mean = tokens * experts.top_k / ranks
        busiest = math.ceil(mean + math.sqrt(2 * mean * math.log(ranks)))
        sizes = busiest, width, inputs, experts.count // ranks, 1
    work: list[tuple[Op, float]] = [
        (op("moe", model.dtype, model.variant_of(model.dtype), *sizes), model.expert_layers)
    ]
    if ranks > sharding.tp:
        copies = min(experts.top_k, ranks) / ranks if sharding.ep else 1
        size_bytes = math.ceil(tokens * copies) * inputs * _ACTIVATION_BYTES
        work.append((op("all_to_all", "bf16", "", ranks, size_bytes), 2 * model.expert_layers))
    return work


@functools.lru_cache(maxsize=1 << 15)
def merged(work_of: Callable[..., Work], *arguments: object) -> Work:
    """Returns some work with the ops of each kind replaced by their mean.

    The calibrated roofline gives both the same time, and a fit asks for it thousands of times.
    """
    by_kind: dict[tuple[object, ...], list[tuple[Op, float]]] = defaultdict(list)
    for each, count in work_of(*arguments):
        by_kind[each.kind, each.family in COLLECTIVES and each.sizes[0]].append((each, count))
    work = []
    for members in by_kind.values():
        total = sum(count for _, count in members)
        means = {
            name: sum(getattr(each, name) * count for each, count in members) / total
            for name in ("flops", "bytes", "scaled_blocks")
        }
        work.append((members[0][0]._replace(**means), total))  # type: ignore[arg-type]
    return tuple(work)
