"""Searches by changing one setting of the best trial so far, and keeping or discarding that."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from rocmtune.core.kernels.space import Space
from rocmtune.core.search.samplers import DistinctSampler
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points, ranking
from rocmtune.core.session.records import Params, Target, Trial
from rocmtune.core.session.server_run import metric_label
from rocmtune.core.session.settings import Value
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.server.descriptions import label_of

# Which way a setting is moved to relieve a latency, the likeliest first.
_REMEDIES = {
    "ttft": [("max_seqs", 1), ("max_batched_tokens", 1), ("memory_fraction", 1), ("tp", 1)],
    "tpot": [("max_batched_tokens", -1), ("tp", 1), ("max_seqs", -1)],
}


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


class MutationSampler(DistinctSampler):
    """This sampler proposes the likeliest single change of the best trial, and says why."""

    def __init__(
        self,
        space: Space,
        is_open: Callable[[Params], bool],
        session: Session,
        target: Target,
        command: ServerCommand,
    ) -> None:
        super().__init__(space, is_open)
        self.reason: str | None = None
        self._session, self._command = session, command
        self._history = decisions(session, target)
        kept = [decision.trial for decision in self._history if decision.is_kept]
        best = kept[-1] if kept else session.baseline_of(target)
        assert best is not None
        self._best = best
        self._base = self._settings_of(best)

    def choose(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> Params | None:
        tried = {
            pair
            for each in self._history
            if not each.is_kept
            for pair in self._step_of(each).items()
        }
        ideas = list(
            itertools.chain(self._usual_gains(), self._remedies(), self._onwards(), self._rest())
        )
        # What was discarded once is tried again only when nothing else is left.
        ideas.sort(key=lambda idea: all(pair in tried for pair in idea[0].items()))
        for changes, why in ideas:
            if point := self.first_open([self._base | changes]):
                moved = " ".join(f"{self._command.label(n)}={v}" for n, v in changes.items())
                self.reason = f"trial {self._best.id} with {moved}, as {why}"
                return point
        self.reason = "every single change of the best is tried, so several change at once"
        return (
            self.near(self.space.neighbours(self._base) if self._base in self.space else [])
            or self.at_random()
        )

    def _settings_of(self, trial: Trial) -> Params:
        return {n: trial.params.get(n, self._command.baseline_value(n)) for n in self.space.choices}

    def _step_of(self, decision: Decision) -> Params:
        before = self._settings_of(decision.rival)
        return {n: v for n, v in self._settings_of(decision.trial).items() if v != before[n]}

    def _usual_gains(self) -> Iterator[tuple[Params, str]]:
        for point in self.space.starting_points:
            wanted = self._command.changes(point)
            if changes := {n: v for n, v in wanted.items() if v != self._base.get(n)}:
                yield changes, "AITER's kernels are off by default, and usually faster"

    def _remedies(self) -> Iterator[tuple[Params, str]]:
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
                yield {setting: value}, why

    def _onwards(self) -> Iterator[tuple[Params, str]]:
        for decision in reversed([each for each in self._history if each.is_kept]):
            for setting, value in self._step_of(decision).items():
                before = self._settings_of(decision.rival)[setting]
                if isinstance(value, str) or isinstance(before, str):
                    continue
                if (further := self._stepped(setting, 1 if value > before else -1)) is not None:
                    yield (
                        {setting: further},
                        f"the same direction gained in trial {decision.trial.id}",
                    )

    def _rest(self) -> Iterator[tuple[Params, str]]:
        times_changed = dict.fromkeys(self.space.choices, 0)
        for decision in self._history:
            for setting in self._step_of(decision):
                times_changed[setting] += 1
        for setting in sorted(times_changed, key=times_changed.__getitem__):
            values = [v for v in self.space.choices[setting] if v != self._base[setting]]
            self.generator.shuffle(values)
            for value in values:
                yield {setting: value}, "that setting is the least explored"

    def _stepped(self, setting: str, direction: int) -> Value | None:
        choices = self.space.choices.get(setting, ())
        if self._base.get(setting) not in choices:
            return None
        index = choices.index(self._base[setting]) + direction
        return choices[index] if 0 <= index < len(choices) else None
