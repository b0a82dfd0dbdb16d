"""This module lists the linear layers of one tensor-parallel rank, each in its own type.

Routed experts are listed apart, since they run in a fused MoE kernel and not as GEMMs.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.model_blocks import Projection, Rank
from rocmtune.core.inputs.model_config import ModelConfig
from rocmtune.core.inputs.model_structure import ModelStructure, structure_of
from rocmtune.core.inputs.quantisation import Module, Scheme
from rocmtune.core.session.records import Params

_VOCABULARY_PADDING = 64
_HEAD = Module(("lm_head",), kind="head")


@dataclass(frozen=True)
class Linear:
    """This is one projection of the model. One that has several sizes, or is quantised in several
    ways, is listed for each.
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
    batch: int = 1
    """It is this many matrices, each with its own part of the input."""
    is_quantisable: bool = True
    """Checkpoints keep routers, the LM head and the like in 16 bits."""

    @property
    def parameters(self) -> int:
        """Returns the number of its weights, over all the layers that have it."""
        return self.count * self.batch * self.n * self.k


def linear_layers(config: ModelConfig, tp: int) -> list[Linear]:
    """Returns one rank's linear layers, and raises InputError for an unknown kind of model."""
    return linears_of(structure_of(config), tp)


def linears_of(structure: ModelStructure, tp: int) -> list[Linear]:
    """Returns one rank's linear layers in these blocks, and then the LM head."""
    config, rank = structure.config, Rank(structure.config, tp)
    placed: list[tuple[Projection, tuple[int | None, ...]]] = [
        (projection, layers)
        for block, layers in structure.blocks.items()
        for projection in block.projections(rank)
    ]
    padded = math.ceil(config.size("vocab_size") / _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    placed.append((Projection("lm_head", _HEAD, math.ceil(padded / tp), rank.hidden), (None,)))
    counts = Counter[Linear]()
    for (name, module, n, k, bias, batch), layers in placed:
        if n < 1 or k < 1:
            raise InputError(f"{config.label}: its sizes leave {name} empty")
        for scheme, count in config.schemes_of(module, layers).most_common():
            dtype, variant, is_quantisable = scheme.dtype, scheme.variant, module.kind == "linear"
            counts[Linear(name, n, k, dtype, bias, 1, variant, batch, is_quantisable)] += count
    return [replace(linear, count=count) for linear, count in counts.items()]


def expert_layers(config: ModelConfig, tp: int) -> list[Params]:
    """Returns the specs of the `moe` targets, less their tokens, without expert parallelism.

    That family's experts have a gate, so experts without one give no target.
    """
    structure = structure_of(config)
    if not (experts := structure.experts) or not experts.is_gated:
        return []
    sizes: Params = {
        "N": Rank(config, tp).share(experts.width),
        "K": experts.input_dim,
        "E": experts.count,
        "topk": experts.top_k,
    }
    return [
        {**sizes, "dtype": scheme.dtype, **({"variant": scheme.variant} if scheme.variant else {})}
        for scheme in config.schemes_of(experts.module, structure.blocks[experts])
    ]


def expert_scheme(structure: ModelStructure) -> Scheme | None:
    """Returns the scheme that the routed experts have in most layers, if there are any."""
    if not (experts := structure.experts):
        return None
    schemes = structure.config.schemes_of(experts.module, structure.blocks[experts])
    return schemes.most_common(1)[0][0]


def readable(config: ModelConfig) -> ModelConfig:
    """Returns the config without any unreadable quantisation, for a user who names a type."""
    try:
        linear_layers(config, 1), expert_scheme(structure_of(config))
    except InputError:
        return config.with_quantisation(None)
    return config
