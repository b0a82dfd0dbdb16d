"""This module defines what an estimate is about: a framework, a layout on the GPUs, and a load."""

from dataclasses import dataclass

from rocmtune.core.errors import InputError


@dataclass(frozen=True)
class Framework:
    """This describes how a framework schedules, with its defaults on a GPU of 160 GiB or more."""

    name: str
    max_seqs: int
    memory_fraction: float
    max_batched_tokens: int = 16384
    mixes_prefill_with_decode: bool = False
    shards_experts_over_replicas: bool = False
    fraction_covers_activations: bool = True
    compiles_the_model: bool = True
    """A compiler fuses away the copies and casts between a block's kernels."""
    divides_limits_among_replicas: bool = False
    """With data-parallel attention, its limits on tokens and sequences are the whole server's."""
    max_seqs_when_drafting: int | None = None
    has_graphs_in_pipelines: bool = True


FRAMEWORKS = {
    framework.name: framework
    for framework in (
        Framework(
            "vllm", 1024, 0.92, mixes_prefill_with_decode=True, shards_experts_over_replicas=True
        ),
        Framework(
            "sglang",
            4096,
            0.85,
            fraction_covers_activations=False,
            compiles_the_model=False,
            divides_limits_among_replicas=True,
            max_seqs_when_drafting=48,
        ),
        Framework("atom", 512, 0.9, has_graphs_in_pipelines=False),
    )
}


def framework_named(name: str) -> Framework:
    if name.lower() not in FRAMEWORKS:
        raise InputError(f"there is no model of {name!r}; there are {', '.join(FRAMEWORKS)}")
    return FRAMEWORKS[name.lower()]


@dataclass(frozen=True)
class Layout:
    """A layout says how a model is spread over GPUs. None leaves a setting to the framework."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: bool = False
    max_batched_tokens: int | None = None
    max_seqs: int | None = None
    memory_fraction: float | None = None
    kv_dtype: str = "bf16"
    prefill: "Layout | None" = None
    """These other GPUs take the prompts, so that the layout's own only decode.

    Each replica is then a server.
    """
    dp_attention: bool = False
    """The `dp` replicas have attention of their own, and divide the experts among them all."""
    servers: int = 1
    """This many copies of the whole stand behind a router."""
    draft_tokens: int = 0
    """Speculative decoding drafts this many tokens for each step to check."""

    @property
    def replicas(self) -> int:
        """Returns the number of replicas that decode."""
        return self.servers * self.dp

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.replicas + (self.prefill.gpus if self.prefill else 0)

    @property
    def name(self) -> str:
        if prefill := self.prefill:
            words = [f"prefill {prefill.dp} x tp={prefill.tp}, decode {self.dp} x tp={self.tp}"]
        else:
            sizes = ("pp", self.pp), ("dp-attention" if self.dp_attention else "dp", self.dp)
            words = [f"{self.servers} x"] if self.servers > 1 else []
            words += [f"tp={self.tp}", *(f"{name}={size}" for name, size in sizes if size > 1)]
        if self.ep:
            words.append("ep")
        if self.max_batched_tokens:
            words.append(f"tokens={self.max_batched_tokens}")
        if self.draft_tokens:
            words.append(f"drafts={self.draft_tokens}")
        return " ".join(words)


@dataclass(frozen=True)
class Demand:
    """A demand describes the requests that a server is given. Its lengths are means."""

    input_tokens: float
    output_tokens: float
    load: float
    """This is the number of streams, or requests a second if `is_rate`."""
    is_rate: bool = False
    length_spread: float = 0.2
    requests_per_stream: float | None = 10
    """All streams open at once, and the mean TTFT includes that. None is the steady state."""
    is_cold: bool = False
    """No request came before these."""
    duration_s: float = 60.0
    """A rate lasts for this long."""
    prefix_hit_rate: float = 0.0
    """A cache that had seen every earlier request could serve this share of the prompts' tokens."""
    longest_request_tokens: int = 0
    """The longest prompt and its reply have this many tokens. It is 0 if that is not known."""
    draft_chance: float | None = None
    """A drafted token has this chance of acceptance if those before it had. None is not known."""

    @property
    def longest_tokens(self) -> float:
        return max(self.longest_request_tokens, self.input_tokens + self.output_tokens)
