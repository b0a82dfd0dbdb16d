"""The phases of `optimize`, and the changes that they have proposed."""

from rocmtune.core.session.state import Session
from rocmtune.core.tuning.optimize import changes, wording
from rocmtune.tui.text import Piece, tone_of
from rocmtune.tui.widgets.table import Column
from rocmtune.tui.widgets.table_panel import BrowsableTable

_PHASE_WIDTHS = (8, 8, 7, 7, None)
_ROOM_FOR_REASONS = 110


class PhasesPanel(BrowsableTable):
    def __init__(self) -> None:
        super().__init__(id="phases", title="2 Phases")

    def show(self, session: Session) -> None:
        phases = {phase.id: phase for phase in session.phases.values()}

        def cells_of(phase_id: int) -> list[Piece]:
            name, state, spent, budget, remark = wording.phase_cells(session, phases[phase_id])
            times: list[Piece] = [(spent, "plain"), (budget, "faint")]
            return [(name, "strong"), (state, tone_of(state)), *times, (remark, "plain")]

        pairs = zip(wording.PHASE_HEADER, _PHASE_WIDTHS, strict=True)
        columns = [Column(title, width, title in ("time", "budget")) for title, width in pairs]
        self.styles.height = len(phases) + 2
        self.set_rows(columns, list(phases), cells_of)


class ChangesPanel(BrowsableTable):
    def __init__(self) -> None:
        super().__init__(id="changes", title="3 Changes")

    def show(self, session: Session) -> None:
        def cells_of(change_id: int) -> list[Piece]:
            name, state, projected, measured, reason = wording.change_cells(
                session.changes[change_id]
            )
            if self.size.width < _ROOM_FOR_REASONS:
                measured = measured or reason
            gains: list[Piece] = [(projected, "faint"), (measured, "plain")]
            return [(name, "plain"), (state, tone_of(state)), *gains, (reason, "plain")]

        name_width = 44 if self.size.width >= _ROOM_FOR_REASONS else max(12, self.size.width - 46)
        widths = (name_width, 8, 9, 23, *[None] * (self.size.width >= _ROOM_FOR_REASONS))
        columns = [Column(*pair) for pair in zip(wording.CHANGE_HEADER, widths, strict=False)]
        self.set_rows(columns, [change.id for change in changes.in_play(session)], cells_of)
