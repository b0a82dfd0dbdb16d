"""Runs the engine's jobs in the process that sends a server its requests.

The engine imports this module to send a job, so it imports the HTTP client only when one runs.
"""

from dataclasses import dataclass

from rocmtune.core.errors import InputError
from rocmtune.core.serving.load.jobs import (
    AnswersJob,
    LoadJob,
    ProfileJob,
    ReadyJob,
    RequestJob,
    WarmUpJob,
)
from rocmtune.core.workers.jobs import Heartbeat

PRELOADED_MODULES = [
    "rocmtune.core.serving.load.readiness",
    "rocmtune.core.serving.load.load_generator",
]
"""The process imports these as it starts, so that no job's time includes that."""


@dataclass(frozen=True)
class ClientJob:
    """A client job wraps a job of the load generator, so that a worker process can run it."""

    job: RequestJob

    def run(self, heartbeat: Heartbeat) -> object:
        """Returns the job's result, or the InputError that the operator's traffic has caused."""
        try:
            return self._carry_out()
        except InputError as error:
            return error

    def _carry_out(self) -> object:
        from rocmtune.core.serving.load import answers, load_generator, profile_window, readiness

        match self.job:
            case ReadyJob():
                return readiness.wait_for_a_token(self.job)
            case WarmUpJob():
                return load_generator.warm_up(self.job.load, self.job.settling_s)
            case LoadJob():
                return load_generator.measure(self.job)
            case ProfileJob():
                return profile_window.record(self.job)
            case AnswersJob():
                return answers.ask(self.job.load)
