"""A screen of numbered panels that zoom, with help and messages."""

from typing import ClassVar

from textual.binding import BindingType
from textual.screen import Screen
from textual.widget import Widget

from rocmtune.core.exporting import Written
from rocmtune.core.formats.display import printable
from rocmtune.tui import keys
from rocmtune.tui.dialogs import TextDialog, help_dialog
from rocmtune.tui.panels.pareto import ParetoPanel
from rocmtune.tui.table import Table

_CHARACTERS_READ_PER_S = 12
_LAYOUTS_BY_WIDTH = [(0, "-narrow"), (160, "-wide")]


class PanelScreen(Screen[None]):
    ALLOW_IN_MAXIMIZED_VIEW = "#headline, Footer"
    ESCAPE_TO_MINIMIZE = False
    HORIZONTAL_BREAKPOINTS = _LAYOUTS_BY_WIDTH
    KEYS: ClassVar[list[BindingType]]
    LEGEND: ClassVar[str]
    PANELS: ClassVar[tuple[str, ...]]
    ZOOMED_WHEN_NARROW: ClassVar[tuple[str, ...]]
    """Those that a narrow screen has no room for beside the rest."""

    def __init__(self) -> None:
        super().__init__()
        self._is_following = True

    def on_mount(self) -> None:
        self._draw()

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def on_table_moved(self, event: Table.Moved) -> None:
        self._is_following = False
        self._draw()

    def _draw(self) -> None:
        raise NotImplementedError

    def _say(self, message: str | None) -> None:
        if message:
            self.app.clear_notifications()
            reading_s = max(3, len(message) / _CHARACTERS_READ_PER_S)
            self.notify(printable(message), markup=False, timeout=reading_s)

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
        raise NotImplementedError
