"""This module holds the table of a kernel's candidates."""

from collections.abc import Sequence

from rocmtune.core.io.display import time_text
from rocmtune.core.session import rules
from rocmtune.core.session.ranking import Leaderboard
from rocmtune.core.session.records import Stage, Trial
from rocmtune.core.session.state import Session
from rocmtune.tui.panels.state import KernelState
from rocmtune.tui.text import Piece, interval_picture, provider_text, tone_of
from rocmtune.tui.widgets.table import Column, interval_column
from rocmtune.tui.widgets.table_panel import TablePanel

_NOT_RANKED_ORDER = ("running", "compiling", "queued", "paused", "failed", "skipped", "pruned")
_LEAST_REACH = 1.25
STAGE_WORDS: dict[Stage, str] = {"coarse": "quick", "precise": "precise", "confirm": "confirmed"}


class CandidatesPanel(TablePanel[KernelState]):
    """This panel lists the trials of the selected target, best first."""

    ID = "candidates"
    TITLE = "Candidates: none"

    def __init__(self) -> None:
        super().__init__()
        self._leaderboard: Leaderboard | None = None
        self._trial_ids: list[int] = []
        self._widths: dict[str, int] = {}

    def show(self, state: KernelState) -> None:
        if leaderboard := state.leaderboard:
            self.set_title(f"Candidates of {leaderboard.target.name}")
            self._list_trials(state.session, leaderboard)
            if state.is_following and leaderboard.ranked:
                self.select(leaderboard.ranked[0].id)
        else:
            self.set_title(self.TITLE)
            self.set_rows([], [], lambda _: [])
        state.trial_id = self.selected

    def _list_trials(self, session: Session, leaderboard: Leaderboard) -> None:
        # AITER's libraries each have settings of their own, some of them long names.
        is_mixed = (session.backend_name_of(leaderboard.target) or "").startswith("aiter")
        if leaderboard is not self._leaderboard:
            trials = self._in_order(session, leaderboard)
            self._leaderboard, self._trial_ids = leaderboard, [trial.id for trial in trials]
            self._widths = {} if is_mixed else _parameter_widths(trials)
            self.values_of = lambda key: rules.values_of(session.trials[key])
        widths = self._widths
        columns = [
            Column("trial", max(5, 1 + len(str(len(session.trials)))), is_number=True),
            Column("timing", 9),
            Column("time", 8, is_number=True),
            Column("gain", 6, is_number=True),
            interval_column(),
            Column("spread", 6, is_number=True, spare=2),
            Column("error", 7, is_number=True, spare=3),
            *(Column(name, width, is_number=True, spare=1) for name, width in widths.items()),
            Column("", least_width=1) if widths else Column("kernel"),
        ]

        def cells_of(trial_id: int) -> list[Piece]:
            trial = session.trials[trial_id]
            stage, metrics = leaderboard.shown_timing_of(trial)
            if trial.state != "complete":
                metrics = {}
            gain, tone = _gain(session, leaderboard, trial)
            cells: list[Piece] = [
                (f"*{trial.id}", "accent") if trial.pinned else (str(trial.id), "plain"),
                _stage(session, trial, stage),
                (
                    time_text(metrics["time_us"]) if "time_us" in metrics else "",
                    "strong" if trial is leaderboard.best else "plain",
                ),
                (gain, tone),
                (_picture(session, leaderboard, trial, metrics.get("spread", 0.0)), tone),
                (_spread(metrics["spread"]) if "spread" in metrics else "", "plain"),
                ("" if trial.error is None else f"{trial.error:.1e}", "plain"),
            ]
            if trial.is_baseline:
                cells.append((f"baseline ({provider_text(trial)})", "accent"))
            elif widths and trial.params:
                cells += [(str(trial.params.get(name, "")), "plain") for name in (*widths, "")]
            else:
                cells.append(
                    (" ".join([trial.provider, *map(str, trial.params.values())]), "plain")
                )
            return [(text, "faint") for text, _ in cells] if session.is_pruned(trial) else cells

        self.set_rows(columns, self._trial_ids, cells_of)

    def _in_order(self, session: Session, leaderboard: Leaderboard) -> list[Trial]:
        # A pruned trial keeps its place while it is selected, so that the cursor does not leap.
        placed = [
            t for t in leaderboard.measured if t.id == self.selected or not session.is_pruned(t)
        ]
        placed_ids = {trial.id for trial in placed}
        others = [t for t in session.trials_of(leaderboard.target) if t.id not in placed_ids]
        others.sort(key=lambda trial: _NOT_RANKED_ORDER.index(session.trial_status(trial)))
        return [*placed, *others]


def _stage(session: Session, trial: Trial, stage: Stage | None) -> Piece:
    status = session.trial_status(trial)
    if status == "failed":
        return f"! {trial.failure_kind}", "error"
    if trial.paused and status != "pruned":
        return "paused", "warning"
    if trial.origin == "imported" and status == "complete":
        return "imported", "faint"
    if stage in trial.disturbed and status == "complete":
        return "disturbed", "warning"
    return STAGE_WORDS[stage] if stage and status == "complete" else status, tone_of(status)


def _picture(session: Session, leaderboard: Leaderboard, trial: Trial, spread: float) -> str:
    """Draws a confirmed gain with its interval, or else the gain so far with its spread."""
    verdict, gain = session.verdicts.get(trial.id), leaderboard.speedup_of(trial)
    if trial.state != "complete" or (verdict and verdict.disturbance):
        return ""
    if verdict:
        low, gain, high = verdict.speedup_low, verdict.speedup, verdict.speedup_high
    elif gain:
        low, high = gain / (1 + spread / 2), gain * (1 + spread / 2)
    else:
        return ""
    best = leaderboard.speedup_of(leaderboard.ranked[0]) if leaderboard.ranked else None
    return interval_picture(low, gain, high, max(_LEAST_REACH, best or 1))


def _gain(session: Session, leaderboard: Leaderboard, trial: Trial) -> Piece:
    if session.trial_status(trial) != "complete" or trial.is_baseline:
        return "", "plain"
    if verdict := session.verdicts.get(trial.id):
        if verdict.disturbance:
            return "N/A", "warning"
        if verdict.outcome != "inconclusive":
            return _ratio(verdict.speedup), tone_of(verdict.outcome)
        return f"~{_ratio(verdict.speedup)}", "faint"
    speedup = leaderboard.speedup_of(trial)
    return "" if speedup is None else f"~{_ratio(speedup)}", "faint"


def _ratio(value: float) -> str:
    return f"{value:.{2 if value < 9.99 else 1 if value < 99.9 else 0}f}x"


def _spread(value: float) -> str:
    return f"{value:.1%}" if value < 9.99 else ">999%"


def _parameter_widths(trials: Sequence[Trial]) -> dict[str, int]:
    widths: dict[str, int] = {}
    for name, value in dict.fromkeys(pair for trial in trials for pair in trial.params.items()):
        widths[name] = max(widths.get(name) or len(name), len(str(value)))
    return widths
