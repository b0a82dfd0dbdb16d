"""This module defines the states that the screens of a session share with their panels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rocmtune.tui.widgets.panel import ScreenState

if TYPE_CHECKING:
    # A screen imports only its own mode's view, so that the console starts sooner.
    from rocmtune.core.profiles.headroom import QueueEntry
    from rocmtune.core.session.optimization import Phase
    from rocmtune.core.session.ranking import Leaderboard
    from rocmtune.core.session.records import Target, Trial
    from rocmtune.core.session.state import Session
    from rocmtune.core.tuning.kernels.view import KernelView
    from rocmtune.core.tuning.server.view import ServerView
    from rocmtune.core.tuning.view import View


@dataclass
class SessionState(ScreenState):
    """Every session's screen has this state. A panel that needs no more suits all of them."""

    view: View
    trial_id: int | None = None

    @property
    def session(self) -> Session:
        return self.view.session

    @property
    def trial(self) -> Trial | None:
        """Returns the selected trial."""
        return self.session.trials.get(self.trial_id or 0)


@dataclass
class KernelState(SessionState):
    """The state of a kernel session's screen adds the selected row of the queue."""

    view: KernelView
    entry: QueueEntry | None = None

    @property
    def target(self) -> Target | None:
        """Returns the selected target. A row that nothing can tune has none."""
        return self.entry.target if self.entry else None

    @property
    def leaderboard(self) -> Leaderboard | None:
        """Returns the leaderboard of the selected target."""
        return self.view.leaderboards.of(self.target) if self.target else None


@dataclass
class ServerState(SessionState):
    """The state of a server's screen adds what the selected trial is compared with, and where."""

    view: ServerView
    load: float | None = None
    """The operator has picked this load in the plot. None stands for the trial's best load."""
    reference_id: int | None = None
    """The selection is compared with this trial. None stands for the baseline."""


@dataclass
class OptimizeState(SessionState):
    """The state of the screen of `optimize` adds the selected phase and change."""

    phase_id: int | None = None
    change_id: int | None = None
    is_on_a_change: bool = False
    """The table of changes had the focus more recently than the table of phases."""

    @property
    def phase(self) -> Phase:
        """Returns the selected phase, or the first if a filter hides them all."""
        phases = list(self.session.phases.values())
        return next((each for each in phases if each.id == self.phase_id), phases[0])
