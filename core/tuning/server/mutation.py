"""Searches by changing one setting of the best trial so far, and keeping or discarding that."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from rocmtune.core.search.samplers import DistinctSampler
from rocmtune.core.serving.argv import count_in
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.space import SettingsSpace
from rocmtune.core.serving.suggestions import Suggestion
from rocmtune.core.session import points, ranking
from rocmtune.core.session.records import Params, Target, Trial
from rocmtune.core.session.server_run import UNSET, metric_label
from rocmtune.core.session.settings import Value
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.server.descriptions import label_of

# Which way a setting is moved to relieve a latency, the likeliest first.
_REMEDIES = {
    "ttft": [("max_seqs", 1), ("max_batched_tokens", 1), ("memory_fraction", 1), ("tp", 1)],
    "tpot": [("max_batched_tokens", -1), ("tp", 1), ("max_seqs", -1)],
}
_GAIN_THAT_SELDOM_FAILS = 0.1
_GAIN_OF_A_REMEDY, _GAIN_OF_A_FURTHER_STEP = 0.05, 0.04
_HOPE_BEYOND_A_LOSS = 0.1
"""This is left for a value that was discarded, and for a number that goes further the same way."""
_HOPE_BESIDE = 0.6
"""This is left for a setting's other values, each time that one has been tried."""


@dataclass(frozen=True)
class Decision:
    """A decision says whether a trial was kept as the new best, and why."""

    trial: Trial
    rival: Trial
    """This was the best trial before it."""
    is_kept: bool
    reason: str


def decisions(session: Session, target: Target) -> list[Decision]:
    """Returns each decision, replayed from the records so that a restart changes none."""
    best, step = session.baseline_of(target), points.smallest_step(session, target)
    found: list[Decision] = []
    for trial in session.trials_of(target):
        is_rival = not trial.is_baseline and trial.origin == "measured"
        if (
            best
            and is_rival
            and trial.state in ("complete", "failed")
            and not session.is_pruned(trial)
        ):
            found.append(Decision(trial, best, *_weighed(session, trial, best, step)))
            best = trial if found[-1].is_kept else best
    return found


def _weighed(session: Session, trial: Trial, best: Trial, step: float) -> tuple[bool, str]:
    if trial.state == "failed":
        return False, "it failed"
    (ours_fits, ours), (theirs_fits, theirs) = (
        ranking.search_merit(session, t) for t in (trial, best)
    )
    if ours_fits != theirs_fits:
        return ours_fits, "it meets the limits" if ours_fits else "it meets the limits at no load"
    gain = (ours - theirs) / abs(theirs) if theirs else 0.0
    what = (
        label_of(session, session.targets[trial.target_id].objective)
        if ours_fits
        else "towards the limits"
    )
    remark = f", within the noise of {step:.1%}" if abs(gain) <= step else ""
    return gain > step, f"{gain:+.1%} {what} against trial {best.id}{remark}"


@dataclass(frozen=True)
class _Mutation:
    """A mutation is a change of the best trial, with the share that it is expected to gain."""

    changes: Params
    gain: float
    why: str
    is_a_remedy: bool = False


