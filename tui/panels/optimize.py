"""This module holds the panels of the screen of `optimize`."""

from collections.abc import Iterator

from rocmtune.core.io.display import percent_text
from rocmtune.core.profiles import headroom
from rocmtune.core.tuning.optimize import changes, wording
from rocmtune.tui.panels.state import OptimizeState
from rocmtune.tui.text import Piece, tone_of
from rocmtune.tui.widgets.panel import TextPanel
from rocmtune.tui.widgets.table import Column
from rocmtune.tui.widgets.table_panel import TablePanel

_PHASE_WIDTHS = (8, 8, 7, 7, None)
_ROOM_FOR_REASONS = 110


class PhasesPanel(TablePanel[OptimizeState]):
    """This panel lists the phases, each with its state, time and budget."""

    ID = "phases"
    TITLE = "Phases"

    def show(self, state: OptimizeState) -> None:
        session = state.session
        phases = {phase.id: phase for phase in session.phases.values()}

        def cells_of(phase_id: int) -> list[Piece]:
            name, status, spent, budget, remark = wording.phase_cells(session, phases[phase_id])
            times: list[Piece] = [(spent, "plain"), (budget, "faint")]
            return [(name, "strong"), (status, tone_of(status)), *times, (remark, "plain")]

        pairs = zip(wording.PHASE_HEADER, _PHASE_WIDTHS, strict=True)
        columns = [Column(title, width, title in ("time", "budget")) for title, width in pairs]
        self.styles.height = len(phases) + 2
        self.set_rows(columns, list(phases), cells_of)
        if state.is_following:
            self.select((session.current_phase or list(phases.values())[-1]).id)
        state.phase_id = self.selected


class ChangesPanel(TablePanel[OptimizeState]):
    """This panel lists the changes that the phases have proposed, with their gains."""

    ID = "changes"
    TITLE = "Changes"

    def show(self, state: OptimizeState) -> None:
        session = state.session

        def cells_of(change_id: int) -> list[Piece]:
            name, status, projected, measured, reason = wording.change_cells(
                session.changes[change_id]
            )
            if self.size.width < _ROOM_FOR_REASONS:
                measured = measured or reason
            gains: list[Piece] = [(projected, "faint"), (measured, "plain")]
            return [(name, "plain"), (status, tone_of(status)), *gains, (reason, "plain")]

        widths: tuple[int | None, ...] = (44, 8, 9, 23, None)
        if self.size.width < _ROOM_FOR_REASONS:
            widths = (max(12, self.size.width - 46), 8, 9, 23)
        columns = [Column(*pair) for pair in zip(wording.CHANGE_HEADER, widths, strict=False)]
        self.set_rows(columns, [change.id for change in changes.in_play(session)], cells_of)
        state.change_id = self.selected


class PhaseDetailsPanel(TextPanel[OptimizeState]):
    """This panel describes the selected phase or change."""

    ID = "details"
    TITLE = "Details"

    def show(self, state: OptimizeState) -> None:
        self.set_text(_details(state))


def _details(state: OptimizeState) -> Iterator[Piece]:
    session, phase = state.session, state.phase
    if state.is_on_a_change and (change := session.changes.get(state.change_id or 0)):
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
            yield f"  {entry.advice}", "faint"
