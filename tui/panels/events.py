"""This module holds the panel of a session's events."""

import time
from collections.abc import Iterator, Sequence

from rocmtune.core.session.records import Event
from rocmtune.tui.panels.state import SessionState
from rocmtune.tui.text import Piece, tone_of
from rocmtune.tui.widgets.panel import TextPanel

# Wrapping text costs by the line, so the long history is drawn only for someone who is reading it.
_EVENTS_AT_A_GLANCE = 20


class EventsPanel(TextPanel[SessionState]):
    """This panel lists what the engine and the operator have done, newest last."""

    ID = "log"
    TITLE = "Events"
    FOLLOWS_THE_CURSOR = False

    def on_mount(self) -> None:
        self.anchor()

    def show(self, state: SessionState) -> None:
        events = list(state.session.events)[0 if self.is_maximized else -_EVENTS_AT_A_GLANCE :]
        self.set_text_lazily((events[-1:], self.is_maximized), lambda: _lines(events))


def _lines(events: Sequence[Event]) -> Iterator[Piece]:
    for index, event in enumerate(events):
        clock = time.strftime("%H:%M:%S", time.localtime(event.taken_at))
        yield f"\n{clock} " if index else f"{clock} ", "faint"
        yield event.text, tone_of(event.level)
