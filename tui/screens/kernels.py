"""This module holds the screen of a session that tunes kernels."""

from typing import Any

from rocmtune.core.session.records import Target, Trial
from rocmtune.core.session.scatter import Dot
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.kernels.view import KernelView
from rocmtune.tui import keys
from rocmtune.tui.panels.candidates import CandidatesPanel
from rocmtune.tui.panels.details import DetailsPanel
from rocmtune.tui.panels.events import EventsPanel
from rocmtune.tui.panels.pareto import KernelParetoPanel
from rocmtune.tui.panels.queue import QueuePanel
from rocmtune.tui.panels.roofline import RooflinePanel
from rocmtune.tui.panels.state import KernelState
from rocmtune.tui.panels.telemetry import TelemetryPanel
from rocmtune.tui.screens.base import Group, WideOnly
from rocmtune.tui.screens.live import LiveScreen
from rocmtune.tui.widgets import forms
from rocmtune.tui.widgets.panel import Panel


class KernelsScreen(LiveScreen[KernelState]):
    """This screen shows the queue, the selected target's candidates, and two plots."""

    PANELS = (
        TelemetryPanel,
        Group("tables", [QueuePanel, CandidatesPanel]),
        Group(
            "lower",
            [
                Group("notes", [DetailsPanel, EventsPanel]),
                WideOnly(RooflinePanel),
                WideOnly(KernelParetoPanel),
            ],
        ),
    )
    KEYS = keys.KERNELS
    AUTO_FOCUS = "#candidates"
    LEGEND = (
        "h, x and b act on the target in panels {queue} and {roofline}, elsewhere on the trial.\n"
        "* marks a pin, ! a failure, and ~ a gain that is not confirmed.\n"
        "The baseline is what runs today. It is kept unless a candidate is\n"
        "confirmed faster, or is pinned. Headroom is the distance to the roof.\n"
        "A timing is quick in the search, precise for a finalist, and confirmed\n"
        "once it has been taken again in turns with the baseline.\n"
        "In the picture of a gain, the upright line is the baseline."
    )

    def __init__(self, session: Session) -> None:
        super().__init__(KernelState(KernelView(session)))
        self._queue, self._candidates = self.panel(QueuePanel), self.panel(CandidatesPanel)
        self._roofline, self._pareto = self.panel(RooflinePanel), self.panel(KernelParetoPanel)
        self._roofline.when_picked, self._pareto.when_picked = self._pick_entry, self._pick_dot

    def _pick_entry(self, key: int) -> None:
        self.state.is_following = False
        self._queue.select(key)
        self.redraw()

    def _pick_dot(self, dot: Dot) -> None:
        self.state.is_following = False
        self._candidates.select(dot.trial_id)
        self.redraw()

    @property
    def _is_on_the_targets(self) -> bool:
        return self.focused in (self._queue, self._roofline)

    @property
    def subject(self) -> Target | Trial | None:
        return self.state.target if self._is_on_the_targets else self.trial

    @property
    def marked(self) -> list[Target | Trial]:
        if self._is_on_the_targets:
            return [*self._queue.marked_targets]
        return [self.session.trials[key] for key in self._candidates.marked]

    @property
    def why_no_subject(self) -> str:
        target = self.state.target
        if (target and self.session.trials_of(target)) or not self._queue.ids:
            return "no row is shown; esc drops the filter"
        if target:
            return f"this target has no trial yet; press {self._queue.number} to act on the target"
        return "nothing can tune this row"

    @property
    def takes_more_targets(self) -> bool:
        return self.part_of is None and not self.session.settings.collect

    def has_room_for(self, panel: Panel[Any]) -> bool:
        return super().has_room_for(panel) or self.has_class("-medium", "-tall")

    def action_focus_panel(self, panel_id: str) -> None:
        # The two plots share a place.
        if panel_id in (self._roofline.ID, self._pareto.ID):
            self.set_class(panel_id == self._pareto.ID, "-pareto")
        super().action_focus_panel(panel_id)

    def action_open(self) -> None:
        self.state.is_following = False
        if self.state.target and self._is_on_the_targets:
            self.action_focus_panel(self._candidates.ID)
        elif self._is_on_the_targets or self.focused in (self._candidates, self._pareto):
            self.zoom_to(self.panel(DetailsPanel))

    def action_prune_by_rule(self) -> None:
        example = "block_m=16, or block_m>=128,num_warps=4"
        form = forms.rule_form(self.session, example, self.state.target, with_scope=True)
        self.app.push_screen(form, self._say)

    def _leave_the_zoom(self) -> None:
        was_on_the_roofline = self.maximized is self._roofline
        super()._leave_the_zoom()
        if was_on_the_roofline:
            self.set_focus(self._queue)
