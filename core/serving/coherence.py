"""Applies the catalogue's rules of which settings go together."""

from collections.abc import Iterable, Iterator, Mapping

from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.knobs import conditions
from rocmtune.core.serving.knobs.conditions import Condition, plain
from rocmtune.core.session.server_run import UNSET
from rocmtune.core.session.settings import Value


def value_or_default(
    command: ServerCommand, params: Mapping[str, Value], name: str
) -> Value | None:
    """Returns what a trial's server takes for a setting, or None if the framework lacks it."""
    setting = command.short_names.get(name, name)
    if setting.islower() and not setting.startswith("-"):
        return None
    value, knob = command.value_in(params, setting), command.catalogue.get(setting)
    return knob.default if value == UNSET and knob and knob.default is not None else value


class Coherence:
    """Coherence tells which of the catalogue's conditions a trial's settings do not meet."""

    def __init__(self, command: ServerCommand, searched: Iterable[str]) -> None:
        self._command = command
        # What the operator has asked for is tried, even if we expect nothing of it.
        self._suggested = set(searched) - command.run.space.keys()
        self._constrained = [
            knob
            for knob in command.catalogue
            if any(case.needs or case.excludes or case.idle_without for case in knob.all_cases)
        ]
        # The operator's own command runs, whatever we believe of it.
        self._forgiven = list(self._unmet({}))

    def first_unmet(self, params: Mapping[str, Value]) -> Condition | None:
        """Returns a condition for want of which the server would fail, or a change do nothing."""
        unmet = self._unmet(self._command.applied(params))
        return next((each[-1] for each in unmet if each not in self._forgiven), None)

    def _unmet(self, changes: Mapping[str, Value]) -> Iterator[tuple[str, Value, Condition]]:
        command = self._command

        def lookup(name: str) -> Value | None:
            return value_or_default(command, changes, name)

        for knob in self._constrained:
            value = command.value_in(changes, knob.name)
            is_set = plain(value) not in (UNSET, knob.default is not None and plain(knob.default))
            is_ours = knob.name in changes and knob.name in self._suggested
            for case in knob.binding(value) if is_set or is_ours else ():
                required = (case.needs if is_set else []) + (case.idle_without if is_ours else [])
                for texts, wrong in ((required, False), (case.excludes if is_set else [], True)):
                    for condition in map(conditions.parse, texts):
                        if condition.holds(lookup) is wrong:
                            yield knob.name, value, condition
