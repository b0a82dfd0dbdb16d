"""Reads from the catalogue which changes of a server are worth a launch, and how much each is."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rocmtune.core.serving import argv, drop_in
from rocmtune.core.serving.coherence import value_or_default
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.knobs import conditions
from rocmtune.core.serving.knobs.bottlenecks import Bottlenecks
from rocmtune.core.serving.knobs.conditions import plain
from rocmtune.core.serving.knobs.context import SpaceContext
from rocmtune.core.serving.knobs.derived import DERIVED
from rocmtune.core.serving.knobs.knob import USUAL_GAIN, Case, Cost, Knob, Limit
from rocmtune.core.session.records import Params
from rocmtune.core.session.server_run import UNSET
from rocmtune.core.session.settings import Value

_LISTED = "you listed it"


@dataclass(frozen=True)
class Suggestion:
    """A suggestion is one value of one setting, with what is expected of it before any launch."""

    setting: str
    value: Value
    today: Value
    """The baseline's server takes this value, as far as the catalogue knows its default."""
    gain: float
    """Trying it is expected to gain this share, where a loss counts as nothing."""
    why: str
    goes_with: Params
    addresses: tuple[Limit, ...] = ()
    cost: Cost = "launch"
    is_a_remedy: bool = False
    """It addresses something that was found to hold the baseline back."""

    @property
    def changes(self) -> Params:
        return {self.setting: self.value, **self.goes_with}

    @property
    def leap(self) -> float:
        """Returns how far its number is from today's, as a logarithm, or 0 if either has none."""
        ours, theirs = argv.count_in(self.value), argv.count_in(self.today)
        return abs(math.log(ours / theirs)) if ours and theirs else 0.0


def suggestions_for(command: ServerCommand, context: SpaceContext) -> list[Suggestion]:
    """Returns the values that the operator listed and those of the default space, best first."""
    run, reader = command.run, _Reader(command, context)
    groups = [reader.as_listed(setting, values) for setting, values in run.space.items()]
    for knob in command.catalogue if run.default_space else ():
        if not reader.is_listed(knob.name):
            groups.append(reader.suggestions_of(knob))
    # Of one setting's numbers, the nearest to today's is the safest to try.
    found = (each for group in groups for each in sorted(group, key=lambda each: each.leap))
    weighed = (_in_the_light_of(context.bottlenecks, each) for each in found)
    return sorted(weighed, key=lambda each: -each.gain)


def _in_the_light_of(bottlenecks: Bottlenecks, suggestion: Suggestion) -> Suggestion:
    weight, finding = bottlenecks.weight_of(suggestion.addresses)
    finding = finding if weight > 1 else None
    why = f"in the baseline {finding.text}, and {suggestion.why}" if finding else suggestion.why
    return replace(suggestion, gain=weight * suggestion.gain, why=why, is_a_remedy=bool(finding))


class _Reader:
    """A reader evaluates the catalogue's entries for one command in one context."""

    def __init__(self, command: ServerCommand, context: SpaceContext) -> None:
        self._command, self._context = command, context

    def as_listed(self, setting: str, values: Sequence[Value]) -> Iterator[Suggestion]:
        """Yields the operator's own values. The catalogue can only raise their expected gain."""
        knob = self._command.catalogue.get(setting) or Knob.model_construct(name=setting)
        likely = {each.value: each for each in self.suggestions_of(knob) if each.gain > USUAL_GAIN}
        for value in (each for each in values if self._command.changes({setting: each})):
            usual = self._suggestion(knob, Case(gain=USUAL_GAIN, why=_LISTED), value)
            yield replace(likely.get(value, usual), goes_with={})

    def suggestions_of(self, knob: Knob) -> Iterator[Suggestion]:
        """Yields each safe value that would change something, from the first case that has it."""
        if not self._applies(knob):
            return
        today = self._today(knob)
        seen = {plain(today)}
        for case in filter(self._applies, knob.all_cases):
            for listed in case.values:
                is_derived = isinstance(listed, str) and listed in DERIVED
                for each in DERIVED[str(listed)](self._context, today) if is_derived else [listed]:
                    value = self._command.spelled(knob.name, each)
                    found = self._suggestion(knob, case, value)
                    if plain(value) not in seen and self._is_safe(found.changes):
                        seen.add(plain(value))
                        yield found

    def _suggestion(self, knob: Knob, case: Case, value: Value) -> Suggestion:
        command = self._command
        partners = {}
        for name, its_value in (knob.goes_with | case.goes_with).items():
            if not self.is_listed(setting := command.setting_named(name)):
                partners[setting] = command.spelled(setting, its_value)
        return Suggestion(
            knob.name,
            value,
            self._today(knob),
            case.gain or knob.gain or USUAL_GAIN,
            case.why or knob.why or _LISTED,
            partners,
            tuple(knob.addresses),
            knob.cost,
        )

    def _is_safe(self, changes: Params) -> bool:
        command = self._command
        if command.lossy_changes(changes) and not command.run.allow_lossy:
            return False
        return not any(drop_in.lowers_a_capacity(command, *change) for change in changes.items())

    def _today(self, knob: Knob) -> Value:
        if (value := self._command.baseline_value(knob.name)) != UNSET:
            return value
        defaults = (case.default for case in [*knob.cases, knob] if self._applies(case))
        return next((each for each in defaults if each is not None), UNSET)

    def _applies(self, case: Case) -> bool:
        return case.is_in(self._context.release) and all(
            conditions.parse(text).holds(self._lookup) for text in case.where
        )

    def _lookup(self, name: str) -> Value | None:
        """Returns a fact, or a setting of the command. One that the operator varies is unknown."""
        if name in self._context.facts:
            return self._context.facts[name]
        is_varied = self.is_listed(self._command.short_names.get(name, name))
        return None if is_varied else value_or_default(self._command, {}, name)

    def is_listed(self, setting: str) -> bool:
        """Returns whether the operator lists the values of this setting, or of its object."""
        command = self._command
        is_a_template = command.baseline_value(setting) in command.placeholders
        return is_a_template or any(
            command.dialect.overlap(setting, each) for each in command.run.space
        )
