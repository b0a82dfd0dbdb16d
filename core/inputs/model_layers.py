"""This module lists the linear layers of one tensor-parallel rank, fused and sharded as in vLLM.

Routed experts are listed apart, since they run in a fused MoE kernel and not as GEMMs.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.model_config import ModelConfig
from rocmtune.core.inputs.quantisation import Module, Scheme
from rocmtune.core.session.records import Params

_VOCABULARY_PADDING = 64
_MOST_LAYERS = 1024
_HYBRID_TYPES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
MODEL_TYPES = (
    *("llama", "mistral", "mixtral", "phi3", "granite", "olmo2", "gpt_oss", "minimax_m2"),
    *("gemma", "gemma2", "gemma3_text", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm_moe_dsa"),
    *_HYBRID_TYPES,
)
# The layers of a checkpoint that vLLM runs as one GEMM.
_SHARDS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
# Checkpoints name the routed experts as a whole, one by one, or as stacked weights.
_EXPERTS = Module(
    (
        *("mlp.experts", "mlp.experts.0.up_proj", "mlp.experts.down_proj"),
        *("block_sparse_moe.experts", "block_sparse_moe.experts.0.w3"),
    ),
    kind="experts",
)
_ROUTER = Module(("mlp.gate",), kind="router")
_HEAD = Module(("lm_head",), kind="head")


@dataclass(frozen=True)
class Linear:
    """This is one projection of the model. One that is quantised in several ways is listed for
    each.
    """

    name: str
    n: int
    k: int
    dtype: str
    bias: bool
    count: int = 1
    """This many of the model's layers have it."""
    variant: str = ""
    """This names its scales, as in a GEMM target."""


@dataclass(frozen=True)
class _Projection:
    name: str
    module: Module
    n: int
    k: int
    bias: bool


