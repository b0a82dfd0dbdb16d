"""The interfaces of a mode, which is one kind of session, and of the runner that does its work.

Every command imports the modes, so a mode imports its view, its runner and its exports only in the
method that needs them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from rocmtune.core.session import ranking
from rocmtune.core.session.summary import summarise

if TYPE_CHECKING:
    from rocmtune.core.client.commands import Extend
    from rocmtune.core.session.records import Condition, Environment, Level
    from rocmtune.core.session.settings import Settings, Value
    from rocmtune.core.session.state import Session
    from rocmtune.core.session.store import Writer
    from rocmtune.core.tuning.interference import InterferenceMonitor
    from rocmtune.core.tuning.output_format import OutputFormat
    from rocmtune.core.tuning.view import View
    from rocmtune.core.workers.compile_pool import CompilePool
    from rocmtune.core.workers.process import JobProcess, Node

INCOMPARABLE = "so old and new timings could not be compared; give --session a new folder"


class Runner(Protocol):
    """A runner does a session's work in short steps, between which the engine takes commands.

    Kernels and servers each have their own, because one batches jobs of milliseconds and the other
    drives launches of minutes.
    """

    @property
    def children(self) -> list[JobProcess]:
        """Returns the processes whose reports should wake the engine."""

    @property
    def own_pids(self) -> set[int]:
        """Returns the processes whose load on a GPU is not interference."""

    @property
    def has_work(self) -> bool:
        """Returns whether work is left. If none is, the engine leaves unless it is paused."""

    @property
    def only_awaits_a_reading(self) -> bool:
        """Returns whether it only waits for the sensors, which the engine then reads sooner."""

    def tick(self) -> bool:
        """Takes one step without blocking, and returns whether another can follow at once."""

    def reconsider(self) -> None:
        """Plans again, because a command or a flagged measurement has changed the store."""

    def wind_down(self) -> bool:
        """Takes one step toward ending the work under way, and returns whether any is left."""

    def account_text(self, start_up_s: float) -> str | None:
        """Returns a line for the log on where the time went, if the runner keeps an account."""

    def close(self) -> None:
        """Ends every process that the runner has started, and releases its devices."""


@dataclass(frozen=True)
class RunContext:
    """A run's context holds what the engine has set up before a runner begins."""

    writer: Writer
    environment: Environment
    interference: InterferenceMonitor
    first_workers: dict[Node, JobProcess]
    """These workers inspected the devices. Only a mode that times kernels is given any."""
    pool: CompilePool | None = None


class Mode(ABC):
    """A mode holds all that differs between the kinds of session."""

    name: str
    tunes: str
    """This is what it tunes, as a message words it. Sessions are comparable if it is the same."""
    lacking_a_format: str
    """This is what an error calls a session that does not have the format that was asked for."""
    times_kernels: bool
    """Whether it times kernels in workers, and so needs their toolchain and the GPU's roof."""
    search_bounds: tuple[str, ...]
    """A change in one of these settings reopens the searches that have ended."""
    failure_streak: int
    """This many failed trials in a row deserve a notification."""
    progress_every_s: float
    """A run in the foreground prints its progress this often."""

    @abstractmethod
    def owns(self, session: Session) -> bool:
        """Returns whether the session is of this kind."""

    @abstractmethod
    def view(self, session: Session) -> View:
        """Returns a new view of the session."""

    @abstractmethod
    def check_request(
        self, session: Session, request: Extend, settings: Settings, *, is_running: bool
    ) -> None:
        """Raises `InputError` if the session cannot carry on with this request. It changes nothing.

        `settings` are those that the session would have afterwards.
        """

    @abstractmethod
    def accept_request(self, writer: Writer, request: Extend, settings: Settings) -> None:
        """Stores the work of a checked request. The session still has its earlier settings."""

    @abstractmethod
    def make_runner(self, context: RunContext) -> Runner:
        """Returns the runner that does the session's work."""

    @abstractmethod
    def output_formats(self) -> list[OutputFormat]:
        """Returns every format of its own that a session of this mode can be exported in."""

    @abstractmethod
    def offered_formats(self, session: Session) -> list[str]:
        """Returns the names of the formats that this session has, with the most useful first."""

    @abstractmethod
    def possible_values(self, session: Session, name: str) -> list[Value]:
        """Returns the values that the search may give a parameter, which a prune rule can name."""

    def check_can_run(self, session: Session) -> None:  # noqa: B027
        """Raises `InputError` if no engine could ever have work in the session."""

    def needs_devices(self, settings: Settings) -> bool:
        """Returns whether it takes a runner. If not, the engine calls `run_without_devices`."""
        return True

    def run_without_devices(self, writer: Writer) -> None:
        """Does all the work of a session that measures nothing, and records its ending."""
        raise NotImplementedError

    def start_warnings(self, session: Session, environment: Environment) -> list[str]:
        """Returns the warnings to log once the devices and the stack are known."""
        return []

    def after_run(self, writer: Writer) -> None:  # noqa: B027
        """Does what is left when the runner has stopped, whether or not it has finished."""

    def has_only_paused_work(self, session: Session) -> bool:
        """Returns whether a session whose runner has no more work is held, and not finished."""
        summary = summarise(session)
        return summary.targets_ended < summary.targets

    def closing_remarks(self, session: Session) -> list[tuple[str, Level]]:
        """Returns the lines to log before the outcome of a finished session."""
        return []

    def has_unconfirmed_choice(self, session: Session) -> bool:
        """Returns whether a pin, a prune or a retry has left something for an engine to measure."""
        return any(
            ranking.leaderboard_of(session, target).outcome == "unconfirmed"
            or any(t.is_pending and (t.by_operator or t.retries) for t in session.trials_of(target))
            for target in session.targets.values()
            if not target.pruned and not target.failure
        )

    def stored_condition(self, session: Session, condition: Condition) -> Condition:
        """Returns a condition of a prune rule in the words that the session's trials use."""
        return condition


def has_timings(session: Session) -> bool:
    """Returns whether anything is measured that later timings would be compared with."""
    return any(trial.results for trial in session.trials.values()) or any(
        not check.failure for check in session.checks.values()
    )


def reopen_searches(writer: Writer) -> None:
    """Lets every search that has ended go on, with the trials that it skipped."""
    for target in writer.session.targets.values():
        if target.search_ended_by:
            target.search_ended_by = None
            writer.save(target)
    for trial in writer.session.trials.values():
        if trial.state == "skipped":
            trial.state = "queued"
            writer.save(trial)