class MutationSampler(DistinctSampler):
    """This sampler proposes the change of the best trial that promises most, and says why.

    Once no change is expected to gain `least_gain`, it leaves the choice to `then`. With
    `only_remedies`, it proposes no change but those that answer something that was measured.
    """

    def __init__(
        self,
        space: SettingsSpace,
        is_open: Callable[[Params], bool],
        session: Session,
        target: Target,
        then: DistinctSampler | None = None,
        least_gain: float = 0.0,
        *,
        only_remedies: bool = False,
    ) -> None:
        super().__init__(space, is_open)
        self._space, self._session, self._then, self._least_gain = space, session, then, least_gain
        self._only_remedies = only_remedies
        self._command = ServerCommand(points.server_of(target))
        self._history = decisions(session, target)
        kept = [decision.trial for decision in self._history if decision.is_kept]
        best = kept[-1] if kept else session.baseline_of(target)
        assert best is not None
        self._best = best
        self._base = self._settings_of(best)
        measured = [trial for trial in session.trials_of(target) if trial.origin == "measured"]
        self._winners = set(self._values_that_won(measured, points.smallest_step(session, target)))
        # If the opening loses, that does not say which of its changes was to blame.
        openings = [space.reached(space.baseline, each.changes) for each in self._opening()]
        self._tried = [each for each in map(self._settings_of, measured) if each not in openings]
        self._why: str | None = None

    def choose(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> Params | None:
        found = []
        kinds = self._opening(), self._suggested(), self._remedies(), self._onwards()
        for mutation in (m for m in itertools.chain(*kinds) if m.gain >= self._least_gain):
            if self._only_remedies and not mutation.is_a_remedy:
                continue
            if point := self._space.reached(self._base, mutation.changes):
                found.append((mutation.gain * self._hope_left(point), point, mutation.why))
        for gain, point, why in sorted(found, key=lambda each: -each[0]):
            if gain >= self._least_gain and self.first_open([point]):
                self._why = why
                return point
        if self._then:
            self._then.generator = self.generator
            return self._then.choose(study, trial, search_space)
        self._why = "every single change of the best has been tried"
        is_listed = self._base in self.space
        return self.near(self.space.neighbours(self._base) if is_listed else []) or self.at_random()

    def reason_for(self, point: Params, otherwise: str) -> str:
        """Returns how a proposal differs from the best trial, and why it is tried."""
        step = self._command.step_text(self._base, point)
        return f"trial {self._best.id} with {step}, as {self._why or otherwise}"

    def _settings_of(self, trial: Trial) -> Params:
        return self._space.baseline | {
            n: v for n, v in trial.params.items() if n in self.space.choices
        }

    def _step_of(self, decision: Decision) -> Params:
        before = self._settings_of(decision.rival)
        return {n: v for n, v in self._settings_of(decision.trial).items() if v != before[n]}

    def _values_that_won(self, trials: Sequence[Trial], step: float) -> Iterator[tuple[str, Value]]:
        """Yields each value that beat the best trial's, in two trials that were otherwise alike.

        Trials that run side by side are not built on each other, so the best can lack such a value.
        """
        done = [(trial, self._settings_of(trial)) for trial in trials if trial.state == "complete"]
        for (first, ours), (second, theirs) in itertools.permutations(done, 2):
            name, *others = [n for n in ours if ours[n] != theirs[n]] or [""]
            is_a_test = name and not others and theirs[name] == self._base[name]
            if is_a_test and _weighed(self._session, first, second, step)[0]:
                yield name, ours[name]

    def _hope_left(self, point: Params) -> float:
        """Returns the share of a change's promise that remains after the trials so far."""
        hope = 1.0
        for name, value in point.items():
            if value == (ours := self._base[name]) or (name, value) in self._winners:
                continue
            for other in {each[name] for each in self._tried} - {ours, self._space.baseline[name]}:
                sizes = [self._size(name, each) for each in (ours, other, value)]
                is_on_the_way = sizes[0] < sizes[1] < sizes[2] or sizes[0] > sizes[1] > sizes[2]
                hope *= _HOPE_BEYOND_A_LOSS if other == value or is_on_the_way else _HOPE_BESIDE
        return hope

    def _opening(self) -> Iterator[_Mutation]:
        """Yields as one the changes that seldom lose, so that a short search has them all."""
        likely: dict[str, Suggestion] = {}
        for each in self._space.suggestions:
            is_ours = each.setting not in self._command.run.space
            if (
                each.gain >= _GAIN_THAT_SELDOM_FAILS
                and is_ours
                and not self._command.lossy_changes(each.changes)
            ):
                likely.setdefault(each.setting, each)
        if len(likely) > 1 and self._best.is_baseline:
            changes = {n: v for each in likely.values() for n, v in each.changes.items()}
            gain = sum(each.gain for each in likely.values())
            why = "; and as ".join(each.why for each in likely.values())
            yield _Mutation(changes, gain, why, any(each.is_a_remedy for each in likely.values()))

    def _suggested(self) -> Iterator[_Mutation]:
        for each in self._space.suggestions:
            # Another of its values has been kept, and took some of the gain that there is.
            is_taken = self._base[each.setting] != self._space.baseline[each.setting]
            gain = each.gain * (_HOPE_BESIDE if is_taken else 1)
            is_likely = each.is_a_remedy and gain >= _GAIN_THAT_SELDOM_FAILS
            yield _Mutation(each.changes, gain, each.why, is_likely)

    def _remedies(self) -> Iterator[_Mutation]:
        run = self._command.run
        blocked = [p for p in points.points_of(self._session, self._best) if not p.meets_limits]
        if not blocked:
            return
        point = blocked[0]
        metric = max(run.limits_ms, key=lambda m: point.metrics.get(m, 0) / run.limits_ms[m])
        why = f"{metric_label(metric)} is past its limit at {run.traffic.load_text(point.load)}"
        for role, direction in _REMEDIES["ttft" if metric.startswith("ttft") else "tpot"]:
            setting = self._command.adapter.roles.get(role, "")
            if (value := self._stepped(setting, direction)) is not None:
                yield _Mutation({setting: value}, _GAIN_OF_A_REMEDY, why, is_a_remedy=True)

    def _onwards(self) -> Iterator[_Mutation]:
        for decision in (each for each in self._history if each.is_kept):
            for setting, value in self._step_of(decision).items():
                before = self._settings_of(decision.rival)[setting]
                step = self._size(setting, value) - self._size(setting, before)
                if (further := self._stepped(setting, step)) is not None:
                    why = f"the same direction gained in trial {decision.trial.id}"
                    yield _Mutation({setting: further}, _GAIN_OF_A_FURTHER_STEP, why)

    def _stepped(self, setting: str, direction: float) -> Value | None:
        """Returns a setting's next larger or next smaller number, by the sign of `direction`."""
        if setting not in self._base:
            return None
        here = self._size(setting, self._base[setting])
        steps = {
            v: (self._size(setting, v) - here) * direction for v in self.space.choices[setting]
        }
        return min((v for v in steps if steps[v] > 0), key=steps.__getitem__, default=None)

    def _size(self, setting: str, value: Value) -> float:
        """Returns the number that a server takes for a value, or NaN, which is in no order."""
        if value == UNSET:
            value = next((s.today for s in self._space.suggestions if s.setting == setting), UNSET)
        return (count_in(value) or math.nan) if isinstance(value, str) else value
