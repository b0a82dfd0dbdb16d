"""This module holds the panels of the screen of `optimize`."""

import itertools
from collections.abc import Iterator, Sequence

from rocmtune.core.io.display import percent_text
from rocmtune.core.profiles import headroom
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points
from rocmtune.core.session.optimization import BUNDLE_FOLDER, Phase
from rocmtune.core.tuning.optimize import changes, wording
from rocmtune.core.tuning.optimize.facts import ProfileFacts
from rocmtune.core.tuning.server.comparison import command_diff
from rocmtune.tui.panels.state import OptimizeState
from rocmtune.tui.text import Piece, bar, diff_pieces, interval_picture, tone_of
from rocmtune.tui.widgets.panel import TextPanel
from rocmtune.tui.widgets.table import Column, interval_column
from rocmtune.tui.widgets.table_panel import TablePanel

_TIMELINE_SHARE, _LEAST_REACH, _WIDEST_CHANGE = 0.2, 1.1, 44


class PhasesPanel(TablePanel[OptimizeState]):
    """This panel lists the phases, each with its state, time and budget."""

    ID = "phases"
    TITLE = "Phases"

    def show(self, state: OptimizeState) -> None:
        session = state.session
        phases = {phase.id: phase for phase in session.phases.values()}
        width = max(1, int(self.size.width * _TIMELINE_SHARE))
        timeline = _timeline(list(phases.values()), width)

        def cells_of(phase_id: int) -> list[Piece]:
            name, status, spent, budget, remark = wording.phase_cells(session, phases[phase_id])
            times: list[Piece] = [(spent, "plain"), (budget, "faint")]
            times.append((timeline[phase_id], "primary" if phases[phase_id].is_open else "accent"))
            return [(name, "strong"), (status, tone_of(status)), *times, (remark, "plain")]

        columns = [
            *(Column("phase", 8), Column("state", 8), Column("time", 6, is_number=True)),
            Column("budget", 6, is_number=True, spare=1),
            Column("timeline", width, is_picture=True),
            Column("what it found", least_width=30),
        ]
        self.styles.height = self.gutter.height + 1 + len(phases)
        self.set_rows(columns, list(phases), cells_of)
        if state.is_following:
            self.select((session.current_phase or list(phases.values())[-1]).id)
        state.phase_id = self.selected


def _timeline(phases: Sequence[Phase], width: int) -> dict[int, str]:
    """Draws each phase's time after the one before it, and what is left of its budget as dots."""
    spans_s = [max(each.spent_s, (each.is_open and each.budget_s) or 0) for each in phases]
    # Phases without a budget still get room, or the first would look as if it were the whole.
    unplanned = sum(each.state == "waiting" and each.budget_s is None for each in phases[:-1])
    cells_per_s = width * (1 - unplanned / len(phases)) / (sum(spans_s) or 1)
    starts_s = itertools.accumulate(spans_s, initial=0.0)
    lines = {}
    for phase, start_s, span_s in zip(phases, starts_s, spans_s, strict=False):
        start = min(round(start_s * cells_per_s), width - 1)
        length = max(1, round((start_s + span_s) * cells_per_s) - start)
        lines[phase.id] = " " * start + bar(phase.spent_s / span_s, length) if span_s else ""
    return lines


class ChangesPanel(TablePanel[OptimizeState]):
    """This panel lists the changes that the phases have proposed, with their gains."""

    ID = "changes"
    TITLE = "Changes"

    def show(self, state: OptimizeState) -> None:
        session, listed = state.session, changes.in_play(state.session)
        reach = _LEAST_REACH * max([1.0, *(c.verdict.speedup for c in listed if c.verdict)])

        def cells_of(change_id: int) -> list[Piece]:
            change = session.changes[change_id]
            name, status, projected, measured, reason = wording.change_cells(change)
            picture = ""
            if verdict := change.verdict:
                ratios = verdict.speedup_low, verdict.speedup, verdict.speedup_high
                picture = interval_picture(*ratios, reach)
            cells: list[Piece] = [(name, "plain"), (status, tone_of(status)), (projected, "faint")]
            if verdict:
                cells += [(measured, "plain"), (picture, tone_of(status))]
            return [*cells, (reason, "plain")]

        widest = min(_WIDEST_CHANGE, max(12, self.size.width // 4))
        columns = [
            Column("change", min(widest, max([6, *(len(each.name) for each in listed)]))),
            Column("state", max([8, *(len(changes.state_text(each)) for each in listed)])),
            Column("projected", 9, is_number=True, spare=2),
            Column("measured gain", max([13, *(len(wording.change_cells(c)[3]) for c in listed)])),
            interval_column(),
            Column("why", spare=1),
        ]
        self.set_rows(columns, [change.id for change in listed], cells_of)
        state.change_id = self.selected


class CommandPanel(TextPanel[OptimizeState]):
    """This panel shows what the changes that have not been dropped do to the launch command."""

    ID = "command-diff"
    TITLE = "Launch command"
    FOLLOWS_THE_CURSOR = False

    def show(self, state: OptimizeState) -> None:
        session = state.session
        assert session.server_target is not None
        run = points.server_of(session.server_target)
        standing = [each for each in changes.in_play(session) if each.state != "dropped"]
        is_final = all(each.state == "kept" for each in standing)
        self.set_title(self.TITLE if is_final else f"{self.TITLE}, not yet verified")
        params = changes.params_of(standing, BUNDLE_FOLDER)
        self.set_text_lazily(params, lambda: diff_pieces(command_diff(ServerCommand(run), params)))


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
    # The baseline's short profile stands until the profile phase has recorded the leader's.
    recorded_in = "profile" if ProfileFacts.of(session).inputs else "baseline"
    if phase.name == recorded_in and session.profile:
        for entry in headroom.profiled_entries(session.profile):
            yield f"\n{percent_text(entry.share, 1):>6} {entry.name}", "plain"
            yield f"  {entry.advice}", "faint"
