"""Defines the jobs that the engine sends to the load generator's process, and their results.

They are plain data, so importing them imports no HTTP client. `client_process` runs them.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from rocmtune.core.serving.traffic.words import TokenScale
from rocmtune.core.session.records import Metrics
from rocmtune.core.session.server_run import ServerRun


@dataclass(frozen=True)
class Endpoint:
    """An endpoint is a server that has given a token, with what was learnt about it then."""

    url: str
    model: str
    request: Mapping[str, object] = field(default_factory=dict)
    scale: TokenScale = field(default_factory=TokenScale)
    version: str | None = None
    capacities: Mapping[str, int] = field(default_factory=dict)
    """These are the limits that the server reports, by role."""
    graph_tokens: int | None = None
    """A step of more tokens than this runs without a graph."""
    api_key: str | None = field(default=None, repr=False)
    takes_a_cache_salt: bool = False
    """If true, real text is sent word for word, and a `cache_salt` keeps the cache cold."""

    def body(self, prompt: str, output_tokens: int) -> bytes:
        """Returns the body of a request for a streamed completion of that many tokens."""
        return self.body_with({"prompt": prompt}, output_tokens)

    def body_with(self, fields: Mapping[str, object], output_tokens: int) -> bytes:
        """Returns the body of a streamed request. The run's own fields replace recorded ones."""
        asked = {name: fields[name] for name in ("prompt", "messages") if name in fields}
        fixed = {
            "model": self.model,
            **asked,
            "max_tokens": output_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return json.dumps({"ignore_eos": True, **fields, **self.request, **fixed}).encode()


@dataclass(frozen=True)
class ReadyJob:
    """This job waits for a server's first token for as long as it takes. The engine times it."""

    url: str
    run: ServerRun
    silence_s: float
    request: Mapping[str, object] | None = field(default=None, repr=False)
    """These are the run's own fields of a request, with their secrets put back."""


@dataclass(frozen=True)
class LoadReport:
    """A load's report holds its figures, or else the reason why its replies must not rank."""

    rejection_reason: str | None = None
    metrics: Metrics = field(default_factory=dict)
    requests: dict[str, list[float]] = field(default_factory=dict)
    window: tuple[float, float] = (0.0, 0.0)
    """The measured requests ran between these two times, by the wall clock."""
    warning: str | None = None
    better_scale: TokenScale | None = None
    """The load was given up, because its prompts had the wrong lengths without this scale."""


@dataclass(frozen=True)
class LoadJob:
    """This job puts one load on a server, and gives a `LoadReport`."""

    endpoint: Endpoint
    run: ServerRun
    load: float
    gpus: int = 1
    seed: int = 0
    silence_s: float = 600.0
    processes: int | None = None
    is_warm: bool = False
    """This says that a `WarmUpJob` has run at this load. Otherwise this job warms up first."""
    is_from_the_start: bool = False
    """If true, the traffic is sent from its start, in place of a primed sample of it."""
    first: int | None = None
    """From the start, only this many conversations are sent."""
    most_requests: int | None = None
    """The load ends after this many of its usual requests, each of which is a conversation."""
    checks_the_scale: bool = False
    """If true, the endpoint's scale is a guess, which the first reply may prove wrong."""


@dataclass(frozen=True)
class WarmUpJob:
    """This job sends a wave of a load's requests, and more for `settling_s`. None is measured."""

    load: LoadJob
    settling_s: float = 0.0


@dataclass(frozen=True)
class ProfileJob:
    """This job has the server's profiler record at least `least_s` seconds under a load."""

    load: LoadJob
    request: Mapping[str, object] | None
    least_s: float
    admin_key: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class AnswersJob:
    """This job asks the fixed prompts, with as many streams as the load has."""

    load: LoadJob


RequestJob = ReadyJob | WarmUpJob | LoadJob | ProfileJob | AnswersJob