@dataclass(frozen=True)
class LayerCounts:
    """These are the numbers of a model's layers of each kind."""

    total: int
    with_kv_cache: int
    sliding: int
    with_experts: int

    @classmethod
    def of(cls, config: ModelConfig) -> "LayerCounts":
        total, kinds = len(_all_layers(config)), config.get("layer_types")
        if isinstance(kinds, list):
            sliding = kinds.count("sliding_attention")
        else:
            # Gemma keeps every second or sixth layer global; Mistral keeps none.
            usual_period = 2 if config.model_type == "gemma2" else 0
            period = config.optional("sliding_window_pattern") or usual_period
            slides = config.get("sliding_window") and config.get("use_sliding_window") is not False
            sliding = total - (total // period if period else 0) if slides else 0
        linear = len(_with_linear_attention(config))
        return cls(total, total - linear, sliding, len(_with_experts(config)))


def _all_layers(config: ModelConfig) -> range:
    if (total := config.size("num_hidden_layers")) > _MOST_LAYERS:
        raise config.error("num_hidden_layers", f"it has more than {_MOST_LAYERS} layers")
    return range(total)


def _with_linear_attention(config: ModelConfig) -> list[int]:
    if isinstance(kinds := config.get("layer_types"), list):
        return [i for i in _all_layers(config) if kinds[i : i + 1] == ["linear_attention"]]
    interval = config.optional("full_attention_interval") or 1
    return [i for i in _all_layers(config) if (i + 1) % interval]


def _with_experts(config: ModelConfig) -> list[int]:
    if not config.experts:
        return []
    first, listed = config.optional("first_k_dense_replace"), config.get("mlp_only_layers")
    step = config.optional("decoder_sparse_step") or 1
    dense = listed if isinstance(listed, list) else []
    return [i for i in _all_layers(config)[first:] if (i + 1) % step == 0 and i not in dense]


def linear_layers(config: ModelConfig, tp: int) -> list[Linear]:
    """Returns one rank's linear layers, and raises InputError for an unknown kind of model."""
    if config.model_type not in MODEL_TYPES:
        raise config.error(
            "model_type",
            f"the layers of {config.model_type!r} models are not known (these are: "
            f"{', '.join(sorted(MODEL_TYPES))}); give its shapes as a list of M, N, K",
        )
    return list(_Rank(config, tp).layers())


def expert_layers(config: ModelConfig, tp: int) -> list[Params]:
    """Returns the specs of the `moe` targets, less their tokens, without expert parallelism."""
    if not (layers := _with_experts(config)):
        return []
    sizes: Params = {
        "N": _Rank(config, tp).shard("moe_intermediate_size", "intermediate_size"),
        "K": config.size("hidden_size"),
        "E": config.experts,
        "topk": config.size("num_experts_per_tok", "experts_per_token"),
    }
    return [
        {**sizes, "dtype": scheme.dtype, **({"variant": scheme.variant} if scheme.variant else {})}
        for scheme in config.schemes_of(_EXPERTS, layers)
    ]


def expert_scheme(config: ModelConfig) -> Scheme:
    """Returns the scheme that the routed experts have in most layers."""
    return config.schemes_of(_EXPERTS, _with_experts(config) or [0]).most_common(1)[0][0]


def readable(config: ModelConfig) -> ModelConfig:
    """Returns the config without any unreadable quantisation, for a user who names a type."""
    try:
        linear_layers(config, 1), expert_scheme(config)
    except InputError:
        return config.with_quantisation(None)
    return config


class _Rank:
    """A rank works out its share of each layer."""

    def __init__(self, config: ModelConfig, tp: int) -> None:
        self._config = config
        self._tp = tp
        self._hidden = config.size("hidden_size")

    def layers(self) -> Iterator[Linear]:
        config, every = self._config, _all_layers(self._config)
        linear, sparse = _with_linear_attention(config), _with_experts(config)
        attention = self._latent_attention if config.get("kv_lora_rank") else self._attention
        for layers, block in (
            ([i for i in every if i not in linear], attention),
            (linear, self._linear_attention),
            ([i for i in every if i not in sparse], self._dense_mlp),
            (sparse, self._beside_the_experts),
        ):
            for projection in block() if layers else ():
                yield from self._by_scheme(projection, layers)
        padded = math.ceil(config.size("vocab_size") / _VOCABULARY_PADDING) * _VOCABULARY_PADDING
        head = _Projection("lm_head", _HEAD, math.ceil(padded / self._tp), self._hidden, False)
        yield from self._by_scheme(head, [None])

    def _by_scheme(self, each: _Projection, layers: Sequence[int | None]) -> Iterator[Linear]:
        for scheme, count in self._config.schemes_of(each.module, layers).most_common():
            yield Linear(each.name, each.n, each.k, scheme.dtype, each.bias, count, scheme.variant)

    def _linear(self, name: str, path: str, n: int, k: int, bias: object = False) -> _Projection:
        """Returns a projection. `path` is the module's name within a decoder layer."""
        parent, _, last = path.rpartition(".")
        shards = tuple(f"{parent}.{shard}" for shard in _SHARDS.get(last, ()))
        return _Projection(name, Module((path,), shards), n, k, bool(bias))

    def shard(self, *names: str, times: int = 1) -> int:
        """Returns this rank's share of a size, and raises InputError if it is not a whole one."""
        size = self._config.size(*names) * times
        if size % self._tp:
            raise self._config.error(
                names[0], f"--tp {self._tp} does not divide {names[0]}, which is {size}"
            )
        return size // self._tp

    def _attention(self) -> Iterator[_Projection]:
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
        yield self._linear("qkv_proj", "self_attn.qkv_proj", n, self._hidden, qkv_bias)
        out_bias = bias and not kind.startswith("qwen")
        yield self._linear("o_proj", "self_attn.o_proj", self._hidden, heads * head_dim, out_bias)

    def _latent_attention(self) -> Iterator[_Projection]:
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
            path = "kv_a_proj_with_mqa" if name == "kv_a_proj" else name
            yield self._linear(name, f"self_attn.{path}", n, k)

    def _linear_attention(self) -> Iterator[_Projection]:
        config, hidden = self._config, self._hidden
        value_heads = self.shard("linear_num_value_heads")
        keys = self.shard("linear_num_key_heads") * config.size("linear_key_head_dim")
        values = value_heads * config.size("linear_value_head_dim")
        yield self._linear("in_proj_qkvz", "linear_attn.in_proj_qkvz", 2 * (keys + values), hidden)
        yield self._linear("in_proj_ba", "linear_attn.in_proj_ba", 2 * value_heads, hidden)
        yield self._linear("out_proj", "linear_attn.out_proj", hidden, values)

    def _dense_mlp(self) -> Iterator[_Projection]:
        return self._gated_mlp("mlp", self.shard("intermediate_size"))

    def _beside_the_experts(self) -> Iterator[_Projection]:
        config = self._config
        # MiniMax routes in fp32.
        if config.model_type != "minimax_m2":
            has_bias = config.model_type == "gpt_oss"
            yield _Projection("router", _ROUTER, config.experts, self._hidden, has_bias)
        if shared := config.optional("n_shared_experts"):
            width = self.shard("moe_intermediate_size", times=shared)
            yield from self._gated_mlp("mlp.shared_experts", width)
        elif config.optional("shared_expert_intermediate_size"):
            width = self.shard("shared_expert_intermediate_size")
            yield from self._gated_mlp("mlp.shared_expert", width)
            yield _Projection("shared_expert_gate", _ROUTER, 1, self._hidden, False)

    def _gated_mlp(self, module: str, width: int) -> Iterator[_Projection]:
        bias, hidden = self._config.get("mlp_bias"), self._hidden
        for name, n, k in (("gate_up_proj", 2 * width, hidden), ("down_proj", hidden, width)):
            yield self._linear(f"{module}.{name}", f"{module}.{name}", n, k, bias)
