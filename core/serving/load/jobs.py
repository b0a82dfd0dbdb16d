"""What the engine asks of the load generator's process. Importing this imports no HTTP client."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from rocmtune.core.serving.load.prompts import TokenScale
from rocmtune.core.session.records import Answer, Metrics
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.workers.jobs import Heartbeat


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

    def __call__(self) -> Endpoint | str:
        from rocmtune.core.serving.load import readiness

        return readiness.wait_for_a_token(self)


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

    def __call__(self) -> LoadReport:
        from rocmtune.core.serving.load import load_generator

        return load_generator.measure(self)


@dataclass(frozen=True)
class WarmUpJob:
    load: LoadJob

    def __call__(self) -> str | None:
        from rocmtune.core.serving.load import load_generator

        return load_generator.warm_up(self.load)


@dataclass(frozen=True)
class ProfileJob:
    load: LoadJob
    request: Mapping[str, object] | None
    least_s: float

    def __call__(self) -> str | None:
        from rocmtune.core.serving.load import profile_window

        return profile_window.record(self)


@dataclass(frozen=True)
class AnswersJob:
    load: LoadJob

    def __call__(self) -> list[Answer] | str:
        from rocmtune.core.serving.load import answers

        return answers.ask(self.load)


@dataclass(frozen=True)
class ClientJob:
    work: Callable[[], object]

    def run(self, heartbeat: Heartbeat) -> object:
        return self.work()
