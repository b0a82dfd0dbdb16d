"""Describes a server, its load, its limits and its search space, as a session stores them."""

import re
from typing import Any

from pydantic import BaseModel, ConfigDict

from rocmtune.core.session.accuracy import Gate
from rocmtune.core.session.origin import Origin
from rocmtune.core.session.settings import Value
from rocmtune.core.session.traffic import Traffic

UNSET = "default"
"""A setting has this value when the command leaves it to the server."""

OBJECTIVES = {
    "tok_s_per_gpu": "tok/s/GPU",
    "tok_s_per_user": "tok/s/user",
    "output_tok_s": "output tok/s",
    "total_tok_s_per_gpu": "total tok/s/GPU",
    "goodput_req_s": "goodput req/s",
    "tokens_per_joule": "tok/J",
}
_RATES = {"prefix_hit_rate": "prefix cache hit rate", "draft_acceptance_rate": "drafts accepted"}
LATENCY = re.compile(r"(ttft|tpot|itl|e2e)_(mean|p\d\d?(?:\.\d+)?)_ms")


def metric_label(metric: str) -> str:
    if match := LATENCY.fullmatch(metric):
        return f"{match[1].upper()} {match[2]} ms"
    return (OBJECTIVES | _RATES).get(metric, metric)


def text_of_limits(limits_ms: dict[str, float]) -> str:
    return ", ".join(
        f"{metric_label(metric).removesuffix(' ms')} <= {limit_ms:g} ms"
        for metric, limit_ms in limits_ms.items()
    )


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class ModelTraits(_Frozen):
    """The properties of a model on which the default search space depends."""

    attention_heads: int | None = None
    has_experts: bool = False
    has_latent_attention: bool = False
    has_sparse_attention: bool = False
    has_draft_layers: bool = False
    context_tokens: int | None = None
    """This is the longest sequence that the model's config allows, where it says so plainly."""
    config: str | None = None
    """Holds the text of the model's config.json, for the estimator."""


class ServerRun(_Frozen):
    """Everything that is needed to launch a server and to search its settings, except secrets."""

    framework: str
    model: str
    command: tuple[str, ...]
    """The operator's own command is the baseline. A variable stands for each secret in it."""
    config_flags: tuple[str, ...] = ()
    """Holds the content of the command's `--config` file, as flags."""
    env: dict[str, str] = {}
    unset_env: tuple[str, ...] = ()
    """Lists the variables that the command's own lines unset."""
    inherited_env: dict[str, str] = {}
    """Holds those variables of the operator's shell that the server reads."""
    inherited_masks: dict[str, str] = {}
    """Holds the variables with which that shell hid some of the node's GPUs."""
    secret_env: tuple[str, ...] = ()
    """Lists the server's variables that hold a secret. Their values are not stored."""
    folder: str = "/"
    origin: Origin | None = None
    """Says where the command is written in the script or manifest that it was imported from."""
    traffic: Traffic
    limits_ms: dict[str, float] = {}
    objective: str = "tok_s_per_gpu"
    traits: ModelTraits = ModelTraits()

    space: dict[str, tuple[Value, ...]] = {}
    """Holds the values that the operator asked to try, by flag, variable or placeholder."""
    default_space: bool = True
    knobs: tuple[dict[str, Any], ...] = ()
    """Holds the entries that the operator has added to the framework's catalogue."""
    knobs_file: str | None = None
    allow_lossy: bool = False
    """This is also true with an accuracy gate."""
    accuracy: Gate | None = None
    check_flags: bool = True

    searched: dict[str, tuple[Value, ...]] | None = None
    """Holds the space in use, once the hardware and the server's help are known."""
    gpu_memory_gib: float = 0
    """Each GPU that the space was settled for has this much memory. It is 0 without GPUs."""
    negatable: tuple[str, ...] = ()
    """Lists the flags for which the server's help has a `--no-` twin."""
    listed_flags: tuple[str, ...] = ()
    """Lists all flags in the server's help. It is empty until the help has been read."""
    capacities: dict[str, int] = {}
    """Holds the limits that the running baseline reported, by role: `context` and `max_seqs`."""

    def identity(self) -> dict[str, object]:
        """Returns the values that must be equal for two results to be comparable."""
        return {
            "command": self.command + self.config_flags,
            # A template's first values are its baseline.
            "baseline": sorted((n, v[0]) for n, v in self.space.items() if n.startswith("{")),
            "env": sorted(self.env.items()),
            "limits": sorted(self.limits_ms.items()),
            "objective": self.objective,
            **self.traffic.identity(),
        }

    def differences_from(self, other: "ServerRun") -> list[str]:
        """Returns the names of what keeps the two runs' results from being compared."""
        ours, theirs = self.identity(), other.identity()
        differing = (name for name in ours | theirs if ours.get(name) != theirs.get(name))
        return [name.removesuffix("_digest") for name in differing]

    @property
    def limits_text(self) -> str:
        return text_of_limits(self.limits_ms)
