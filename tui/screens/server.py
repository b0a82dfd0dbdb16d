"""A server's session: its trials, their Pareto front, a comparison, and the server's log."""

from textual.app import ComposeResult
from textual.containers import Container
from textual.widgets import Footer

from rocmtune.core.session.records import Target, Trial
from rocmtune.core.session.scatter import Dot
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.modes import view_of
from rocmtune.core.tuning.server.comparison import point_at
from rocmtune.tui import keys
from rocmtune.tui.panels.comparison import ComparisonPanel
from rocmtune.tui.panels.events import LogPanel
from rocmtune.tui.panels.headline import Headline
from rocmtune.tui.panels.pareto import ParetoPanel
from rocmtune.tui.panels.server import ServerTrialsPanel
from rocmtune.tui.panels.server_log import ServerLogPanel
from rocmtune.tui.panels.telemetry import TelemetryPanel
from rocmtune.tui.screens.live import LiveScreen
from rocmtune.tui.widgets import server_forms


class ServerScreen(LiveScreen):
    BINDINGS = KEYS = keys.SERVER
    AUTO_FOCUS = "#trials"
    PANELS = ("telemetry", "trials", "pareto", "details", "log", "server-log")
    ZOOMED_WHEN_NARROW = ("log", "server-log")
    LEGEND = (
        "* marks a pin, ! a failure, ~ a gain that is not confirmed, and LOSSY\n"
        "a setting that can change answers. The script is the baseline's\n"
        "until a trial is proven faster, or is pinned."
    )

    def __init__(self, session: Session, target: Target) -> None:
        super().__init__(session)
        self._target_id = target.id
        self._trials = ServerTrialsPanel()
        self._pareto = ParetoPanel(3, self._pick_dot)
        self._load: float | None = None
        self._reference_id: int | None = None

    def compose(self) -> ComposeResult:
        yield Headline(id="headline")
        yield TelemetryPanel()
        with Container(id="server-panels"):
            yield self._trials
            yield self._pareto
            yield ComparisonPanel()
            yield LogPanel()
            yield ServerLogPanel()
        yield Footer(show_command_palette=False)

    @property
    def target(self) -> Target:
        return self.session.targets[self._target_id]

    @property
    def trial(self) -> Trial | None:
        return self.session.trials.get(self._trials.selected or 0)

    @property
    def marked(self) -> list[Target | Trial]:
        return [self.session.trials[key] for key in self._trials.marked]

    def _table_moved(self) -> None:
        self._load = None
        super()._table_moved()

    def _pick_dot(self, dot: Dot) -> None:
        self._is_following, self._load = False, dot.load
        self._trials.select(dot.trial_id)
        self._draw()

    def _draw(self) -> None:
        session, standing = self.session, self._standings.of(self.target)
        self.query_one(Headline).show_server(session, self._standings, standing)
        self.query_one(TelemetryPanel).show(session)
        self._trials.show(session, standing, is_following=self._is_following)
        if self._is_following and (
            leader := standing.replacement or next(iter(standing.ranked), None)
        ):
            self._trials.select(leader.id)
            self._load = None
        trial = self.trial
        point = point_at(session, trial, self._load) if trial else None
        scatter = view_of(session).scatter(standing, self._pareto.wanted_axes)
        self._pareto.show(scatter, self._trials.selected, point.load if point else None)
        reference = session.trials.get(self._reference_id or 0, standing.baseline)
        self.query_one(ComparisonPanel).show(session, trial, reference, self._load)
        self.query_one(LogPanel).show(session)
        launches = session.launches_of(trial) if trial else []
        live = session.current_launch if self._is_following else None
        self.query_one(ServerLogPanel).show(session, live or next(reversed(launches), None))

    def action_compare(self) -> None:
        trial = self.trial
        is_back = trial is None or trial.is_baseline or trial.id == self._reference_id
        self._reference_id = None if is_back or trial is None else trial.id
        self._is_following = False
        name = "the baseline" if is_back else f"trial {self._reference_id}"
        self._say(f"panel 4 compares the selection with {name}")
        self._draw()

    def action_edit(self) -> None:
        if self.trial is None or self.trial.origin != "measured":
            self._say("select a trial that was launched here")
            return
        self._is_following = False
        self.app.push_screen(server_forms.edit_form(self.session, self.trial), self._say)

    def action_open(self) -> None:
        self._is_following = False
        self.zoom_to(self.query_one(ComparisonPanel))
