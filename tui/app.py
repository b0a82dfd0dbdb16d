"""This module holds the console's application, which opens screens and filters their output."""

from __future__ import annotations

import functools
import os
import pkgutil
import select
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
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
from rocmtune.core.session import store
from rocmtune.core.session.forecast import Forecast
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.modes import mode_of
from rocmtune.tui import keys
from rocmtune.tui.preferences import Preferences
from rocmtune.tui.screens.base import PanelScreen, Play
from rocmtune.tui.screens.loading import LoadingScreen
from rocmtune.tui.text import SPARKS
from rocmtune.tui.type_ahead import TypeAheadApp
from rocmtune.tui.widgets.table_panel import TablePanel

if TYPE_CHECKING:
    from rocmtune.core.planning.plan import PlanRequest

SCREEN_OF_MODE = {
    "kernels": "rocmtune.tui.screens.kernels:KernelsScreen",
    "server": "rocmtune.tui.screens.server:ServerScreen",
    "optimize": "rocmtune.tui.screens.optimize:OptimizeScreen",
}
"""A screen is imported only when it is needed, so that the console starts sooner."""

_HANG_UP_CHECK_S = 0.5
_NOTES_SHOWN = 3
_ASCII_OF = dict(zip(SPARKS, "__.-=+*#", strict=True)) | dict(
    zip("─━│┃░…·°⏎▼⠀■●", "-=||.~. <v #o", strict=True)
)
_ASCII_BY_NAME = {"BOX DRAWINGS": "+", "BRAILLE": ".", "BLOCK": "#", "ARROW": ">"}


class Console(TypeAheadApp[Path]):
    """The console shows a session, a plan or the first screen.

    It ends with the folder of the session that it showed, if any.
    """

    TITLE = "rocmtune"
    CSS_PATH = themes.STYLESHEET

    def __init__(
        self,
        session: Session | Path | Play | None = None,
        notes: Sequence[str] = (),
        *,
        defaults: TuneRequest | None = None,
        preferences: Preferences | None = None,
        plan: tuple[Forecast, PlanRequest] | None = None,
    ) -> None:
        self.preferences = preferences or Preferences()
        self._own_filters: list[LineFilter] = [AsciiFilter()] if self.preferences.is_ascii else []
        super().__init__()
        if self.no_color:
            self._own_filters.append(NoColor())
        self._first_session, self._first_notes, self._plan = session, notes, plan
        self.failure: RocmtuneError | None = None
        """This says why the first session could not be read."""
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
            self.push_screen(_plan_screen(*self._plan))
        elif self._first_session:
            self._show(self._first_session, self._first_notes)
        else:
            self.push_screen(_home_screen(self._defaults))

    def get_line_filters(self) -> Sequence[LineFilter]:
        # Monochrome keeps shades of grey, which are colours too, and fails on a plot's blank cells.
        usual = [each for each in super().get_line_filters() if not isinstance(each, Monochrome)]
        return [*usual, *self._own_filters]

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        return _palette_commands(self, screen, self.preferences.keymap, list(self._themes))

    def on_panel_screen_opened(self, message: PanelScreen.Opened) -> None:
        match message.subject:
            case Launched() as launched:
                self._show(launched.folder, launched.notes)
            case Path() | Play() as session:
                self._show(session, [])
            case Screen() as screen:
                self.push_screen(screen)

    def _play(self, folder: Path) -> None:
        # Imported here so that the console starts without them.
        from rocmtune.core.playback.recording import Recording
        from rocmtune.tui.screens.playback import playing_screen

        def begin(read: Recording | RocmtuneError | None) -> None:
            if isinstance(read, Recording):
                self.push_screen(playing_screen(_kind_of_screen(read.session), read))
            else:
                self._show(read, [])

        self.push_screen(LoadingScreen(folder, Recording), begin)

    def _show(
        self, session: Session | Path | Play | RocmtuneError | None, notes: Sequence[str]
    ) -> None:
        if isinstance(session, Play):
            self._play(session.folder)
            return
        if isinstance(session, Path):
            loading = LoadingScreen(session, store.load)
            self.push_screen(loading, lambda read: self._show(read, notes))
            return
        if not isinstance(session, Session):
            if len(self.screen_stack) == 1:
                self.failure = session
                self.exit()
            else:
                self.notify(printable(str(session)), severity="error", markup=False)
            return
        self.push_screen(screen_of(session))
        for note in notes[:_NOTES_SHOWN]:
            self.notify(printable(note), severity="warning", markup=False, timeout=10)

    def action_home(self) -> None:
        while len(self.screen_stack) > 1:
            self.pop_screen()
        # The first session's folder was for that session alone.
        defaults = TuneRequest(overrides=self._defaults.overrides)
        self.push_screen(_home_screen(defaults))

    async def action_quit(self) -> None:
        """Leaves as `q` does, so that Ctrl+Q asks the same question."""
        if isinstance(self.screen, PanelScreen):
            self.screen.action_leave()
        else:
            self.exit()


