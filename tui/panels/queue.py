"""This module holds the table of a kernel session's targets."""

from collections.abc import Mapping

from rocmtune.core.io.display import first_line, percent_text, time_text
from rocmtune.core.profiles.headroom import QueueEntry
from rocmtune.core.session.ranking import Leaderboard, LeaderboardCache
from rocmtune.core.session.records import Target
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import verdict_text
from rocmtune.tui.panels.state import KernelState
from rocmtune.tui.text import Piece, bar, tone_of
from rocmtune.tui.widgets.table import Column
from rocmtune.tui.widgets.table_panel import TablePanel

_ROOM_FOR_LONG_NAMES = 95
_ROOM_FOR_A_BAR = 115
_ROOM_FOR_AN_INTERVAL = 30


class QueuePanel(TablePanel[KernelState]):
    """This panel lists the targets by the time left to recover.

    It also has the profiled kernels that nothing can tune.
    """

    ID = "queue"
    TITLE = "Queue"

    def __init__(self) -> None:
        super().__init__()
        self._entries: Mapping[int, QueueEntry] = {}
        self._keys: list[int] = []
        self._longest_name = 0

    def show(self, state: KernelState) -> None:
        overview = state.view.overview
        is_live = state.is_following and state.session.engine_pid is not None
        self.set_title(f"{self.TITLE} (following)" if is_live else self.TITLE)
        self._list_entries(state.session, state.view.leaderboards, overview.by_key)
        if state.is_following and overview.working_on:
            self.select(overview.working_on.id)
        state.entry = overview.by_key.get(self.selected or 0)

    @property
    def marked_targets(self) -> list[Target]:
        """Returns the targets of the marked rows. A row that nothing can tune has none."""
        return [target for key in self.marked if (target := self._entries[key].target)]

    def _list_entries(
        self, session: Session, standings: LeaderboardCache, entries: Mapping[int, QueueEntry]
    ) -> None:
        width, limit = self.size.width, session.settings.trial_limit
        bar_width = 8 if limit and width >= _ROOM_FOR_A_BAR else 0
        if entries is not self._entries:
            self._entries, self._keys = entries, list(entries)
            self._longest_name = max((len(entry.name) for entry in entries.values()), default=0)
            self.values_of = lambda key: target.spec if (target := entries[key].target) else {}
        longest_name = self._longest_name
        columns = [
            Column("id", 1 + len(str(len(session.targets))), is_number=True),
            Column(
                "target", min(max(longest_name, 6), 32 if width >= _ROOM_FOR_LONG_NAMES else 21)
            ),
            Column("state", 10),
            Column("share", 5, is_number=True),
            Column("roof", 4, is_number=True),
            Column("trials", max(6, 2 * len(str(limit)) + 1) + bar_width, is_number=True),
            Column("time", 8, is_number=True),
        ]
        room = width - sum((column.width or 0) + 1 for column in columns) - 2

        def cells_of(key: int) -> list[Piece]:
            entry = entries[key]
            target = entry.target
            headroom: list[Piece] = [
                (percent_text(entry.share, 1).replace("100.0", "100"), "plain"),
                (percent_text(entry.attainment), "faint" if entry.attainment is None else "plain"),
            ]
            leaderboard = standings.of(target) if target else None
            best_us = leaderboard.value_of(leaderboard.best) if leaderboard else None
            time: Piece = time_text(best_us or entry.time_us), "plain"
            if target is None or leaderboard is None:
                blank: Piece = "", "plain"
                return [
                    blank,
                    (entry.name, "plain"),
                    ("untunable", "faint"),
                    *headroom,
                    blank,
                    time,
                    (entry.advice, "faint"),
                ]
            progress = str(leaderboard.trials_used)
            if limit:
                count = f"{progress:>{len(str(limit))}}/{limit}"
                progress = f"{bar(leaderboard.trials_used / limit, bar_width)} {count}".strip()
            return [
                (f"*{target.id}", "accent") if target.pinned else (str(target.id), "faint"),
                (target.name, "faint" if target.pruned else "plain"),
                _state(session, leaderboard),
                *headroom,
                (progress, "plain"),
                time,
                _verdict(leaderboard, with_interval=room >= _ROOM_FOR_AN_INTERVAL),
            ]

        self.set_rows([*columns, Column("verdict")], self._keys, cells_of)


def _state(session: Session, leaderboard: Leaderboard) -> Piece:
    target, status = leaderboard.target, session.target_status(leaderboard.target)
    if status == "done" and target.paused:
        status = "paused"
    elif status == "done" and target.search_ended_by == "roof":
        return "at roof", "success"
    elif status == "skipped" and target.search_ended_by == "stack":
        return "in table" if session.discoveries[target.id].is_tuned else "no table", "faint"
    return status, tone_of(status)


def _verdict(leaderboard: Leaderboard, *, with_interval: bool) -> Piece:
    if leaderboard.target.failure:
        return first_line(leaderboard.target.failure), "error"
    if verdict := leaderboard.verdict:
        short = f"{verdict.outcome} {verdict.speedup:.2f}x"
        if verdict.disturbance:
            return "inconclusive, disturbed" if with_interval else "disturbed", "warning"
        return verdict_text(verdict) if with_interval else short, tone_of(verdict.outcome)
    return leaderboard.outcome or "", "faint"
