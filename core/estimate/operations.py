"""This module lists the kernels that one rank runs in a step.

Most are targets too, so that they can be timed.
"""

import functools
import math
from typing import NamedTuple

from rocmtune.core.estimate.architecture import Architecture
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.gemm.shape import BLOCK_SCALES, ELEMENT_BYTES
from rocmtune.core.kernels.registry import COLLECTIVES
from rocmtune.core.session.records import Params, Target

LATENT_DECODE = "latent_attention"
_ACTIVATION_BYTES = 2
# Kernels beside the two norms, the GEMMs and the attention or the experts themselves.
_SMALL_KERNELS_OF_A_LAYER = 3
_SMALL_KERNELS_OF_LATENT_ATTENTION = 4
_SMALL_KERNELS_OF_EXPERTS = 4


class Op(NamedTuple):
    """An op is one call of a kernel, with its sizes and its cost."""

    family: str
    dtype: str
    variant: str
    sizes: tuple[int, ...]
    """These are in the order of the family's names for them."""
    flops: float
    bytes: float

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
    return Op(family, dtype, variant, sizes, cost.flops, cost.bytes)


def op_of(family: str, spec: Params) -> Op | None:
    """Returns a target's op, or None if no model runs such an op.

    A bias and a preshuffle cost little, and are ignored.
    """
    dtype = str(spec.get("dtype"))
    if not registry.is_built_in(family) or dtype not in ELEMENT_BYTES:
        return None
    variant = BLOCK_SCALES if BLOCK_SCALES in str(spec.get("variant")) else ""
    if family == "attention" and int(spec["M"]) > 1:
        variant = "causal" if spec["causal"] else "whole"
    return op(family, dtype, variant, *(int(spec[name]) for name in registry.sizes(family)))


@functools.lru_cache(maxsize=1 << 14)
def decode(model: Architecture, sharding: Sharding, batch: int, context: int) -> Work:
    """Returns the attention of one decode step. `per_token` has the rest of the step."""
    heads, kv_heads = _heads(model, sharding.tp)
    if latent := model.latent:
        width = latent.rank + latent.rope_dim
        flops = 2.0 * batch * heads * context * (width + latent.rank)
        read = batch * context * width * ELEMENT_BYTES[sharding.kv_dtype]
        sizes = batch, heads, context
        return ((Op(LATENT_DECODE, sharding.kv_dtype, "", sizes, flops, read), model.layers),)
    return tuple(
        (op("attention", sharding.kv_dtype, "", batch, heads, kv_heads, 1, seen, model.head_dim), n)
        for seen, n in _spans(model, context)
    )


@functools.lru_cache(maxsize=1 << 10)
def prefill(model: Architecture, sharding: Sharding, tokens: int) -> Work:
    """Returns the attention of one whole prompt."""
    heads, kv_heads = _heads(model, sharding.tp)
    head_dim = model.latent.mean_head_dim if model.latent else model.head_dim
    work = []
    for seen, layers in _spans(model, tokens):
        variant = "causal" if seen == tokens else "whole"
        sizes = 1, heads, heads if model.latent else kv_heads, tokens, seen, head_dim
        work.append((op("attention", "bf16", variant, *sizes), layers))
    return tuple(work)


@functools.lru_cache(maxsize=1 << 14)
def per_token(
    model: Architecture, sharding: Sharding, tokens: int, sampled: int, replicas: int
) -> Work:
    """Returns all the work of a step but its attention.

    `replicas` is the number of replicas that each send this many tokens to the same experts.
    """
    work: list[tuple[Op, float]] = [
        (op("rms_norm", "bf16", "", tokens, model.hidden), 2 * model.layers)
    ]
    small_kernels = _SMALL_KERNELS_OF_A_LAYER * model.layers
    if model.latent:
        small_kernels += _SMALL_KERNELS_OF_LATENT_ATTENTION * model.layers
    small_values = 0
    for layer in model.linears(sharding.tp):
        rows = sampled if layer.name == "lm_head" else tokens
        variant = model.variant_of(layer.dtype)
        work.append((op("gemm", layer.dtype, variant, rows, layer.n, layer.k), layer.count))
        # Rotary embedding or the activation takes a wide output, and quantising takes an input.
        is_quantised = ELEMENT_BYTES[layer.dtype] < _ACTIVATION_BYTES
        small_kernels += layer.count * is_quantised
        is_followed = layer.name.endswith(("qkv_proj", "gate_up_proj", "b_proj"))
        small_values += layer.count * (layer.n * is_followed + layer.k * is_quantised)
    if model.experts:
        work += _experts(model, sharding, tokens * replicas)
        small_kernels += _SMALL_KERNELS_OF_EXPERTS * model.experts.layers
        small_values += model.experts.layers * model.experts.top_k * model.hidden
    # Each is taken for a norm that moves as much; a norm reads and writes two rows.
    width = 64 * max(1, round(small_values * 1.5 / 4 / small_kernels / 64))
    work.append((op("rms_norm", "bf16", "", tokens, width), small_kernels))
    if sharding.tp > 1:
        size_bytes = tokens * model.hidden * _ACTIVATION_BYTES
        work.append((op("all_reduce", "bf16", "", sharding.tp, size_bytes), 2 * model.layers))
    return tuple(work)


def _experts(model: Architecture, sharding: Sharding, tokens: int) -> list[tuple[Op, float]]:
    experts, ranks = model.experts, sharding.expert_ranks
    assert experts is not None
    sizes = tokens, math.ceil(experts.width / ranks), model.hidden, experts.count, experts.top_k
    if sharding.ep:
        # The step waits for the rank that chance has given the most tokens.
        mean = tokens * experts.top_k / ranks
        busiest = math.ceil(mean + math.sqrt(2 * mean * math.log(ranks)))
        sizes = busiest, experts.width, model.hidden, experts.count // ranks, 1
    work: list[tuple[Op, float]] = [
        (op("moe", experts.dtype, model.variant_of(experts.dtype), *sizes), experts.layers)
    ]
    if ranks > sharding.tp:
        copies = min(experts.top_k, ranks) / ranks if sharding.ep else 1
        size_bytes = math.ceil(tokens * copies) * model.hidden * _ACTIVATION_BYTES
        work.append((op("all_to_all", "bf16", "", ranks, size_bytes), 2 * experts.layers))
    return work


def _heads(model: Architecture, tp: int) -> tuple[int, int]:
    return model.heads // tp, max(1, model.kv_heads // tp)


def _spans(model: Architecture, context: int) -> list[tuple[int, int]]:
    """Returns how many tokens a query sees, each with the number of layers in which it does."""
    full = model.layers - model.sliding_layers
    spans = (context, full), (min(context, model.window), model.sliding_layers)
    return [span for span in spans if span[1]]
