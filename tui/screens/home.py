"""This module holds the first screen."""

import functools
from dataclasses import replace
from pathlib import Path

from rocmtune import sample_sessions
from rocmtune.core import __version__
from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine.machine import MachineWatcher
from rocmtune.core.engine.recent_results import ResultReader
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import printable
from rocmtune.core.session import database, places, store
from rocmtune.core.session.summary import hardware_text
from rocmtune.tui import keys
from rocmtune.tui.panels.home import (
    AboutPanel,
    HomeState,
    Listed,
    MachinePanel,
    ResultsPanel,
    SessionsPanel,
    StartPanel,
    Workflow,
)
from rocmtune.tui.screens.base import Group, PanelScreen, Play
from rocmtune.tui.screens.command_output import OutputScreen, command_form
from rocmtune.tui.text import Piece
from rocmtune.tui.widgets.dialogs import SampleDialog

_RECENT_SHOWN = 20
_POLL_S = 0.1
_WORKFLOWS = [
    Workflow(
        "start('optimize')",
        "Optimize a server",
        "its settings and its kernels",
        "Paste the command that starts your server. rocmtune tunes its settings and kernels, "
        "proves each gain on fresh launches, and writes the new command.",
        "rocmtune optimize run.toml",
        steps=(
            "It measures your server as it runs today.",
            "It tries other flags and variables.",
            "It tunes the kernels that take the most time.",
            "It tests each change, and keeps those that gain.",
            "It writes the new command, its files and the evidence.",
        ),
    ),
    Workflow(
        "start('settings')",
        "Tune a server's settings",
        "its flags and variables",
        "Paste the command that starts your server. rocmtune tries other flags and variables "
        "under load, and keeps the best only if it is proven faster.",
        "rocmtune tune run.toml",
        steps=(
            "It measures your server's speed and its noise.",
            "It tries other settings, and learns from each.",
            "It runs the best and yours in turn, to prove the gain.",
        ),
    ),
    Workflow(
        "start('kernels')",
        "Tune kernels",
        "of a trace, shapes or a model",
        "Pick a profiler's trace, a list of shapes or a model. rocmtune times other kernels for "
        "each shape, or only collects today's timings for the estimator.",
        "rocmtune tune trace.json.gz",
        steps=(
            "It ranks the kernels by the time that they could save.",
            "It times candidates, and checks their answers.",
            "It times the best against today's, to prove the gain.",
        ),
    ),
    Workflow(
        f"start('kernels', {sample_sessions.DEMO_NAME!r})",
        "Try the demo",
        "eight shapes; it needs no GPU",
        "Tunes eight matrix multiplications of SmolLM2-135M on this machine. It needs no files, "
        "and runs on the CPU if there is no GPU.",
        "rocmtune tune demo",
    ),
    Workflow(
        "go_to_the_samples",
        "Watch a recording",
        "of a real session, at speed",
        "Pick one of the samples, which were recorded on real hardware. It plays from its start "
        "in a minute at most, and you can pause it and step through it.",
        "rocmtune-tui SESSION --play",
    ),
    Workflow(
        "plan",
        "Plan a deployment",
        "estimated, with no GPU",
        "Estimates which layout of a model on your GPUs would serve the most tokens within your "
        "latency limits. Nothing is launched.",
        "rocmtune plan --help",
    ),
    Workflow(
        "run('doctor')",
        "Check this machine",
        "what can be tuned here",
        "Lists the kernel libraries that can be tuned here, and says why the others cannot.",
        "rocmtune doctor",
    ),
    Workflow(
        "run('probe')",
        "Measure its top speed",
        "of compute and of memory",
        "Measures the highest compute rate and memory bandwidth that this machine reaches. "
        "The roofline compares each kernel with them.",
        "rocmtune probe",
    ),
    Workflow(
        "command",
        "Run another command",
        "profile, queue, configs, replay",
        "Runs any rocmtune command, and shows what it prints.",
        "rocmtune --help",
    ),
]


