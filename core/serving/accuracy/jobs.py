"""Defines the job that scores a running server. It is plain data, and `scorer` runs it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rocmtune.core.session.accuracy import Gate

MOST_SHARE_UNANSWERED = 0.1


@dataclass(frozen=True, kw_only=True)
class ScoreJob:
    """This job gives a server's `Score` on a gate, or a text that says why it has none."""

    gate: Gate
    url: str
    model: str
    command: tuple[str, ...] = field(default=(), repr=False)
    """This is the gate's command with its secrets put back, as `request` has its own."""
    request: Mapping[str, object] = field(default_factory=dict, repr=False)
    is_chat: bool | None = None
    max_tokens: int = 2048
    streams: int = 16
    silence_s: float = 600.0
