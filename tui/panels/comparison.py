"""This module holds the panel that compares two trials of a server."""

from collections.abc import Iterator

from rocmtune.core.io.display import duration_text, shortened
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points
from rocmtune.core.session.records import Trial
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import verdict_text
from rocmtune.core.tuning.server import comparison, descriptions
from rocmtune.tui.panels.state import ServerState
from rocmtune.tui.text import Piece, Tone, diff_pieces, ending_of, tone_of
from rocmtune.tui.widgets.panel import TextPanel

_ROOM_FOR_LONG_VALUES = 70
_TONES: dict[bool | None, Tone] = {True: "success", False: "error", None: "faint"}

_PURPOSES = {
    "coarse": "in the search",
    "precise": "as a finalist",
    "trim": "to see which settings matter",
    "score": "for the accuracy gate",
    "confirm": "for the verdict",
}


class TrialComparisonPanel(TextPanel[ServerState]):
    """This panel shows the selected trial beside the baseline, or beside a chosen trial."""

    ID = "details"
    TITLE = "Details"

    def show(self, state: ServerState) -> None:
        session, trial, load = state.session, state.trial, state.load
        if trial is None:
            self.set_title(self.TITLE)
            self.set_text([])
            return
        other = session.trials.get(state.reference_id or 0, state.view.leaderboard.baseline)
        if other is trial:
            other = None
        title = f"Trial {trial.id}"
        if other:
            title += " against the baseline" if other.is_baseline else f" against {_name(other)}"
        self.set_title(title)
        changes = session.change_count(session.targets[trial.target_id])
        width = self.size.width - 1
        subject = trial.id, other and other.id, load, changes, session.engine_pid, width
        self.set_text_lazily(
            subject,
            lambda: [
                *_verdict(session, trial, other, load),
                *_side_by_side(session, trial, other, load, width),
                *_history(session, trial),
            ],
        )


def _name(trial: Trial) -> str:
    return "baseline" if trial.is_baseline else f"trial {trial.id}"


def _verdict(
    session: Session, trial: Trial, other: Trial | None, load: float | None
) -> Iterator[Piece]:
    """Yields the trial's failure, or its verdict if the figures below are the ones it came from.

    What the accuracy gate has found follows.
    """
    verdict = session.verdicts.get(trial.id)
    if trial.failure:
        yield f"{trial.failure}\n", "error"
    elif verdict and other and other.is_baseline and load in (None, verdict.load):
        yield (
            f"{verdict_text(verdict)}, in {verdict.pairs} pairs of launches\n",
            tone_of(verdict.outcome),
        )
    if trial.accuracy and trial.accuracy.has_passed:
        yield f"{trial.accuracy.line}\n", "plain"
    elif trial.awaits_the_gate and not trial.failure:
        yield "it is lossy, and has not been through the accuracy gate\n", "faint"


def _side_by_side(
    session: Session, trial: Trial, other: Trial | None, load: float | None, width: int
) -> Iterator[Piece]:
    value_width = 24 if width >= _ROOM_FOR_LONG_VALUES else 8
    label_width = max(
        10, min(28, width - 2 * value_width - 8 if other else width - value_width - 1)
    )

    def cell(text: str) -> str:
        return f" {ending_of(text, value_width):>{value_width}}"

    if other:
        yield f"{'':<{label_width}}{cell(_name(trial))}{cell(_name(other))}\n", "faint"
    for line in comparison.compare(session, trial, other or trial, load):
        if other and max(len(line.ours), len(line.theirs)) > value_width:
            yield f"{line.label} ", "faint"
            yield f"is {line.ours}, against {line.theirs}\n", "plain"
            continue
        yield f"{shortened(line.label, label_width):<{label_width}}", "faint"
        yield cell(line.ours) + (cell(line.theirs) if other else ""), "plain"
        change = "" if line.change is None or other is None else f" {min(line.change, 9.99):+4.0%}"
        yield f"{change}\n", _TONES[line.is_better]


def _history(session: Session, trial: Trial) -> Iterator[Piece]:
    if trial.reason:
        yield f"\nWhy it was tried: {trial.reason}\n", "plain"
    if trial.answers:
        yield f"\nIts answers hold: {trial.answers}\n", "plain"
    swept = points.points_of(session, trial)
    yield "\nThe means over all of its launches:" if swept else "", "faint"
    for point in swept:
        yield f"\n{descriptions.point_text(session, point)}", "plain"
    if trial.origin != "measured":
        yield f"\n\n{trial.params['model']}, imported from {trial.params['files']}", "faint"
        return
    command = ServerCommand(points.server_of(session.targets[trial.target_id]))
    yield "\n\nIts command, against the baseline's:\n", "faint"
    yield from diff_pieces(comparison.command_diff(command, trial.params))
    for launch in session.launches_of(trial):
        remarks = [
            f"{_PURPOSES[launch.stage]}, {launch.state}",
            launch.start_s and f"first token after {duration_text(launch.start_s)}",
            launch.wall_s and f"{duration_text(launch.wall_s)} in all",
            launch.cut and f"cut short: {launch.cut}",
            {True: "GPU memory came back", False: "GPU MEMORY STILL HELD", None: ""}[
                launch.memory_returned
            ],
        ]
        yield f"\nlaunch {launch.id}: {'; '.join(str(r) for r in remarks if r)}", "faint"
