"""Works out the versions that a session's records had on their way to the stored ones.

A store keeps only the last version of a record. An earlier one is built from the fields that never
change, and from the measurements and launches up to its moment. Every other field has its default
until the stored version is due, so a field that a record gains later cannot appear too early.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rocmtune.core.playback.timeline import BEFORE_THE_START, Moment, Timeline
from rocmtune.core.profiles import headroom
from rocmtune.core.session import points
from rocmtune.core.session.optimization import Change, Phase
from rocmtune.core.session.records import (
    Action,
    Launch,
    Metrics,
    Origin,
    Record,
    Rule,
    Run,
    Stage,
    Target,
    TargetState,
    Trial,
    Verdict,
    canonical,
)
from rocmtune.core.session.state import Session

_R = TypeVar("_R", bound=Record)

_KNOWN_FROM_THE_START: dict[type[Record], str] = {
    Run: "inputs settings created_by created_at environment roof",
    Target: "family spec name source objective maximize device_count cost profiled_us server",
    Trial: "target_id provider params is_baseline origin reason by_operator is_gated trimmed_from",
    Launch: "trial_id stage repeat rival_id command gpus started_at",
    Phase: "name",
    Change: "name source params files signs projected",
    Rule: "conditions target_id",
}
_STATE_DURING: dict[Stage, TargetState] = {
    "coarse": "searching",
    **dict.fromkeys(("precise", "trim", "score"), "finalising"),
    "confirm": "confirming",
}
_SUBJECTS: dict[str, type[Record]] = {
    "session": Run,
    "target": Target,
    "trial": Trial,
    "rule": Rule,
}
_MARK_OF_VERB = {
    "pause": {"paused": True},
    "resume": {"paused": False},
    "prune": {"pruned": True},
    "unprune": {"pruned": False},
    "pin": {"pinned": True},
    "unpin": {"pinned": False},
}
# Of two versions at one moment, the one that the other refers to comes first.
_PARENTS_FIRST: dict[type[Record], int] = {Run: 0, Target: 1, Trial: 2}


class Version(NamedTuple):
    """A record as it stood from a moment on."""

    moment: Moment
    record: Record


@dataclass(frozen=True)
class Timing:
    """A timing is a kernel's measurement without its samples."""

    revision: int
    trial_id: int
    stage: Stage
    metrics: Metrics
    disturbance: str | None
    origin: Origin


def versions_of(
    stored: Sequence[tuple[int, Record]], timings: Sequence[Timing], timeline: Timeline
) -> list[Version]:
    """Returns every version of the stored records, in the order in which they came."""
    return _History(stored, timeline).versions(timings)


def _as_it_began(record: _R, **known: Any) -> _R:
    fixed = {name: getattr(record, name) for name in _KNOWN_FROM_THE_START[type(record)].split()}
    return type(record)(id=record.id, **fixed | known)