def _exit_if_hung_up() -> None:
    """Ends the process if its terminal has closed.

    A terminal can close without a SIGHUP, and Textual then spins on its dead input for ever.
    """
    terminal = select.poll()
    terminal.register(sys.__stdin__ or 0, 0)
    if terminal.poll(0):
        # There is no terminal left to restore, and the console holds nothing of its own.
        os._exit(1)


def screen_of(session: Session) -> PanelScreen[Any]:
    """Returns a new screen for the session's mode, or its plan's if nothing is to be measured."""
    if session.forecast and session.settings.evaluation == "model":
        return _plan_screen(session.forecast)
    screen: PanelScreen[Any] = _kind_of_screen(session)(session)
    return screen


def _kind_of_screen(session: Session) -> Any:
    return pkgutil.resolve_name(SCREEN_OF_MODE[mode_of(session).name])


def _home_screen(defaults: TuneRequest) -> PanelScreen[Any]:
    from rocmtune.tui.screens.home import HomeScreen

    return HomeScreen(defaults)


def _plan_screen(forecast: Forecast, request: PlanRequest | None = None) -> PanelScreen[Any]:
    from rocmtune.tui.screens.plan import PlanScreen

    return PlanScreen(forecast, request)


def _palette_commands(
    app: App[Any], screen: Screen[Any], keymap: dict[str, str], theme_names: list[str]
) -> Iterator[SystemCommand]:
    """Yields the palette's entries: the actions of the screen and of its table, and the themes."""
    table = screen.focused if isinstance(screen.focused, TablePanel) else None
    for owner, bindings in (
        (screen, screen.BINDINGS if isinstance(screen, PanelScreen) else []),
        (table, keys.TABLE),
    ):
        for binding in keys.bindings_in(bindings) if owner else ():
            if binding.tooltip and binding.id != "palette":
                key = keys.shown(keys.keys_of(binding, keymap)[0])
                action = functools.partial(app.run_action, binding.action, owner)
                remark = f"{key}  (console.toml calls it {binding.id})".replace("[", "\\[")
                yield SystemCommand(binding.tooltip, remark, action)
    for name in theme_names:
        yield SystemCommand(
            f"Theme: {name}", "until you leave", functools.partial(setattr, app, "theme", name)
        )


class AsciiFilter(LineFilter):
    """This filter draws the console in ASCII, for terminals and fonts that have nothing else."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [
            each if each.text.isascii() else each._replace(text="".join(map(_as_ascii, each.text)))
            for each in segments
        ]


@functools.cache
def _as_ascii(character: str) -> str:
    """Returns ASCII of the same width that stands in for the character."""
    if character in _ASCII_OF or character.isascii():
        return _ASCII_OF.get(character, character)
    name = unicodedata.name(character, "")
    unaccented = unicodedata.normalize("NFKD", character)[0]
    usual = unaccented if unaccented.isascii() else "?"
    return next((mark for word, mark in _ASCII_BY_NAME.items() if word in name), usual) * cell_len(
        character
    )
