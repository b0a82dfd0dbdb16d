"""What the engine asks of the load generator's process. Importing this imports no HTTP client."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from rocmtune.core.serving.load.prompts import TokenScale
from rocmtune.core.session.records import Metrics
from rocmtune.core.session.server_run import ServerRun


@dataclass(frozen=True)
class Endpoint:
    """A server that has given a token."""

    url: str
    model: str
    request: Mapping[str, object] = field(default_factory=dict)
    scale: TokenScale = field(default_factory=TokenScale)
    version: str | None = None
    capacities: Mapping[str, int] = field(default_factory=dict)
    """The limits that it reports, by role."""

    def body(self, prompt: str, output_tokens: int) -> bytes:
        fixed = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": output_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return json.dumps({"ignore_eos": True, **self.request, **fixed}).encode()


@dataclass(frozen=True)
class ReadyJob:
    """Waits for as long as it takes; the engine keeps the deadline."""

    url: str
    run: ServerRun
    silence_s: float
    request: Mapping[str, object] | None = field(default=None, repr=False)
    """The run's own fields of a request with their secrets put back, where it has any."""


@dataclass(frozen=True)
class LoadReport:
    rejection_reason: str | None = None
    metrics: Metrics = field(default_factory=dict)
    requests: dict[str, list[float]] = field(default_factory=dict)
    window: tuple[float, float] = (0.0, 0.0)
    """When the measured requests ran, by the wall clock."""
    warning: str | None = None


@dataclass(frozen=True)
class LoadJob:
    endpoint: Endpoint
    run: ServerRun
    load: float
    gpus: int = 1
    seed: int = 0
    silence_s: float = 600.0
    processes: int | None = None
    is_warm: bool = False
    """Whether a `WarmUpJob` has been run at this load. If not, this job warms up first."""


@dataclass(frozen=True)
class WarmUpJob:
    load: LoadJob


@dataclass(frozen=True)
class ProfileJob:
    load: LoadJob
    request: Mapping[str, object] | None
    least_s: float


@dataclass(frozen=True)
class AnswersJob:
    load: LoadJob


RequestJob = ReadyJob | WarmUpJob | LoadJob | ProfileJob | AnswersJob
