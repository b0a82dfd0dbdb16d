"""This module reads from a model's config which blocks each of its layers has.

It is the only place that knows how each family of models spells its config. The shapes to tune,
the decode ceiling and the estimator all work from its result.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from rocmtune.core.inputs.model_blocks import (
    INDEXED_COMPRESSION,
    Attention,
    Block,
    CachedBlock,
    CompressedAttention,
    Experts,
    GatedDeltaNet,
    Indexer,
    KimiDeltaAttention,
    KvCache,
    LatentAttention,
    Mamba,
    Mlp,
    Rank,
    Reach,
    RecurrentBlock,
    RecurrentState,
    Size,
)
from rocmtune.core.inputs.model_config import ModelConfig
from rocmtune.core.kernels.gemm.shape import ELEMENT_BYTES

_MOST_LAYERS = 1024
_QWEN_HYBRIDS = ("qwen3_next", "qwen3_5", "qwen3_5_moe")
_DEEPSEEK_V4 = ("deepseek_v4", "deepseek_ref")
_MINIMAX = ("minimax_m2", "minimax_m3", "minimax_m3_vl")
_STEP = ("step3p5", "step3p7")
MODEL_TYPES = (
    *("llama", "llama4", "mistral", "ministral3", "mixtral", "phi3", "granite", "olmo2", "gpt_oss"),
    *("gemma", "gemma2", "gemma3", "gemma4", "mimo", "mimo_v2", "mimo_v2_flash"),
    *("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe"),
    *("qwen3_vl", "qwen3_vl_moe", *_QWEN_HYBRIDS, *_MINIMAX, *_STEP),
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", *_DEEPSEEK_V4, "kimi_k2", "kimi_linear"),
    *("glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "nemotron_h", "nemotron-nas"),
)
"""A multimodal model's language model has one of these types, with or without `_text`."""
_NEMOTRON_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
# In these families, every so-manyth layer sees all tokens, unless the config lists the layers.
_GLOBAL_PERIODS = {"gemma2": 2, "gemma3": 6, "llama4": 4}
# Some families give their local and their global layers their own heads, KV heads, and widths of
# keys and of values.
_LOCAL_SIZES: tuple[tuple[str, ...], ...] = (
    ("swa_num_attention_heads", "num_sliding_attention_heads"),
    ("swa_num_key_value_heads",),
    ("swa_head_dim",),
    ("swa_v_head_dim",),
)
_GLOBAL_SIZES = (), ("num_global_key_value_heads",), ("global_head_dim",), ()
_FEED_FORWARD_PATHS = {
    "llama4": "feed_forward",
    "nemotron_h": "mixer",
    **dict.fromkeys(_DEEPSEEK_V4, "ffn"),
}
_EXPERT_PATHS = {
    **dict.fromkeys((*_MINIMAX, "kimi_linear"), "block_sparse_moe"),
    **dict.fromkeys((*_STEP, "gemma4"), "moe"),
}


@dataclass(frozen=True, eq=False)
class ModelStructure:
    """A structure lists a model's distinct blocks, each with the layers that have it."""

    config: ModelConfig
    layers: int
    blocks: Mapping[Block, tuple[int, ...]]

    @property
    def experts(self) -> Experts | None:
        return next((block for block in self.blocks if isinstance(block, Experts)), None)

    def caches(self, tp: int) -> list[tuple[KvCache, int]]:
        """Returns one rank's kinds of KV cache, each with its number of layers."""
        rank, blocks = Rank(self.config, tp), self.blocks.items()
        return [(b.cache(rank), len(its)) for b, its in blocks if isinstance(b, CachedBlock)]

    def states(self, tp: int) -> list[tuple[RecurrentState, int]]:
        """Returns one rank's kinds of recurrent state, each with its number of layers."""
        rank, blocks = Rank(self.config, tp), self.blocks.items()
        return [(b.state(rank), len(its)) for b, its in blocks if isinstance(b, RecurrentBlock)]

    def cache_bytes(self, tokens: float, tp: int, kv_dtype: str, *, only_read: bool) -> float:
        """Returns what one rank keeps for a request, or the part of it that one step reads."""
        total = float(sum(state.bytes * layers for state, layers in self.states(tp)))
        for cache, layers in self.caches(tp):
            entries = cache.reach.read(tokens) if only_read else cache.reach.kept(tokens)
            total += layers * entries * cache.values * ELEMENT_BYTES[kv_dtype]
            if cache.indexer:
                total += layers * cache.reach.entries(tokens) * cache.indexer.head_dim
        return total

    def last_layer(self) -> "ModelStructure":
        """Returns one layer of the model's last attention and feed-forward, as a drafter has."""
        latest = sorted(self.blocks, key=lambda block: self.blocks[block][-1], reverse=True)
        attention = [block for block in latest if isinstance(block, CachedBlock)]
        feed_forward = [block for block in latest if isinstance(block, Mlp | Experts)]
        kept: list[Block] = [*attention[:1], *feed_forward[:1]]
        return replace(self, layers=1, blocks={block: self.blocks[block][-1:] for block in kept})


