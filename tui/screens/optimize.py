"""This module holds the screen of `optimize`, `profile` and `verify`."""

from typing import Any

from rocmtune.core.client.commands import Steer
from rocmtune.core.engine import steering
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.session import database
from rocmtune.core.session.optimization import KERNELS_FOLDER, Phase
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.optimize.view import OptimizeView
from rocmtune.tui import keys
from rocmtune.tui.panels.events import EventsPanel
from rocmtune.tui.panels.optimize import ChangesPanel, CommandPanel, PhaseDetailsPanel, PhasesPanel
from rocmtune.tui.panels.state import OptimizeState
from rocmtune.tui.panels.telemetry import TelemetryPanel
from rocmtune.tui.screens.base import Group, WideOnly
from rocmtune.tui.screens.kernels import KernelsScreen
from rocmtune.tui.screens.live import LiveScreen
from rocmtune.tui.screens.server import ServerScreen
from rocmtune.tui.widgets.dialogs import QuestionDialog


class OptimizeScreen(LiveScreen[OptimizeState]):
    """This screen shows a session's phases, and what has become of each change."""

    PANELS = (
        TelemetryPanel,
        PhasesPanel,
        ChangesPanel,
        Group("remarks", [PhaseDetailsPanel, EventsPanel, WideOnly(CommandPanel)]),
    )
    KEYS = keys.OPTIMIZE
    AUTO_FOCUS = "#phases"
    LEGEND = (
        "~ marks a gain that is only projected. A change's measured gain is that\n"
        "of all changes against all but it. Only what is kept is in the bundle."
    )

    def __init__(self, session: Session) -> None:
        super().__init__(OptimizeState(OptimizeView(session)))

    @property
    def phase(self) -> Phase:
        """Returns the selected phase."""
        return self.state.phase

    def on_descendant_focus(self) -> None:
        if isinstance(self.focused, PhasesPanel | ChangesPanel):
            self.state.is_on_a_change = isinstance(self.focused, ChangesPanel)
            self.redraw()

    async def action_open(self) -> None:
        self.state.is_following = False
        folder, name = self.session.folder, None if self.state.is_on_a_change else self.phase.name
        screen: LiveScreen[Any]
        try:
            if name in ("baseline", "settings"):
                screen = await self.screen_of_part(ServerScreen, folder)
            elif name == "kernels" and database.is_session(folder / KERNELS_FOLDER):
                screen = await self.screen_of_part(KernelsScreen, folder / KERNELS_FOLDER)
            else:
                self.zoom_to(self.panel(PhaseDetailsPanel))
                return
        except RocmtuneError as error:
            self._say(str(error))
            return
        screen.part_of = self.session
        self.app.push_screen(screen)

    def action_skip(self) -> None:
        self.state.is_following = False
        phase, folder = self.phase, self.session.folder
        command = Steer("skip" if phase.is_open else "redo", phase.name)

        async def steer(is_sure: bool | None) -> None:
            if is_sure:
                await self._carry_out(lambda: steering.send(folder, command))

        if not phase.is_open:
            question = f"Run the {phase.name} phase again, and all after it?"
        elif phase.spent_s:
            question = f"Skip the {phase.name} phase? What it has found is kept."
        else:
            question = f"Skip the {phase.name} phase?"
        self.app.push_screen(QuestionDialog(question), steer)
