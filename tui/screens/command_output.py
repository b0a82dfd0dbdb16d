"""Runs a rocmtune command that has no screen of its own, and shows what it prints."""

import asyncio
import contextlib
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence

from textual.app import ComposeResult
from textual.widgets import Footer, Static

from rocmtune.core.errors import InputError
from rocmtune.tui import keys
from rocmtune.tui.screens.base import PanelScreen
from rocmtune.tui.text import Piece, styled
from rocmtune.tui.widgets import forms
from rocmtune.tui.widgets.dialogs import Field, FormDialog
from rocmtune.tui.widgets.panel import TextPanel

_PROGRAM = "import sys; sys.path.pop(0); from rocmtune.cli.main import main; main()"
_LINES_SHOWN = 500
_MOST_BYTES_KEPT = 32 << 20


class OutputScreen(PanelScreen):
    BINDINGS = KEYS = keys.OUTPUT
    AUTO_FOCUS = "#details"
    PANELS = ("details",)
    ZOOMED_WHEN_NARROW = ()
    LEGEND = "Leaving ends the command, but not a session that it has started."

    def __init__(self, arguments: Sequence[str]) -> None:
        super().__init__()
        self._arguments = arguments
        self._status: int | None = None
        self._data, self._everything = bytearray(), bytearray()

    def compose(self) -> ComposeResult:
        yield Static(id="headline")
        yield TextPanel(id="details", title="Output")
        yield Footer(show_command_palette=False)

    def on_mount(self) -> None:
        self.run_worker(self._run())

    async def _run(self) -> None:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", _PROGRAM, *self._arguments),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )

        async def read(stream: asyncio.StreamReader | None, *buffers: bytearray) -> None:
            while stream and (data := await stream.read(1 << 16)):
                for buffer in buffers:
                    buffer += data
                    del buffer[:-_MOST_BYTES_KEPT]
                self._draw()

        try:
            data = read(process.stdout, self._data, self._everything)
            await asyncio.gather(data, read(process.stderr, self._everything))
            self._status = await process.wait()
            self._draw()
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGHUP)

    def _draw(self) -> None:
        if not self.is_running:
            return  # A closing screen loses its panels before its worker is cancelled.
        states: dict[int | None, Piece] = {None: ("RUNNING", "primary"), 0: ("FINISHED", "success")}
        state, tone = states.get(self._status, ("FAILED", "error"))
        heading = styled(
            self.app.current_theme,
            (f" {state} ", tone),
            (f" {shlex.join(['rocmtune', *self._arguments])}", "strong"),
        )
        self.query_one("#headline", Static).update(heading)
        lines = self._everything[-_LINES_SHOWN * 400 :].decode(errors="replace").splitlines()
        pieces: list[Piece] = [("\n".join(lines[-_LINES_SHOWN:]), "plain")]
        self.query_one(TextPanel).set_text(pieces, lambda: pieces)
        self.query_one(TextPanel).scroll_end(animate=False, x_axis=False)

    def action_export(self) -> None:
        form = forms.text_form("output.txt", self._data.decode(errors="replace"))
        self.app.push_screen(form, self._say)


def command_form() -> FormDialog[OutputScreen]:
    def submit(values: dict[str, str]) -> OutputScreen:
        try:
            words = [forms.expanded(word) for word in shlex.split(values["command"])]
        except ValueError as error:
            raise InputError(f"the command has {str(error).lower()}") from None
        return OutputScreen(words[words[:1] == ["rocmtune"] :] or ["--help"])

    fields = [Field("command", placeholder="queue trace.json.gz; or nothing, for the list")]
    hint = "Such as profile, queue, configs, replay, estimate or perfdb.\nNo shell runs it."
    return FormDialog("Run a rocmtune command", fields, hint, submit)
