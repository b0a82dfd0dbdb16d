"""The console's application. It ends with the folder of the session that it showed, if any."""

import os
import select
import sys
from collections.abc import Sequence
from pathlib import Path

from textual.app import App

from rocmtune import themes
from rocmtune.core.engine.launch import TuneRequest
from rocmtune.core.formats.display import printable
from rocmtune.core.planning.plan import PlanRequest
from rocmtune.core.session.forecast import Forecast
from rocmtune.core.session.state import Session
from rocmtune.tui.home_screen import HomeScreen
from rocmtune.tui.panel_screen import PanelScreen
from rocmtune.tui.phases_screen import PhasesScreen
from rocmtune.tui.plan_screen import PlanScreen
from rocmtune.tui.server_screen import ServerScreen
from rocmtune.tui.session_screen import SessionScreen

_HANG_UP_CHECK_S = 0.5
_NOTES_SHOWN = 3


class Console(App[Path]):
    TITLE = "rocmtune"
    CSS_PATH = themes.STYLESHEET
    ENABLE_COMMAND_PALETTE = False

    def __init__(
        self,
        session: Session | None = None,
        notes: Sequence[str] = (),
        *,
        defaults: TuneRequest | None = None,
        theme: str = "dark",
        plan: tuple[Forecast, PlanRequest] | None = None,
    ) -> None:
        super().__init__()
        self._first_session = session
        self._first_notes = notes
        self._plan = plan
        self._defaults = defaults or TuneRequest()
        self.register_theme(themes.THEMES[theme])
        self.theme = themes.THEMES[theme].name
        self.animation_level = "none"

    def on_mount(self) -> None:
        if not self.is_headless:
            self.set_interval(_HANG_UP_CHECK_S, _exit_if_hung_up)
        if self._plan:
            self.push_screen(PlanScreen(*self._plan))
        elif self._first_session:
            self._show(self._first_session, self._first_notes)
        else:
            self.push_screen(HomeScreen(self._defaults))

    def on_home_screen_chosen(self, message: HomeScreen.Chosen) -> None:
        self._show(message.session, message.notes)

    def _show(self, session: Session, notes: Sequence[str]) -> None:
        server = session.server_target
        if session.forecast and session.settings.evaluation == "model":
            self.push_screen(PlanScreen(session.forecast))
        elif session.phases:
            self.push_screen(PhasesScreen(session))
        else:
            self.push_screen(ServerScreen(session, server) if server else SessionScreen(session))
        for note in notes[:_NOTES_SHOWN]:
            self.notify(printable(note), severity="warning", markup=False, timeout=10)

    async def action_quit(self) -> None:
        """Ctrl+Q asks the same question as q."""
        if isinstance(self.screen, PanelScreen):
            self.screen.action_leave()
        else:
            self.exit()


def _exit_if_hung_up() -> None:
    """A terminal can close without a SIGHUP, and Textual then spins on its dead input for ever."""
    terminal = select.poll()
    terminal.register(sys.__stdin__ or 0, 0)
    if terminal.poll(0):
        # There is no terminal left to restore, and the console holds nothing of its own.
        os._exit(1)
