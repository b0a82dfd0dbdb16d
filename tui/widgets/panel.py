"""This module defines the interface of a panel, and the panel of scrolling text."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widget import Widget
from textual.widgets import Static

from rocmtune.core.io.display import printable
from rocmtune.tui.text import Piece, styled


@dataclass
class ScreenState:
    """A screen's state holds what its panels show, and what the operator has selected there.

    Each kind of screen has a subclass. Panels share nothing but this.
    """

    is_following: bool = field(default=True, kw_only=True)
    """The cursors follow the work in progress, until the operator moves one."""


State = TypeVar("State", bound=ScreenState)


class Panel(Widget, Generic[State], can_focus=True):
    """A panel is one titled part of a screen, which can take the focus and fill the screen.

    A screen makes each class in its `PANELS` without arguments, numbers it, and calls `show`.
    Most panels derive from `TablePanel`, `TextPanel` or `PlotPanel`.
    """

    ALLOW_MAXIMIZE = True
    DEFAULT_CLASSES = "panel"

    ID: ClassVar[str]
    """The stylesheet knows the panel by this name, which is unique on its screen."""
    TITLE: ClassVar[str]
    """The panel has this title, after its number, until it calls `set_title`."""
    FOLLOWS_THE_CURSOR: ClassVar[bool] = True
    """If this is False, a move of a cursor does not wait for the panel to be drawn."""

    def __init__(self, *children: Widget, **options: Any) -> None:
        options["id"] = self.ID
        super().__init__(*children, **options)
        self.number: int | None = None
        """The screen sets the number, unless this is its only panel."""
        self._title, self._title_shown = self.TITLE, ""

    def show(self, state: State) -> None:
        """Draws the state.

        A screen shows its panels in the order of its list. A table notes its selected row in the
        state, for the panels after it. Most calls bring nothing new, so they must cost little.
        """
        raise NotImplementedError

    def set_title(self, title: str) -> None:
        """Shows the title after the panel's number. It is never read as markup."""
        self._title = title
        text = title if self.number is None else f"{self.number} {title}"
        if remarks := self._title_remarks():
            text += f" [{', '.join(remarks)}]"
        if text != self._title_shown:
            self._title_shown, self.border_title = text, Text(printable(text))

    def _title_remarks(self) -> list[str]:
        return []


class TextPanel(VerticalScroll, Panel[State]):
    """A text panel scrolls, and lays its text out again only when that has changed."""

    ALLOW_MAXIMIZE = True

    _shown: object = None

    def compose(self) -> ComposeResult:
        yield Static()

    def set_text(self, pieces: Iterable[Piece]) -> None:
        """Shows the text."""
        listed = list(pieces)
        self.set_text_lazily(listed, lambda: listed)

    def set_text_lazily(self, key: object, pieces: Callable[[], Iterable[Piece]]) -> None:
        """Shows a text that is slow to make. `pieces` is called only if `key` has changed."""
        if (key, self.app.theme) != self._shown:
            self._shown = key, self.app.theme
            self.query_one(Static).update(styled(self.app.current_theme, *pieces()))
