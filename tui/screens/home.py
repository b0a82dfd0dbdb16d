"""What the console offers when it is given nothing: every workflow, recent sessions and samples."""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

from textual.app import ComposeResult
from textual.widgets import Footer, Static

from rocmtune import sample_sessions
from rocmtune.core import __version__
from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine.launch import launch
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import printable
from rocmtune.core.session import places, store
from rocmtune.core.session.summary import hardware_text
from rocmtune.tui import estimate_forms, keys
from rocmtune.tui.screens.base import PanelScreen
from rocmtune.tui.screens.command_output import OutputScreen, command_form
from rocmtune.tui.screens.comparison import comparison_form
from rocmtune.tui.text import Piece, tone_of
from rocmtune.tui.widgets import forms, server_forms
from rocmtune.tui.widgets.table import Column
from rocmtune.tui.widgets.table_panel import BrowsableTable

_RECENT_SHOWN = 20
_REFRESH_S = 2
_COLUMNS = [Column("", 6), Column("session", 30), Column("state", 8), Column("")]
_WORKFLOWS = [
    ("new_run", "Tune your own shapes", "a trace, a CSV or a model"),
    ("demo", "Tune the demo shapes", "SmolLM2-135M, on this machine"),
    ("new_server_run", "Tune a server", "from the command that starts it"),
    ("optimize", "Optimize a server", "settings and kernels, verified"),
    ("plan", "Plan a deployment", "estimated, with no GPU"),
    ("collect", "Collect timings", "for the estimator"),
    ("run('probe')", "Measure the roof", "of this machine"),
    ("run('doctor')", "Check this machine", "what can be tuned here"),
    ("command", "Run another command", "profile, queue, configs, replay"),
]


@dataclass(frozen=True)
class _Entry:
    cells: list[Piece]
    folder: Path | None = None
    action: str = ""


class HomeScreen(PanelScreen):
    BINDINGS = KEYS = keys.HOME
    AUTO_FOCUS = "#choices"
    PANELS = ("choices",)
    ZOOMED_WHEN_NARROW = ()
    LEGEND = "A sample opens as a copy, so that its recording stays as it is."

    def __init__(self, defaults: TuneRequest) -> None:
        super().__init__()
        self._defaults = defaults
        self._table = BrowsableTable(id="choices", title="Start or open")
        self._entries = [
            *(_offer(*workflow) for workflow in _WORKFLOWS),
            *(_describe("recent", path) for path in places.recent_sessions()[:_RECENT_SHOWN]),
            *(_describe("sample", path) for path in sample_sessions.recorded_sessions()),
        ]
        self._rows = range(len(self._entries))

    def compose(self) -> ComposeResult:
        text = f"\nrocmtune {__version__}: tunes GPU kernels and servers, and proves each gain"
        yield Static(text, id="welcome")
        yield self._table
        yield Footer(show_command_palette=False)

    def on_mount(self) -> None:
        self.set_interval(_REFRESH_S, self._look_again)

    def _look_again(self) -> None:
        for index, entry in enumerate(self._entries):
            if entry.folder and entry.cells[2][0] in ("running", "paused"):
                self._entries[index] = _describe("recent", entry.folder)
        self._draw()

    def _draw(self) -> None:
        self._table.set_rows(_COLUMNS, self._rows, lambda index: self._entries[index].cells)

    def key_escape(self) -> None:
        self._table.drop_marks_or_filter()

    def action_new_run(self) -> None:
        self.app.push_screen(forms.new_run_form(self._defaults), self.open)

    def action_new_server_run(self) -> None:
        self.app.push_screen(server_forms.new_run_form(self._defaults), self.open)

    def action_optimize(self) -> None:
        self.app.push_screen(server_forms.optimize_form(self._defaults), self.open)

    def action_plan(self) -> None:
        self.app.push_screen(estimate_forms.plan_form(), self.open)

    def action_collect(self) -> None:
        self.app.push_screen(estimate_forms.collect_form(self._defaults), self.open)

    def action_command(self) -> None:
        self.app.push_screen(command_form(), self.open)

    def action_run(self, command: str) -> None:
        self.open(OutputScreen([command]))

    async def action_demo(self) -> None:
        request = replace(self._defaults, inputs=[str(sample_sessions.DEMO_INPUT)])
        self.open(await asyncio.to_thread(launch, request))

    def action_compare_sessions(self) -> None:
        """The list has the newest first."""
        rows = self._table.marked or [self._table.selected or 0]
        second, first, *_ = [*filter(None, (self._entries[row].folder for row in rows)), None, None]
        self.app.push_screen(comparison_form(first, second), self.open)

    async def action_open(self) -> None:
        if self._table.selected is None:
            return
        entry = self._entries[self._table.selected]
        try:
            if entry.folder:
                self.open(sample_sessions.working_copy(entry.folder))
            else:
                await self.run_action(entry.action)
        except (RocmtuneError, OSError) as error:
            self.notify(printable(str(error)), severity="error", markup=False)

    def action_leave(self) -> None:
        self.app.exit()


def _offer(action: str, title: str, remark: str) -> _Entry:
    cells: list[Piece] = [("new", "primary"), (title, "strong"), ("", "plain"), (remark, "faint")]
    return _Entry(cells, action=action)


def _describe(kind: str, folder: Path) -> _Entry:
    try:
        session = store.peek(folder)
        state, remark = str(session.state), hardware_text(session.run.environment)
        remark += f", {', '.join(session.run.inputs)}"
    except RocmtuneError as error:
        state, remark = "error", str(error)
    cells: list[Piece] = [(kind, "accent"), (folder.name, "plain"), (state, tone_of(state))]
    return _Entry([*cells, (remark, "faint")], folder)
