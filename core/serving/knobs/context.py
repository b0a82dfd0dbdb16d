"""Gives the facts that a knob's conditions can ask for, of the machine, the model and the load."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from rocmtune.core.errors import InputError
from rocmtune.core.estimate.architecture import Architecture
from rocmtune.core.inputs.model_config import ModelConfig
from rocmtune.core.serving.knobs.bottlenecks import Bottlenecks
from rocmtune.core.session.records import Metrics
from rocmtune.core.session.server_run import ModelTraits
from rocmtune.core.session.settings import Value
from rocmtune.core.session.traffic import Traffic

_GIB = 1 << 30
_ASSUMED_PROMPT_TOKENS = 1024
_ASSUMED_LAYER_MS = 1.0
# Any recent data-centre GPU sustains these within a factor of two, which is enough for a prior.
_FLOPS, _BYTES_PER_S = 500e12, 3e12
_SHARE_OF_MEMORY_FOR_ACTIVATIONS = 0.1


@dataclass(frozen=True, kw_only=True)
class SpaceContext:
    """A space's context holds the machine, load and model that a default space is fitted to."""

    gpu: str
    """This is `amd`, `nvidia` or `none`."""
    arch: str
    gpus: int
    memory_gib: float
    cores: int
    release: str | None
    """This is the framework's release, if it is installed beside rocmtune."""
    tp: int
    """The operator's own command divides each layer among this many GPUs."""
    traffic: Traffic
    traits: ModelTraits
    bottlenecks: Bottlenecks = field(default_factory=Bottlenecks)
    """These are the baseline's, once it has been measured."""
    measured: Metrics = field(default_factory=dict)
    """These are the figures of the baseline's first launch, which values are derived from."""

    @cached_property
    def facts(self) -> dict[str, Value | None]:
        """Returns each fact by its name in a condition. An unknown one is None."""
        return {name: fact(self) for name, fact in FACTS.items()}

    @property
    def streams(self) -> int:
        return self.traffic.most_streams

    @property
    def input_tokens(self) -> int:
        return round(self.traffic.shape.input_tokens or _ASSUMED_PROMPT_TOKENS)

    @property
    def new_tokens(self) -> int:
        """Returns how many tokens of a mean prompt are not in the prefix cache."""
        return max(1, round(self.input_tokens * (1 - self.traffic.shape.prefix_hit_rate)))

    @property
    def prompt_step_tokens(self) -> float:
        """Returns the usual size of a step that reads a prompt, as seen or else as expected."""
        return self.measured.get("outside_step_p50_tokens", self.new_tokens + self.streams)

    @property
    def output_tokens(self) -> int:
        return max(1, round(self.traffic.shape.output_tokens))

    @cached_property
    def config(self) -> ModelConfig | None:
        return ModelConfig("config.json", self.traits.config) if self.traits.config else None

    @cached_property
    def model(self) -> Architecture | None:
        """Returns the model's layers and weights, unless the estimator does not know its kind."""
        try:
            return Architecture(self.config) if self.config else None
        except InputError:
            return None

    def model_has(self, *fields: str) -> bool:
        return self.config is not None and any(map(self.config.get, fields))


def _weights(context: SpaceContext) -> str:
    """Returns the type of most of the model's weights."""
    if context.model:
        return context.model.dtype.replace("fp16", "bf16")
    return "bf16" if context.config and not context.model_has("quantization_config") else "unknown"


def _layer_ms(context: SpaceContext) -> float:
    """Returns about how long a GPU takes over one layer of a step that reads a usual prompt.

    Outside a graph, the host needs a few tenths of a millisecond to launch a layer's kernels. So
    graphs of such steps gain much where this is shorter, and nothing where it is far longer.
    """
    if not (model := context.model) or not (config := context.config):
        return _ASSUMED_LAYER_MS
    try:
        stored = model.weight_bytes(context.tp, context.tp) / model.layers
        used = config.optional("num_experts_per_tok", "experts_per_token") / (config.experts or 1)
    except InputError:
        return _ASSUMED_LAYER_MS
    # A weight takes two operations for each token. In bf16 it has two bytes, and in a type of half
    # that size the GPU computes twice as fast.
    operations = stored * (used or 1) * context.prompt_step_tokens
    return 1000 * max(operations / _FLOPS, stored / _BYTES_PER_S)


def _memory_needed(context: SpaceContext) -> float:
    """Returns the share of a GPU's memory that holds the model and the load, or 1 if not known."""
    if not (model := context.model) or not context.memory_gib:
        return 1.0
    tokens = context.input_tokens + context.output_tokens
    try:
        cache = context.streams * model.kv_bytes(tokens, context.tp, "bf16")
        held = model.weight_bytes(context.tp, context.tp) + cache
    except InputError:
        return 1.0
    return held / (context.memory_gib * _GIB) + _SHARE_OF_MEMORY_FOR_ACTIVATIONS


FACTS: dict[str, Callable[[SpaceContext], Value | None]] = {
    "gpu": lambda context: context.gpu,
    "arch": lambda context: context.arch,
    "gpus": lambda context: context.gpus,
    "memory_gib": lambda context: context.memory_gib,
    "model_type": lambda context: context.config.model_type if context.config else "unknown",
    "weights": _weights,
    "experts": lambda context: context.traits.has_experts,
    "shared_experts": lambda context: context.model_has(
        "n_shared_experts", "num_shared_experts", "shared_expert_intermediate_size"
    ),
    "latent_attention": lambda context: context.traits.has_latent_attention,
    "sparse_attention": lambda context: context.traits.has_sparse_attention,
    "linear_attention": lambda context: context.model_has(
        "linear_num_value_heads", "linear_attn_config", "mamba_d_state", "ssm_state_size"
    ),
    "draft_layers": lambda context: context.traits.has_draft_layers,
    "streams": lambda context: context.streams,
    "input_tokens": lambda context: context.input_tokens,
    "new_tokens": lambda context: context.new_tokens,
    "output_tokens": lambda context: context.output_tokens,
    "real_text": lambda context: context.traffic.is_real_text,
    "reuses_prefixes": lambda context: context.traffic.reuses_prefixes,
    "layer_ms": _layer_ms,
    "gpu_busy_share": lambda context: context.measured.get("gpu_busy_share"),
    "memory_needed": _memory_needed,
}
