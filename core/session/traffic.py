"""Describes the requests that a server is measured with, as a session stores them."""

from typing import Any

from pydantic import BaseModel, ConfigDict


def text_of_load(load: float, *, is_rate: bool) -> str:
    return f"{load:g} req/s" if is_rate else f"{load:g} stream{'' if load == 1 else 's'}"


class Traffic(BaseModel):
    """The requests that are sent to a server, and the loads at which it is measured."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    input_tokens: int | None = None
    """This is None when the prompts come from a file."""
    output_tokens: int
    length_spread: float = 0.0
    prompts: str | None = None
    prompts_digest: str | None = None
    is_open_loop: bool = False
    loads: tuple[float, ...]
    """The loads ascend, and count concurrent streams, or in an open loop requests per second."""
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
