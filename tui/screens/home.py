"""This module holds the first screen, and its forms that plan and that collect timings."""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

from textual.widget import Widget
from textual.widgets import Static

from rocmtune import sample_sessions
from rocmtune.core import __version__
from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine.launch import Launched, launch
from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.estimate import collection, system
from rocmtune.core.estimate.collection import Collection
from rocmtune.core.estimate.deployment import FRAMEWORKS, Demand
from rocmtune.core.io.display import parse_counts, printable
from rocmtune.core.planning.plan import PlanRequest, plan
from rocmtune.core.session import places, store
from rocmtune.core.session.summary import hardware_text
from rocmtune.tui import keys
from rocmtune.tui.screens.base import PanelScreen
from rocmtune.tui.screens.command_output import OutputScreen, command_form
from rocmtune.tui.screens.comparison import comparison_form
from rocmtune.tui.screens.plan import PlanScreen
from rocmtune.tui.text import Piece, tone_of
from rocmtune.tui.widgets import forms, server_forms
from rocmtune.tui.widgets.dialogs import Field, FormDialog
from rocmtune.tui.widgets.forms import expanded
from rocmtune.tui.widgets.panel import ScreenState
from rocmtune.tui.widgets.table import Column
from rocmtune.tui.widgets.table_panel import TablePanel

_MODEL = Field("model", placeholder="org/model, a config.json, or its folder")
_AS_THE_CONFIG = "the config's"
_MOST_GPUS = 1024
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


@dataclass
class HomeState(ScreenState):
    """The state of the first screen holds its workflows, recent sessions and samples."""

    entries: list[_Entry]


class ChoicesPanel(TablePanel[HomeState]):
    """This panel lists what can be started or opened."""

    ID = "choices"
    TITLE = "Start or open"

    _rows = range(0)

    def show(self, state: HomeState) -> None:
        if len(self._rows) != len(state.entries):
            self._rows = range(len(state.entries))
        self.set_rows(_COLUMNS, self._rows, lambda index: state.entries[index].cells)


class HomeScreen(PanelScreen[HomeState]):
    """This screen offers every workflow, the recent sessions and the samples."""

    PANELS = (ChoicesPanel,)
    KEYS = keys.HOME
    AUTO_FOCUS = "#choices"
    LEGEND = "A sample opens as a copy, so that its recording stays as it is."

    def __init__(self, defaults: TuneRequest) -> None:
        self._entries = [
            *(_workflow_entry(*workflow) for workflow in _WORKFLOWS),
            *(_session_entry("recent", path) for path in places.recent_sessions()[:_RECENT_SHOWN]),
            *(_session_entry("sample", path) for path in sample_sessions.recorded_sessions()),
        ]
        super().__init__(HomeState(self._entries))
        self._defaults = defaults
        self._table = self.panel(ChoicesPanel)

    def _top_widget(self) -> Widget:
        text = f"\nrocmtune {__version__}: tunes GPU kernels and servers, and proves each gain"
        return Static(text, id="welcome")

    def on_mount(self) -> None:
        self.set_interval(_REFRESH_S, self._look_again)

    def _look_again(self) -> None:
        for index, entry in enumerate(self._entries):
            if entry.folder and entry.cells[2][0] in ("running", "paused"):
                self._entries[index] = _session_entry("recent", entry.folder)
        self.redraw()

    def key_escape(self) -> None:
        self._table.drop_marks_or_filter()

    def action_new_run(self) -> None:
        self.app.push_screen(forms.new_run_form(self._defaults), self.open)

    def action_new_server_run(self) -> None:
        self.app.push_screen(server_forms.new_run_form(self._defaults), self.open)

    def action_optimize(self) -> None:
        self.app.push_screen(server_forms.optimize_form(self._defaults), self.open)

    def action_plan(self) -> None:
        self.app.push_screen(_plan_form(), self.open)

    def action_collect(self) -> None:
        self.app.push_screen(_collect_form(self._defaults), self.open)

    def action_command(self) -> None:
        self.app.push_screen(command_form(), self.open)

    def action_run(self, command: str) -> None:
        self.open(OutputScreen([command]))

    async def action_demo(self) -> None:
        request = replace(self._defaults, inputs=[str(sample_sessions.DEMO_INPUT)])
        self.open(await asyncio.to_thread(launch, request))

    def action_compare_sessions(self) -> None:
        """Offers to compare the marked sessions. The lower row is older, so it is `before`."""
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