@functools.lru_cache(maxsize=32)
def structure_of(config: ModelConfig) -> ModelStructure:
    """Returns a model's structure, and raises InputError for an unknown kind of model."""
    if config.model_type.removesuffix("_text") not in MODEL_TYPES:
        raise config.error(
            "model_type",
            f"the layers of {config.model_type!r} models are not known (these are: "
            f"{', '.join(sorted(MODEL_TYPES))}); its GEMMs can be tuned from a list of M, N, K",
        )
    reader, found = _Reader(config), defaultdict[Block, list[int]](list)
    for layer in range(reader.layers):
        for block in reader.blocks_of(layer):
            found[block].append(layer)
    if not found:
        raise config.error("model_type", "none of its layers does anything")
    in_order = sorted(found, key=lambda b: (isinstance(b, Experts), isinstance(b, Mlp)))
    return ModelStructure(config, reader.layers, {block: tuple(found[block]) for block in in_order})


class _Reader:
    """A reader works out the blocks of one layer at a time."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._type = config.model_type.removesuffix("_text")
        pattern = config.get("hybrid_override_pattern") or config.get("layers_block_type")
        self._pattern = pattern if isinstance(pattern, str | list) else ""
        self.layers = len(self._pattern) or config.size("num_hidden_layers")
        if self.layers > _MOST_LAYERS:
            raise config.error("num_hidden_layers", f"it has more than {_MOST_LAYERS} layers")

    def blocks_of(self, layer: int) -> Iterator[Block]:
        if self._type == "nemotron_h":
            yield self._only_block(layer)
        elif self._type == "nemotron-nas":
            yield from self._searched_blocks(layer)
        else:
            yield self._token_mixer(layer)
            has_experts = self._has_experts(layer)
            # Gemma runs its experts beside the dense block.
            if not has_experts or self._type == "gemma4":
                yield self._mlp(layer)
            if has_experts:
                yield self._experts()

    def _size(self, *names: str, config: ModelConfig | None = None) -> Size:
        """Returns the first of these sizes that is set. The last name is the usual one."""
        config = config or self._config
        name = next((name for name in names if config.optional(name)), names[-1])
        return Size(config.size(name), name)

    def _listed(self, name: str, layer: int, config: ModelConfig | None = None) -> Any:
        """Returns a layer's entry in a list that has one for each layer, or None if none does."""
        entries = (config or self._config).get(name)
        if not isinstance(entries, list) or not entries:
            return None
        if layer >= len(entries):
            cause = f"{name} lists {len(entries)} layers, and the model has {self.layers}"
            raise self._config.error(name, cause)
        return entries[layer]

    def _token_mixer(self, layer: int) -> Block:
        config, kind = self._config, self._listed("layer_types", layer)
        if self._type in _DEEPSEEK_V4:
            return self._compressed_attention(layer, kind)
        if linear := config.section("linear_attn_config"):
            numbers = linear.get("kda_layers")
            if isinstance(numbers, list) and layer + 1 in numbers:
                return KimiDeltaAttention(
                    heads=self._size("num_heads", config=linear),
                    head_dim=linear.size("head_dim"),
                    has_full_rank_gate=bool(linear.get("use_full_rank_gate")),
                )
        interval = config.optional("full_attention_interval") or 1
        if kind == "linear_attention" or (kind is None and (layer + 1) % interval):
            return GatedDeltaNet(
                key_heads=self._size("linear_num_key_heads"),
                value_heads=self._size("linear_num_value_heads"),
                key_dim=config.size("linear_key_head_dim"),
                value_dim=config.size("linear_value_head_dim"),
                state_bytes=self._state_bytes(),
            )
        if config.get("kv_lora_rank"):
            return self._latent_attention(layer)
        return self._attention(layer, self._window(layer, kind))

    def _state_bytes(self) -> int:
        dtype = self._config.get("mamba_ssm_dtype") or self._config.get("mamba_ssm_cache_dtype")
        return 4 if dtype == "float32" else 2

    def _window(self, layer: int, kind: object) -> int:
        """Returns how many of the latest tokens a layer sees, or 0 if it sees all."""
        config = self._config
        name = "attention_chunk_size" if self._type == "llama4" else "sliding_window"
        if kind not in (None, "full_attention", "sliding_attention", "chunked_attention"):
            raise config.error("layer_types", f"its layers of the type {kind!r:.60} are not known")
        if kind is not None:
            return 0 if kind == "full_attention" else config.size(name)
        for field in ("hybrid_layer_pattern", "no_rope_layers"):
            if (is_local := self._listed(field, layer)) is not None:
                return config.optional(name) if is_local else 0
        period = config.optional("sliding_window_pattern") or _GLOBAL_PERIODS.get(self._type)
        is_global = config.get("use_sliding_window") is False or (
            period and (layer + 1) % period == 0
        )
        return 0 if is_global else config.optional(name)

    def _attention(self, layer: int, window: int = 0, kv_heads: Size | None = None) -> Attention:
        config, kind = self._config, self._type
        heads_names, kv_names, dim_names, value_names = _LOCAL_SIZES if window else _GLOBAL_SIZES
        if not window and not config.get("attention_k_eq_v"):
            kv_names = ()
        other = config.section("attention_other_setting") if window else None
        heads = self._size(*heads_names, "num_attention_heads", config=other)
        head_dim = config.optional(*dim_names, "attention_head_dim") or config.head_dim
        if not head_dim:
            raise config.error("num_attention_heads", "it has more heads than its hidden_size")
        bias = bool(config.get("attention_bias")) or kind == "gpt_oss"
        usual_kv_names = "num_key_value_heads", "num_attention_groups", "num_attention_heads"
        found = Attention(
            heads=heads,
            kv_heads=kv_heads or self._size(*kv_names, *usual_kv_names),
            head_dim=head_dim,
            value_dim=config.optional(*value_names, "v_head_dim") or head_dim,
            reach=Reach(window, 0) if window else Reach(),
            has_output_gate=kind in _QWEN_HYBRIDS and config.get("attn_output_gate") is not False,
            has_head_gate=bool(config.get("use_head_wise_attn_gate")),
            qkv_bias=bias or kind.startswith("qwen2"),
            out_bias=bias and not kind.startswith(("qwen", "mimo", "glm")),
            path="mixer" if kind == "nemotron_h" else "self_attn",
        )
        sparse = config.section("sparse_attention_config")
        if sparse and self._listed("sparse_attention_freq", layer, sparse):
            top_k = sparse.size("sparse_topk_blocks") * sparse.size("sparse_block_size")
            indexer = Indexer(found.kv_heads.value, sparse.size("sparse_index_dim"))
            return replace(found, reach=Reach(top_k=top_k), indexer=indexer)
        return found

    def _indexer(self) -> Indexer:
        return Indexer(self._config.size("index_n_heads"), self._config.size("index_head_dim"))

    def _latent_attention(self, layer: int) -> LatentAttention:
        config = self._config
        has_indexer = (
            config.optional("index_n_heads") and self._listed("indexer_types", layer) != "shared"
        )
        return LatentAttention(
            heads=self._size("num_attention_heads"),
            query_rank=config.optional("q_lora_rank"),
            kv_rank=config.size("kv_lora_rank"),
            rope_dim=config.size("qk_rope_head_dim"),
            nope_dim=config.size("qk_nope_head_dim"),
            value_dim=config.size("v_head_dim"),
            reach=Reach(top_k=config.optional("index_topk")),
            indexer=self._indexer() if has_indexer else None,
            has_output_gate=bool(config.get("mla_use_output_gate")),
        )

    def _compressed_attention(self, layer: int, kind: object) -> CompressedAttention:
        config = self._config
        ratio = self._listed("compress_ratios", layer)
        if ratio is None and (rates := config.section("compress_rates")):
            ratio = rates.optional(str(kind))
        if type(ratio) is not int or ratio < 0:
            raise config.error("compress_ratios", "compress_ratios must list whole numbers")
        is_indexed = ratio == INDEXED_COMPRESSION
        top_k = config.size("index_topk") if is_indexed else 0
        return CompressedAttention(
            heads=self._size("num_attention_heads"),
            head_dim=config.size("head_dim"),
            query_rank=config.size("q_lora_rank"),
            output_groups=self._size("o_groups"),
            output_rank=config.size("o_lora_rank"),
            reach=Reach(config.size("sliding_window"), ratio if ratio > 1 else 0, top_k),
            indexer=self._indexer() if is_indexed else None,
        )

    def _has_experts(self, layer: int) -> bool:
        config = self._config
        if not config.experts or config.get("enable_moe_block") is False:
            return False
        if (kind := self._listed("mlp_layer_types", layer)) is not None:
            return bool(kind != "dense")
        if (is_sparse := self._listed("moe_layer_freq", layer)) is not None:
            return bool(is_sparse)
        if isinstance(numbers := config.get("moe_layers_enum"), str):
            return str(layer) in numbers.replace(",", " ").split()
        step = config.optional("decoder_sparse_step", "interleave_moe_layer_step") or 1
        dense = config.get("mlp_only_layers")
        is_dense = isinstance(dense, list) and layer in dense
        first = config.optional("first_k_dense_replace")
        return layer >= first and (layer + 1) % step == 0 and not is_dense

    def _mlp(self, layer: int) -> Mlp:
        config = self._config
        width = self._size("dense_intermediate_size", "intermediate_size_mlp", "intermediate_size")
        # The small Gemmas widen the layers that borrow an earlier layer's keys and values.
        borrows = layer >= self.layers - config.optional("num_kv_shared_layers")
        if borrows and config.get("use_double_wide_mlp"):
            width = Size(2 * width.value, width.field)
        path = _FEED_FORWARD_PATHS.get(self._type, "mlp")
        return Mlp(width, path, self._type != "nemotron_h", bool(config.get("mlp_bias")))

    def _experts(self) -> Experts:
        config, kind = self._config, self._type
        width = self._size("moe_intermediate_size", "intermediate_size")
        path = _EXPERT_PATHS.get(kind) or _FEED_FORWARD_PATHS.get(kind, "mlp")
        top_k = config.size(
            *("num_experts_per_tok", "experts_per_token", "num_experts_per_token"),
            *("top_k_experts", "moe_top_k"),
        )
        if top_k > config.experts:
            cause = f"a token takes {top_k} experts, and there are {config.experts}"
            raise config.error("num_experts_per_tok", cause)
        return Experts(
            count=config.experts,
            top_k=top_k,
            width=width,
            input_dim=self._size(
                "moe_latent_size", "routed_expert_hidden_size", "hidden_size"
            ).value,
            is_gated=kind != "nemotron_h",
            shared=self._shared_experts(width, path),
            has_shared_gate=config.optional("shared_expert_intermediate_size") > 0,
            router_bias=kind == "gpt_oss",
            routes_in_fp32=kind in (*_MINIMAX, *_STEP, "glm4_moe", "nemotron_h"),
            path=path,
        )

    def _shared_experts(self, routed_width: Size, path: str) -> Mlp | None:
        config = self._config
        if config.optional("share_expert_dim"):
            return Mlp(self._size("share_expert_dim"), "share_expert")
        if config.optional("shared_expert_intermediate_size"):
            return Mlp(self._size("shared_expert_intermediate_size"), f"{path}.shared_expert")
        if self._type == "llama4":
            return Mlp(routed_width, f"{path}.shared_expert")
        if not (count := config.optional("n_shared_experts", "num_shared_experts")):
            return None
        one = self._size("moe_shared_expert_intermediate_size", routed_width.field)
        width = Size(count * one.value, one.field)
        return Mlp(width, f"{path}.shared_experts", self._type != "nemotron_h")

    def _only_block(self, layer: int) -> Block:
        """Returns the one block that a layer of Nemotron-H has."""
        config = self._config
        if not self._pattern:
            raise config.error("hybrid_override_pattern", "hybrid_override_pattern is missing")
        letter = str(self._pattern[layer])
        match _NEMOTRON_LETTERS.get(letter, letter):
            case "attention" | "full_attention":
                return self._attention(layer)
            case "mlp":
                return self._mlp(layer)
            case "moe":
                return self._experts()
            case "mamba" | "linear_attention":
                return Mamba(
                    heads=self._size("mamba_num_heads"),
                    head_dim=config.size("mamba_head_dim"),
                    groups=self._size("n_groups"),
                    state_dim=config.size("ssm_state_size"),
                    state_bytes=self._state_bytes(),
                )
        cause = f"its layers of the type {letter[:60]!r} are not known"
        raise config.error("hybrid_override_pattern", cause)

    def _searched_blocks(self, layer: int) -> Iterator[Block]:
        """Yields the blocks that an architecture search has left in a layer of Nemotron."""
        config = self._config
        own = config.part(self._listed("block_configs", layer))
        attention, mlp = (own and own.section(name) for name in ("attention", "ffn"))
        if not attention or not mlp or any(b.get("replace_with_linear") for b in (attention, mlp)):
            cause = f"block_configs has no attention and ffn that vLLM runs for layer {layer}"
            raise config.error("block_configs", cause)
        if not attention.get("no_op"):
            groups = config.size("num_attention_heads") // attention.size("n_heads_in_group")
            yield self._attention(layer, kv_heads=Size(max(1, groups), "n_heads_in_group"))
        if mlp.get("no_op"):
            return
        if not (width := mlp.optional("intermediate_size")):
            factor = mlp.get("ffn_mult")
            if not isinstance(factor, int | float) or not 0 < factor < _MOST_LAYERS:
                raise config.error("ffn_mult", f"ffn_mult is {factor!r:.40}, which is no factor")
            width = 256 * math.ceil(int(2 * factor * config.size("hidden_size") / 3) / 256)
        yield Mlp(Size(width, "ffn_mult"))
