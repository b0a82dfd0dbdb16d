"""The targets, in the order in which they are tuned."""

from rocmtune.core.formats.display import time_text
from rocmtune.core.session.ranking import Standing, Standings
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import verdict_text
from rocmtune.tui.table import Column, Table
from rocmtune.tui.text import Piece, bar, first_line, tone_of

_WIDEST_NAME = 28
_ROOM_FOR_A_BAR = 88
_ROOM_FOR_AN_INTERVAL = 30


class QueuePanel(Table):
    def __init__(self) -> None:
        super().__init__(id="queue", title="2 Queue")

    def show(self, session: Session, standings: Standings, *, is_following: bool) -> None:
        self.border_title = "2 Queue" + (
            " (following)" if is_following and session.engine_pid else ""
        )
        targets = session.queue()
        limit = session.settings.trial_limit
        bar_width = 8 if limit and self.size.width >= _ROOM_FOR_A_BAR else 0
        columns = [
            Column("id", 1 + len(str(len(targets))), is_number=True),
            Column("target", min(max(len(target.name) for target in targets), _WIDEST_NAME)),
            Column("state", 10),
            Column("trials", max(6, 2 * len(str(limit)) + 1) + bar_width, is_number=True),
            Column("best", 9, is_number=True),
        ]
        room = self.size.width - sum((column.width or 0) + 1 for column in columns) - 2

        def cells_of(target_id: int) -> list[Piece]:
            standing = standings.of(session.targets[target_id])
            target, status = standing.target, session.target_status(standing.target)
            progress = str(standing.trials_used)
            if limit:
                count = f"{progress:>{len(str(limit))}}/{limit}"
                progress = f"{bar(standing.trials_used / limit, bar_width)} {count}".strip()
            return [
                (f"{'*' * target.pinned}{target.id}", "accent" if target.pinned else "faint"),
                (target.name, "faint" if target.pruned else "plain"),
                (status, tone_of(status)),
                (progress, "plain"),
                (time_text(standing.best.metrics.get("time_us")) if standing.best else "", "plain"),
                _verdict(standing, with_interval=room >= _ROOM_FOR_AN_INTERVAL),
            ]

        self.set_rows([*columns, Column("rival's verdict")], [t.id for t in targets], cells_of)


def _verdict(standing: Standing, *, with_interval: bool) -> Piece:
    if standing.target.failure:
        return first_line(standing.target.failure), "error"
    if verdict := standing.verdict:
        short = f"{verdict.outcome} {verdict.speedup:.2f}x"
        return verdict_text(verdict) if with_interval else short, tone_of(verdict.outcome)
    return standing.outcome or "", "faint"
