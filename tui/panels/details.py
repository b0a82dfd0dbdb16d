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
from rocmtune.tui.panels.candidates import STAGE_WORDS
from rocmtune.tui.panels.state import KernelState
from rocmtune.tui.text import Tone, labelled, provider_text, tone_of
from rocmtune.tui.widgets.panel import TextPanel

_Fact = tuple[str, str, Tone]
"""A fact has a label, a text and the text's tone."""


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
        width = self.size.width - 1
        self.set_title(f"{self.TITLE} of trial {trial.id}" if trial else self.TITLE)
        self.set_text_lazily(
            (subject, width),
            lambda: [
                piece
                for label, text, tone in _about(session, entry, leaderboard, trial)
                for piece in labelled(label, text, width, tone)
            ],
        )


def _about(
    session: Session, entry: QueueEntry | None, leaderboard: Leaderboard | None, trial: Trial | None
) -> Iterator[_Fact]:
    if leaderboard:
        failure = leaderboard.target.failure
        if failure and not (trial and trial.failure and trial.failure in failure):
            yield "Failure", failure, "error"
        if trial:
            yield from _about_trial(session, leaderboard, trial)
        if weights := [
            f"{n} {w:.0%}" for n, w in leaderboard.target.importance.items() if w >= 0.01
        ]:
            yield "Importance", f"{', '.join(weights)} (modelled)", "plain"
        if (found := session.discoveries.get(leaderboard.target.id)) and found.note:
            yield (
                "Stack",
                found.note + ("; --retune tunes it too" if found.is_tuned else ""),
                "accent",
            )
    if entry:
        yield from _about_entry(entry)
    for note in session.profile.notes if session.profile else ():
        yield "Note", note, "faint"


def _about_entry(entry: QueueEntry) -> Iterator[_Fact]:
    target, row = entry.target, entry.row
    if row and row.reason:
        yield "Not tuned", row.reason, "warning"
    if row and row.next_step:
        yield "Next", row.next_step, "plain"
    is_at_the_roof = target and target.search_ended_by == "roof"
    remark = ", so it is searched no further" if is_at_the_roof else ""
    yield "Roofline", attainment_text(entry) + remark, "plain"
    if row and row.assumption:
        yield "", f"its cost assumes that {row.assumption}", "faint"
    if row:
        op = " ".join(filter(None, [row.layer, row.op, row.shape])) or "an unknown op"
        yield "In trace", f"{op}, {row.calls} calls, {time_text(row.time_us)} in all", "plain"
        yield "", "\n".join(row.kernels), "faint"
    if target:
        yield "Target", f"{target.name}, from {target.source}", "faint"


def _about_trial(session: Session, leaderboard: Leaderboard, trial: Trial) -> Iterator[_Fact]:
    headline, _, failure_details = (trial.failure or "").partition("\n")
    if headline:
        yield "Failure", f"{trial.failure_kind}: {headline}", "error"
    if verdict := session.verdicts.get(trial.id):
        text = verdict_text(verdict)
        if not verdict.disturbance:
            text += (
                f": {time_text(verdict.value)} to the baseline's "
                f"{time_text(verdict.baseline_value)}, timed in turns {verdict.pairs} times"
            )
        yield "Verdict", text, tone_of(verdict.outcome)
    yield "Kernel", f"{provider_text(trial)} {describe(trial.params)}", "plain"
    status = session.trial_status(trial)
    marks = {
        "the baseline": trial.is_baseline,
        "pinned": trial.pinned,
        "paused": trial.paused and status != "paused",
        "by rule": status == "pruned" and not trial.pruned,
        "chosen for export": trial is leaderboard.best and not leaderboard.target.pruned,
    }
    yield "State", ", ".join([status, *(mark for mark, on in marks.items() if on)]), tone_of(status)
    if trial.error is not None:
        yield "Error", f"at most {trial.error:.2e} from the reference's result", "plain"
    with contextlib.suppress(RocmtuneError):  # The screen's next refresh reports it.
        for measurement in store.measurements_in(session, trial.id):
            yield _about_measurement(measurement)
    if failure_details.strip():
        yield "", failure_details.strip(), "plain"


def _about_measurement(measurement: Measurement) -> _Fact:
    samples = measurement.samples
    text = time_text(measurement.metrics.get("time_us"))
    if len(samples) > 1:
        extremes = f"{time_text(min(samples))} to {time_text(max(samples))}"
        which = "lower" if len(samples) == 2 else "median"
        text += f", the {which} of {len(samples)} samples from {extremes}"
    if cache := measurement.conditions.get("cache"):
        text += f", with a {cache} cache"
    if measurement.origin != "measured":
        text += f" ({measurement.origin})"
    if measurement.disturbance:
        text += f"; disturbed by {measurement.disturbance}"
    return STAGE_WORDS[measurement.stage].title(), text, "plain"
