"""A kernel session: the queue, the selected target's candidates, the roofline and the scatter."""

from textual.app import ComposeResult
from textual.containers import Container, Horizontal
from textual.widgets import Footer

from rocmtune.core.profiles.headroom import QueueEntry
from rocmtune.core.session.records import Target, Trial
from rocmtune.core.session.scatter import Dot
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.kernels.view import Overview
from rocmtune.core.tuning.modes import view_of
from rocmtune.tui import keys
from rocmtune.tui.panels.candidates import CandidatesPanel
from rocmtune.tui.panels.details import DetailsPanel
from rocmtune.tui.panels.events import LogPanel
from rocmtune.tui.panels.headline import Headline
from rocmtune.tui.panels.pareto import ParetoPanel
from rocmtune.tui.panels.queue import QueuePanel
from rocmtune.tui.panels.roofline import RooflinePanel
from rocmtune.tui.panels.telemetry import TelemetryPanel
from rocmtune.tui.screens.live import LiveScreen


class SessionScreen(LiveScreen):
    BINDINGS = KEYS = keys.SESSION
    AUTO_FOCUS = "#candidates"
    PANELS = ("telemetry", "queue", "candidates", "details", "log", "roofline", "pareto")
    ZOOMED_WHEN_NARROW = ("roofline", "pareto")
    LEGEND = (
        "h, x and b act on the target in panels 2 and 6, elsewhere on the trial.\n"
        "* marks a pin, ! a failure, and ~ a gain that is not confirmed.\n"
        "A verdict compares a target's best rival with the baseline. Unless\n"
        "it is faster, or something is pinned, the baseline is exported."
    )

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._queue = QueuePanel()
        self._candidates = CandidatesPanel()
        self._roofline = RooflinePanel(self._pick_entry)
        self._pareto = ParetoPanel(7, self._pick_dot)
        self._entries: dict[int, QueueEntry] = {}
        self._overview: Overview | None = None

    def compose(self) -> ComposeResult:
        yield Headline(id="headline")
        yield TelemetryPanel()
        with Container(id="tables"):
            yield self._queue
            yield self._candidates
        with Horizontal(id="lower"):
            with Container(id="notes"):
                yield DetailsPanel()
                yield LogPanel()
            yield self._roofline
            yield self._pareto
        yield Footer(show_command_palette=False)

    def _pick_entry(self, key: int) -> None:
        self._is_following = False
        self._queue.select(key)
        self._draw()

    def _pick_dot(self, dot: Dot) -> None:
        self._is_following = False
        self._candidates.select(dot.trial_id)
        self._draw()

    @property
    def entry(self) -> QueueEntry | None:
        return self._entries.get(self._queue.selected or 0)

    @property
    def target(self) -> Target | None:
        return self.entry.target if self.entry else None

    @property
    def trial(self) -> Trial | None:
        return self.session.trials.get(self._candidates.selected or 0)

    @property
    def subject(self) -> Target | Trial | None:
        return self.target if self.focused in (self._queue, self._roofline) else self.trial

    @property
    def marked(self) -> list[Target | Trial]:
        if self.focused in (self._queue, self._roofline):
            return [t for key in self._queue.marked if (t := self._entries[key].target)]
        return [self.session.trials[key] for key in self._candidates.marked]

    @property
    def why_no_subject(self) -> str:
        if (self.target and self.session.trials_of(self.target)) or not self._queue.ids:
            return "no row is shown; esc drops the filter"
        no_trial = "this target has no trial yet; press 2 to act on the target"
        return no_trial if self.target else "nothing can tune this row"

    def _current_overview(self) -> Overview:
        if self._overview is None or not self._overview.is_current():
            self._overview = Overview(self.session, self._standings)
        return self._overview

    def _draw(self) -> None:
        self.query_one(Headline).show(self.session, self._current_overview())
        self.query_one(TelemetryPanel).show(self.session)
        self.query_one(LogPanel).show(self.session)
        self._draw_selection()

    def _draw_selection(self) -> None:
        session, standings, overview = self.session, self._standings, self._current_overview()
        self._entries = overview.by_key
        self._queue.show(session, standings, self._entries, is_following=self._is_following)
        if self._is_following and (working_on := overview.working_on):
            self._queue.select(working_on.id)
        standing = standings.of(self.target) if self.target else None
        self._candidates.show(session, standing)
        if self._is_following and standing and standing.ranked:
            self._candidates.select(standing.ranked[0].id)
        self.query_one(DetailsPanel).show(session, self.entry, standing, self.trial)
        self._roofline.show(overview.entries, self.entry)
        if self._pareto.display:
            scatter = (
                view_of(session).scatter(standing, self._pareto.wanted_axes) if standing else None
            )
            self._pareto.show(scatter, self._candidates.selected)

    def action_focus_panel(self, number: int) -> None:
        # The two plots share a place.
        if self.PANELS[number - 1] in ("roofline", "pareto"):
            self.set_class(self.PANELS[number - 1] == "pareto", "-pareto")
        super().action_focus_panel(number)

    def action_open(self) -> None:
        self._is_following = False
        if self.target and self.focused in (self._queue, self._roofline):
            self.action_focus_panel(3)
        elif self.focused in (self._queue, self._roofline, self._candidates, self._pareto):
            self.zoom_to(self.query_one(DetailsPanel))

    def _leave_the_zoom(self) -> None:
        was_on_the_roofline = self.maximized is self._roofline
        super()._leave_the_zoom()
        if was_on_the_roofline:
            self.set_focus(self._queue)
