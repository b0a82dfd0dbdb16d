"""This module bounds decoding's speed, given that each step reads its weights and KV cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.model_config import ModelConfig
from rocmtune.core.inputs.model_layers import expert_scheme, linears_of, readable
from rocmtune.core.inputs.model_structure import structure_of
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
    cache_bytes_read: Callable[[float, str], float]
    """Given a request's length and the KV cache's type, this returns what a step reads for it."""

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
    structure = structure_of(config)
    dense_bytes, active = 0.0, dict[str, float]()
    for layer in linears_of(structure, tp=1):
        dtype = weight_dtype if weight_dtype and layer.is_quantisable else layer.dtype
        dense_bytes += layer.parameters * ELEMENT_BYTES[dtype]
        active[dtype] = active.get(dtype, 0) + layer.parameters

    def cache_bytes_read(tokens: float, kv_dtype: str) -> float:
        return structure.cache_bytes(tokens, 1, kv_dtype, only_read=True)

    experts, scheme = structure.experts, expert_scheme(structure)
    if not experts or not scheme:
        return ModelSize(dense_bytes, 0, 0, 0, active, cache_bytes_read)
    per_expert = len(structure.blocks[experts]) * experts.parameters
    dtype = weight_dtype or scheme.dtype
    active[dtype] = active.get(dtype, 0) + experts.top_k * per_expert
    expert_bytes = experts.count * per_expert * ELEMENT_BYTES[dtype]
    return ModelSize(
        dense_bytes, expert_bytes, experts.count, experts.top_k, active, cache_bytes_read
    )


def decode_ceiling(size: ModelSize, load: DecodeLoad, roof: Roof) -> Ceiling:
    """Returns the ceiling under a roof. Raises `InputError` if that has no bandwidth."""
    if roof.bandwidth is None:
        raise InputError(f"no roof is known for {roof.part}; run `rocmtune probe`, or name a --gpu")
    weight_bytes = size.dense_bytes
    if size.experts:
        touched = experts_touched(size.experts, size.top_k, load.concurrency)
        weight_bytes += size.expert_bytes * touched / size.experts
    kv_bytes = size.cache_bytes_read(load.input_tokens + load.output_tokens / 2, load.kv_dtype)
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
