"""This module gives a model's weights their types, and works out what one rank holds."""

import functools
from dataclasses import replace
from typing import get_args

from rocmtune.core.inputs.model_config import ModelConfig
from rocmtune.core.inputs.model_layers import Linear, expert_scheme, linears_of, readable
from rocmtune.core.inputs.model_structure import ModelStructure, structure_of
from rocmtune.core.kernels.gemm.shape import BLOCK_SCALES, ELEMENT_BYTES
from rocmtune.core.session.settings import Weights

WEIGHT_DTYPES: tuple[str, ...] = get_args(Weights)
# With a scale for every 32 weights.
_STORED_BYTES = ELEMENT_BYTES | {"fp4": 17 / 32, "int4": 18 / 32}


class Architecture:
    """An architecture is a model's structure, with the weights that it is served in."""

    def __init__(
        self,
        config: ModelConfig,
        weights: str | None = None,
        structure: ModelStructure | None = None,
    ) -> None:
        """Raises `InputError` for a model whose layers are not known.

        `weights` replaces the type that the config gives the weights. `structure` takes only some
        of the model's blocks.
        """
        config = readable(config) if weights else config
        self.config, self.weights = config, weights
        self.structure = structure = structure or structure_of(config)
        self.layers = structure.layers
        self.hidden = config.size("hidden_size")
        self.experts = structure.experts
        self.expert_layers = len(structure.blocks[self.experts]) if self.experts else 0
        self._expert_scheme = expert_scheme(structure)
        self.linears = functools.cache(self._linears)
        self.kv_bytes = functools.lru_cache(maxsize=256)(self._kv_bytes)
        self.weight_bytes = functools.cache(self._weight_bytes)
        self.linears(1)  # An unreadable quantisation is refused now, and not in mid-estimate.

    @functools.cached_property
    def drafter(self) -> "Architecture":
        """Returns the one layer that drafts tokens, whether the model's own or an EAGLE head."""
        return Architecture(self.config, self.weights, self.structure.last_layer())

    @functools.cached_property
    def dtype(self) -> str:
        """Returns the type of the routed experts, or else that of most of the weights."""
        if self._expert_scheme:
            return self.weights or self._expert_scheme.dtype
        return max(self.linears(1), key=lambda layer: layer.parameters).dtype

    @property
    def outline(self) -> str:
        """Returns a name that is shared by models that differ only in their training."""
        return f"{self.config.model_type} {self.layers}x{self.hidden} {self.dtype}"

    @functools.cached_property
    def kinds_of_attention(self) -> list[str]:
        """Returns the kinds that it has besides full, sliding-window and latent attention."""
        reaches = [cache.reach for cache, _ in self.structure.caches(1)]
        kinds = {
            "linear attention": bool(self.structure.states(1)),
            "sparse attention": any(reach.top_k for reach in reaches),
            "compressed attention": any(reach.tokens_per_entry > 1 for reach in reaches),
        }
        return [kind for kind, is_present in kinds.items() if is_present]

    def variant_of(self, dtype: str) -> str:
        """Returns the kernels' variant for a type.

        The estimator tells only block scales from all others.
        """
        return BLOCK_SCALES if dtype == "fp8" and self._has_block_scales else ""

    @functools.cached_property
    def _has_block_scales(self) -> bool:
        variants = [layer.variant for layer in self.linears(1)]
        return BLOCK_SCALES in (*variants, self._expert_scheme and self._expert_scheme.variant)

    def layer_bytes(self, tp: int, expert_ranks: int) -> float:
        """Returns the size of one rank's weights, without the embedding table and the LM head."""
        total = sum(_stored_bytes(layer) for layer in self.linears(tp)[:-1])
        if experts := self.experts:
            values = self.expert_layers * experts.count * experts.parameters
            total += values * _STORED_BYTES[self.dtype] / expert_ranks
        return total

    def _weight_bytes(self, tp: int, expert_ranks: int) -> float:
        """Returns the size of all of one rank's weights."""
        total = self.layer_bytes(tp, expert_ranks) + _stored_bytes(self.linears(tp)[-1])
        if not self.config.get("tie_word_embeddings"):
            total += self.config.size("vocab_size") * self.hidden * ELEMENT_BYTES["bf16"] / tp
        return total

    def _kv_bytes(self, tokens: float, tp: int, kv_dtype: str) -> float:
        """Returns the size of one request's KV cache and recurrent state on one rank."""
        return self.structure.cache_bytes(tokens, tp, kv_dtype, only_read=False)

    def _linears(self, tp: int) -> list[Linear]:
        return [replace(e, dtype=self._dtype_of(e)) for e in linears_of(self.structure, tp)]

    def _dtype_of(self, layer: Linear) -> str:
        if self.weights is None or not layer.is_quantisable:
            return layer.dtype
        if not (self._expert_scheme and self.weights.endswith("4")) or "mlp" in layer.name:
            return self.weights
        # Quantisers make a 4-bit model with experts from 16-bit weights, and spare its attention.
        return layer.dtype if self._expert_scheme.dtype == self.weights else "bf16"


@functools.lru_cache(maxsize=32)
def architecture_of(config_text: str, weights: str | None) -> Architecture:
    """Returns the architecture of a config that a session or the database has stored."""
    return Architecture(ModelConfig("the model's config", config_text), weights)


def _stored_bytes(layer: Linear) -> float:
    return layer.parameters * _STORED_BYTES[layer.dtype]
