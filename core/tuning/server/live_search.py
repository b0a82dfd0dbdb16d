"""Chooses the trials that are worth having because a running server can measure them cheaply."""

import itertools

from rocmtune.core.planning.guide import Guide
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points
from rocmtune.core.session.records import Params, Target, Trial
from rocmtune.core.session.server_run import UNSET
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.server.live_trials import Host, is_cheap, searched_settings
from rocmtune.core.tuning.server.study import ServerStudy


class LiveSearch:
    """A live search adds the trials that are worth having because they are cheap."""

    def __init__(self, session: Session, target: Target, gpus: int, guide: Guide | None) -> None:
        self._session, self._target = session, target
        self._command = ServerCommand(points.server_of(target))
        self._study = ServerStudy(session, target, gpus, guide)
        self._choices = searched_settings(self._command)
        self._is_a_grid = session.settings.strategy == "grid"

    def next_in(self, host: Host) -> Trial | None:
        """Returns a new trial that a running server can take, if one is worth its loads."""
        names = [name for name in self._choices if name in host.launch.live_settings]
        products = itertools.product(*map(self._choices.__getitem__, names))
        found = (host.params | dict(zip(names, values, strict=True)) for values in products)
        offered = (params for params in found if host.values_for(params) is not None)
        why = "the running server can change that"
        if self._is_a_grid:
            params = next(filter(self._study.can_try, offered), None)
        elif self._session.settings.trial_limit or not is_cheap(host.trial_s, host.launch.wall_s):
            # Where trials are counted, a cheap one costs as much as any other.
            return None
        else:
            params = self._study.bargain(list(offered), host.trial_s / host.launch.wall_s)
            why += ", which promises more for its time than a launch"
        if params is None:
            return None
        step = self._command.step_text(host.params, params)
        return self._study.new_trial(params, f"trial {host.launch.trial_id} with {step}, as {why}")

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
        if not self._study.can_try(params):
            return None
        why = "as that can try lower values as it runs"
        return self._study.new_trial(params, f"a server with {command.describe(largest)}, {why}")
