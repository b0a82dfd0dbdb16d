"""The console's application. It ends with the folder of the session that it showed, if any."""

from __future__ import annotations

import functools
import os
import select
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len
from rich.segment import Segment
from textual.app import App, SystemCommand
from textual.color import Color
from textual.filter import LineFilter, Monochrome, NoColor
from textual.screen import Screen

from rocmtune import themes
from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine.launch import Launched
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import printable
from rocmtune.core.session.forecast import Forecast
from rocmtune.core.session.state import Session
from rocmtune.tui import keys
from rocmtune.tui.preferences import Preferences
from rocmtune.tui.screens.base import PanelScreen
from rocmtune.tui.screens.loading import LoadingScreen
from rocmtune.tui.type_ahead import TypeAheadApp
from rocmtune.tui.widgets.table_panel import BrowsableTable

if TYPE_CHECKING:
    from rocmtune.core.planning.plan import PlanRequest

_SPARKS, _LEVELS = "▁▂▃▄▅▆▇█", "__.-=+*#"
_KNOWN = dict(zip(_SPARKS, _LEVELS, strict=True)) | dict(
    zip("─━│┃░…·°⏎▼⠀", "-=||.~. <v ", strict=True)
)
_BY_NAME = {"BOX DRAWINGS": "+", "BRAILLE": ".", "BLOCK": "#", "ARROW": ">"}


class AsciiFilter(LineFilter):
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [
            each if each.text.isascii() else each._replace(text="".join(map(_plain, each.text)))
            for each in segments
        ]


@functools.cache
def _plain(character: str) -> str:
    """Of the same width."""
    if character in _KNOWN or character.isascii():
        return _KNOWN.get(character, character)
    name = unicodedata.name(character, "")
    unaccented = unicodedata.normalize("NFKD", character)[0]
    usual = unaccented if unaccented.isascii() else "?"
    return next((mark for word, mark in _BY_NAME.items() if word in name), usual) * cell_len(
        character
    )


def commands_of(
    app: App[Any], screen: Screen[Any], keymap: dict[str, str], themes: list[str]
) -> Iterator[SystemCommand]:
    table = screen.focused if isinstance(screen.focused, BrowsableTable) else None
    for owner, bindings in ((screen, getattr(screen, "KEYS", [])), (table, keys.TABLE)):
        for binding in keys.bindings_in(bindings) if owner else ():
            if binding.tooltip and binding.id != "palette":
                key = keys.shown(keys.keys_of(binding, keymap)[0])
                action = partial(app.run_action, binding.action, owner)
                remark = f"{key}  (console.toml calls it {binding.id})".replace("[", "\\[")
                yield SystemCommand(binding.tooltip, remark, action)
    for name in themes:
        yield SystemCommand(
            f"Theme: {name}", "until you leave", partial(setattr, app, "theme", name)
        )


def home(defaults: TuneRequest) -> PanelScreen:
    from rocmtune.tui.screens.home import HomeScreen

    return HomeScreen(defaults)


def of_a_plan(forecast: Forecast, request: PlanRequest | None = None) -> PanelScreen:
    from rocmtune.tui.screens.plan import PlanScreen

    return PlanScreen(forecast, request)


def of_a_session(session: Session) -> PanelScreen:
    if session.forecast and session.settings.evaluation == "model":
        return of_a_plan(session.forecast)
    if session.phases:
        from rocmtune.tui.screens.optimize import PhasesScreen

        return PhasesScreen(session)
    if target := session.server_target:
        from rocmtune.tui.screens.server import ServerScreen

        return ServerScreen(session, target)
    from rocmtune.tui.screens.kernels import SessionScreen

    return SessionScreen(session)


_HANG_UP_CHECK_S = 0.5
_NOTES_SHOWN = 3


class Console(TypeAheadApp[Path]):
    TITLE = "rocmtune"
    CSS_PATH = themes.STYLESHEET

    def __init__(
        self,
        session: Session | Path | None = None,
        notes: Sequence[str] = (),
        *,
        defaults: TuneRequest | None = None,
        preferences: Preferences | None = None,
        plan: tuple[Forecast, PlanRequest] | None = None,
    ) -> None:
        self.preferences = preferences or Preferences()
        self._own_filters: list[LineFilter] = [AsciiFilter()] * self.preferences.is_ascii
        super().__init__()
        self._own_filters += [NoColor()] * self.no_color
        self._first_session, self._first_notes, self._plan = session, notes, plan
        self.failure: RocmtuneError | None = None
        """Why the first session could not be read."""
        self._defaults = defaults or TuneRequest()
        self._themes = themes.THEMES | {self.preferences.theme.name: self.preferences.theme}
        for theme in self._themes.values():
            self.register_theme(theme)
        self.theme = self.preferences.theme.name
        self.animation_level = "none"

    def on_mount(self) -> None:
        if not self.is_headless:
            self.set_interval(_HANG_UP_CHECK_S, _exit_if_hung_up)
        if self.preferences.keymap:
            self.set_keymap(self.preferences.keymap)
        if self._plan:
            self.push_screen(of_a_plan(*self._plan))
        elif self._first_session:
            self._show(self._first_session, self._first_notes)
        else:
            self.push_screen(home(self._defaults))

    def get_line_filters(self) -> Sequence[LineFilter]:
        # Monochrome keeps shades of grey, which are colours too, and fails on a plot's blank cells.
        usual = [each for each in super().get_line_filters() if not isinstance(each, Monochrome)]
        return [*usual, *self._own_filters]

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        return commands_of(self, screen, self.preferences.keymap, list(self._themes))

    def on_panel_screen_opened(self, message: PanelScreen.Opened) -> None:
        match message.subject:
            case Launched() as launched:
                self._show(launched.folder, launched.notes)
            case Path() as folder:
                self._show(folder, [])
            case Screen() as screen:
                self.push_screen(screen)

    def _show(self, session: Session | Path | RocmtuneError | None, notes: Sequence[str]) -> None:
        if isinstance(session, Path):
            self.push_screen(LoadingScreen(session), lambda read: self._show(read, notes))
            return
        if not isinstance(session, Session):
            if len(self.screen_stack) == 1:
                self.failure = session
                self.exit()
            else:
                self.notify(printable(str(session)), severity="error", markup=False)
            return
        self.push_screen(of_a_session(session))
        for note in notes[:_NOTES_SHOWN]:
            self.notify(printable(note), severity="warning", markup=False, timeout=10)

    def action_home(self) -> None:
        while len(self.screen_stack) > 1:
            self.pop_screen()
        # The first session's folder was for that session alone.
        defaults = TuneRequest(overrides=self._defaults.overrides)
        self.push_screen(home(defaults))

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