def _workflow_entry(action: str, title: str, remark: str) -> _Entry:
    cells: list[Piece] = [("new", "primary"), (title, "strong"), ("", "plain"), (remark, "faint")]
    return _Entry(cells, action=action)


def _session_entry(kind: str, folder: Path) -> _Entry:
    try:
        session = store.peek(folder)
        state, remark = str(session.state), hardware_text(session.run.environment)
        remark += f", {', '.join(session.run.inputs)}"
    except RocmtuneError as error:
        state, remark = "error", str(error)
    cells: list[Piece] = [(kind, "accent"), (folder.name, "plain"), (state, tone_of(state))]
    return _Entry([*cells, (remark, "faint")], folder)


def _plan_form() -> FormDialog[PlanScreen]:
    def submit(values: dict[str, str]) -> PlanScreen:
        def count(name: str, otherwise: int) -> int:
            return parse_counts(values[name])[0] if values[name] else otherwise

        if count("gpus", 8) > _MOST_GPUS:
            raise InputError(f"a plan is for up to {_MOST_GPUS} GPUs")
        request = PlanRequest(
            _model_in(values),
            values["system"],
            count("gpus", 8),
            Demand(count("isl", 1024), count("osl", 1024), 1),
            values["framework"],
            {f"{name}_mean_ms": count(name, 0) for name in ("ttft", "tpot") if values[name]},
            None if values["weights"] == _AS_THE_CONFIG else values["weights"],
            values["kv"],
        )
        return PlanScreen(plan(request), request)

    fields = [
        _MODEL,
        Field("system", label="GPU", choices=sorted(system.NAMES, key=lambda n: n != "mi300x")),
        Field("gpus", label="GPUs", placeholder="8"),
        Field("isl", label="Input tokens", placeholder="1024"),
        Field("osl", label="Output tokens", placeholder="1024"),
        Field("ttft", label="TTFT limit, ms", placeholder="none"),
        Field("tpot", label="TPOT limit, ms", placeholder="none"),
        Field("framework", choices=list(FRAMEWORKS)),
        Field("weights", choices=[_AS_THE_CONFIG, "bf16", "fp8", "fp4"]),
        Field("kv", label="KV cache", choices=["bf16", "fp8"]),
    ]
    return FormDialog(
        "Plan a deployment", fields, "enter estimates, tab moves, esc cancels", submit
    )


def _collect_form(defaults: TuneRequest) -> FormDialog[Launched]:
    def submit(values: dict[str, str]) -> Launched:
        usual = {"TP": (1,), "tokens": collection.TOKENS, "contexts": collection.CONTEXTS}
        tp, tokens, contexts = (parse_counts(values[n]) if values[n] else usual[n] for n in usual)
        wanted = Collection(tp, tokens, contexts)
        return launch(replace(defaults, inputs=[_model_in(values)], collection=wanted))

    fields = [
        _MODEL,
        Field("TP", placeholder="1; or 4,8"),
        Field("tokens", placeholder="1,2,4,...,16384"),
        Field("contexts", placeholder="256,512,...,16384"),
    ]
    return FormDialog("Collect timings", fields, "enter starts, tab moves, esc cancels", submit)


def _model_in(values: dict[str, str]) -> str:
    if not values["model"]:
        raise InputError("name a model")
    return expanded(values["model"])
