"""Chooses the trials that a running server measures after its own, which need no launch."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from rocmtune.core.planning.guide import Guide
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.live_channel import LiveSettings
from rocmtune.core.serving.space import search_space
from rocmtune.core.session import points, ranking
from rocmtune.core.session.records import Launch, Params, Target, Trial
from rocmtune.core.session.server_run import UNSET
from rocmtune.core.session.settings import Value
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.server import gate_checks
from rocmtune.core.tuning.server.launch_failures import MemoryFailures
from rocmtune.core.tuning.server.trimming import trial_with

_FAILURES_THAT_END_IT = 2
_MOST_SHARE_OF_A_LAUNCH = 0.5
"""A trial that would cost more than this is not worth adding to those that the strategy wants."""


def searched_settings(command: ServerCommand) -> dict[str, tuple[Value, ...]]:
    """Returns the values of each searched setting that the catalogue says can change live."""
    searched = command.run.searched if command.adapter.loads_the_plug_in else None
    return {
        name: tuple(values)
        for name, values in (searched or {}).items()
        if (knob := command.catalogue.get(name)) and knob.cost == "live" and len(values) > 1
    }


def is_cheap(live_s: float, launch_s: float) -> bool:
    return 0 < live_s <= _MOST_SHARE_OF_A_LAUNCH * launch_s


def is_in_use(session: Session, command: ServerCommand) -> bool:
    failures = sum(1 for each in session.launches.values() if each.host_id and each.failure)
    is_trusted = session.settings.live_changes and failures < _FAILURES_THAT_END_IT
    return is_trusted and bool(searched_settings(command))


def needs_a_plain_launch(session: Session, trial: Trial) -> bool:
    """Returns whether a trial is kept from the plug-in, which may have caused its failure."""
    return trial.is_baseline or any(launch.failure for launch in session.launches_of(trial))


@dataclass(frozen=True)
class Host:
    """A host is a server that has measured its own trial, and can take others."""

    command: ServerCommand
    launch: Launch
    params: Params
    settings: LiveSettings
    """These are as it was launched."""

    @property
    def trial_s(self) -> float:
        """Returns the time that one more trial is expected to take."""
        return self.launch.wall_s - (self.launch.start_s or 0.0)

    def values_for(self, params: Params) -> Params | None:
        """Returns the values that turn it into this trial's server, or None if none do."""
        command = self.command
        values: Params = {}
        ours, theirs = command.applied(self.params), command.applied(params)
        for name in {*ours, *theirs, *self.launch.live_settings}:
            launched, wanted = (e.get(name, command.baseline_value(name)) for e in (ours, theirs))
            if name not in self.launch.live_settings:
                if wanted != launched:
                    return None
            elif wanted == launched:
                values[name] = self.settings.values[name]
            elif isinstance(wanted, str) or wanted <= 0:
                # What the server would choose by itself is not known.
                return None
            elif wanted > self.settings.ceilings.get(name, math.inf):
                return None
            else:
                values[name] = wanted
        return values


def changeable(command: ServerCommand, params: Params, found: LiveSettings) -> list[str]:
    """Returns the live settings that a server reports as its command gives them."""
    applied = command.applied(params)
    return [
        name
        for name, value in found.values.items()
        if (knob := command.catalogue.get(name)) and knob.cost == "live"
        if applied.get(name, command.baseline_value(name)) in (UNSET, value)
    ]