class _History:
    def __init__(self, stored: Sequence[tuple[int, Record]], timeline: Timeline) -> None:
        self._timeline = timeline
        self._last = {
            (type(record), record.id): Version(timeline.moment_of(revision), record)
            for revision, record in stored
        }
        self._earlier: dict[tuple[type[Record], int], list[Version]] = defaultdict(list)
        self._end = Session(Path())
        for _, record in stored:
            self._end.absorb(record)

    def versions(self, timings: Sequence[Timing]) -> list[Version]:
        self._add(BEFORE_THE_START, _as_it_began(self._end.run))
        self._add_the_queue()
        for timing in sorted(timings, key=lambda each: each.revision):
            self._add_timing(timing)
        self._add_launches()
        self._add_phases()
        marks = self._marks()
        found = {key: list(self._life_of(key, marks.get(key, []))) for key in self._last}
        ordered = []
        for life in found.values():
            for moment, record in life:
                # A trial with no measurement is known only from its last version.
                owners = self._trials_named_by(record)
                earliest = max([moment, *(found[Trial, each][0].moment for each in owners)])
                ordered.append(Version(earliest, record))
        return sorted(ordered, key=lambda v: (v.moment, _PARENTS_FIRST.get(type(v.record), 3)))

    def _trials_named_by(self, record: Record) -> list[int]:
        if isinstance(record, Launch):
            return [record.trial_id, *filter(None, [record.rival_id])]
        return [record.trial_id] if isinstance(record, Verdict) else []

    def _add(self, moment: Moment, record: Record) -> None:
        self._earlier[type(record), record.id].append(Version(moment, record))

    def _so_far(self, record: _R) -> _R:
        """Returns the latest version that has been added of this stored record."""
        known = self._earlier[type(record), record.id]
        latest = known[-1].record if known else _as_it_began(record)
        assert isinstance(latest, type(record))
        return latest

    def _moment_of(self, record: Record) -> Moment:
        return self._last[type(record), record.id].moment

    def _add_the_queue(self) -> None:
        profile = self._end.profile
        by_the_profile_us = {
            (row.family, canonical(row.spec)): headroom.recoverable(row.time_us, entry.found)
            for entry in (headroom.profiled_entries(profile) if profile else ())
            if (row := entry.row) and row.spec
        }
        for target in self._end.targets.values():
            recoverable_us = by_the_profile_us.get(target.key)
            self._add(BEFORE_THE_START, _as_it_began(target, recoverable_us=recoverable_us))

    def _add_work(self, moment: Moment, trial: Trial, stage: Stage) -> None:
        """Moves the trial's target on to the state in which it does work of this stage."""
        stored = self._end.targets[trial.target_id]
        target, state = self._so_far(stored), _STATE_DURING[stage]
        if target.state != state:
            self._add(moment, replace(target, state=state, recoverable_us=stored.recoverable_us))

    def _add_timing(self, timing: Timing) -> None:
        stored, moment = (
            self._end.trials[timing.trial_id],
            self._timeline.moment_of(timing.revision),
        )
        self._add_work(moment, stored, timing.stage)
        if moment < self._moment_of(stored):
            trial = self._so_far(stored)
            disturbed = [stage for stage in trial.disturbed if stage != timing.stage]
            measured = replace(
                trial,
                state="complete",
                origin=timing.origin,
                results=trial.results | {timing.stage: timing.metrics},
                disturbed=disturbed + [timing.stage] * bool(timing.disturbance),
            )
            self._add(moment, measured)

    def _add_launches(self) -> None:
        for launch in self._end.launches.values():
            stored, ended = self._end.trials[launch.trial_id], self._moment_of(launch)
            if stored.origin != "measured":
                continue
            began = min(self._timeline.moment_at(launch.started_at), ended)
            self._add_work(began, stored, launch.stage)
            self._add(began, _as_it_began(launch))
            if launch.start_s is not None:
                answered = self._timeline.moment_at(launch.started_at + launch.start_s)
                serving = _as_it_began(launch, activity="serving", start_s=launch.start_s)
                self._add(answered, serving)
            trial = self._so_far(stored)
            if trial.is_pending:
                self._add(began, replace(trial, state="running"))
            if metrics := self._result_of(launch):
                results = trial.results | {launch.stage: metrics}
                self._add(ended, replace(trial, state="complete", results=results))
            elif trial.is_pending:
                self._add(ended, replace(trial, state="queued"))

    def _result_of(self, launch: Launch) -> Metrics | None:
        if launch.state != "complete" or launch.stage == "score":
            return None
        run = points.server_of(self._end.targets[self._end.trials[launch.trial_id].target_id])
        point = points.operating_point(points.pooled(run, [launch]), run.objective)
        return point.metrics if point else None

    def _add_phases(self) -> None:
        began: Moment = (self._timeline.start, 0)
        proposed_at = {"operator": BEFORE_THE_START}
        for phase in self._end.phases.values():
            self._add(BEFORE_THE_START, _as_it_began(phase))
            if phase.state != "waiting":
                self._add(began, _as_it_began(phase, state="running"))
            proposed_at[phase.name] = began = max(began, self._moment_of(phase))
        for change in self._end.changes.values():
            # A withdrawn change came from an earlier attempt, whose times are not kept.
            if change.state != "withdrawn" and change.source in proposed_at:
                self._add(proposed_at[change.source], _as_it_began(change))

    def _marks(self) -> dict[tuple[type[Record], int], list[tuple[Moment, dict[str, bool]]]]:
        """Returns each pause, prune, pin and undo by its subject, with the marks before it."""
        found = defaultdict(list)
        for action in self._end.actions.values():
            key, before = self._subject_of(action), {str(n): v for n, v in action.before.items()}
            written = self._moment_of(action)
            if action.undone:
                found[key].append((min(self._timeline.moment_at(action.taken_at), written), before))
                before = before | _MARK_OF_VERB[action.verb]
            found[key].append((written, before))
        return {key: sorted(each, key=lambda pair: pair[0]) for key, each in found.items()}

    def _subject_of(self, action: Action) -> tuple[type[Record], int]:
        kind = _SUBJECTS[action.subject_kind]
        return kind, self._end.run.id if kind is Run else action.subject_id

    def _life_of(
        self, key: tuple[type[Record], int], marks: list[tuple[Moment, dict[str, bool]]]
    ) -> Iterator[Version]:
        """Yields a record's versions in order, each with the marks that it had at the time."""
        last = self._last[key]
        earlier = sorted(self._earlier.get(key, ()), key=lambda version: version.moment)
        if marks and isinstance(last.record, Rule):
            earlier = [Version(marks[0][0], _as_it_began(last.record))]
        ends = [*(version.moment for version in earlier[1:]), (math.inf, 0)]
        for (began, record), ended in zip(earlier, ends, strict=False):
            for moment in [began, *(at for at, _ in marks if began < at < ended)]:
                if moment < last.moment:
                    yield Version(moment, _marked(record, moment, marks, last.record))
        yield last


def _marked(
    record: Record, moment: Moment, marks: list[tuple[Moment, dict[str, bool]]], last: Record
) -> Record:
    """Returns the record with the marks that the next control found on it, or else the last."""
    if not marks:
        return record
    known: dict[str, Any] = {name: getattr(last, name) for _, before in marks for name in before}
    for at, before in reversed(marks):
        if at > moment:
            known |= before
    return replace(record, **known)
