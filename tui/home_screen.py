"""What the console offers when it is given nothing: a new run, recent sessions and the samples."""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

from textual.app import ComposeResult
from textual.message import Message
from textual.screen import Screen
from textual.widgets import Footer, Static

from rocmtune import sample_sessions
from rocmtune.core import __version__
from rocmtune.core.engine.launch import Launched, TuneRequest, launch
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.formats.display import printable
from rocmtune.core.session import places, store
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import hardware_text
from rocmtune.tui import forms, keys, server_forms
from rocmtune.tui.dialogs import help_dialog
from rocmtune.tui.table import Column, Table
from rocmtune.tui.text import Piece, tone_of

_RECENT_SHOWN = 20
_COLUMNS = [Column("", 6), Column("session", 30), Column("state", 8), Column("")]
_NEW_RUN, _DEMO, _NEW_SERVER_RUN, _OPTIMIZE = range(4)


@dataclass(frozen=True)
class _Entry:
    cells: list[Piece]
    folder: Path | None = None


class HomeScreen(Screen[None]):
    BINDINGS = keys.HOME

    @dataclass
    class Chosen(Message):
        session: Session
        notes: list[str]

    def __init__(self, defaults: TuneRequest) -> None:
        super().__init__()
        self._defaults = defaults
        self._entries = [
            _offer("Tune your own shapes", "a trace, a CSV or a model"),
            _offer("Tune the demo shapes", "SmolLM2-135M, on this machine"),
            _offer("Tune a server", "from the command that starts it"),
            _offer("Optimize a server", "settings and kernels, verified and bundled"),
            *(_describe("recent", path) for path in places.recent_sessions()[:_RECENT_SHOWN]),
            *(_describe("sample", path) for path in sample_sessions.recorded_sessions()),
        ]

    def compose(self) -> ComposeResult:
        yield Static(
            f"\nrocmtune {__version__}: tunes GPU kernels and servers, and proves each gain",
            id="welcome",
        )
        yield Table(id="choices", title="Start or open")
        yield Footer()

    def on_mount(self) -> None:
        rows = range(len(self._entries))
        self.query_one(Table).set_rows(_COLUMNS, rows, lambda index: self._entries[index].cells)

    def action_help(self) -> None:
        self.app.push_screen(help_dialog(keys.help_rows(keys.HOME)))

    def action_new_run(self) -> None:
        self.app.push_screen(forms.new_run_form(self._defaults), self._show_launched)

    def action_new_server_run(self) -> None:
        self.app.push_screen(server_forms.new_run_form(self._defaults), self._show_launched)

    def action_optimize(self) -> None:
        self.app.push_screen(server_forms.optimize_form(self._defaults), self._show_launched)

    async def action_open(self) -> None:
        index = self.query_one(Table).selected or _NEW_RUN
        try:
            if folder := self._entries[index].folder:
                self.post_message(self.Chosen(store.load(sample_sessions.working_copy(folder)), []))
            elif index == _DEMO:
                request = replace(self._defaults, inputs=[str(sample_sessions.DEMO_INPUT)])
                self._show_launched(await asyncio.to_thread(launch, request))
            elif index == _NEW_SERVER_RUN:
                self.action_new_server_run()
            elif index == _OPTIMIZE:
                self.action_optimize()
            else:
                self.action_new_run()
        except (RocmtuneError, OSError) as error:
            self.notify(printable(str(error)), severity="error", markup=False)

    def _show_launched(self, launched: Launched | None) -> None:
        if launched:
            self.post_message(self.Chosen(store.load(launched.folder), launched.notes))


def _offer(title: str, remark: str) -> _Entry:
    return _Entry([("new", "primary"), (title, "strong"), ("", "plain"), (remark, "faint")])


def _describe(kind: str, folder: Path) -> _Entry:
    try:
        session = store.peek(folder)
        state, remark = str(session.state), hardware_text(session.run.environment)
        remark += f", {', '.join(session.run.inputs)}"
    except RocmtuneError as error:
        state, remark = "error", str(error)
    cells: list[Piece] = [(kind, "accent"), (folder.name, "plain"), (state, tone_of(state))]
    return _Entry([*cells, (remark, "faint")], folder)
