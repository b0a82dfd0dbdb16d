"""Describes an accuracy gate, a server's score on it and its verdict, as a session stores them.

Every score and every loss is a share from 0 to 1, and is shown in percent or in points.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

USUAL_MAX_LOSS = 0.02


def points_text(share: float) -> str:
    points = f"{100 * share:.3g}"
    return "1 point" if points == "1" else f"{points} points"


class Gate(BaseModel):
    """A gate scores a server with a file of questions or with a command. It has one of the two."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    questions: str | None = None
    command: tuple[str, ...] = ()
    """A variable stands for each secret in the command."""
    folder: str = "/"
    max_loss: float = USUAL_MAX_LOSS
    limit: int | None = None
    chat: bool | None = None
    """If this is None, the chat route is used where the baseline has one."""
    max_tokens: int | None = None
    concurrency: int | None = None
    request: dict[str, Any] = {}
    timeout_s: float = 7200.0

    digest: str = ""
    """Identifies what is asked and how. Scores are compared only if they have the same digest."""
    files: dict[str, str] = {}
    """Maps each file that the command names to a digest of its content."""
    count: int | None = None
    """Counts the questions of a file. A command's number is known only once it has run."""
    chance: float = 0.0
    """This is the score that guessing gets."""

    @property
    def text(self) -> str:
        subject = (
            f"{self.count} questions of {Path(self.questions).name}"
            if self.questions
            else f"the score of `{' '.join(self.command)}`"
        )
        return f"{subject}; a lossy change may lose up to {points_text(self.max_loss)}"


@dataclass(frozen=True, kw_only=True)
class Score:
    """One server's score. Of `outcomes`, `count`, `stderr` and `runs`, one gives its interval."""

    value: float
    outcomes: dict[str, float] = field(default_factory=dict)
    """Maps each question to its own score. A question whose request failed is left out."""
    count: int | None = None
    stderr: float | None = None
    runs: list[float] = field(default_factory=list)
    """Holds the scores of several runs of a command that prints nothing but a score."""

    gate_digest: str = ""
    files: dict[str, str] = field(default_factory=dict)
    """Holds those of the gate's files that the command left as they were, and so may have read."""
    is_chat: bool | None = None
    remark: str | None = None
    """Says what may explain a low score."""
    duration_s: float = 0.0

    def is_of(self, gate: Gate) -> bool:
        has_its_files = all(gate.files.get(path) == each for path, each in self.files.items())
        return self.gate_digest == gate.digest and has_its_files


@dataclass(frozen=True)
class Estimate:
    """A measured share, with the bounds of its interval."""

    value: float
    low: float
    high: float

    @property
    def text(self) -> str:
        return f"{self.value:.1%} ({100 * self.low:.1f} to {100 * self.high:.1f})"


@dataclass(frozen=True, kw_only=True)
class AccuracyVerdict:
    """A comparison of a lossy server's score with the baseline's."""

    outcome: Literal["passed", "failed", "inconclusive"]
    """A server passes if a loss beyond `max_loss` is ruled out, and fails if one is shown."""
    score: Estimate
    baseline_score: Estimate
    loss: Estimate
    """This is the baseline's score less the server's, so a gain is negative."""
    max_loss: float
    alpha: float
    basis: str
    """Says what the intervals come from, such as `1319 paired questions`."""
    questions_needed: int | None = None
    """About this many questions would settle an inconclusive verdict, at the same rates."""

    @property
    def has_passed(self) -> bool:
        return self.outcome == "passed"

    @property
    def text(self) -> str:
        """Returns both scores, their difference with its interval, and what follows from that."""
        # Adding 0 keeps a change of nothing from being shown as -0.0.
        change, least, most = (
            0 + round(-100 * each, 1) for each in (self.loss.value, self.loss.high, self.loss.low)
        )
        finding = {"passed": "ruled out", "failed": "shown", "inconclusive": "not ruled out"}
        advice = (
            f"; about {self.questions_needed} questions could settle it"
            if self.questions_needed
            else ""
        )
        return (
            f"{self.score.text} against the baseline's {self.baseline_score.text}, a change of "
            f"{change:+.1f} points ({100 * (1 - self.alpha):.4g}% interval {least:+.1f} to "
            f"{most:+.1f}) on {self.basis}; a loss of over {points_text(self.max_loss)} is "
            f"{finding[self.outcome]}{advice}"
        )

    @property
    def line(self) -> str:
        return f"accuracy {'holds' if self.has_passed else 'does not pass'}: {self.text}"
