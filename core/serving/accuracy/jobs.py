"""Defines the job that scores a running server, in the process that sends it requests.

The engine imports this module to send the job, so it imports the HTTP client only when one runs.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rocmtune.core.session.accuracy import Gate, Score
from rocmtune.core.workers.jobs import Heartbeat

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

    def run(self, heartbeat: Heartbeat | None = None) -> Score | str:
        from rocmtune.core.serving.accuracy import asking, questions, score_command

        if self.gate.questions is None:
            return score_command.score(self)
        return asking.score(
            self, questions.read_questions(Path(self.gate.questions), self.gate.limit)
        )
