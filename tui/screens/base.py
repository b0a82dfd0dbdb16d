"""This module defines the screen of numbered panels, from which the other screens derive."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container
from textual.message import Message
from textual.screen import Screen
from textual.widget import Widget
from textual.widgets import Footer, Static

from rocmtune.core.io.display import printable
from rocmtune.tui import keys
from rocmtune.tui.headline import TALL_ROWS
from rocmtune.tui.panels.pareto import ParetoPanel
from rocmtune.tui.preferences import Preferences
from rocmtune.tui.text import Piece, styled
from rocmtune.tui.widgets.dialogs import TextDialog, help_dialog
from rocmtune.tui.widgets.panel import Panel, State
from rocmtune.tui.widgets.table import Table
from rocmtune.tui.widgets.table_panel import TablePanel

if TYPE_CHECKING:
    from rocmtune.core.tuning.output_format import Written

_CHARACTERS_READ_PER_S = 12
_LAYOUTS_BY_WIDTH = [(0, "-narrow"), (120, "-medium"), (160, "-wide")]
_LAYOUTS_BY_HEIGHT = [(0, "-short"), (TALL_ROWS, "-tall")]


_Kind = TypeVar("_Kind", bound=Panel[Any])


@dataclass(frozen=True)
class WideOnly:
    """This marks a panel that a narrow screen has no room for, so its number zooms to it."""

    panel: type[Panel[Any]]


@dataclass(frozen=True)
class Group:
    """A group of panels shares one container, which the stylesheet lays out by its id."""

    id: str
    parts: "Sequence[LayoutPart]"


@dataclass(frozen=True)
class Play:
    """A screen opens this to have the session in the folder played back."""

    folder: Path


LayoutPart = type[Panel[Any]] | WideOnly | Group


def panels_in(parts: Sequence[LayoutPart]) -> Iterator[tuple[type[Panel[Any]], bool]]:
    """Yields each class of panel in order, and whether only a wide screen has room for it."""
    for part in parts:
        if isinstance(part, Group):
            yield from panels_in(part.parts)
        elif isinstance(part, WideOnly):
            yield part.panel, True
        else:
            yield part, False


class PanelScreen(Screen[None], Generic[State]):
    """A panel screen shows one state in a headline and in numbered panels that zoom.

    A subclass lists its panels once, in `PANELS`. Their widgets, numbers, keys and titles, and the
    order in which they are drawn, all follow from that list.
    """

    ALLOW_IN_MAXIMIZED_VIEW = "#headline, Footer"
    ESCAPE_TO_MINIMIZE = False
    HORIZONTAL_BREAKPOINTS = _LAYOUTS_BY_WIDTH
    VERTICAL_BREAKPOINTS = _LAYOUTS_BY_HEIGHT

    PANELS: ClassVar[Sequence[LayoutPart]] = ()
    KEYS: ClassVar[list[BindingType]] = []
    """This is the screen's table in `keys`. `BINDINGS` adds the panels' digits to it."""
    LEGEND: ClassVar[str]
    """The help ends with this text, in which `{id}` stands for the number of that panel."""

    @dataclass
    class Opened(Message):
        """This asks the console to show a session's folder, a launched session or a screen."""

        subject: object

    def __init_subclass__(cls, **options: Any) -> None:
        # Textual reads a class's bindings once, as the class is made.
        cls.BINDINGS = keys.with_panel_numbers(cls.KEYS, [p.ID for p, _ in panels_in(cls.PANELS)])
        super().__init_subclass__(**options)

    def __init__(self, state: State) -> None:
        super().__init__()
        self.state = state
        listed = list(panels_in(self.PANELS))
        self.panels: dict[str, Panel[State]] = {kind.ID: kind() for kind, _ in listed}
        self._wide_only = {kind.ID for kind, is_wide_only in listed if is_wide_only}
        self._headline_shown: object = None
        for number, panel in enumerate(self.panels.values(), start=1):
            panel.number = number if len(listed) > 1 else None
            panel.set_title(panel.TITLE)
            if isinstance(panel, Table):
                panel.when_moved = self._table_moved

    def compose(self) -> ComposeResult:
        yield self._top_widget()
        yield from map(self._widget_of, self.PANELS)
        yield Footer(show_command_palette=False)

    def _top_widget(self) -> Widget:
        return Static(id="headline")

    def _widget_of(self, part: LayoutPart) -> Widget:
        if isinstance(part, Group):
            return Container(*map(self._widget_of, part.parts), id=part.id)
        return self.panels[part.panel.ID if isinstance(part, WideOnly) else part.ID]

    def panel(self, kind: type[_Kind]) -> _Kind:
        """Returns the screen's panel of this class."""
        return next(each for each in self.panels.values() if isinstance(each, kind))

    def headline(self) -> list[list[Piece]]:
        """Returns the lines at the top of the screen."""
        return []

    @property
    def preferences(self) -> Preferences:
        return getattr(self.app, "preferences", None) or Preferences()

    def open(self, subject: object) -> None:
        """Asks the console to show what a form has returned, unless the form was cancelled."""
        if subject is not None:
            self.post_message(self.Opened(subject))

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self.redraw())
        self.redraw()

    def on_resize(self) -> None:
        self.call_after_refresh(self.redraw)

    def redraw(self) -> None:
        """Shows the state in the headline, and then in each panel."""
        self._draw_headline()
        for panel in self.panels.values():
            panel.show(self.state)

    def _draw_headline(self) -> None:
        lines = self.headline()
        if lines and (lines, self.app.theme) != self._headline_shown:
            self._headline_shown = lines, self.app.theme
            widget = self.query_one("#headline", Static)
            widget.styles.height = len(lines)
            texts = (styled(self.app.current_theme, *line) for line in lines)
            widget.update(Text("\n").join(texts), layout=False)

    def _table_moved(self) -> None:
        """Draws only what follows the cursor, since the next key waits for it."""
        self.state.is_following = False
        for panel in self.panels.values():
            if panel.FOLLOWS_THE_CURSOR:
                panel.show(self.state)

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
        rows = keys.help_rows(
            self.BINDINGS,
            self.preferences.keymap,
            has_table=any(isinstance(each, TablePanel) for each in self.panels.values()),
            has_numbers=len(self.panels) > 1,
        )
        numbers = {panel_id: panel.number for panel_id, panel in self.panels.items()}
        self.app.push_screen(help_dialog(rows, self.LEGEND.format_map(numbers)))

    def has_room_for(self, panel: Panel[Any]) -> bool:
        """Returns whether the panel has a place beside the others at this size of screen."""
        return panel.ID not in self._wide_only or self.has_class("-wide")

    def action_focus_panel(self, panel_id: str) -> None:
        panel = self.panels[panel_id]
        if self.maximized or not self.has_room_for(panel):
            self.maximize(panel, container=False)
        self.call_after_refresh(panel.focus)
        self.set_focus(panel)
        self.call_after_refresh(self.redraw)

    def action_zoom(self) -> None:
        if self.maximized:
            self._leave_the_zoom()
        elif self.focused:
            self.maximize(self.focused, container=False)
            self.call_after_refresh(self.redraw)

    def zoom_to(self, panel: Panel[Any]) -> None:
        """Fills the screen with the panel, and gives it the focus."""
        self.maximize(panel, container=False)
        self.action_focus_panel(panel.ID)

    def action_switch_axis(self, index: int) -> None:
        pareto = self.query_one(ParetoPanel)
        if pareto.display:
            pareto.switch_axis(index)
            self.redraw()

    def action_filter(self) -> None:
        """Opens the main table's filter from another panel.

        Otherwise, the filter's words would be taken for commands.
        """
        table = self.query_one(str(self.AUTO_FOCUS), TablePanel)
        self.action_focus_panel(table.ID)
        table.action_filter()

    def action_back(self) -> None:
        if isinstance(self.focused, TablePanel) and self.focused.drop_marks_or_filter():
            return
        if self.maximized:
            self._leave_the_zoom()
        else:
            self.state.is_following = True
            self.redraw()

    def _leave_the_zoom(self) -> None:
        zoomed = self.maximized
        self.minimize()
        if zoomed and zoomed.id in ("details", *self._wide_only):
            self.set_focus(self.query_one(str(self.AUTO_FOCUS)))
        self.call_after_refresh(self.redraw)

    def action_leave(self) -> None:
        """Returns to the screen that opened this one, or else ends the console."""
        if any(isinstance(each, PanelScreen) for each in self.app.screen_stack[:-1]):
            self.dismiss()
        else:
            self.app.exit()
