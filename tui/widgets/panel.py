"""A panel of scrolling text, which is laid out again only when what it shows has changed."""

from collections.abc import Callable, Iterable

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Static

from rocmtune.tui.text import Piece, styled


class TextPanel(VerticalScroll):
    ALLOW_MAXIMIZE = True

    def __init__(self, *, id: str, title: str) -> None:
        super().__init__(id=id, classes="panel")
        self.border_title = title
        self._shown: object = None

    def compose(self) -> ComposeResult:
        yield Static()

    def set_text(self, subject: object, pieces: Callable[[], Iterable[Piece]]) -> None:
        if (subject, self.app.theme) != self._shown:
            self._shown = subject, self.app.theme
            self.query_one(Static).update(styled(self.app.current_theme, *pieces()))
