"""This module plots how a server's best result has grown over the session."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rocmtune.core.session.state import Session
from rocmtune.core.tuning.server import descriptions
from rocmtune.tui.panels.state import ServerState
from rocmtune.tui.widgets.plot_panel import PlotPanel
from rocmtune.tui.widgets.ticks import round_ticks, short_text

if TYPE_CHECKING:
    from rocmtune.tui.widgets.canvas import Canvas

_PADDING = 0.1


@dataclass(frozen=True)
class _Result:
    trial_id: int
    minutes: float
    gain: float


def _results(session: Session) -> list[_Result]:
    """Returns each trial's gain, at the time that the launches had taken when it first had one."""
    found: dict[int, _Result] = {}
    spent_s = 0.0
    for launch in session.launches.values():
        spent_s += launch.wall_s
        trial = session.trials[launch.trial_id]
        is_new = launch.state == "complete" and trial.id not in found
        if (
            is_new
            and not session.is_pruned(trial)
            and (gain := descriptions.gain_of(session, trial))
        ):
            found[trial.id] = _Result(trial.id, spent_s / 60, gain[0])
    return list(found.values())


class HistoryPanel(PlotPanel[ServerState]):
    """This panel has a dot for each trial's gain, under a line for the best so far."""

    DEFAULT_CSS = "HistoryPanel > Static { height: 1; }"
    ID = "history"
    TITLE = "Best result over time"
    FOLLOWS_THE_CURSOR = False

    def __init__(self) -> None:
        super().__init__(ticks_in=round_ticks, label_of=short_text)
        self._results: list[_Result] = []
        self._shown: object = None
        self._minutes = 0.0

    def show(self, state: ServerState) -> None:
        showing = state.session.results_seen, self.app.theme
        if self.display and showing != self._shown:
            self._shown, results = showing, _results(state.session)
            legend = (
                "· a trial; only a verdict proves a gain" if results else "no gain is known yet"
            )
            self.set_caption([(legend, "faint")])
            minutes = sum(each.wall_s for each in state.session.launches.values()) / 60
            if (results, minutes) != (self._results, self._minutes) or not self._canvas:
                self._results, self._minutes = results, minutes
                self._draw()

    def action_step(self, steps: int, across: bool) -> None:
        """Does nothing, since this plot has no selection."""

    def _paint(self, plot: "Canvas") -> None:
        latest = max((each.minutes for each in self._results), default=0)
        end = max(latest * (1 + _PADDING), self._minutes) or 1
        gains = [1.0, *(each.gain for each in self._results)]
        padding = _PADDING * max(max(gains) - min(gains), _PADDING)
        plot.set_xlimits(0, end)
        plot.set_ylimits(min(gains) - padding, max(gains) + padding)
        plot.titles = "minutes of launches", "gain over the baseline"
        steps = [(0.0, 1.0)]
        for each in self._results:
            if each.gain > steps[-1][1]:
                steps += [(each.minutes, steps[-1][1]), (each.minutes, each.gain)]
                plot.names.insert(0, (*steps[-1], f"trial {each.trial_id}", self.colour("accent")))
        plot.line([*steps, (end, steps[-1][1])], self.colour("success"))
        places = [(each.minutes, each.gain) for each in self._results]
        plot.mark(places, "·", self.colour("foreground"))
