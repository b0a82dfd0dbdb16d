"""Holds a session in memory, as the engine, the console and the exports all see it."""

import time
from collections import defaultdict, deque
from pathlib import Path
from typing import Literal

from rocmtune.core.session import rules
from rocmtune.core.session.forecast import Forecast
from rocmtune.core.session.optimization import Change, CheckLaunch, Phase, PhaseName
from rocmtune.core.session.records import (
    Action,
    Discovery,
    Event,
    Launch,
    Params,
    Profile,
    Reading,
    Record,
    Rule,
    Run,
    Target,
    Trial,
    Verdict,
)
from rocmtune.core.session.settings import Settings

EVENTS_KEPT = 1000
READINGS_KEPT = 120
API_BACKEND = "api"

SessionStatus = Literal["running", "paused", "stopped", "finished"]


class Session:
    """A session's records, indexed for reading. The store fills it and keeps it up to date.

    Measurements are left in the store, and only the latest events and readings are kept.
    """

    run: Run

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.engine_pid: int | None = None
        self.played_at: float | None = None
        """In a playback, the records are as they stood at this time of day."""
        self.revision = 0
        self.results_seen = 0
        """Counts changed records as the revision does, but not those of the clock, log or sensors.
        """
        self._changes_by_target: dict[int, int] = defaultdict(int)
        self._changes_to_all = 0
        self._clear()

    def forget(self) -> None:
        """Drops the records, so that a playback can go back. That counts as a change to all."""
        self._clear()
        self.results_seen += 1
        self._changes_to_all += 1

    def _clear(self) -> None:
        self.profile: Profile | None = None
        self.forecast: Forecast | None = None
        self.phases: dict[PhaseName, Phase] = {}
        """The phases are in their order. Only `optimize`, `profile` and `verify` have any."""
        self.changes: dict[int, Change] = {}
        self.checks: dict[int, CheckLaunch] = {}
        self.targets: dict[int, Target] = {}
        self.discoveries: dict[int, Discovery] = {}
        """The key is the target's id."""
        self.trials: dict[int, Trial] = {}
        self.launches: dict[int, Launch] = {}
        self.rules: dict[int, Rule] = {}
        self.actions: dict[int, Action] = {}
        self.verdicts: dict[int, Verdict] = {}
        """Holds the latest verdict on each trial, by the trial's id."""
        self.events: deque[Event] = deque(maxlen=EVENTS_KEPT)
        self.readings: dict[int, deque[Reading]] = defaultdict(lambda: deque(maxlen=READINGS_KEPT))
        self._trials_by_target: dict[int, dict[int, Trial]] = defaultdict(dict)
        self._launches_by_trial: dict[int, dict[int, Launch]] = defaultdict(dict)

    def absorb(self, record: Record) -> None:
        """Takes in a record that is new or has changed."""
        self.results_seen += not isinstance(record, Run | Event | Reading)
        match record:
            case Run():
                self.run = record
            case Profile():
                self.profile = record
            case Forecast():
                self.forecast = record
            case Phase():
                self.phases[record.name] = record
            case Change():
                self.changes[record.id] = record
            case CheckLaunch():
                self.checks[record.id] = record
            case Target():
                self.targets[record.id] = record
                self._changes_by_target[record.id] += 1
            case Discovery():
                self.discoveries[record.target_id] = record
                self._changes_by_target[record.target_id] += 1
            case Trial():
                self.trials[record.id] = record
                self._trials_by_target[record.target_id][record.id] = record
                self._changes_by_target[record.target_id] += 1
            case Launch():
                self.launches[record.id] = record
                self._launches_by_trial[record.trial_id][record.id] = record
                self._changes_by_target[self.trials[record.trial_id].target_id] += 1
            case Verdict():
                self.verdicts[record.trial_id] = record
                self._changes_by_target[self.trials[record.trial_id].target_id] += 1
            case Rule():
                self.rules[record.id] = record
                self._changes_to_all += 1
            case Action():
                self.actions[record.id] = record
            case Event():
                self.events.append(record)
            case Reading():
                self.readings[record.device].append(record)

    @property
    def settings(self) -> Settings:
        return self.run.settings

    @property
    def now(self) -> float:
        """Returns the time of day, which in a playback is the recording's."""
        return self.played_at or time.time()

    @property
    def state(self) -> SessionStatus:
        if self.engine_pid is not None:
            return "paused" if self.run.paused else "running"
        return "finished" if self.run.ending == "finished" else "stopped"

    @property
    def server_target(self) -> Target | None:
        return next((target for target in self.targets.values() if target.server), None)

    @property
    def current_phase(self) -> Phase | None:
        return next((phase for phase in self.phases.values() if phase.is_open), None)

    @property
    def current_launch(self) -> Launch | None:
        return next(iter(self.running_launches), None)

    @property
    def running_launches(self) -> list[Launch]:
        launches = self.launches.values() if self.engine_pid else ()
        return [launch for launch in launches if launch.state == "running"]

    @property
    def launch_count(self) -> int:
        """Counts the launches that this session has made. Imported and live results are not."""
        return sum(
            self.trials[each.trial_id].origin == "measured" and each.host_id is None
            for each in self.launches.values()
        )

    def backend_name_of(self, target: Target) -> str | None:
        """Returns the name of the backend that can load the target's winner.

        It is None until that has been discovered, and if no backend can.
        """
        if found := self.discoveries.get(target.id):
            return found.consumer
        if target.family == "inductor":
            return target.family
        return API_BACKEND if self._trials_by_target.get(target.id) else None

    def launches_of(self, trial: Trial) -> list[Launch]:
        return list(self._launches_by_trial[trial.id].values())

    def change_count(self, target: Target) -> int:
        """Returns a number that grows with every change that can move the target's ranking."""
        return self._changes_by_target[target.id] + self._changes_to_all

    def queue(self) -> list[Target]:
        """Returns the targets in the order in which they are tuned."""
        return sorted(self.targets.values(), key=lambda t: (not t.pinned, -(t.recoverable_us or 0)))

    def first_target_underway(self) -> Target | None:
        underway = ("searching", "finalising", "confirming")
        return next((t for t in self.queue() if self.target_status(t) in underway), None)

    def paused_work(self) -> str:
        targets = [f"target {t.id}" for t in self.targets.values() if t.paused and not t.pruned]
        trials = [f"trial {t.id}" for t in self.trials.values() if t.paused and not t.pruned]
        return ", ".join(targets + trials)

    def parameter_names(self) -> list[str]:
        """Returns the names that a prune rule can use."""
        names = (rules.word(name) for trial in self.trials.values() for name in trial.params)
        return list(dict.fromkeys([*names, "provider"]))

    def trials_of(self, target: Target) -> list[Trial]:
        return list(self._trials_by_target[target.id].values())

    def baseline_of(self, target: Target) -> Trial | None:
        return next((t for t in self._trials_by_target[target.id].values() if t.is_baseline), None)

    def is_closed(self, target_id: int, provider: str, params: Params) -> bool:
        """Returns whether a prune rule covers this candidate."""
        return any(
            rule.pruned and rules.covers(rule, target_id, provider, params)
            for rule in self.rules.values()
        )

    def is_pruned(self, trial: Trial) -> bool:
        if trial.pruned:
            return True
        if trial.pinned or trial.is_baseline:
            return False
        return self.is_closed(trial.target_id, trial.provider, trial.params)

    def trial_status(self, trial: Trial) -> str:
        if self.is_pruned(trial):
            return "pruned"
        if trial.is_pending and trial.paused:
            return "paused"
        return "queued" if trial.is_pending and self.engine_pid is None else trial.state

    def target_status(self, target: Target) -> str:
        if target.pruned:
            return "pruned"
        if target.state in ("done", "failed", "skipped"):
            return target.state
        if target.paused or target.state == "held":
            return "paused"
        is_underway = target.state != "queued"
        return "stopped" if is_underway and self.engine_pid is None else target.state
