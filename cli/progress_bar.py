"""Draws one progress bar on standard error, if that is a terminal."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TextIO, cast

from rocmtune.cli.running import say
from rocmtune.core.io import progress
from rocmtune.core.io.display import duration_text, first_line, printable

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

_DRAW_EVERY_S = 0.25
_LEAST_TO_JUDGE_THE_PACE_S = 1.0
_FIGURES_WIDTH = 36
_WIDEST_BAR = 60


class ProgressBar:
    """The bar has a line on what is being done, and one with the share and the times.

    It is removed when the work ends, so what stays on the terminal is what a pipe would get.
    """

    def __init__(self, live: "Live | None") -> None:
        self._live = live
        self._task = progress.Task("")
        self._began_at = time.monotonic()
        self._drawn_at = -math.inf
        self._clock_text: str | None = None

    @property
    def is_shown(self) -> bool:
        return self._live is not None and _is_in_the_foreground()

    def say(self, text: str) -> None:
        """Prints a line that stays, above the bar."""
        if self._live and self._live.is_started and self.is_shown:
            self._live.console.out(printable(text), highlight=False)
        else:
            say(text)

    def show(self, task: progress.Task, clock_text: str | None = None) -> None:
        """Shows how far the task is. Without `clock_text`, the times come from its own pace."""
        now, is_new = time.monotonic(), task is not self._task
        if is_new:
            self._task, self._began_at = task, now
        self._clock_text = clock_text
        if self._live is None or not (is_new or now - self._drawn_at > _DRAW_EVERY_S):
            return
        self._drawn_at = now
        if self.is_shown:
            self._live.start()
            # A process that is killed or suspended would leave the shell without a cursor.
            self._live.console.show_cursor(True)
            self._live.refresh()

    def __rich__(self) -> "RenderableType":
        from rich import progress_bar
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text

        task, width = self._task, self._live.console.width if self._live else 0
        share = min(task.done / task.total, 1) if task.total else None
        bar = progress_bar.ProgressBar(
            None if share is None else 1,
            share or 0,
            min(max(width - _FIGURES_WIDTH, 4), _WIDEST_BAR),
            complete_style="cyan",
            pulse_style="cyan",
        )
        figures = "" if share is None else f"{math.floor(100 * share):3}%  "
        line = Table.grid(padding=(0, 1))
        line.add_row(
            bar, Text(figures + (self._clock_text or self._pace_text(share)), no_wrap=True)
        )
        text = Text(printable(first_line(task.text)), "bold", no_wrap=True, overflow="ellipsis")
        return Group(text, line)

    def _pace_text(self, share: float | None) -> str:
        elapsed_s = time.monotonic() - self._began_at
        if not share or share == 1 or elapsed_s < _LEAST_TO_JUDGE_THE_PACE_S:
            return duration_text(elapsed_s)
        return clock_text(elapsed_s, elapsed_s * (1 - share) / share)


def clock_text(elapsed_s: float, left_s: float | None, *, is_a_limit: bool = False) -> str:
    if left_s is None:
        return duration_text(elapsed_s)
    bound = "at most" if is_a_limit else "about"
    return f"{duration_text(elapsed_s)}, {bound} {duration_text(math.ceil(left_s))} left"


@contextlib.contextmanager
def progress_bar(*, moves_by_itself: bool = True) -> Iterator[ProgressBar]:
    """Gives a bar, which also shows any task that the core begins meanwhile.

    A thread keeps its clock moving. Work that forks must do without that.
    """
    live = _live_display(has_a_thread=moves_by_itself)
    bar = ProgressBar(live)
    if live is None:
        yield bar
        return
    live.update(bar)
    try:
        with progress.listening(bar.show):
            yield bar
    finally:
        live.stop()


def _live_display(*, has_a_thread: bool) -> "Live | None":
    if not sys.stderr.isatty():
        return None
    # Imported here so that a command in a script starts without them.
    from rich.console import Console
    from rich.live import Live

    console = Console(file=cast(TextIO, _ForegroundOnly()))
    if not console.is_interactive:
        return None
    return Live(
        console=console,
        auto_refresh=has_a_thread,
        refresh_per_second=2,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )


class _ForegroundOnly:
    """This is standard error, but silent in a background job, which would draw over the prompt."""

    def write(self, text: str) -> int:
        return sys.stderr.write(text) if _is_in_the_foreground() else len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


def _is_in_the_foreground() -> bool:
    try:
        return os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    except OSError:
        return True  # The terminal is not this process's own, so no shell shares it.
