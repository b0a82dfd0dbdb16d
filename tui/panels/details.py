"""This module holds the panel of details on a kernel session's screen."""

import contextlib
from collections.abc import Iterator

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import time_text
from rocmtune.core.profiles.headroom import QueueEntry, attainment_text
from rocmtune.core.session import store
from rocmtune.core.session.ranking import Leaderboard
from rocmtune.core.session.records import Measurement, Trial, describe
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import verdict_text
from rocmtune.tui.panels.state import KernelState
from rocmtune.tui.text import Piece, tone_of
from rocmtune.tui.widgets.panel import TextPanel


class DetailsPanel(TextPanel[KernelState]):
    """This panel shows all that is known about the selected trial and its target."""

    ID = "details"
    TITLE = "Details"

    def show(self, state: KernelState) -> None:
        session, entry, leaderboard, trial = (
            state.session,
            state.entry,
            state.leaderboard,
            state.trial,
        )
        changes = session.change_count(leaderboard.target) if leaderboard else 0
        subject = entry and (entry.key, entry.roof), trial and trial.id, changes, session.engine_pid
        self.set_text_lazily(subject, lambda: _about(session, entry, leaderboard, trial))


def _about(
    session: Session, entry: QueueEntry | None, leaderboard: Leaderboard | None, trial: Trial | None
) -> Iterator[Piece]:
    if leaderboard:
        failure = leaderboard.target.failure
        if failure and not (trial and trial.failure and trial.failure in failure):
            yield f"{failure}\n", "error"
        if trial:
            yield from _about_trial(session, leaderboard, trial)
        if weights := [
            f"{n} {w:.0%}" for n, w in leaderboard.target.importance.items() if w >= 0.01
        ]:
            yield f"importance (modelled): {', '.join(weights)}\n", "accent"
        if (found := session.discoveries.get(leaderboard.target.id)) and found.note:
            hint = "; --retune tunes it too" if found.is_tuned else ""
            yield f"{found.note}{hint}\n", "accent"
    if entry:
        yield from _about_entry(entry)
    for note in session.profile.notes if session.profile else ():
        yield f"{note}\n", "faint"


def _about_entry(entry: QueueEntry) -> Iterator[Piece]:
    target, row = entry.target, entry.row
    if row and row.reason:
        yield f"not tunable: {row.reason}\n", "warning"
    if row and row.next_step:
        yield f"next: {row.next_step}\n", "plain"
    if target and target.search_ended_by == "roof":
        yield "at the roof, so it takes no more budget\n", "success"
    yield f"{attainment_text(entry)}\n", "plain"
    if row and row.assumption:
        yield f"its cost assumes that {row.assumption}\n", "faint"
    if row:
        op = " ".join(filter(None, [row.layer, row.op, row.shape])) or "no op"
        yield f"profiled: {op}, {row.calls} calls, {time_text(row.time_us)} in all\n", "plain"
        yield "".join(f"{kernel}\n" for kernel in row.kernels), "faint"
    if target:
        yield f"target {target.id}: {target.name}, from {target.source}\n", "faint"


def _about_trial(session: Session, leaderboard: Leaderboard, trial: Trial) -> Iterator[Piece]:
    status = session.trial_status(trial)
    marks = {
        "baseline": trial.is_baseline,
        "pinned": trial.pinned,
        "paused": trial.paused and status != "paused",
        "by rule": status == "pruned" and not trial.pruned,
        "exported": trial is leaderboard.best and not leaderboard.target.pruned,
    }
    yield f"trial {trial.id} ", "strong"
    yield ", ".join([status, *(mark for mark, on in marks.items() if on)]), tone_of(status)
    headline, _, failure_details = (trial.failure or "").partition("\n")
    if headline:
        yield f"\n{trial.failure_kind}: {headline}", "error"
    if verdict := session.verdicts.get(trial.id):
        yield f"\n{verdict_text(verdict)}", tone_of(verdict.outcome)
        if not verdict.disturbance:
            times = f"{time_text(verdict.value)} against {time_text(verdict.baseline_value)}"
            yield f", {verdict.pairs} pairs: {times}", tone_of(verdict.outcome)
    yield f"\n{trial.provider} {describe(trial.params)}\n", "plain"
    if trial.error is not None:
        yield (
            f"largest error {trial.error:.2e}; {trial.executions} runs of its budget used\n",
            "plain",
        )
    with contextlib.suppress(RocmtuneError):  # The screen's next refresh reports it.
        for measurement in store.measurements_in(session, trial.id):
            yield _about_measurement(measurement), "plain"
    if failure_details.strip():
        yield f"{failure_details.strip()}\n", "plain"


def _about_measurement(measurement: Measurement) -> str:
    samples = measurement.samples
    conditions = ", ".join(f"{name} {value}" for name, value in measurement.conditions.items())
    conditions += f"; flagged: {measurement.disturbance}" if measurement.disturbance else ""
    return (
        f"{measurement.stage}: {time_text(measurement.metrics.get('time_us'))}, {len(samples)} "
        f"samples from {time_text(min(samples, default=None))} to "
        f"{time_text(max(samples, default=None))}; {measurement.origin}, {conditions}\n"
    )