class LiveSearch:
    """A live search adds the trials that are worth having because they are cheap."""

    def __init__(self, session: Session, target: Target, gpus: int, guide: Guide | None) -> None:
        self._session, self._target, self._guide = session, target, guide
        self._command = ServerCommand(points.server_of(target))
        self._space = search_space(self._command, gpus)
        self._choices = searched_settings(self._command)
        self._failures = MemoryFailures(session, target, self._command)
        self._is_a_grid = session.settings.strategy == "grid"

    def next_in(self, host: Host) -> Trial | None:
        """Returns a new trial that a running server can take, if one is worth its loads."""
        session = self._session
        # Where trials are counted, a cheap one costs as much as any other.
        if not self._is_a_grid and (
            session.settings.trial_limit or not is_cheap(host.trial_s, host.launch.wall_s)
        ):
            return None
        here = self._trials_in(host.launch)
        if not here:
            return None
        best = max(here, key=lambda trial: ranking.search_merit(session, trial))
        found: Iterator[Params]
        if self._is_a_grid:
            products = itertools.product(*self._choices.values())
            found = (best.params | dict(zip(self._choices, p, strict=True)) for p in products)
        elif self._can_catch_up(best):
            found = self._neighbours(host, best, here)
        else:
            return None
        for params in found:
            if host.values_for(params) is not None and self._is_open(params):
                return self._trial(params, self._live_reason(best, params))
        return None

    def roomiest_for(self, trial: Trial) -> Trial | None:
        """Returns a trial to launch first, whose server can take this one and others like it.

        A server takes no limit above its own. So if a launch is to be spent on live settings
        alone, it had better have the largest.
        """
        session, command = self._session, self._command
        proven = {name for each in session.launches.values() for name in each.live_settings}
        largest = {
            name: max(value for value in values if not isinstance(value, str))
            for name, values in self._choices.items()
            if name in proven and not isinstance(trial.params.get(name, UNSET), str)
        }

        def others(params: Params) -> Params:
            return {n: v for n, v in command.applied(params).items() if n not in self._choices}

        done = (each for each in session.trials_of(self._target) if each.state == "complete")
        is_for_them = not session.settings.trial_limit and any(
            others(each.params) == others(trial.params) for each in done
        )
        params = trial.params | largest
        if params == trial.params or not (self._is_a_grid or is_for_them):
            return None
        if not self._is_open(params):
            return None
        why = "as that can try lower values as it runs"
        return self._trial(params, f"a server with {command.describe(largest)}, {why}")

    def _trials_in(self, host: Launch) -> list[Trial]:
        session = self._session
        launches = (e for e in session.launches.values() if host.id in (e.id, e.host_id))
        trials = (session.trials[each.trial_id] for each in launches)
        return [t for t in trials if t.state == "complete" and not session.is_pruned(t)]

    def _can_catch_up(self, trial: Trial) -> bool:
        """Returns whether live changes could make a leader of it, by what they have yet gained."""
        session = self._session
        meets_limits, ours = ranking.search_merit(session, trial)
        if not meets_limits:
            return True
        ranked = ranking.leaderboard_of(session, self._target).ranked
        _, theirs = max(ranking.search_merit(session, each) for each in ranked)
        reach = 1.0
        for launch in (each for each in session.launches.values() if each.host_id):
            (_, after), (was_within, before) = (
                ranking.search_merit(session, session.trials[each.trial_id], "coarse")
                for each in (launch, session.launches[launch.host_id or 0])
            )
            reach = max(reach, after / before) if was_within and before > 0 else reach
        return ours * reach * (1 + points.smallest_step(session, self._target)) >= theirs

    def _neighbours(self, host: Host, best: Trial, here: list[Trial]) -> Iterator[Params]:
        """Yields the best with one setting changed, nearest first, and never beyond a loss."""
        session = self._session
        is_within, level = ranking.search_merit(session, best)
        floor = is_within, level - abs(level) * points.smallest_step(session, self._target)
        losers = [t.params for t in here if ranking.search_merit(session, t) < floor]
        now = host.values_for(best.params) or {}
        for name in (each for each in self._choices if each in now):
            sizes = {
                value: float(values[name])
                for value in self._choices[name]
                if (values := host.values_for(best.params | {name: value}))
            }
            start = float(now[name])
            lost = [size for value, size in sizes.items() if best.params | {name: value} in losers]
            for value in sorted(sizes, key=lambda each: abs(sizes[each] - start)):
                low, high = sorted((start, sizes[value]))
                if not any(low < size < high for size in lost):
                    yield best.params | {name: value}

    def _is_open(self, params: Params) -> bool:
        session, target = self._session, self._target
        return self._space.is_valid(params) and not (
            trial_with(session, target, params)
            or session.is_closed(target.id, self._command.run.framework, params)
            or self._failures.dooms(params)
            or gate_checks.rejected_with(session, params)
            or (self._guide is not None and not self._guide.allows(params))
        )

    def _live_reason(self, like: Trial, params: Params) -> str:
        command = self._command
        moved = {name: value for name, value in params.items() if like.params.get(name) != value}
        text = " ".join(f"{command.label(n)}={command.shown(n, v)}" for n, v in moved.items())
        return f"trial {like.id} with {text}, as the running server can change that"

    def _trial(self, params: Params, reason: str) -> Trial:
        provider = self._command.run.framework
        return Trial(target_id=self._target.id, provider=provider, params=params, reason=reason)
