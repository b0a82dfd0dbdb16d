"""This module runs the rocmtune commands that have no screen of their own."""

import asyncio
import contextlib
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from rocmtune.core.errors import InputError
from rocmtune.tui import keys
from rocmtune.tui.screens.base import PanelScreen
from rocmtune.tui.text import Piece
from rocmtune.tui.widgets import forms
from rocmtune.tui.widgets.dialogs import Field, FormDialog
from rocmtune.tui.widgets.panel import ScreenState, TextPanel

_PROGRAM = "import sys; sys.path.pop(0); from rocmtune.cli.main import main; main()"
_LINES_SHOWN = 500
_MOST_BYTES_KEPT = 32 << 20


@dataclass
class OutputState(ScreenState):
    """The state of a command's screen holds the end of what the command has printed."""

    output: bytearray = field(default_factory=bytearray)
    """This has both streams, in the order of their arrival."""


class OutputPanel(TextPanel[OutputState]):
    """This panel shows the last lines of a command's output."""

    ID = "details"
    TITLE = "Output"

    def show(self, state: OutputState) -> None:
        lines = state.output[-_LINES_SHOWN * 400 :].decode(errors="replace").splitlines()
        self.set_text([("\n".join(lines[-_LINES_SHOWN:]), "plain")])
        self.scroll_end(animate=False, x_axis=False)


class OutputScreen(PanelScreen[OutputState]):
    """This screen runs a command, shows what it prints, and ends it when the screen closes."""

    PANELS = (OutputPanel,)
    KEYS = keys.OUTPUT
    AUTO_FOCUS = "#details"
    LEGEND = "Leaving ends the command, but not a session that it has started."

    def __init__(self, arguments: Sequence[str]) -> None:
        super().__init__(OutputState())
        self._arguments = arguments
        self._status: int | None = None
        self._stdout = bytearray()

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
                self.redraw()

        try:
            data = read(process.stdout, self._stdout, self.state.output)
            await asyncio.gather(data, read(process.stderr, self.state.output))
            self._status = await process.wait()
            self.redraw()
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGHUP)

    def redraw(self) -> None:
        # A closing screen loses its panels before its worker is cancelled.
        if self.is_running:
            super().redraw()

    def headline(self) -> list[list[Piece]]:
        words: dict[int | None, Piece] = {None: ("RUNNING", "primary"), 0: ("FINISHED", "success")}
        word, tone = words.get(self._status, ("FAILED", "error"))
        return [[(f" {word} ", tone), (f" {shlex.join(['rocmtune', *self._arguments])}", "strong")]]

    def action_export(self) -> None:
        form = forms.text_form("output.txt", self._stdout.decode(errors="replace"))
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
