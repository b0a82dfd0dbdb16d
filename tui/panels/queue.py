"""This module holds the table of a kernel session's targets."""

from collections.abc import Mapping

from rocmtune.core.io.display import first_line, percent_text, time_text
from rocmtune.core.profiles.headroom import QueueEntry
from rocmtune.core.session.ranking import Leaderboard, LeaderboardCache
from rocmtune.core.session.records import Target
from rocmtune.core.session.state import Session
from rocmtune.tui.panels.state import KernelState
from rocmtune.tui.text import Piece, bar, tone_of
from rocmtune.tui.widgets.table import Column
from rocmtune.tui.widgets.table_panel import TablePanel

_NAME_WIDTH, _LAYER_WIDTH, _BAR_WIDTH, _RESULT_WIDTH = 21, 14, 6, 18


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
        self._longest_name = self._longest_layer = 0
        self._largest_share = 0.0

    def show(self, state: KernelState) -> None:
        overview = state.view.overview
        is_live = state.is_following and state.session.engine_pid is not None
        self.set_title(f"{self.TITLE} (following)" if is_live else self.TITLE)
        is_first_sight = not self._keys
        self._list_entries(state.session, state.view.leaderboards, overview.by_key)
        if state.is_following and overview.working_on:
            self.select(overview.working_on.id)
        elif is_first_sight:
            # The leading row may be one that nothing can tune, and has no candidates to show.
            tried = (e for e in overview.entries if e.target and state.session.trials_of(e.target))
            if first := next(tried, None):
                self.select(first.key)
        state.entry = overview.by_key.get(self.selected or 0)

    @property
    def marked_targets(self) -> list[Target]:
        """Returns the targets of the marked rows. A row that nothing can tune has none."""
        return [target for key in self.marked if (target := self._entries[key].target)]

    def _list_entries(
        self, session: Session, standings: LeaderboardCache, entries: Mapping[int, QueueEntry]
    ) -> None:
        limit = session.settings.trial_limit
        if entries is not self._entries:
            self._entries, self._keys = entries, list(entries)
            self._longest_name = max((len(entry.name) for entry in entries.values()), default=0)
            self._longest_layer = max((len(entry.layer) for entry in entries.values()), default=0)
            self._largest_share = max((each.share or 0 for each in entries.values()), default=0)
            self.values_of = lambda key: target.spec if (target := entries[key].target) else {}
        name_width = min(max(self._longest_name, 6), max(_NAME_WIDTH, self.size.width // 4))
        listed = {
            "id": Column("id", 1 + len(str(len(session.targets))), is_number=True),
            "target": Column("target", name_width),
            "layer": Column("layer", min(max(self._longest_layer, 5), _LAYER_WIDTH), spare=3),
            "share": Column("share", 5, is_number=True),
            "share bar": Column("", _BAR_WIDTH, spare=2, is_picture=True),
            "headroom": Column("headroom", 8, is_number=True),
            "headroom bar": Column("", _BAR_WIDTH, spare=4, is_picture=True),
            "in trace": Column("in trace", 8, is_number=True, spare=5),
            "measured": Column("measured", 8, is_number=True, spare=1),
            "result": Column("result", least_width=_RESULT_WIDTH),
        }
        if not self._longest_layer:
            del listed["layer"]
        if not session.profile:
            del listed["in trace"]

        def cells_of(key: int) -> list[Piece]:
            entry = entries[key]
            target, row = entry.target, entry.row
            board = standings.of(target) if target else None
            best_us = board.value_of(board.best) if board else None
            is_noisy = bool(board and board.best and board.best.is_disturbed)
            headroom = None if entry.attainment is None else 1 - entry.attainment
            share = entry.share and entry.share / self._largest_share
            cells: dict[str, Piece] = {
                "id": _id(target),
                "target": (entry.name, "plain" if target and not target.pruned else "faint"),
                "layer": (entry.layer, "faint"),
                "share": (percent_text(entry.share, 1).replace("100.0", "100"), "plain"),
                "share bar": ("" if share is None else bar(share, _BAR_WIDTH), "primary"),
                "headroom": (percent_text(headroom), "faint" if headroom is None else "plain"),
                "headroom bar": ("" if headroom is None else bar(headroom, _BAR_WIDTH), "accent"),
                "in trace": (time_text(row.time_us / max(row.calls, 1)) if row else "", "faint"),
                "measured": (
                    time_text(best_us) if best_us else "",
                    "warning" if is_noisy else "plain",
                ),
                "result": _result(session, board, limit)
                if board
                else (f"not tunable: {entry.advice}", "faint"),
            }
            if is_noisy and "disturbed" not in cells["result"][0]:
                cells["result"] = f"{cells['result'][0]}, disturbed", "warning"
            return [cells[name] for name in listed]

        self.set_rows(list(listed.values()), self._keys, cells_of)


def _id(target: Target | None) -> Piece:
    if target is None:
        return "", "plain"
    return (f"*{target.id}", "accent") if target.pinned else (str(target.id), "faint")


def _result(session: Session, leaderboard: Leaderboard, limit: int | None) -> Piece:
    """Returns how far a target has come, and once it has ended, what came of it."""
    target, status = leaderboard.target, session.target_status(leaderboard.target)
    if target.failure and status != "pruned":
        return f"{status}: {first_line(target.failure)}", tone_of(status)
    if status == "skipped" and target.search_ended_by == "stack":
        is_tuned = session.discoveries[target.id].is_tuned
        return "tuned already" if is_tuned else "no table can hold it", "faint"
    if status == "searching":
        used = leaderboard.trials_used
        progress = f"{bar(used / limit, _BAR_WIDTH)} {used}/{limit}" if limit else str(used)
        return f"{progress} tried", "primary"
    if status != "done" or target.paused:
        status = "paused" if status == "done" else status
        return status, tone_of(status)
    verdict = leaderboard.verdict
    if verdict is None and target.search_ended_by == "time":
        return "not tuned: no time", "warning"
    if verdict is None:
        return leaderboard.outcome or status, "plain"
    if verdict.disturbance:
        return "inconclusive, disturbed", "warning"
    if verdict.outcome == "faster":
        return f"{verdict.speedup:.2f}x faster", "success"
    if verdict.outcome == "inconclusive":
        return "inconclusive", "warning"
    if leaderboard.replacement:
        return f"pinned, at {verdict.speedup:.2f}x", "accent"
    return "baseline kept", "plain"
