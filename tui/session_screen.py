"""A live session: the panels, the selection that they share, and the operator's keys."""

import asyncio
from collections.abc import Callable
from typing import Literal, cast

from textual.app import ComposeResult
from textual.containers import Container, Horizontal
from textual.screen import Screen
from textual.widgets import Footer

from rocmtune.core.engine import client
from rocmtune.core.engine.commands import Control, Undo
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.formats.display import printable
from rocmtune.core.profiles import headroom
from rocmtune.core.profiles.headroom import Entry
from rocmtune.core.session import store
from rocmtune.core.session.ranking import Standings
from rocmtune.core.session.records import Target, Trial, Verb
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import summarise
from rocmtune.tui import forms, keys
from rocmtune.tui.dialogs import LeaveDialog, TextDialog, help_dialog
from rocmtune.tui.panels.candidates import CandidatesPanel
from rocmtune.tui.panels.details import DetailsPanel
from rocmtune.tui.panels.headline import Headline
from rocmtune.tui.panels.log import LogPanel
from rocmtune.tui.panels.queue import QueuePanel
from rocmtune.tui.panels.roofline import RooflinePanel
from rocmtune.tui.panels.telemetry import TelemetryPanel
from rocmtune.tui.table import Table

_REFRESH_S = 0.5
_PANELS = ("telemetry", "queue", "candidates", "details", "log", "roofline")
_LAYOUTS_BY_WIDTH = [(0, "-narrow"), (160, "-wide")]
_TOGGLES: dict[str, tuple[str, Verb]] = {
    "pause": ("paused", "resume"),
    "prune": ("pruned", "unprune"),
    "pin": ("pinned", "unpin"),
}
_LEGEND = (
    "h, x and b act on the target in panels 2 and 6, elsewhere on the trial.\n"
    "* marks a pin, ! a failure, and ~ a gain that is not confirmed.\n"
    "A verdict compares a target's best rival with the baseline. Unless\n"
    "it is faster, or something is pinned, the baseline is exported."
)


