"""The linear layers that one tensor-parallel rank runs, fused and sharded as vLLM does.

Routed experts are apart: they run in a fused MoE kernel, not as GEMMs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rocmtune.core.formats.gemm_shape import BLOCK_SCALES
from rocmtune.core.formats.model_config import ModelConfig
from rocmtune.core.session.records import Params

_VOCABULARY_PADDING = 64
_HYBRID_TYPES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
MODEL_TYPES = (
    *("llama", "mistral", "mixtral", "phi3", "granite", "olmo2", "gpt_oss", "minimax_m2"),
    *("gemma", "gemma2", "gemma3_text", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm_moe_dsa"),
    *_HYBRID_TYPES,
)


@dataclass(frozen=True)
class Linear:
    name: str
    n: int
    k: int
    dtype: str
    bias: bool
    count: int = 1
    """How many of the model's layers have it."""


@dataclass(frozen=True)
class LayerCounts:
    total: int
    with_kv_cache: int
    sliding: int
    with_experts: int

    @classmethod
    def of(cls, config: ModelConfig) -> "LayerCounts":
        total = config.size("num_hidden_layers")
        kinds = config.get("layer_types")
        if isinstance(kinds, list):
            linear, sliding = kinds.count("linear_attention"), kinds.count("sliding_attention")
        else:
            interval = config.optional("full_attention_interval") or 1
            linear = total - total // interval
            # Gemma keeps every second or sixth layer global; Mistral keeps none.
            period = config.optional("sliding_window_pattern") or 2 * (
                config.model_type == "gemma2"
            )
            slides = config.get("sliding_window") and config.get("use_sliding_window") is not False
            sliding = total - (total // period if period else 0) if slides else 0
        with_experts = 0
        if config.experts:
            dense = config.get("mlp_only_layers")
            with_experts = total // (config.optional("decoder_sparse_step") or 1)
            with_experts -= config.optional("first_k_dense_replace")
            with_experts -= len(dense) if isinstance(dense, list) else 0
        return cls(total, total - linear, sliding, with_experts)


def linear_layers(config: ModelConfig, tp: int) -> list[Linear]:
    if config.model_type not in MODEL_TYPES:
        raise config.error(
            "model_type",
            f"the layers of {config.model_type!r} models are not known (these are: "
            f"{', '.join(sorted(MODEL_TYPES))}); give its shapes as a list of M, N, K",
        )
    return list(_Rank(config, tp).layers())


def expert_layer(config: ModelConfig, tp: int) -> Params | None:
    """The spec of a `moe` target, less its tokens, without expert parallelism."""
    if LayerCounts.of(config).with_experts < 1:
        return None
    spec: Params = {
        "N": _Rank(config, tp).shard("moe_intermediate_size", "intermediate_size"),
        "K": config.size("hidden_size"),
        "E": config.experts,
        "topk": config.size("num_experts_per_tok", "experts_per_token"),
        "dtype": config.dtype_of("mlp.experts.0.up_proj"),
    }
    has_blocks = spec["dtype"] == "fp8" and config.has_block_scales
    return spec | {"variant": BLOCK_SCALES} if has_blocks else spec


class _Rank:
    def __init__(self, config: ModelConfig, tp: int) -> None:
        self._config = config
        self._tp = tp
        self._hidden = config.size("hidden_size")

    def layers(self) -> Iterator[Linear]:
        config, counts = self._config, LayerCounts.of(self._config)
        attention = self._latent_attention if config.get("kv_lora_rank") else self._attention
        for count, block in (
            (counts.with_kv_cache, attention),
            (counts.total - counts.with_kv_cache, self._linear_attention),
            (counts.total - counts.with_experts, self._dense_mlp),
            (counts.with_experts, self._beside_the_experts),
        ):
            yield from (replace(layer, count=count) for layer in (block() if count > 0 else ()))
        padded = math.ceil(config.size("vocab_size") / _VOCABULARY_PADDING) * _VOCABULARY_PADDING
        yield self._linear("lm_head", "lm_head", math.ceil(padded / self._tp), self._hidden)

    def _linear(self, name: str, module: str, n: int, k: int, bias: object = False) -> Linear:
        return Linear(name, n, k, self._config.dtype_of(module), bool(bias))

    def shard(self, *names: str, times: int = 1) -> int:
        size = self._config.size(*names) * times
        if size % self._tp:
            raise self._config.error(
                names[0], f"--tp {self._tp} does not divide {names[0]}, which is {size}"
            )
        return size // self._tp

    def _attention(self) -> Iterator[Linear]:
        config, kind = self._config, self._config.model_type
        heads = self.shard("num_attention_heads")
        head_dim = config.head_dim
        kv_names = "num_key_value_heads", "num_attention_heads"
        # With fewer KV heads than ranks, each rank holds a copy of one.
        kv_heads = 1 if self._tp % config.size(*kv_names) == 0 else self.shard(*kv_names)
        has_output_gate = kind in _HYBRID_TYPES and config.get("attn_output_gate") is not False
        bias = config.get("attention_bias") or kind == "gpt_oss"
        n = (heads * (1 + has_output_gate) + 2 * kv_heads) * head_dim
        qkv_bias = bias or kind.startswith("qwen2")
        yield self._linear("qkv_proj", "self_attn.q_proj", n, self._hidden, qkv_bias)
        out_bias = bias and not kind.startswith("qwen")
        yield self._linear("o_proj", "self_attn.o_proj", self._hidden, heads * head_dim, out_bias)

    def _latent_attention(self) -> Iterator[Linear]:
        config, hidden = self._config, self._hidden
        heads = self.shard("num_attention_heads")
        kv_rank, q_rank = config.size("kv_lora_rank"), config.optional("q_lora_rank")
        rope, nope = config.size("qk_rope_head_dim"), config.size("qk_nope_head_dim")
        value = config.size("v_head_dim")
        sizes = {
            "fused_qkv_a_proj" if q_rank else "kv_a_proj": (q_rank + kv_rank + rope, hidden),
            "q_b_proj" if q_rank else "q_proj": (heads * (nope + rope), q_rank or hidden),
            "kv_b_proj": (heads * (nope + value), kv_rank),
            "o_proj": (hidden, heads * value),
        }
        if index_heads := config.optional("index_n_heads"):
            index_dim = config.size("index_head_dim")
            sizes["indexer.wq_b"] = index_heads * index_dim, config.size("q_lora_rank")
        for name, (n, k) in sizes.items():
            yield self._linear(name, f"self_attn.{name}", n, k)

    def _linear_attention(self) -> Iterator[Linear]:
        config, hidden = self._config, self._hidden
        value_heads = self.shard("linear_num_value_heads")
        keys = self.shard("linear_num_key_heads") * config.size("linear_key_head_dim")
        values = value_heads * config.size("linear_value_head_dim")
        yield self._linear("in_proj_qkvz", "linear_attn.in_proj_qkv", 2 * (keys + values), hidden)
        yield self._linear("in_proj_ba", "linear_attn.in_proj_a", 2 * value_heads, hidden)
        yield self._linear("out_proj", "linear_attn.out_proj", hidden, values)

    def _dense_mlp(self) -> Iterator[Linear]:
        return self._gated_mlp("mlp", self.shard("intermediate_size"))

    def _beside_the_experts(self) -> Iterator[Linear]:
        config = self._config
        # MiniMax routes in fp32.
        if config.model_type != "minimax_m2":
            has_bias = config.model_type == "gpt_oss"
            yield self._linear("router", "mlp.gate", config.experts, self._hidden, has_bias)
        if shared := config.optional("n_shared_experts"):
            width = self.shard("moe_intermediate_size", times=shared)
            yield from self._gated_mlp("mlp.shared_experts", width)
        elif config.optional("shared_expert_intermediate_size"):
            width = self.shard("shared_expert_intermediate_size")
            yield from self._gated_mlp("mlp.shared_expert", width)
            yield self._linear("shared_expert_gate", "mlp.shared_expert_gate", 1, self._hidden)

    def _gated_mlp(self, module: str, width: int) -> Iterator[Linear]:
        bias, hidden = self._config.get("mlp_bias"), self._hidden
        yield self._linear(f"{module}.gate_up_proj", f"{module}.up_proj", 2 * width, hidden, bias)
        yield self._linear(f"{module}.down_proj", f"{module}.down_proj", hidden, width, bias)
