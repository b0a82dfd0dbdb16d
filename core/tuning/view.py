"""The interface through which a session is shown, whatever it tunes.

`status`, the reports, the notifications and the console's headline all read one `View`, so they
cannot disagree about a session.
"""

from __future__ import annotations

import dataclasses
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from rocmtune.core import __version__
from rocmtune.core.io import markdown
from rocmtune.core.io.display import duration_text, number_text, time_text
from rocmtune.core.session import rules
from rocmtune.core.session.ranking import Leaderboard, LeaderboardCache
from rocmtune.core.session.scatter import Scatter, Wanted
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import hardware_text, stack_text, summarise

if TYPE_CHECKING:
    from rocmtune.core.profiles.headroom import QueueEntry
    from rocmtune.core.session.points import Point
    from rocmtune.core.session.records import Trial

Rows = list[list[str]]
"""The cells of a table, whose first row is its header."""

BESIDE_THE_SESSION = "# Run this in the folder that holds the session."
PLAY_HINT = "P plays the session back"
_LEAST_PROGRESS = 0.03


@dataclass(frozen=True)
class Roofline:
    """A roofline figure is drawn from these kernels."""

    entries: list[QueueEntry]


@dataclass(frozen=True)
class Section:
    """A section is one part of a report. Its title may be empty."""

    title: str
    content: str | Rows | Scatter | Roofline
    """The content is Markdown, a table, or the data of a figure."""
    is_in_the_summary: bool = True
    """Whether the Markdown summary has it too. The summary cannot hold a figure."""


@dataclass(frozen=True)
class Remark:
    """A remark is one labelled line of a headline, such as what runs now."""

    label: str
    text: str
    is_a_warning: bool = False


@dataclass(frozen=True)
class Headline:
    """A headline holds the texts at the top of the console, without their colours."""

    progress: str
    hardware: str
    subject: str
    outcome: str
    verdict: str | None = None
    """The word that decides the outcome's colour, such as `faster` or `failed`."""
    gain: str | None = None
    """This gives the confirmed gain in two or three words, if there is one."""
    remarks: Sequence[Remark] = ()
    """The most pressing one comes first, since a small screen shows only that."""


def gain_words(speedup: float) -> str:
    """Returns a confirmed speed-up for a headline, with enough digits to show a small one."""
    return f"{speedup:.{3 if speedup < 1.1 else 2}f}x faster"


@dataclass(frozen=True)
class Pair:
    """A pair holds one figure of two sessions, A and B, before and after their tuning."""

    name: str
    baselines: tuple[float | None, float | None]
    bests: tuple[float | None, float | None]
    winners: tuple[str, str]
    is_a_time: bool = True
    is_maximized: bool = False

    def gain(self, values: tuple[float | None, float | None]) -> float | None:
        """Returns the ratio of the two values, which is above 1 where B is the better."""
        first, second = values
        if not first or not second:
            return None
        return second / first if self.is_maximized else first / second

    @property
    def cells(self) -> list[str]:
        text_of, cells = time_text if self.is_a_time else number_text, [self.name]
        for values in (self.baselines, self.bests):
            gain = self.gain(values)
            cells += [*map(text_of, values), f"~{gain:.3f}x" if gain else ""]
        first, second = self.winners
        return [*cells, f"the same: {first}" if first == second else f"{first} -> {second}"]


@dataclass(frozen=True)
class SideBySide:
    """These are the figures that two sessions have in common, and how their conditions differ."""

    pairs: list[Pair]
    counted: list[Pair]
    """The overall gain is the geometric mean over these pairs."""
    differences: list[str]


