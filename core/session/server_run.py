"""A server, its load, its limits and its space, as a session stores them."""

import re
from typing import Any

from pydantic import BaseModel, ConfigDict

from rocmtune.core.session.settings import Value

UNSET = "default"
"""The value of a setting that the command leaves to the server."""

OBJECTIVES = {
    "tok_s_per_gpu": "tok/s/GPU",
    "tok_s_per_user": "tok/s/user",
    "output_tok_s": "output tok/s",
    "total_tok_s_per_gpu": "total tok/s/GPU",
    "goodput_req_s": "goodput req/s",
    "tokens_per_joule": "tok/J",
}
LATENCY = re.compile(r"(ttft|tpot|itl|e2e)_(mean|p\d\d?(?:\.\d+)?)_ms")


def metric_label(metric: str) -> str:
    if match := LATENCY.fullmatch(metric):
        return f"{match[1].upper()} {match[2]} ms"
    return OBJECTIVES.get(metric, metric)


def text_of_load(load: float, *, is_rate: bool) -> str:
    return f"{load:g} req/s" if is_rate else f"{load:g} stream{'s' * (load != 1)}"


def text_of_limits(limits_ms: dict[str, float]) -> str:
    return ", ".join(
        f"{metric_label(metric).removesuffix(' ms')} <= {limit_ms:g} ms"
        for metric, limit_ms in limits_ms.items()
    )


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Traffic(_Frozen):
    input_tokens: int | None = None
    """None with a prompt file."""
    output_tokens: int
    length_spread: float = 0.0
    prompts: str | None = None
    prompts_digest: str | None = None
    is_open_loop: bool = False
    loads: tuple[float, ...]
    """Ascending: concurrent streams, or in an open loop requests per second."""
    requests_per_stream: int = 5
    duration_s: float = 60.0
    request: dict[str, Any] = {}

    def load_text(self, load: float) -> str:
        return text_of_load(load, is_rate=self.is_open_loop)

    @property
    def lengths_text(self) -> str:
        return f"{self.input_tokens or 'file'}/{self.output_tokens}"

    @property
    def text(self) -> str:
        return f"{self.lengths_text} tokens at {', '.join(map(self.load_text, self.loads))}"


class ModelTraits(_Frozen):
    """What a default space needs to know of the model."""

    attention_heads: int | None = None
    has_experts: bool = False
    has_latent_attention: bool = False
    has_sparse_attention: bool = False
    has_draft_layers: bool = False
    context_tokens: int | None = None
    """The longest sequence that its config allows, where that is plain."""
    config: str | None = None
    """The text of its config.json, for the estimator."""


class ServerRun(_Frozen):
    framework: str
    model: str
    command: tuple[str, ...]
    """The operator's own, which is the baseline. A secret's value is replaced by a variable."""
    config_flags: tuple[str, ...] = ()
    """What the command's `--config` file holds, as flags."""
    env: dict[str, str] = {}
    unset_env: tuple[str, ...] = ()
    """Variables that the command's own lines unset."""
    inherited_env: dict[str, str] = {}
    """What the operator's shell had set that the server reads."""
    inherited_masks: dict[str, str] = {}
    """The variables with which that shell hid some of the node's GPUs."""
    secret_env: tuple[str, ...] = ()
    """Variables of the server that hold a secret, so that their values are not stored."""
    folder: str = "/"
    traffic: Traffic
    limits_ms: dict[str, float] = {}
    objective: str = "tok_s_per_gpu"
    traits: ModelTraits = ModelTraits()

    space: dict[str, tuple[Value, ...]] = {}
    """The operator's, by flag, variable or placeholder."""
    default_space: bool = True
    allow_lossy: bool = False
    check_flags: bool = True

    searched: dict[str, tuple[Value, ...]] | None = None
    """The space in use, once the hardware and the server's help are known."""
    negatable: tuple[str, ...] = ()
    """Flags that the server's help lists with a `--no-` twin."""
    listed_flags: tuple[str, ...] = ()
    """All flags that the server's help lists; empty until it is read."""
    capacities: dict[str, int] = {}
    """What the running baseline said that it can hold, by role: `context` and `max_seqs`."""

    def identity(self) -> dict[str, object]:
        """Results taken under different values of these cannot be compared."""
        return {
            "command": self.command + self.config_flags,
            # A template's first values are its baseline.
            "baseline": sorted((n, v[0]) for n, v in self.space.items() if n.startswith("{")),
            "env": sorted(self.env.items()),
            "limits": sorted(self.limits_ms.items()),
            "objective": self.objective,
            **self.traffic.model_dump(exclude={"prompts"}),
        }

    @property
    def limits_text(self) -> str:
        return text_of_limits(self.limits_ms)
