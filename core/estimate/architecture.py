"""This module derives a model's structure and sizes from its config, for one rank to hold."""

import functools
from dataclasses import dataclass, replace
from typing import get_args

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.model_config import ModelConfig
from rocmtune.core.inputs.model_layers import (
    MODEL_TYPES,
    LayerCounts,
    Linear,
    expert_scheme,
    linear_layers,
    readable,
)
from rocmtune.core.kernels.gemm.shape import BLOCK_SCALES, ELEMENT_BYTES
from rocmtune.core.session.settings import Weights

WEIGHT_DTYPES: tuple[str, ...] = get_args(Weights)
_NEVER_QUANTISED = ("lm_head", "router", "shared_expert_gate")
# With a scale for every 32 weights.
_STORED_BYTES = ELEMENT_BYTES | {"fp4": 17 / 32, "int4": 18 / 32}


@dataclass(frozen=True)
class Experts:
    """This describes the mixture-of-experts layers of a model."""

    layers: int
    count: int
    top_k: int
    width: int
    dtype: str


@dataclass(frozen=True)
class Latent:
    """This gives the sizes of multi-head latent attention."""

    rank: int
    rope_dim: int
    mean_head_dim: int
    """This is the mean width of keys and values, once expanded for a prompt."""


class Architecture:
    """An architecture holds the layers and sizes of a model that can be estimated."""

    def __init__(self, config: ModelConfig, weights: str | None = None) -> None:
        """Raises `InputError` for a model that cannot be estimated.

        `weights` replaces the type that the config gives the weights.
        """
        config = readable(config) if weights else config
        self.config, self.weights = config, weights
        _refuse_the_unknown(config)
        counts = LayerCounts.of(config)
        self.layers = counts.total
        self.hidden = config.size("hidden_size")
        self.vocabulary = config.size("vocab_size")
        self.heads = config.size("num_attention_heads")
        self.kv_heads = config.size("num_key_value_heads", "num_attention_heads")
        self.head_dim = config.head_dim
        self.sliding_layers = counts.sliding
        self.window = config.size("sliding_window") if counts.sliding else 0
        self.latent = self.experts = None
        if rank := config.optional("kv_lora_rank"):
            rope, nope = config.size("qk_rope_head_dim"), config.size("qk_nope_head_dim")
            self.latent = Latent(rank, rope, (rope + nope + config.size("v_head_dim")) // 2)
        if counts.with_experts > 0:
            self.experts = Experts(
                counts.with_experts,
                config.experts,
                config.size("num_experts_per_tok", "experts_per_token"),
                config.size("moe_intermediate_size", "intermediate_size"),
                weights or expert_scheme(config).dtype,
            )
        self.linears = functools.cache(self._linears)
        if not self.head_dim or counts.sliding > counts.total:
            raise InputError(f"{config.label}: its sizes do not describe a model")
        self.linears(1)

    @property
    def dtype(self) -> str:
        """Returns the type of most of the weights."""
        return (self.experts or max(self.linears(1), key=lambda e: e.count * e.n * e.k)).dtype

    @property
    def outline(self) -> str:
        """Returns a name that is shared by models that differ only in their training."""
        return f"{self.config.model_type} {self.layers}x{self.hidden} {self.dtype}"

    def variant_of(self, dtype: str) -> str:
        """Returns the kernels' variant for a type.

        The estimator tells only block scales from all others.
        """
        return BLOCK_SCALES if dtype == "fp8" and self._has_block_scales else ""

    @functools.cached_property
    def _has_block_scales(self) -> bool:
        variants = {layer.variant for layer in self.linears(1)}
        return BLOCK_SCALES in variants | {expert_scheme(self.config).variant}

    def weight_bytes(self, tp: int, expert_ranks: int) -> float:
        """Returns the size of one rank's weights, over all layers."""
        total = sum(e.count * e.n * e.k * _STORED_BYTES[e.dtype] for e in self.linears(tp))
        if not self.config.get("tie_word_embeddings"):
            total += self.vocabulary * self.hidden * ELEMENT_BYTES["bf16"] / tp
        if experts := self.experts:
            values = experts.layers * experts.count * 3 * self.hidden * experts.width
            total += values * _STORED_BYTES[experts.dtype] / expert_ranks
        return total

    def kv_bytes(self, tokens: float, tp: int, kv_dtype: str) -> float:
        """Returns the size of one request's KV cache on one rank.

        Every rank holds all of a latent cache.
        """
        if self.latent:
            values = self.latent.rank + self.latent.rope_dim
        else:
            values = 2 * max(1, self.kv_heads // tp) * self.head_dim
        kept = (self.layers - self.sliding_layers) * tokens
        kept += self.sliding_layers * min(tokens, self.window)
        return kept * values * ELEMENT_BYTES[kv_dtype]

    def _linears(self, tp: int) -> list[Linear]:
        return [replace(e, dtype=self._dtype_of(e)) for e in linear_layers(self.config, tp)]

    def _dtype_of(self, layer: Linear) -> str:
        if self.weights is None or layer.name in _NEVER_QUANTISED:
            return layer.dtype
        # Published 4-bit models with experts leave attention as it was.
        is_spared = self.experts and self.weights.endswith("4") and "mlp" not in layer.name
        return layer.dtype if is_spared else self.weights


def _refuse_the_unknown(config: ModelConfig) -> None:
    counts, cause = LayerCounts.of(config) if config.model_type in MODEL_TYPES else None, None
    kinds = config.get("layer_types")
    known = ("full_attention", "sliding_attention")
    if counts is None:
        cause = "its layers are not known"
    elif counts.with_kv_cache < counts.total:
        cause = "it has linear attention"
    elif config.get("index_topk"):
        cause = "it has sparse attention"
    elif isinstance(kinds, list) and (other := [kind for kind in kinds if kind not in known]):
        cause = f"it has layers of the type {other[0]!r}"
    if cause:
        raise config.error(
            "model_type",
            f"the architecture {config.model_type!r} cannot be estimated: {cause}. Dense and MoE "
            "models with full, sliding-window or latent attention can",
        )