class SessionScreen(Screen[None]):
    BINDINGS = keys.SESSION
    AUTO_FOCUS = "#candidates"
    ALLOW_IN_MAXIMIZED_VIEW = "#headline, Footer"
    ESCAPE_TO_MINIMIZE = False
    HORIZONTAL_BREAKPOINTS = _LAYOUTS_BY_WIDTH

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self._standings = Standings(session)
        self._queue = QueuePanel()
        self._candidates = CandidatesPanel()
        self._roofline = RooflinePanel()
        self._entries: dict[int, Entry] = {}
        self._is_following = True
        # What an earlier command was refused for is not news.
        self._last_problem = session.run.refusal if session.engine_pid is None else None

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
        yield Footer()

    def on_mount(self) -> None:
        self._draw()
        self.set_interval(_REFRESH_S, self._poll)

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def on_table_moved(self, event: Table.Moved) -> None:
        self._is_following = False
        self._draw()

    def on_roofline_panel_picked(self, event: RooflinePanel.Picked) -> None:
        self._is_following = False
        self._queue.select(event.key)
        self._draw()

    @property
    def entry(self) -> Entry | None:
        return self._entries.get(self._queue.selected or 0)

    @property
    def target(self) -> Target | None:
        return self.entry.target if self.entry else None

    @property
    def trial(self) -> Trial | None:
        return self.session.trials.get(self._candidates.selected or 0)

    def _poll(self) -> None:
        problem = None
        try:
            if store.refresh(self.session):
                self._draw()
            problem = self.session.run.refusal or self.session.run.failure
        except RocmtuneError as error:
            problem = str(error)
        if problem and problem != self._last_problem:
            self.app.push_screen(TextDialog("Not tuning (esc closes)", problem))
        self._last_problem = problem

    def _draw(self) -> None:
        session, standings = self.session, self._standings
        projection = headroom.projection_text(session, standings)
        self.query_one(Headline).show(session, summarise(session, standings), projection)
        self.query_one(TelemetryPanel).show(session)
        self._entries = {entry.key: entry for entry in headroom.entries(session, standings)}
        self._queue.show(session, standings, self._entries, is_following=self._is_following)
        if self._is_following and (working_on := session.first_target_underway()):
            self._queue.select(working_on.id)
        standing = standings.of(self.target) if self.target else None
        self._candidates.show(session, standing)
        if self._is_following and standing and standing.ranked:
            self._candidates.select(standing.ranked[0].id)
        self.query_one(DetailsPanel).show(session, self.entry, standing, self.trial)
        self.query_one(LogPanel).show(session)
        self._roofline.show(list(self._entries.values()), self.entry)

    async def _carry_out(self, work: Callable[[], str]) -> bool:
        """Awaited by the key's action, so that the next key sees this one's result."""
        try:
            self._say(await asyncio.to_thread(work))
        except (RocmtuneError, OSError) as error:
            self.notify(printable(str(error)), severity="error", markup=False)
            return False
        return True

    def _say(self, message: str | None) -> None:
        if message:
            self.app.clear_notifications()
            self.notify(printable(message), markup=False, timeout=3)
            self._poll()

    async def action_pause_session(self) -> None:
        folder = self.session.folder
        if self.session.state == "running":
            await self._carry_out(lambda: client.send(folder, Control("pause")))
        elif self.session.state == "finished" and not client.awaits_confirmation(folder):
            self._say("the session is finished, with nothing left to time")
        else:
            await self._carry_out(lambda: client.resume(folder))

    async def action_mark(self, verb: Literal["pause", "prune", "pin"]) -> None:
        self._is_following = False
        subject = self.target if self.focused in (self._queue, self._roofline) else self.trial
        if subject is None:
            no_trial = "this target has no trial yet; press 2 to act on the target"
            self._say(no_trial if self.target else "nothing can tune this row")
            return
        mark, opposite = _TOGGLES[verb]
        is_on = getattr(subject, mark)
        if verb == "prune" and isinstance(subject, Trial):
            is_on = self.session.is_pruned(subject)
        chosen = opposite if is_on else cast(Verb, verb)
        if isinstance(subject, Trial):
            control = Control(chosen, trial_id=subject.id)
        else:
            control = Control(chosen, target_id=subject.id)
        await self._carry_out(lambda: client.send(self.session.folder, control))

    async def action_undo(self) -> None:
        await self._carry_out(lambda: client.send(self.session.folder, Undo()))

    def action_prune_by_rule(self) -> None:
        form = forms.rule_form(self.session.folder, self.target, self.session.parameter_names())
        self.app.push_screen(form, self._say)

    def action_export(self) -> None:
        self.app.push_screen(forms.export_form(self.session.folder), self._say)

    def action_help(self) -> None:
        self.app.push_screen(help_dialog(keys.help_rows(keys.SESSION), _LEGEND))

    def action_focus_panel(self, number: int) -> None:
        panel = self.query_one(f"#{_PANELS[number - 1]}")
        # A narrow screen has no room for the roofline beside the rest.
        if self.maximized or (panel is self._roofline and self.has_class("-narrow")):
            self.maximize(panel, container=False)
        self.call_after_refresh(panel.focus)
        self.set_focus(panel)
        self.call_after_refresh(self._draw)

    def action_zoom(self) -> None:
        if self.maximized:
            self.action_back()
        elif self.focused:
            self.maximize(self.focused, container=False)
            self.call_after_refresh(self._draw)

    def action_open(self) -> None:
        self._is_following = False
        if self.target and self.focused in (self._queue, self._roofline):
            self.action_focus_panel(3)
        elif self.focused in (self._queue, self._roofline, self._candidates):
            self.maximize(self.query_one(DetailsPanel), container=False)
            self.action_focus_panel(4)

    def action_back(self) -> None:
        if self.maximized:
            zoomed = self.maximized
            self.minimize()
            if isinstance(zoomed, DetailsPanel | RooflinePanel):
                self.set_focus(self._queue if zoomed is self._roofline else self._candidates)
        else:
            self._is_following = True
        self.call_after_refresh(self._draw)

    def action_leave(self) -> None:
        if self.session.engine_pid is None:
            self.app.exit(self.session.folder)
        else:
            self.app.push_screen(LeaveDialog("Leave"), self._leave)

    async def _leave(self, keep_tuning: bool | None) -> None:
        if keep_tuning is None:
            return
        if keep_tuning or await self._carry_out(lambda: client.stop(self.session.folder)):
            self.app.exit(self.session.folder)
