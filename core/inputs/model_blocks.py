"""This module defines the blocks that a model's layers are made of, and one rank's share of each.

A layer usually has one block that mixes tokens and one that does not. Projections are fused and
sharded as in vLLM.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rocmtune.core.inputs.model_config import ModelConfig
from rocmtune.core.inputs.quantisation import Module

# The layers of a checkpoint that vLLM runs as one GEMM.
_SHARDS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_wqa_wkv": ("wq_a", "wkv"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_USUAL_EXPERT_PATHS = "mlp", "block_sparse_moe"
# Compressed attention overlaps its groups, and picks among them, at this ratio alone.
INDEXED_COMPRESSION = 4


class Size(NamedTuple):
    """A size that ranks divide keeps the name of its field, for the message if they cannot."""

    value: int
    field: str


class Projection(NamedTuple):
    """This is one rank's share of a linear layer, before its type is known."""

    name: str
    module: Module
    n: int
    k: int
    bias: bool = False
    batch: int = 1


@dataclass(frozen=True)
class Rank:
    """A rank is one of `tp` GPUs that divide each layer of a model."""

    config: ModelConfig
    tp: int

    @property
    def hidden(self) -> int:
        return self.config.size("hidden_size")

    def share(self, size: Size) -> int:
        """Returns this rank's share of a size, and raises InputError if it is not a whole one."""
        if size.value % self.tp:
            cause = f"--tp {self.tp} does not divide {size.field}, which is {size.value}"
            raise self.config.error(size.field, cause)
        return size.value // self.tp

    def share_or_copy(self, heads: Size) -> int:
        """Returns this rank's heads. With fewer heads than ranks, each holds a copy of one."""
        return 1 if self.tp % heads.value == 0 else self.share(heads)


def _linear(parent: str, name: str, n: int, k: int, bias: bool = False) -> Projection:
    shards = tuple(f"{parent}.{shard}" for shard in _SHARDS.get(name, ()))
    return Projection(name, Module((f"{parent}.{name}",), shards), n, k, bias)


def _unquantised(name: str, n: int, k: int, bias: bool = False) -> Projection:
    return Projection(name, Module((name,), kind="unquantised"), n, k, bias)


@dataclass(frozen=True)
class Reach:
    """A reach says which of the earlier tokens a layer's attention keeps, and which it reads."""

    window: int = 0
    """This many of the latest tokens are kept whole, and always read."""
    tokens_per_entry: int = 1
    """The whole sequence is cached too, with one entry for this many tokens. 0 is for none."""
    top_k: int = 0
    """A query reads only this many of those entries. 0 sets no limit."""

    def entries(self, tokens: float) -> float:
        return tokens / self.tokens_per_entry if self.tokens_per_entry else 0

    def kept(self, tokens: float) -> float:
        return min(tokens, self.window) + self.entries(tokens)

    def read(self, tokens: float) -> float:
        entries = self.entries(tokens)
        return min(tokens, self.window) + min(entries, self.top_k or entries)


@dataclass(frozen=True)
class Indexer:
    """An indexer scores every entry, by an 8-bit key of its own, to pick those that are read."""

    heads: int
    head_dim: int


class KvCache(NamedTuple):
    """This describes one layer's attention over its cache, on one rank."""

    heads: int
    kv_heads: int
    head_dim: int
    """This is the mean width of a head's keys and values, as a prompt is attended to."""
    values: int
    """One entry has this many values."""
    reach: Reach
    indexer: Indexer | None = None
    latent_dim: int = 0
    """If all heads share one latent entry, this is the mean width of its key and its value."""


class RecurrentState(NamedTuple):
    """This describes the state that one layer keeps for a request in place of a KV cache."""

    heads: int
    key_dim: int
    value_dim: int
    element_bytes: int

    @property
    def bytes(self) -> int:
        return self.heads * self.key_dim * self.value_dim * self.element_bytes


