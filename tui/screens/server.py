"""This module holds the screen of a session that tunes a server."""

from rocmtune.core.session.records import Target, Trial
from rocmtune.core.session.scatter import Dot
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.server.view import ServerView
from rocmtune.tui import keys
from rocmtune.tui.panels.comparison import TrialComparisonPanel
from rocmtune.tui.panels.events import EventsPanel
from rocmtune.tui.panels.history import HistoryPanel
from rocmtune.tui.panels.server import ServerParetoPanel, ServerTrialsPanel
from rocmtune.tui.panels.server_log import ServerLogPanel
from rocmtune.tui.panels.state import ServerState
from rocmtune.tui.panels.telemetry import TelemetryPanel
from rocmtune.tui.screens.base import Group, WideOnly
from rocmtune.tui.screens.live import LiveScreen
from rocmtune.tui.widgets import forms, server_forms


class ServerScreen(LiveScreen[ServerState]):
    """This screen shows a server's trials, their Pareto front, a comparison and the logs."""

    PANELS = (
        TelemetryPanel,
        Group(
            "server-panels",
            [
                ServerTrialsPanel,
                ServerParetoPanel,
                TrialComparisonPanel,
                WideOnly(EventsPanel),
                WideOnly(ServerLogPanel),
                WideOnly(HistoryPanel),
            ],
        ),
    )
    KEYS = keys.SERVER
    AUTO_FOCUS = "#trials"
    LEGEND = (
        "* marks a pin, ! a failure, ~ a gain that is not confirmed, and LOSSY\n"
        "a setting that can change answers. The script is the baseline's\n"
        "until a trial is proven faster, or is pinned."
    )

    def __init__(self, session: Session) -> None:
        super().__init__(ServerState(ServerView(session)))
        self._trials, self._comparison = (
            self.panel(ServerTrialsPanel),
            self.panel(TrialComparisonPanel),
        )
        self.panel(ServerParetoPanel).when_picked = self._pick_dot

    @property
    def marked(self) -> list[Target | Trial]:
        return [self.session.trials[key] for key in self._trials.marked]

    def _table_moved(self) -> None:
        self.state.load = None
        super()._table_moved()

    def _pick_dot(self, dot: Dot) -> None:
        self.state.is_following, self.state.load = False, dot.load
        self._trials.select(dot.trial_id)
        self.redraw()

    def action_compare(self) -> None:
        state, trial = self.state, self.trial
        if trial is None or trial.is_baseline or trial.id == state.reference_id:
            state.reference_id, name = None, "the baseline"
        else:
            state.reference_id, name = trial.id, f"trial {trial.id}"
        state.is_following = False
        self._say(f"panel {self._comparison.number} compares the selection with {name}")
        self.redraw()

    def action_prune_by_rule(self) -> None:
        form = forms.rule_form(self.session, "tp=1, or max_seqs>=256,tp=2", with_scope=False)
        self.app.push_screen(form, self._say)

    def action_edit(self) -> None:
        if self.trial is None or self.trial.origin != "measured":
            self._say("select a trial that was launched here")
            return
        self.state.is_following = False
        self.app.push_screen(server_forms.edit_form(self.session, self.trial), self._say)

    def action_open(self) -> None:
        self.state.is_following = False
        self.zoom_to(self._comparison)
