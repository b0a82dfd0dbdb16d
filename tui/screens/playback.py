"""This module turns the screen of any session into one that plays the session back."""

import asyncio
import functools
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from textual.app import ComposeResult
from textual.widgets import Static

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import duration_text
from rocmtune.core.playback.player import Player
from rocmtune.core.playback.recording import Recording
from rocmtune.tui import keys
from rocmtune.tui.screens.base import PanelScreen
from rocmtune.tui.screens.live import LiveScreen
from rocmtune.tui.text import Piece, styled

# Textual styles a screen by its first base that is a widget, which must be the session's screen.
if TYPE_CHECKING:
    _Base = LiveScreen[Any]
else:
    _Base = object

_SHORTEST_TRACK = 4


class _Playing(_Base):
    """This replaces the parts of a live screen that follow the store or steer the engine."""

    def __init__(self, recording: Recording, player: Player) -> None:
        super().__init__(recording.session)
        self.recording, self.player = recording, player
        self._shown_at: float | None = None
        self._position = Static(id="playback")

    def compose(self) -> ComposeResult:
        *above, footer = super().compose()
        yield from (*above, self._position, footer)

    def on_screen_resume(self) -> None:
        self._show_the_players_time()

    def redraw(self) -> None:
        super().redraw()
        self._draw_the_position()

    def _draw_the_position(self) -> None:
        line = _position_line(self.player, self.size.width)
        self._position.update(styled(self.app.current_theme, *line), layout=False)

    def _poll(self) -> None:
        self.player.advance()
        self._show_the_players_time()

    def _show_the_players_time(self) -> None:
        if not self.is_running:
            return
        self._polled_at = time.monotonic()
        try:
            self.recording.go_to(self.player.time_of_day)
        except RocmtuneError as error:
            self.player.is_paused = True
            self._say(str(error))
        if self._shown_at == self.player.time_of_day:
            self._draw_the_position()
        else:
            self._shown_at = self.player.time_of_day
            self.redraw()
            self._poll_took_s = time.monotonic() - self._polled_at

    def _say(self, message: str | None) -> None:
        PanelScreen._say(self, message)

    async def screen_of_part(self, kind: type[LiveScreen[Any]], folder: Path) -> LiveScreen[Any]:
        recording = self.recording
        if folder != self.session.folder:
            recording = await asyncio.to_thread(Recording, folder)
            if self.player.time_of_day < recording.timeline.start:
                raise RocmtuneError("at this point of the recording, that phase has not begun")
            recording.go_to(self.player.time_of_day)
        return playing_screen(kind, recording, self.player)

    def action_play_or_pause(self) -> None:
        self.player.toggle()
        self._show_the_players_time()

    def action_step_playback(self, direction: int) -> None:
        self.player.step(self.recording, direction)
        self._show_the_players_time()

    def action_change_speed(self, steps: int) -> None:
        self.player.change_speed(steps)
        self._show_the_players_time()

    def action_play(self) -> None:
        self.player.restart()
        self._show_the_players_time()

    def action_refuse(self) -> None:
        self._say("This is a recording, so nothing can be steered or exported from it.")

    def action_leave(self) -> None:
        PanelScreen.action_leave(self)


def playing_screen(
    kind: type[LiveScreen[Any]], recording: Recording, player: Player | None = None
) -> LiveScreen[Any]:
    """Returns a screen of this kind that plays the recording. An inner one shares the player."""
    screen: LiveScreen[Any] = _playing_kind(kind)(recording, player or Player(recording))
    return screen


@functools.cache
def _playing_kind(kind: type[LiveScreen[Any]]) -> Any:
    members = {
        "KEYS": keys.while_playing(kind.KEYS),
        "ALLOW_IN_MAXIMIZED_VIEW": f"{kind.ALLOW_IN_MAXIMIZED_VIEW}, #playback",
    }
    metaclass: Any = type(kind)
    return metaclass(f"Playing{kind.__name__}", (_Playing, kind), members)


def _position_line(player: Player, width: int) -> list[Piece]:
    timeline = player.timeline
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(player.time_of_day))
    pace = f"{'paused' if player.is_paused else 'playing'} at {player.speed:g}x"
    length = duration_text(timeline.length_s)
    before: list[Piece] = [
        (" RECORDING ", "warning"),
        (f"of {when}  ", "plain"),
        (f"{'ended' if player.has_ended else pace:<16} ", "strong"),
    ]
    after = f" {duration_text(player.position_s):>{len(length)}} of {length} "
    room = max(_SHORTEST_TRACK, width - len(after) - sum(len(text) for text, _ in before))
    played = room if player.has_ended else int(room * player.position_s / (timeline.length_s or 1))
    return [*before, ("━" * played, "warning"), ("─" * (room - played), "faint"), (after, "plain")]
