"""A screen of numbered panels that zoom, with help and messages."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from textual.binding import BindingType
from textual.message import Message
from textual.screen import Screen
from textual.widget import Widget

from rocmtune.core.io.display import printable
from rocmtune.tui import keys
from rocmtune.tui.panels.pareto import ParetoPanel
from rocmtune.tui.preferences import Preferences
from rocmtune.tui.widgets.dialogs import TextDialog, help_dialog
from rocmtune.tui.widgets.table import Table
from rocmtune.tui.widgets.table_panel import BrowsableTable

if TYPE_CHECKING:
    from rocmtune.core.reports.export_formats import Written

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

    @dataclass
    class Opened(Message):
        """A session's folder, one that was just launched, or a screen."""

        subject: object

    def __init__(self) -> None:
        super().__init__()
        self._is_following = True

    @property
    def preferences(self) -> Preferences:
        return getattr(self.app, "preferences", None) or Preferences()

    def open(self, subject: object) -> None:
        if subject is not None:
            self.post_message(self.Opened(subject))

    def on_mount(self) -> None:
        for table in self.query(Table):
            table.when_moved = self._table_moved
        self.app.theme_changed_signal.subscribe(self, lambda _: self._draw())
        self._draw()

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def _table_moved(self) -> None:
        self._is_following = False
        self._draw_selection()

    def _draw(self) -> None:
        raise NotImplementedError

    def _draw_selection(self) -> None:
        """What follows the cursor. The next key waits for it."""
        self._draw()

    def _say(self, message: str | None) -> None:
        if message:
            self.app.clear_notifications()
            reading_s = max(3, len(message) / _CHARACTERS_READ_PER_S)
            self.notify(printable(message), markup=False, timeout=reading_s)

    def _exported(self, written: "Written | None") -> None:
        if written and written.activation:
            warnings = [f"warning: {warning}" for warning in written.warnings]
            lines = [f"{written.text}; to load it:", "", *written.activation, "", *warnings]
            self.app.push_screen(TextDialog("Exported (esc closes)", "\n".join(lines).strip()))
        elif written:
            self._say("; ".join([written.text, *written.warnings]))

    def action_help(self) -> None:
        self.app.push_screen(
            help_dialog(keys.help_rows(self.KEYS, self.preferences.keymap), self.LEGEND)
        )

    def action_focus_panel(self, number: int) -> None:
        panel = self.query_one(f"#{self.PANELS[number - 1]}")
        if self.maximized or (panel.id in self.ZOOMED_WHEN_NARROW and self.has_class("-narrow")):
            self.maximize(panel, container=False)
        self.call_after_refresh(panel.focus)
        self.set_focus(panel)
        self.call_after_refresh(self._draw)

    def action_zoom(self) -> None:
        if self.maximized:
            self._leave_the_zoom()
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

    def action_filter(self) -> None:
        """Outside a table too, or what is typed next would be taken for commands."""
        table = self.query_one(str(self.AUTO_FOCUS), BrowsableTable)
        self.action_focus_panel(self.PANELS.index(table.id or "") + 1)
        table.action_filter()

    def action_back(self) -> None:
        if isinstance(self.focused, BrowsableTable) and self.focused.drop_marks_or_filter():
            return
        if self.maximized:
            self._leave_the_zoom()
        else:
            self._is_following = True
            self._draw()

    def _leave_the_zoom(self) -> None:
        zoomed = self.maximized
        self.minimize()
        if zoomed and zoomed.id in ("details", *self.ZOOMED_WHEN_NARROW):
            self.set_focus(self.query_one(str(self.AUTO_FOCUS)))
        self.call_after_refresh(self._draw)

    def action_leave(self) -> None:
        """To the screen that opened it, if any."""
        if any(isinstance(each, PanelScreen) for each in self.app.screen_stack[:-1]):
            self.dismiss()
        else:
            self.app.exit()
