"""What the engine and the operator have done, newest last."""

import time

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Static

from rocmtune.core.session.state import Session
from rocmtune.tui.text import Piece, styled, tone_of

# Wrapping text costs by the line, so the long history is drawn only for someone who is reading it.
_EVENTS_AT_A_GLANCE = 20


class LogPanel(VerticalScroll):
    ALLOW_MAXIMIZE = True

    def __init__(self) -> None:
        super().__init__(id="log", classes="panel")
        self.border_title = "5 Events"
        self._shown: object = None

    def compose(self) -> ComposeResult:
        yield Static()

    def on_mount(self) -> None:
        self.anchor()

    def show(self, session: Session) -> None:
        events = list(session.events)[0 if self.is_maximized else -_EVENTS_AT_A_GLANCE :]
        showing = events[-1:], self.is_maximized
        if showing == self._shown:
            return
        self._shown = showing
        pieces: list[Piece] = []
        for event in events:
            clock = time.strftime("%H:%M:%S", time.localtime(event.taken_at))
            pieces.append((f"\n{clock} " if pieces else f"{clock} ", "faint"))
            pieces.append((event.text, tone_of(event.level)))
        self.query_one(Static).update(styled(self.app.current_theme, *pieces))
