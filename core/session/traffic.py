"""Describes the requests that a server is measured with, as a session stores them."""

import math
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel, ConfigDict

from rocmtune.core.io.display import percent_text

_STREAMS_PER_REQUEST_RATE = 16
_STREAMS_ASSUMED_OF_A_SEARCH = 256
_LEAST_HIT_RATE_THAT_COUNTS = 0.05
_ALWAYS_IN_THE_IDENTITY = (
    *("input_tokens", "output_tokens", "length_spread", "prompts_digest", "is_open_loop"),
    *("loads", "requests_per_stream", "duration_s", "request"),
)


def text_of_load(load: float, *, is_rate: bool) -> str:
    if is_rate:
        return f"{float(f'{load:.4g}'):g} req/s"
    return f"{load:g} stream{'' if load == 1 else 's'}"


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class LoadShape(_Frozen):
    """A load's shape sums up its requests, for the estimator and for budgets."""

    input_tokens: float | None
    """This is the mean length of a prompt. It is None for a list of `prompts`."""
    output_tokens: float
    """This is the mean length of a reply."""
    length_spread: float = 0.0
    """Lengths vary as if they were drawn evenly from this share below their largest value."""
    prefix_hit_rate: float = 0.0
    """This share of the prompts' tokens could come from a prefix cache that never evicts."""
    longest_tokens: int
    """This is the longest prompt with its reply."""


class TrafficFile(_Frozen):
    """A traffic file holds recorded requests. A session keeps this summary, and none of them."""

    path: str
    digest: str
    requests: int
    shape: LoadShape
    is_real_text: bool
    """If this is false, the file is a trace of lengths, and its prompts are made up."""
    rate: float | None = None
    """This is the file's own number of requests a second, if it has arrival times."""


class Traffic(_Frozen):
    """The requests that are sent to a server, and the loads at which it is measured."""

    input_tokens: int | None = None
    """These tokens are new in each request. It is None when the prompts come from a file."""
    output_tokens: int
    """In a traffic file, only a request without a length of its own gets this one."""
    length_spread: float = 0.0
    prompts: str | None = None
    prompts_digest: str | None = None
    is_open_loop: bool = False
    loads: tuple[float, ...]
    """The loads ascend, and count concurrent streams, or in an open loop requests per second."""
    requests_per_stream: int = 5
    duration_s: float = 60.0
    request: dict[str, Any] = {}
    file: TrafficFile | None = None
    prefix_tokens: int = 0
    """Each made-up conversation begins with one of `prefixes` shared texts of this length."""
    prefixes: int = 1
    turns: int = 1
    think_time_s: float = 0.0
    """A conversation waits this long between a reply's end and its next request."""
    finds_its_load: bool = False
    """If this is true, each launch searches for its highest load, from the first of `loads`."""

    def identity(self) -> dict[str, object]:
        """Returns the values that must be equal for two results to be comparable.

        A session's default folder is named by a digest of these, so a field that was added later
        appears only if it is in use. Each result states its load, however that was found.
        """
        found = self.model_dump(include=set(_ALWAYS_IN_THE_IDENTITY))
        later = {"prefix_tokens", "prefixes", "turns", "think_time_s"}
        found |= self.model_dump(include=later, exclude_defaults=True)
        return found | ({"traffic_digest": self.file.digest} if self.file else {})

    @property
    def is_real_text(self) -> bool:
        return self.file.is_real_text if self.file else self.prompts is not None

    @property
    def reuses_prefixes(self) -> bool:
        """Returns whether the load can show what a prefix cache gains."""
        return self.shape.prefix_hit_rate >= _LEAST_HIT_RATE_THAT_COUNTS

    @property
    def most_streams(self) -> int:
        """Returns about how many requests are in flight at the highest load."""
        streams = self.loads[-1] * (_STREAMS_PER_REQUEST_RATE if self.is_open_loop else 1)
        return max(math.ceil(streams), _STREAMS_ASSUMED_OF_A_SEARCH if self.finds_its_load else 1)

    @property
    def shape(self) -> LoadShape:
        if self.file:
            return self.file.shape
        mean = 1 - self.length_spread / 2
        new, reply = (self.input_tokens or 0) * mean, self.output_tokens * mean
        reused = self.prefix_tokens + (self.turns - 1) / 2 * (new + reply)
        return LoadShape(
            input_tokens=reused + new if new else None,
            output_tokens=reply,
            length_spread=self.length_spread,
            prefix_hit_rate=reused and reused / (reused + new),
            longest_tokens=self.prefix_tokens
            + self.turns * ((self.input_tokens or 1) + self.output_tokens),
        )

    def load_text(self, load: float) -> str:
        return text_of_load(load, is_rate=self.is_open_loop)

    @property
    def lengths_text(self) -> str:
        if self.file:
            return f"{self.shape.input_tokens:.0f}/{self.shape.output_tokens:.0f}"
        prefix = f"{self.prefix_tokens}+" if self.prefix_tokens else ""
        return f"{prefix}{self.input_tokens or 'file'}/{self.output_tokens}"

    @property
    def lengths_in_words(self) -> str:
        if self.file:
            shape, about = self.shape, "about " if self.file.is_real_text else ""
            return f"{about}{shape.input_tokens:.0f} tokens in and {shape.output_tokens:.0f} out"
        most = "up to " if self.length_spread else ""
        prompt = f"{most}{self.input_tokens} tokens" if self.input_tokens else "a file's prompts"
        prefix = f"{self.prefix_tokens} shared + " if self.prefix_tokens else ""
        return f"{prefix}{prompt} in and {most}{self.output_tokens} out"

    @property
    def text(self) -> str:
        """Returns the requests and their loads in words."""
        requests = self.lengths_in_words
        if self.file:
            requests = f"{PurePath(self.file.path).name}, {requests} on average"
        elif self.turns > 1:
            requests = f"{self.turns} turns of {requests}"
        if self.reuses_prefixes:
            requests += f", {percent_text(self.shape.prefix_hit_rate)} reusable,"
        if self.finds_its_load:
            return f"{requests} at the highest load that each server holds"
        return f"{requests} at {', '.join(map(self.load_text, self.loads))}"
