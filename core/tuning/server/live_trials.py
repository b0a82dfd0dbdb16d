"""Says which trials a running server can measure after its own, with no launch."""

import math
from dataclasses import dataclass

from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.live_channel import LiveSettings
from rocmtune.core.session.records import Launch, Params, Trial
from rocmtune.core.session.server_run import UNSET
from rocmtune.core.session.settings import Value
from rocmtune.core.session.state import Session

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