@dataclass(frozen=True, kw_only=True)
class Attention:
    """This is multi-head or grouped attention, over all tokens, a window or the best blocks."""

    heads: Size
    kv_heads: Size
    head_dim: int
    value_dim: int
    reach: Reach = Reach()
    indexer: Indexer | None = None
    has_output_gate: bool = False
    has_head_gate: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    path: str = "self_attn"

    def projections(self, rank: Rank) -> Iterator[Projection]:
        heads, _, _, values, _, indexer, _ = self.cache(rank)
        n = heads * (1 + self.has_output_gate) * self.head_dim + values
        if indexer:
            n += (indexer.heads + 1) * indexer.head_dim
        yield _linear(self.path, "qkv_proj", n, rank.hidden, self.qkv_bias)
        if self.has_head_gate:
            yield _linear(self.path, "g_proj", heads, rank.hidden)
        yield _linear(self.path, "o_proj", rank.hidden, heads * self.value_dim, self.out_bias)

    def cache(self, rank: Rank) -> KvCache:
        heads, kv_heads = rank.share(self.heads), rank.share_or_copy(self.kv_heads)
        widths = self.head_dim + self.value_dim
        # Its indexer has a head for each KV head.
        indexer = self.indexer and Indexer(kv_heads, self.indexer.head_dim)
        return KvCache(heads, kv_heads, widths // 2, kv_heads * widths, self.reach, indexer)


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """This is multi-head latent attention, whose cache is whole on every rank."""

    heads: Size
    query_rank: int
    kv_rank: int
    rope_dim: int
    nope_dim: int
    value_dim: int
    reach: Reach = Reach()
    indexer: Indexer | None = None
    """A sparse layer without one reads the entries that an earlier layer picked."""
    has_output_gate: bool = False

    def projections(self, rank: Rank) -> Iterator[Projection]:
        heads, hidden, latent = rank.share(self.heads), rank.hidden, self.kv_rank + self.rope_dim
        queries = heads * (self.nope_dim + self.rope_dim)
        if self.query_rank:
            yield _linear("self_attn", "fused_qkv_a_proj", self.query_rank + latent, hidden)
            yield _linear("self_attn", "q_b_proj", queries, self.query_rank)
        else:
            yield Projection("kv_a_proj", Module(("self_attn.kv_a_proj_with_mqa",)), latent, hidden)
            yield _linear("self_attn", "q_proj", queries, hidden)
        expanded = heads * (self.nope_dim + self.value_dim)
        yield _linear("self_attn", "kv_b_proj", expanded, self.kv_rank)
        if self.has_output_gate:
            yield _linear("self_attn", "g_proj", heads * self.value_dim, hidden)
        yield _linear("self_attn", "o_proj", hidden, heads * self.value_dim)
        if indexer := self.indexer:
            queries = indexer.heads * indexer.head_dim
            yield _linear("self_attn", "indexer.wq_b", queries, self.query_rank or hidden)
            yield _unquantised("indexer.wk_weights_proj", indexer.head_dim + indexer.heads, hidden)

    def cache(self, rank: Rank) -> KvCache:
        heads, values = rank.share(self.heads), self.kv_rank + self.rope_dim
        head_dim = (self.nope_dim + self.rope_dim + self.value_dim) // 2
        latent_dim = (values + self.kv_rank) // 2
        return KvCache(heads, heads, head_dim, values, self.reach, self.indexer, latent_dim)


@dataclass(frozen=True, kw_only=True)
class CompressedAttention:
    """This is DeepSeek-V4's attention, over a window and over groups of tokens that it merges."""

    heads: Size
    head_dim: int
    query_rank: int
    output_groups: Size
    output_rank: int
    reach: Reach
    indexer: Indexer | None

    def projections(self, rank: Rank) -> Iterator[Projection]:
        hidden, groups = rank.hidden, rank.share(self.output_groups)
        width = rank.share(self.heads) * self.head_dim
        yield _linear("attn", "fused_wqa_wkv", self.query_rank + self.head_dim, hidden)
        yield _linear("attn", "wq_b", width, self.query_rank)
        yield _linear("attn", "wo_a", self.output_rank, width // groups)._replace(batch=groups)
        yield _linear("attn", "wo_b", hidden, groups * self.output_rank)
        if ratio := self.reach.tokens_per_entry:
            copies = 4 if ratio == INDEXED_COMPRESSION else 2
            yield _unquantised("compressor", copies * self.head_dim, hidden)
        if indexer := self.indexer:
            yield _linear("attn", "indexer.wq_b", indexer.heads * indexer.head_dim, self.query_rank)
            yield _unquantised("indexer.weights_proj", indexer.heads, hidden)
            yield _unquantised("indexer.compressor", 4 * indexer.head_dim, hidden)

    def cache(self, rank: Rank) -> KvCache:
        width = self.head_dim
        return KvCache(rank.share(self.heads), 1, width, width, self.reach, self.indexer, width)


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    """This is the linear attention of Qwen3-Next and Qwen3.5."""

    key_heads: Size
    value_heads: Size
    key_dim: int
    value_dim: int
    state_bytes: int

    def projections(self, rank: Rank) -> Iterator[Projection]:
        heads, hidden = rank.share(self.value_heads), rank.hidden
        keys, values = rank.share(self.key_heads) * self.key_dim, heads * self.value_dim
        yield _linear("linear_attn", "in_proj_qkvz", 2 * (keys + values), hidden)
        yield _linear("linear_attn", "in_proj_ba", 2 * heads, hidden)
        yield _linear("linear_attn", "out_proj", hidden, values)

    def state(self, rank: Rank) -> RecurrentState:
        heads = rank.share(self.value_heads)
        return RecurrentState(heads, self.key_dim, self.value_dim, self.state_bytes)


@dataclass(frozen=True, kw_only=True)
class KimiDeltaAttention:
    """This is the linear attention of Kimi Linear and Kimi K3."""

    heads: Size
    head_dim: int
    has_full_rank_gate: bool

    def projections(self, rank: Rank) -> Iterator[Projection]:
        heads, hidden, dim = rank.share(self.heads), rank.hidden, self.head_dim
        n = (3 + self.has_full_rank_gate) * heads * dim + dim + heads
        padding = -n % 16 if self.has_full_rank_gate else 0
        yield _linear("self_attn", "q_proj", n + padding, hidden)._replace(name="in_proj_qkvgfab")
        yield _linear("self_attn", "f_b_proj", heads * dim, dim)
        if not self.has_full_rank_gate:
            yield _linear("self_attn", "g_a_proj", dim, hidden)
            yield _linear("self_attn", "g_b_proj", heads * dim, dim)
        yield _linear("self_attn", "o_proj", hidden, heads * dim)

    def state(self, rank: Rank) -> RecurrentState:
        return RecurrentState(rank.share(self.heads), self.head_dim, self.head_dim, 4)


@dataclass(frozen=True, kw_only=True)
class Mamba:
    """This is a Mamba-2 state-space layer."""

    heads: Size
    head_dim: int
    groups: Size
    state_dim: int
    state_bytes: int

    def projections(self, rank: Rank) -> Iterator[Projection]:
        heads, groups = rank.share(self.heads), rank.share_or_copy(self.groups)
        n = 2 * (heads * self.head_dim + groups * self.state_dim) + heads
        yield _linear("mixer", "in_proj", n, rank.hidden)
        yield _linear("mixer", "out_proj", rank.hidden, heads * self.head_dim)

    def state(self, rank: Rank) -> RecurrentState:
        heads = rank.share(self.heads)
        return RecurrentState(heads, self.state_dim, self.head_dim, self.state_bytes)


@dataclass(frozen=True)
class Mlp:
    """This is a dense feed-forward block, or the shared experts of a sparse one."""

    width: Size
    path: str = "mlp"
    is_gated: bool = True
    bias: bool = False

    def projections(self, rank: Rank, label: str = "mlp") -> Iterator[Projection]:
        width, up = rank.share(self.width), "gate_up_proj" if self.is_gated else "up_proj"
        sizes = (up, (1 + self.is_gated) * width, rank.hidden), ("down_proj", rank.hidden, width)
        for name, n, k in sizes:
            yield _linear(self.path, name, n, k, self.bias)._replace(name=f"{label}.{name}")


@dataclass(frozen=True, kw_only=True)
class Experts:
    """This is a mixture of experts. The routed ones run in a fused kernel, and not as GEMMs."""

    count: int
    top_k: int
    width: Size
    input_dim: int
    """Where this is not the hidden size, tokens are projected down to it and back."""
    is_gated: bool = True
    shared: Mlp | None = None
    has_shared_gate: bool = False
    router_bias: bool = False
    routes_in_fp32: bool = False
    """No GEMM family runs that type, so such a router is not listed."""
    path: str = "mlp"

    @property
    def parameters(self) -> int:
        """Returns the number of weights in one routed expert."""
        return (2 + self.is_gated) * self.input_dim * self.width.value

    @property
    def module(self) -> Module:
        # Checkpoints name the routed experts as a whole, one by one, or as stacked weights.
        names = "experts", "experts.0.up_proj", "experts.0.w3", "experts.down_proj"
        parents = _USUAL_EXPERT_PATHS if self.path in _USUAL_EXPERT_PATHS else (self.path,)
        return Module(tuple(f"{p}.{name}" for p in parents for name in names), kind="experts")

    def projections(self, rank: Rank) -> Iterator[Projection]:
        hidden = rank.hidden
        if not self.routes_in_fp32:
            yield _unquantised("router", self.count, hidden, self.router_bias)
        if self.input_dim != hidden:
            sizes = ("fc1", self.input_dim, hidden), ("fc2", hidden, self.input_dim)
            for name, n, k in sizes:
                # Kimi keeps these two in 16 bits, whatever its config says.
                own = _linear(self.path, f"{name}_latent_proj", n, k)
                yield _unquantised(own.name, n, k) if self.is_gated else own
        if self.shared:
            yield from self.shared.projections(rank, f"mlp.{self.shared.path.rpartition('.')[2]}")
        if self.has_shared_gate:
            yield _unquantised("shared_expert_gate", 1, hidden)


CachedBlock = Attention | LatentAttention | CompressedAttention
RecurrentBlock = GatedDeltaNet | KimiDeltaAttention | Mamba
Block = CachedBlock | RecurrentBlock | Mlp | Experts
