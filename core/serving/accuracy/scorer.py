"""Runs the accuracy gate in the process that sends a server its requests.

The engine imports this module to send the job, so it imports the HTTP client only when one runs.
"""

from dataclasses import dataclass
from pathlib import Path

from rocmtune.core.serving.accuracy.jobs import ScoreJob
from rocmtune.core.session.accuracy import Score
from rocmtune.core.workers.jobs import Heartbeat


@dataclass(frozen=True)
class Scorer:
    """A scorer wraps a `ScoreJob`, so that a worker process can run it."""

    job: ScoreJob

    def run(self, heartbeat: Heartbeat | None = None) -> Score | str:
        """Returns the server's score, or a text that says why it has none."""
        from rocmtune.core.serving.accuracy import asking, questions, score_command

        gate = self.job.gate
        if gate.questions is None:
            return score_command.score(self.job)
        return asking.score(self.job, questions.read_questions(Path(gate.questions), gate.limit))
