"""This module holds the table and the plot of a server's trials."""

from rocmtune.core.io.display import number_text
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points
from rocmtune.core.session.ranking import Leaderboard
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.server import descriptions
from rocmtune.core.tuning.server.comparison import point_at
from rocmtune.tui.panels.pareto import ParetoPanel
from rocmtune.tui.panels.state import ServerState
from rocmtune.tui.text import Piece, tone_of
from rocmtune.tui.widgets.table import Column
from rocmtune.tui.widgets.table_panel import TablePanel

_ROOM_FOR_LATENCIES = 100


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
        shown = list(reversed(points.axes_of(run)))
        if self.size.width >= _ROOM_FOR_LATENCIES:
            shown += descriptions.latency_metrics(run)
        labels = [descriptions.label_of(session, metric) for metric in shown]
        columns = [
            Column("id", 1 + len(str(len(session.trials))), is_number=True),
            Column("state", 9),
            Column("load", 4, is_number=True),
            *(Column(label, len(label), is_number=True) for label in labels),
            Column("gain", 6, is_number=True),
            Column("settings"),
        ]

        def cells_of(trial_id: int) -> list[Piece]:
            trial = session.trials[trial_id]
            point, stage = (
                points.shown_point_of(session, trial),
                descriptions.stage_of(session, trial),
            )
            verdict = session.verdicts.get(trial_id)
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
                (
                    descriptions.gain_text(session, trial),
                    tone_of(verdict.outcome if verdict else "unconfirmed"),
                ),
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


class ServerParetoPanel(ParetoPanel[ServerState]):
    """This panel plots every trial at each of its loads."""

    def show(self, state: ServerState) -> None:
        point = point_at(state.session, state.trial, state.load) if state.trial else None
        scatter = state.view.scatter(state.view.leaderboard, self.wanted_axes)
        self.set_scatter(scatter, state.trial_id, point.load if point else None)
