"""A session of `optimize`, `profile` or `verify`: its phases, and each change's fate."""

from collections.abc import Iterator

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.widgets import Footer

from rocmtune.core.client.commands import Steer
from rocmtune.core.engine import steering
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import percent_text
from rocmtune.core.profiles import headroom
from rocmtune.core.session import database, store
from rocmtune.core.session.optimization import KERNELS_FOLDER, Phase
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.optimize import wording
from rocmtune.tui import keys
from rocmtune.tui.panels.events import LogPanel
from rocmtune.tui.panels.headline import Headline
from rocmtune.tui.panels.optimize import ChangesPanel, PhasesPanel
from rocmtune.tui.panels.telemetry import TelemetryPanel
from rocmtune.tui.screens.kernels import SessionScreen
from rocmtune.tui.screens.live import LiveScreen
from rocmtune.tui.screens.server import ServerScreen
from rocmtune.tui.text import Piece
from rocmtune.tui.widgets.dialogs import QuestionDialog
from rocmtune.tui.widgets.panel import TextPanel


class PhasesScreen(LiveScreen):
    BINDINGS = KEYS = keys.PHASES
    AUTO_FOCUS = "#phases"
    PANELS = ("telemetry", "phases", "changes", "details", "log")
    ZOOMED_WHEN_NARROW = ()
    LEGEND = (
        "~ marks a gain that is only projected. A change's measured gain is that\n"
        "of all changes against all but it. Only what is kept is in the bundle."
    )

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._phases, self._changes = PhasesPanel(), ChangesPanel()
        self._details = TextPanel(id="details", title="4 Details")
        self._is_on_a_change = False

    def compose(self) -> ComposeResult:
        yield Headline(id="headline")
        yield TelemetryPanel()
        yield self._phases
        yield self._changes
        with Horizontal(id="remarks"):
            yield self._details
            yield LogPanel()
        yield Footer(show_command_palette=False)

    @property
    def phase(self) -> Phase:
        phases = list(self.session.phases.values())
        return next((each for each in phases if each.id == self._phases.selected), phases[0])

    def on_descendant_focus(self) -> None:
        if self.focused in (self._phases, self._changes):
            self._is_on_a_change = self.focused is self._changes
            self._draw()

    def _draw(self) -> None:
        session = self.session
        self.query_one(Headline).show_phases(session)
        self.query_one(TelemetryPanel).show(session)
        self._phases.show(session)
        if self._is_following:
            self._phases.select((session.current_phase or list(session.phases.values())[-1]).id)
        self._changes.show(session)
        pieces = list(self._detail_lines())
        self._details.set_text(pieces, lambda: pieces)
        self.query_one(LogPanel).show(session)

    def _detail_lines(self) -> Iterator[Piece]:
        session, phase = self.session, self.phase
        if self._is_on_a_change and (change := session.changes.get(self._changes.selected or 0)):
            yield change.name, "accent"
            yield from ((f"\n{line}", "plain") for line in wording.change_details(change))
            yield from ((f"\n{name}={value}", "faint") for name, value in change.params.items())
            return
        yield f"{phase.name}: {wording.PURPOSES[phase.name]}", "accent"
        if remark := wording.phase_cells(session, phase)[-1] if phase.is_open else phase.note:
            yield f"\n{remark}", "plain"
        if phase.name == "profile" and phase.state == "done" and session.profile:
            for entry in headroom.profiled_entries(session.profile):
                yield f"\n{percent_text(entry.share, 1):>6} {entry.name}", "plain"
                yield f"  {entry.reason}", "faint"

    def action_open(self) -> None:
        self._is_following = False
        folder, name = self.session.folder, None if self._is_on_a_change else self.phase.name
        screen: LiveScreen
        try:
            if name in ("baseline", "settings") and (session := store.load(folder)).server_target:
                screen = ServerScreen(session, session.server_target)
            elif name == "kernels" and database.is_session(folder / KERNELS_FOLDER):
                screen = SessionScreen(store.load(folder / KERNELS_FOLDER))
            else:
                self.zoom_to(self._details)
                return
        except RocmtuneError as error:
            self._say(str(error))
            return
        screen.part_of = self.session
        self.app.push_screen(screen)

    def action_skip(self) -> None:
        self._is_following = False
        phase, folder = self.phase, self.session.folder
        command = Steer("skip" if phase.is_open else "redo", phase.name)

        async def steer(is_sure: bool | None) -> None:
            if is_sure:
                await self._carry_out(lambda: steering.send(folder, command))

        question = (
            f"Skip the {phase.name} phase?" + " What it has found is kept." * bool(phase.spent_s)
            if phase.is_open
            else f"Run the {phase.name} phase again, and all after it?"
        )
        self.app.push_screen(QuestionDialog(question), steer)