class View(ABC):
    """A view puts one session into words, tables and plots.

    It never changes the session. It follows the session through `store.refresh`, and caches what
    is slow to work out, so a reader that shows a session repeatedly should keep its view.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self.leaderboards = LeaderboardCache(session)

    @abstractmethod
    def subject(self) -> str:
        """Returns the name of what is tuned."""

    @abstractmethod
    def outcome(self) -> str:
        """Returns one line on what the session has found so far."""

    @abstractmethod
    def progress(self) -> float | None:
        """Returns the share of the work that is done, or None if that cannot be told."""

    @abstractmethod
    def headline(self) -> Headline:
        """Returns the texts at the top of the console."""

    @abstractmethod
    def status_text(self) -> str:
        """Returns what `rocmtune status` prints."""

    @abstractmethod
    def findings(self) -> list[Section]:
        """Returns the sections of a report that give the results and say how to apply them."""

    @abstractmethod
    def conditions(self) -> list[str | None]:
        """Returns a report's lines on the conditions of the measurements. Empty ones are unused."""

    @abstractmethod
    def scatter(self, leaderboard: Leaderboard, wanted: Wanted = (None, None)) -> Scatter:
        """Returns the Pareto plot of a target. An axis that is None in `wanted` has its default."""

    @abstractmethod
    def beside(self, other: Session) -> SideBySide:
        """Returns this session's figures beside those of another that tunes the same kind."""

    @abstractmethod
    def objectives(self) -> dict[str, Literal["minimize", "maximize"]]:
        """Returns the metrics that the search optimizes, each with its direction."""

    @abstractmethod
    def next_step(self) -> str | None:
        """Returns the advice that ends a finished run, if there is any.

        Raises `RocmtuneError` if the run has achieved nothing, so that its command fails.
        """

    def activity(self) -> str:
        """Returns one line on what the engine is doing."""
        return summarise(self.session, self.leaderboards).progress_text()

    def operating_point(self, trial: Trial) -> Point | None:
        """Returns the load at which a trial is judged, in a mode that sweeps loads."""
        return None

    def news(self) -> dict[str, str]:
        """Returns the texts that deserve a notification now. Each key is notified only once."""
        return {}

    def left_s(self) -> float | None:
        """Returns the time that a running session still needs at its pace, within its limit."""
        session = self.session
        if not session.engine_pid:
            return None
        elapsed_s, limit_s = session.run.elapsed_s, session.settings.time_s
        estimates_s = [] if limit_s is None else [max(0.0, limit_s - elapsed_s)]
        if (progress := self.progress()) and progress >= _LEAST_PROGRESS:
            estimates_s.append(elapsed_s * (1 - progress) / progress)
        return min(estimates_s, default=None)

    def clock_text(self) -> str:
        """Returns the elapsed time, with the time that is left or else the limit."""
        text, remaining_s = duration_text(self.session.run.elapsed_s), self.left_s()
        if remaining_s is not None:
            return f"{text}, ~{duration_text(remaining_s)} left"
        limit_s = self.session.settings.time_s
        if limit_s and self.session.run.elapsed_s > limit_s + 1:
            return f"{text}, with a limit of {duration_text(limit_s)} on the search"
        return f"{text} of {duration_text(limit_s)}" if limit_s else text

    def status_json(self) -> dict[str, object]:
        """Returns what `status --json` prints. Every mode has the same keys."""
        from rocmtune.core.profiles import headroom

        session, run = self.session, self.session.run
        return {
            "state": session.state,
            "engine_pid": session.engine_pid,
            "session": str(session.folder.resolve()),
            "failure": run.failure,
            "last_refusal": run.refusal,
            "elapsed_s": round(run.elapsed_s, 3),
            "left_s": self.left_s(),
            **dataclasses.asdict(summarise(session, self.leaderboards)),
            "saving_per_step_us": headroom.saving_per_step_us(session, self.leaderboards),
            "trial_states": Counter(map(session.trial_status, session.trials.values())),
            "rules": [rules.as_text(r.conditions) for r in session.rules.values() if r.pruned],
            "environment": dataclasses.asdict(run.environment) if run.environment else None,
            "roof": dataclasses.asdict(run.roof) if run.roof else None,
            "settings": session.settings.model_dump(),
            "server": None,
            "optimization": None,
        }

    def sections(self) -> list[Section]:
        """Returns all the sections of the session's report."""
        found, state = self.findings(), self.session.state
        if state != "finished":
            found.insert(0, Section("", f"**The session is {state}, so this is not final.**"))
        return [*found, Section("Environment", markdown.bullets(self._environment()))]

    def _environment(self) -> list[str | None]:
        run, settings = self.session.run, self.session.settings
        lines: list[str | None] = [hardware_text(run.environment) + stack_text(run.environment)]
        if environment := run.environment:
            versions = environment.toolchain | environment.stack_setup
            lines.append(", ".join(f"{name} {value}" for name, value in versions.items()))
            lines.append(environment.partition and f"partition {environment.partition}")
        day = time.strftime("%Y-%m-%d", time.gmtime(run.created_at))
        return [
            *lines,
            *self.conditions(),
            f"a gain is confirmed if it exceeds {settings.margin:.0%}, at "
            f"{settings.confidence:.0%} confidence; ~ marks one that is not",
            f"begun {day} by {run.created_by}, {duration_text(run.elapsed_s)} of tuning; "
            f"reported by rocmtune {__version__}",
        ]
