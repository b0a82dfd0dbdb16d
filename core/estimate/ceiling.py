"""This module bounds decoding's speed, given that each step reads its weights and KV cache."""

from dataclasses import dataclass
from typing import Literal

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.model_config import ModelConfig
from rocmtune.core.inputs.model_layers import LayerCounts, expert_scheme, linear_layers, readable
from rocmtune.core.kernels.gemm.shape import ELEMENT_BYTES, experts_touched
from rocmtune.core.session.records import Roof, RoofLimit


@dataclass(frozen=True)
class ModelSize:
    """This holds what a decode step reads and computes, for the whole model."""

    dense_bytes: float
    """Every step reads these weights. The embedding table is only looked up, so it is left out."""
    expert_bytes: float
    experts: int
    top_k: int
    active_parameters: dict[str, float]
    """A token uses this many parameters of each precision."""
    kv_values_per_token: float
    """One layer caches this many values for a token."""
    attention_windows: list[int | None]
    """Each layer with a KV cache reads at most this many tokens. None sets no limit."""

    @property
    def weight_bytes(self) -> float:
        return self.dense_bytes + self.expert_bytes

    @property
    def dtype(self) -> str:
        """Returns the type of most of the active parameters."""
        return max(self.active_parameters, key=lambda dtype: self.active_parameters[dtype])


@dataclass(frozen=True)
class DecodeLoad:
    """This describes the GPUs and the requests that a ceiling is worked out for."""

    gpus: int
    concurrency: int
    input_tokens: int
    output_tokens: int
    kv_dtype: str = "bf16"


@dataclass(frozen=True)
class Ceiling:
    """A ceiling holds the highest rates of output that bandwidth and compute each allow."""

    memory_tok_s: float
    compute_tok_s: float | None
    weight_bytes_per_step: float
    kv_bytes_per_request: float
    bandwidth: RoofLimit

    @property
    def tok_s(self) -> float:
        return min(self.memory_tok_s, self.compute_tok_s or self.memory_tok_s)

    @property
    def bound(self) -> Literal["bandwidth", "compute"]:
        return "bandwidth" if self.tok_s == self.memory_tok_s else "compute"


def model_size(config: ModelConfig, weight_dtype: str | None = None) -> ModelSize:
    """Returns a model's size. `weight_dtype` replaces the type that its config gives."""
    config = readable(config) if weight_dtype else config
    counts = LayerCounts.of(config)
    dense_bytes, active = 0.0, dict[str, float]()
    for layer in linear_layers(config, tp=1):
        dtype = layer.dtype if layer.name == "lm_head" else weight_dtype or layer.dtype
        parameters = layer.count * layer.n * layer.k
        dense_bytes += parameters * ELEMENT_BYTES[dtype]
        active[dtype] = active.get(dtype, 0) + parameters

    experts, top_k, expert_bytes = config.experts, 0, 0.0
    if experts:
        top_k = config.size("num_experts_per_tok", "experts_per_token")
        width = config.size("moe_intermediate_size", "intermediate_size")
        per_expert = counts.with_experts * 3 * config.size("hidden_size") * width
        dtype = weight_dtype or expert_scheme(config).dtype
        expert_bytes = experts * per_expert * ELEMENT_BYTES[dtype]
        active[dtype] = active.get(dtype, 0) + top_k * per_expert

    if rank := config.optional("kv_lora_rank"):
        kv_values = rank + config.size("qk_rope_head_dim")
    else:
        kv_values = 2 * config.size("num_key_value_heads", "num_attention_heads") * config.head_dim
    # Sparse attention reads only the tokens that its indexer picks.
    windows: list[int | None] = [config.optional("index_topk") or None] * counts.with_kv_cache
    windows[: counts.sliding] = [config.optional("sliding_window") or None] * counts.sliding
    return ModelSize(dense_bytes, expert_bytes, experts, top_k, active, kv_values, windows)


def decode_ceiling(size: ModelSize, load: DecodeLoad, roof: Roof) -> Ceiling:
    """Returns the ceiling under a roof. Raises `InputError` if that has no bandwidth."""
    if roof.bandwidth is None:
        raise InputError(f"no roof is known for {roof.part}; run `rocmtune probe`, or name a --gpu")
    weight_bytes = size.dense_bytes
    if size.experts:
        touched = experts_touched(size.experts, size.top_k, load.concurrency)
        weight_bytes += size.expert_bytes * touched / size.experts
    context = load.input_tokens + load.output_tokens / 2
    tokens_read = sum(min(context, window or context) for window in size.attention_windows)
    kv_bytes = tokens_read * size.kv_values_per_token * ELEMENT_BYTES[load.kv_dtype]
    memory_tok_s = load.gpus * roof.bandwidth.value / (weight_bytes / load.concurrency + kv_bytes)

    compute_tok_s = None
    if "bf16" in roof.flops:
        # Weights of a type that the GPU has no instruction for are widened as they are used.
        seconds_per_token = sum(
            2 * parameters / roof.flops.get(precision, roof.flops["bf16"]).value
            for precision, parameters in size.active_parameters.items()
        )
        compute_tok_s = load.gpus / seconds_per_token
    return Ceiling(memory_tok_s, compute_tok_s, weight_bytes, kv_bytes, roof.bandwidth)
