"""This module holds the table and the plot of a server's trials."""

from rocmtune.core.io.display import number_text
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points
from rocmtune.core.session.ranking import Leaderboard
from rocmtune.core.session.records import Trial
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.server import descriptions
from rocmtune.core.tuning.server.comparison import point_at
from rocmtune.tui.panels.pareto import ParetoPanel
from rocmtune.tui.panels.state import ServerState
from rocmtune.tui.text import Piece, interval_picture, tone_of
from rocmtune.tui.widgets.table import Column, interval_column
from rocmtune.tui.widgets.table_panel import TablePanel

_LEAST_REACH, _SETTINGS_WIDTH = 1.25, 24


class ServerTrialsPanel(TablePanel[ServerState]):
    """This panel lists the trials, best first, each at its best load within the limits."""

    ID = "trials"
    TITLE = "Trials, each at its best load"

    def __init__(self) -> None:
        super().__init__()
        self._leaderboard: Leaderboard | None = None
        self._trial_ids: list[int] = []

    def show(self, state: ServerState) -> None:
        session, leaderboard = state.session, state.view.leaderboard
        is_live = state.is_following and session.engine_pid
        self.set_title(f"{self.TITLE} (following)" if is_live else self.TITLE)
        self._list_trials(session, leaderboard)
        leader = leaderboard.replacement or next(iter(leaderboard.ranked), None)
        if state.is_following and leader:
            self.select(leader.id)
            state.load = None
        state.trial_id = self.selected

    def _list_trials(self, session: Session, leaderboard: Leaderboard) -> None:
        run = points.server_of(leaderboard.target)
        other, objective = points.axes_of(run)
        shown = [objective, other, *descriptions.latency_metrics(run)]
        labels = {each: descriptions.label_of(session, each).replace(" mean", "") for each in shown}
        columns = [
            Column("id", 1 + len(str(len(session.trials))), is_number=True),
            Column("state", 9),
            Column("load", 4, is_number=True),
            *(
                Column(label, len(label), is_number=True, spare=int(metric == other))
                for metric, label in labels.items()
            ),
            Column("gain", 6, is_number=True),
            interval_column(spare=2),
            Column("settings", least_width=_SETTINGS_WIDTH),
        ]

        def cells_of(trial_id: int) -> list[Piece]:
            trial = session.trials[trial_id]
            point, stage = (
                points.shown_point_of(session, trial),
                descriptions.stage_of(session, trial),
            )
            verdict = session.verdicts.get(trial_id)
            tone = tone_of(verdict.outcome if verdict else "unconfirmed")
            settings = descriptions.settings_text(session, trial)
            cells: list[Piece] = [
                (f"*{trial.id}", "accent") if trial.pinned else (str(trial.id), "plain"),
                (stage, "error" if stage.startswith("!") else tone_of(stage)),
                (f"{point.load:g}" if point else "", "plain"),
                *(
                    (
                        number_text(point.metrics.get(metric)) if point else "",
                        "strong" if trial is leaderboard.best else "plain",
                    )
                    for metric in shown
                ),
                (descriptions.gain_text(session, trial), tone),
                (_picture(session, leaderboard, trial), tone),
                (
                    settings,
                    "primary"
                    if trial.is_baseline
                    else "warning"
                    if settings.startswith("LOSSY")
                    else "plain",
                ),
            ]
            return [(text, "faint") for text, _ in cells] if session.is_pruned(trial) else cells

        if leaderboard is not self._leaderboard:
            listed = descriptions.listed_trials(session, leaderboard, keep_in_place=self.selected)
            self._leaderboard, self._trial_ids = leaderboard, [trial.id for trial in listed]
            command = ServerCommand(run)
            self.values_of = lambda key: (
                (params := session.trials[key].params) | command.by_role(params)
            )
        self.set_rows(columns, self._trial_ids, cells_of)


def _picture(session: Session, leaderboard: Leaderboard, trial: Trial) -> str:
    """Draws a trial's gain, with its interval if it has a verdict."""
    gain, verdict = descriptions.gain_of(session, trial), session.verdicts.get(trial.id)
    if gain is None:
        return ""
    low = high = gain[0]
    if verdict and verdict.speedup == gain[0]:
        low, high = verdict.speedup_low, verdict.speedup_high
    lead = descriptions.gain_of(session, leaderboard.ranked[0]) if leaderboard.ranked else None
    reach = _LEAST_REACH * max(1.0, lead[0] if lead else 1.0)
    return interval_picture(low, gain[0], high, reach)


class ServerParetoPanel(ParetoPanel[ServerState]):
    """This panel plots every trial at each of its loads."""

    def show(self, state: ServerState) -> None:
        point = point_at(state.session, state.trial, state.load) if state.trial else None
        scatter = state.view.scatter(state.view.leaderboard, self.wanted_axes)
        self.set_scatter(scatter, state.trial_id, point.load if point else None)