class HomeScreen(PanelScreen[HomeState]):
    """This screen shows the machine, and offers every workflow, recent session and sample."""

    PANELS = (
        Group("home-top", (StartPanel, MachinePanel)),
        SessionsPanel,
        Group("home-bottom", (AboutPanel, ResultsPanel)),
    )
    KEYS = keys.HOME
    AUTO_FOCUS = "#start"
    LEGEND = "A sample opens as a copy, so that its recording stays as it is."
    VERTICAL_BREAKPOINTS = [(0, "-short"), (36, "-tall")]  # noqa: RUF012
    DEFAULT_CSS = """
    HomeScreen #home-top { height: 10; layout: horizontal; }
    HomeScreen #start { width: 32; height: 100%; }
    HomeScreen #machine { width: 1fr; height: 100%; }
    HomeScreen #sessions { height: 1fr; }
    HomeScreen #home-bottom { height: 4; layout: horizontal; }
    HomeScreen #about, HomeScreen #results { width: 1fr; height: 100%; }
    HomeScreen #results > Static { text-wrap: nowrap; text-overflow: ellipsis; }
    HomeScreen #results, HomeScreen.-sessions #about { display: none; }
    HomeScreen.-sessions #results, HomeScreen.-wide #results { display: block; }
    HomeScreen.-wide #about { width: 66; display: block; }
    HomeScreen.-tall #home-top { height: 13; }
    HomeScreen.-tall #sessions { height: auto; min-height: 6; max-height: 35%; }
    HomeScreen.-tall #home-bottom { height: 1fr; }
    HomeScreen.-medium #start, HomeScreen.-wide #start { width: 66; }
    """

    def __init__(self, defaults: TuneRequest) -> None:
        self._reader = ResultReader()
        super().__init__(HomeState(_WORKFLOWS, _listed_sessions(), self._reader.results))
        self._defaults = defaults
        self._watcher: MachineWatcher | None = None
        self._known: object = None
        self._sessions = self.panel(SessionsPanel)

    def headline(self) -> list[list[Piece]]:
        purpose = "  Makes GPU kernels and servers faster, and proves each gain."
        return [[(" rocmtune ", "primary"), (__version__, "faint"), (purpose, "plain")]]

    def on_mount(self) -> None:
        keymap = self.preferences.keymap
        bound = {
            b.action: keys.shown(keys.keys_of(b, keymap)[0]) for b in keys.bindings_in(self.KEYS)
        }
        self.state.workflows = [replace(w, key=bound.get(w.action, "")) for w in _WORKFLOWS]
        self.call_after_refresh(self.set_interval, _POLL_S, self._poll)

    def _poll(self) -> None:
        if self.app.screen is not self:
            return
        self._watcher = self._watcher or MachineWatcher()
        self.state.machine = self._watcher.poll()
        self._reader.poll([each.folder for each in self.state.sessions])
        if (known := (self.state.machine, dict(self.state.results))) != self._known:
            self._known = known
            self.redraw()

    def on_screen_resume(self) -> None:
        before, table = self.state.sessions, self._sessions
        self.state.sessions = _listed_sessions()
        # A session that was started meanwhile moves the rows, so the cursor follows its name.
        row_of = {each.folder.name: row for row, each in enumerate(self.state.sessions)}
        selected = row_of.get(before[table.selected].folder.name) if table.selected else None
        if before != self.state.sessions:
            table.marks = set()
        self.redraw()
        if selected is not None:
            table.select(selected)
            self.redraw()

    def on_screen_suspend(self) -> None:
        """Ends the workers, so that they take no time from a session that is opened."""
        self._reader.close()
        if self._watcher:
            self._watcher.close()

    def on_unmount(self) -> None:
        self.on_screen_suspend()

    def on_descendant_focus(self) -> None:
        self._follow(self.focused.id if self.focused else None)

    def action_focus_panel(self, panel_id: str) -> None:
        self._follow(panel_id)
        super().action_focus_panel(panel_id)

    def _follow(self, panel_id: str | None) -> None:
        """Notes which list is in use, since a narrow screen describes only that one's selection."""
        if panel_id != MachinePanel.ID:
            self.set_class(panel_id in (SessionsPanel.ID, ResultsPanel.ID), "-sessions")
        self.call_after_refresh(self.redraw)

    def action_filter(self) -> None:
        self.action_focus_panel(self._sessions.ID)
        self._sessions.action_filter()

    def action_start(self, goal: str, text: str = "") -> None:
        # These screens are imported when they are needed, so that the first frame comes sooner.
        from rocmtune.tui.screens.guided_start import GuidedStart

        self.app.push_screen(GuidedStart(self._defaults, goal, text), self.open)

    def action_plan(self) -> None:
        from rocmtune.tui.screens.plan_form import plan_form

        self.app.push_screen(plan_form(), self.open)

    def action_command(self) -> None:
        self.app.push_screen(command_form(), self.open)

    def action_run(self, command: str) -> None:
        self.open(OutputScreen([command]))

    def action_compare_sessions(self) -> None:
        """Offers to compare the marked sessions. The lower row is older, so it is `before`."""
        from rocmtune.tui.screens.comparison import comparison_form

        selection = self._selection()
        marked = [self.state.sessions[row].folder for row in self._sessions.marked]
        chosen = marked or ([selection.folder] if isinstance(selection, Listed) else [])
        second, first, *_ = [*chosen, None, None]
        self.app.push_screen(comparison_form(first, second), self.open)

    def action_go_to_the_samples(self) -> None:
        self._sessions.drop_marks_or_filter()
        self._sessions.select([each.is_a_sample for each in self.state.sessions].index(True))
        self.redraw()
        self.action_focus_panel(self._sessions.ID)

    def action_play(self) -> None:
        if isinstance(selection := self._selection(), Listed):
            self.open(Play(selection.folder))
        else:
            self.action_go_to_the_samples()

    async def action_open(self) -> None:
        selection = self._selection()
        if isinstance(selection, Workflow):
            await self.run_action(selection.action)
        elif selection and selection.is_a_sample:
            opening = functools.partial(self._open_the_sample, selection.folder)
            self.app.push_screen(SampleDialog(selection.folder.name), opening)
        elif selection:
            self.open(selection.folder)

    def _open_the_sample(self, folder: Path, is_played: bool | None) -> None:
        if is_played is None:
            return
        try:
            self.open(Play(folder) if is_played else sample_sessions.working_copy(folder))
        except OSError as error:
            self.notify(printable(str(error)), severity="error", markup=False)

    def _selection(self) -> Workflow | Listed | None:
        return self.state.session if self.has_class("-sessions") else self.state.workflow

    def action_leave(self) -> None:
        self.app.exit()


def _listed_sessions() -> list[Listed]:
    """Returns the recent sessions, and then each sample, or its copy if it has been opened."""
    copies = places.samples_folder().resolve()
    samples = [
        copies / each.name if database.is_session(copies / each.name) else each
        for each in sample_sessions.recorded_sessions()
    ]
    known = {*samples, *sample_sessions.recorded_sessions()}
    recent = [each for each in places.recent_sessions() if each not in known][:_RECENT_SHOWN]
    return [_listed(each, is_a_sample=each in known) for each in [*recent, *samples]]


def _listed(folder: Path, *, is_a_sample: bool) -> Listed:
    try:
        session = store.peek(folder)
    except RocmtuneError:
        # The result gives the cause.
        return Listed(folder, is_a_sample, "error")
    hardware = hardware_text(session.run.environment)
    return Listed(folder, is_a_sample, session.state, hardware, session.run.created_at)
