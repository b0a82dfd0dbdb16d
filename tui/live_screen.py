"""What every session's screen does: follow the store, zoom panels, and send the operator's keys."""

import asyncio
from collections.abc import Callable
from typing import ClassVar, Literal, cast

from textual.binding import BindingType
from textual.screen import Screen
from textual.widget import Widget

from rocmtune.core.engine import client
from rocmtune.core.engine.commands import Control, Undo
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.exporting import Written
from rocmtune.core.formats.display import printable
from rocmtune.core.session import store
from rocmtune.core.session.ranking import Standings
from rocmtune.core.session.records import Target, Trial, Verb
from rocmtune.core.session.state import Session
from rocmtune.tui import forms, keys
from rocmtune.tui.dialogs import LeaveDialog, TextDialog, help_dialog
from rocmtune.tui.panels.pareto import ParetoPanel
from rocmtune.tui.table import Table

_REFRESH_S = 0.5
_CHARACTERS_READ_PER_S = 12
_LAYOUTS_BY_WIDTH = [(0, "-narrow"), (160, "-wide")]
_TOGGLES: dict[str, tuple[str, Verb]] = {
    "pause": ("paused", "resume"),
    "prune": ("pruned", "unprune"),
    "pin": ("pinned", "unpin"),
}


class LiveScreen(Screen[None]):
    ALLOW_IN_MAXIMIZED_VIEW = "#headline, Footer"
    ESCAPE_TO_MINIMIZE = False
    HORIZONTAL_BREAKPOINTS = _LAYOUTS_BY_WIDTH
    KEYS: ClassVar[list[BindingType]]
    LEGEND: ClassVar[str]
    PANELS: ClassVar[tuple[str, ...]]
    ZOOMED_WHEN_NARROW: ClassVar[tuple[str, ...]]
    """Those that a narrow screen has no room for beside the rest."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self._standings = Standings(session)
        self._is_following = True
        # What an earlier command was refused for is not news.
        self._last_problem = session.run.refusal if session.engine_pid is None else None

    def on_mount(self) -> None:
        self._draw()
        self.set_interval(_REFRESH_S, self._poll)

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def on_table_moved(self, event: Table.Moved) -> None:
        self._is_following = False
        self._draw()

    @property
    def target(self) -> Target | None:
        raise NotImplementedError

    @property
    def trial(self) -> Trial | None:
        raise NotImplementedError

    @property
    def subject(self) -> Target | Trial | None:
        """What a key acts on."""
        raise NotImplementedError

    @property
    def why_no_subject(self) -> str:
        return "there is no trial yet"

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
        raise NotImplementedError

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
            reading_s = max(3, len(message) / _CHARACTERS_READ_PER_S)
            self.notify(printable(message), markup=False, timeout=reading_s)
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
        subject = self.subject
        if subject is None:
            self._say(self.why_no_subject)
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
        self.app.push_screen(forms.export_form(self.session, self.trial), self._exported)

    def _exported(self, written: Written | None) -> None:
        if written and written.activation:
            warnings = [f"warning: {warning}" for warning in written.warnings]
            lines = [f"{written.text}; to load it:", "", *written.activation, "", *warnings]
            self.app.push_screen(TextDialog("Exported (esc closes)", "\n".join(lines).strip()))
        elif written:
            self._say("; ".join([written.text, *written.warnings]))

    def action_help(self) -> None:
        self.app.push_screen(help_dialog(keys.help_rows(self.KEYS), self.LEGEND))

    def action_focus_panel(self, number: int) -> None:
        panel = self.query_one(f"#{self.PANELS[number - 1]}")
        if self.maximized or (panel.id in self.ZOOMED_WHEN_NARROW and self.has_class("-narrow")):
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

    def zoom_to(self, panel: Widget) -> None:
        self.maximize(panel, container=False)
        self.action_focus_panel(self.PANELS.index(panel.id or "") + 1)

    def action_switch_axis(self, index: int) -> None:
        pareto = self.query_one(ParetoPanel)
        if pareto.display:
            pareto.switch_axis(index)
            self._draw()

    def action_back(self) -> None:
        if self.maximized:
            zoomed = self.maximized
            self.minimize()
            if zoomed.id in ("details", *self.ZOOMED_WHEN_NARROW):
                self.set_focus(self.query_one(str(self.AUTO_FOCUS)))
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
