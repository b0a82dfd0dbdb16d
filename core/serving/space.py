"""Works out which settings a server's search may change, and which combinations can run."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rocmtune.core import secrets
from rocmtune.core.errors import InputError
from rocmtune.core.hardware import stacks
from rocmtune.core.hardware.parts import Part
from rocmtune.core.kernels.space import Space
from rocmtune.core.serving import argv, drop_in, weights_fit
from rocmtune.core.serving.adapters.adapter import number
from rocmtune.core.serving.coherence import Coherence
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.help_text import Help
from rocmtune.core.serving.knobs.context import SpaceContext
from rocmtune.core.serving.knobs.knob import USUAL_GAIN
from rocmtune.core.serving.run_file import Source
from rocmtune.core.serving.suggestions import Suggestion, suggestions_for
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.session.settings import Value

Choices = dict[str, tuple[Value, ...]]

_GIB = 1 << 30
_MOST_PREREQUISITES = 3
_PROSPECTS_SHOWN = 3
_MOST_POINTS_WALKED = 4000
"""No session has time for this many launches, and a whole grid can have billions of points."""

EMPTY_SPACE = "no setting is listed to try, so only the baseline is measured"


def context_on(run: ServerRun, environment: Environment) -> SpaceContext:
    """Returns the context of a default space on the session's own machine."""
    gpu = {"rocm": "amd", "cuda": "nvidia", "cpu": "none"}[environment.kind]
    gpus, memory_gib = len(environment.devices), environment.memory_bytes / _GIB
    return _context(run, gpu, environment.arch, gpus, memory_gib, environment.compute_units)


def context_on_part(run: ServerRun, part: Part, gpus: int) -> SpaceContext:
    """Returns the context of a default space on that many GPUs of a named part."""
    gpu = "amd" if part.name.startswith("MI") else "nvidia"
    return _context(run, gpu, part.arch, gpus, part.memory_gib, part.compute_units)


def _context(
    run: ServerRun, gpu: str, arch: str, gpus: int, memory_gib: float, cores: int
) -> SpaceContext:
    return SpaceContext(
        gpu=gpu,
        arch=arch,
        gpus=gpus,
        memory_gib=memory_gib,
        cores=cores,
        release=stacks.version_of(run.framework),
        tp=int(number(ServerCommand(run).by_role({}), "tp")),
        traffic=run.traffic,
        traits=run.traits,
    )


def resolve(
    command: ServerCommand, context: SpaceContext, server_help: Help | None
) -> tuple[Choices, list[str]]:
    """Returns the space with the baseline's values in it, and notes on what was left out.

    The settings of which the most is expected come first.
    """
    run, notes = command.run, []
    if server_help:
        used = [(use.flag, use.value) for use in command.dialect.uses(command.all_arguments)]
        used += [(name, value) for name, values in run.space.items() for value in values]
        check_against(server_help, command, used)
    kept = []
    for suggestion in suggestions_for(command, context):
        if note := _why_left_out(command, suggestion.changes, server_help):
            notes.append(note)
        else:
            kept.append(suggestion)
    wide = _space_of(command, _choices_of(command, kept), kept, context.gpus)
    usable = [
        each
        for each in kept
        if each.setting in run.space or wide.reached(wide.baseline, each.changes)
    ]
    on_these_gpus = ServerCommand(settled(run, context, {}))
    found, unfit = weights_fit.without_the_unfit(on_these_gpus, _choices_of(command, usable))
    return found, [*dict.fromkeys(notes), *unfit]


def settled(run: ServerRun, context: SpaceContext, searched: Choices) -> ServerRun:
    """Returns the run with its space, and with the memory that the space's layouts must fit in."""
    memory_gib = context.memory_gib if context.gpu != "none" else 0
    return run.model_copy(update={"searched": searched, "gpu_memory_gib": memory_gib})


def defaults(run: ServerRun, context: SpaceContext) -> Choices:
    """Returns the values that a default space would add to the baseline's, lossy ones included."""
    whole = {"default_space": True, "allow_lossy": True}
    command = ServerCommand(run.model_copy(update=whole))
    return {
        setting: tuple(value for value in values if command.changes({setting: value}))
        for setting, values in resolve(command, context, None)[0].items()
    }


def _why_left_out(command: ServerCommand, changes: Params, server_help: Help | None) -> str | None:
    for setting, value in changes.items():
        is_checked = server_help and argv.is_flag(setting)
        if is_checked and server_help and (reason := server_help.rejection_reason(setting, value)):
            title = command.adapter.title
            return f"left out of the default space for the installed {title}: {reason}"
    reason = drop_in.why_unproven(command, changes)
    return reason and f"{command.describe(changes)} is not tried: {reason}"


def _choices_of(command: ServerCommand, suggestions: Sequence[Suggestion]) -> Choices:
    found: dict[str, list[Value]] = {}
    for suggestion in suggestions:
        for setting, value in command.changes(suggestion.changes).items():
            found.setdefault(setting, [command.baseline_value(setting)]).append(value)
    return {setting: _in_order(values) for setting, values in found.items()}


def check_against(
    server_help: Help, command: ServerCommand, settings: Sequence[tuple[str, Value]]
) -> None:
    """Raises InputError if the server's help does not list one of these flags or values."""
    for name, value in settings:
        is_literal = argv.is_flag(name) and value not in command.placeholders
        if is_literal and (rejection := server_help.rejection_reason(name, value)):
            raise InputError(
                f"the installed {command.adapter.title} would not start: {rejection} "
                "(if its help is wrong, set check_flags = false under [server])"
            )


def _in_order(values: Sequence[Value]) -> tuple[Value, ...]:
    """Sorts numbers upwards, and puts the server's default after them, as it is usually large."""
    distinct = list(dict.fromkeys(values))
    numbers = sorted(value for value in distinct if not isinstance(value, str))
    return (*numbers, *(value for value in distinct if isinstance(value, str)))


def why_invalid(command: ServerCommand, params: Mapping[str, Value], gpus: int) -> str | None:
    """Returns why a trial's parallel sizes do not suit the model or the GPUs, or None."""
    by_role, heads = command.by_role(params), command.run.traits.attention_heads
    if any(number(by_role, role) < 1 for role in ("tp", "pp", "dp")):
        return "a parallel size must be 1 or more"
    if (needed := command.gpus_needed(params) or 1) > gpus:
        return f"it needs {needed} GPUs, and the session has {gpus}"
    if heads and heads % number(by_role, "tp"):
        return f"the model's {heads} attention heads do not divide by tp={by_role['tp']}"
    if needed < (today := command.gpus_needed({}) or 1):
        return f"copies of a server on {needed} GPU(s) cannot fill the baseline's {today}"
    return weights_fit.why_too_large(command, params)


@dataclass(frozen=True, kw_only=True)
class SettingsSpace(Space):
    """A server's space is explored outwards from the baseline, in the order of its suggestions."""

    baseline: Params
    suggestions: Sequence[Suggestion]
    obstacles: Callable[[Params], Sequence[str] | None]
    """This returns None for a valid point, and otherwise the settings that could make it one."""
    _values: dict[str, list[Value]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        suggested = [change for each in self.suggestions for change in each.changes.items()]
        for name, values in self.choices.items():
            ordered = [*(value for each, value in suggested if each == name), *values]
            self._values[name] = list(dict.fromkeys(ordered))

    def reached(self, start: Params, changes: Params) -> Params | None:
        """Returns a valid point with these changes, and the fewest others that they depend on."""
        # A change to the baseline's own value can be of a setting that the space does not have.
        attempts = [{name: value for name, value in changes.items() if name in start}]
        for _ in range(_MOST_PREREQUISITES + 1):
            longer = []
            for attempt in attempts:
                if (names := self.obstacles(point := start | attempt)) is None:
                    return point
                longer += [
                    attempt | {name: value}
                    for name in names
                    if name not in attempt
                    for value in self._values.get(name, ())
                    if value != point[name]
                ]
            attempts = longer
        return None

    def __iter__(self) -> Iterator[Params]:
        """Yields the valid points with no change, then those with one, then with two, and so on."""
        others = {n: [v for v in each if v != self.baseline[n]] for n, each in self._values.items()}
        points = (
            self.baseline | dict(zip(names, values, strict=True))
            for count in range(len(others) + 1)
            for names in itertools.combinations(others, count)
            for values in itertools.product(*map(others.__getitem__, names))
        )
        return filter(self.is_valid, itertools.islice(points, _MOST_POINTS_WALKED))

    def random_point(self, generator: random.Random) -> Params:
        """Returns a point in which a setting is seldom changed if little is expected of it."""
        return {
            name: generator.choice(values)
            if generator.random() * USUAL_GAIN < self.importance[name]
            else self.baseline[name]
            for name, values in self.choices.items()
        }


def search_space(
    command: ServerCommand, gpus: int, context: SpaceContext | None = None
) -> SettingsSpace:
    """Returns the settled space as the samplers take it. With a context, it has suggestions."""
    choices = command.run.searched or {}
    suggestions = [
        each
        for each in (suggestions_for(command, context) if context else ())
        if all(v in choices.get(n, ()) for n, v in command.changes(each.changes).items())
    ]
    return _space_of(command, choices, suggestions, gpus)


def _space_of(
    command: ServerCommand, choices: Choices, suggestions: Sequence[Suggestion], gpus: int
) -> SettingsSpace:
    coherence, listed = Coherence(command, choices), command.run.listed_flags

    def obstacles(params: Params) -> list[str] | None:
        changes = command.changes(params)
        if listed and any(name not in listed for name in command.implied(changes)):
            return []
        if why_invalid(command, changes, gpus):
            names = ["tp", "dp"]
        elif condition := coherence.first_unmet(changes):
            names = condition.names
        else:
            return None
        return [command.short_names.get(name, name) for name in names]

    gains = {each.setting: each.gain for each in reversed(suggestions)}
    return SettingsSpace(
        choices,
        lambda params: obstacles(params) is None,
        importance={name: gains.get(name, USUAL_GAIN) for name in choices},
        baseline={name: command.baseline_value(name) for name in choices},
        suggestions=suggestions,
        obstacles=obstacles,
    )


def describe(command: ServerCommand, choices: Mapping[str, Sequence[Value]]) -> str:
    return "; ".join(
        f"{command.label(setting)} {', '.join(command.shown(setting, v) for v in values)}"
        + (" (lossy)" if any(command.lossy_changes({setting: v}) for v in values) else "")
        for setting, values in choices.items()
    )


def prospects(command: ServerCommand, context: SpaceContext) -> list[str]:
    """Returns a line on each of the few settings that are expected to gain the most, with why."""
    lines: dict[str, str] = {}
    for each in search_space(command, context.gpus, context).suggestions:
        if each.setting not in command.run.space:
            text = (
                f"worth a try: {command.describe(each.changes, with_implied=False)}, as {each.why}"
            )
            lines.setdefault(each.setting, text)
    return list(lines.values())[:_PROSPECTS_SHOWN]


def read_table(source: Source, command: ServerCommand) -> Choices:
    """Returns a run file's [space] table, checked and in the server's own spelling."""
    found = {}
    for name, values in source.tables.space.items():
        with source.at("space", name):
            setting = command.setting_named(name)
            if setting in found:
                raise InputError(f"{setting} is in the space twice")
            found[setting] = tuple(command.spelled(setting, value) for value in values)
            check_values(command, setting, found[setting])
    for placeholder in command.placeholders:
        if placeholder not in found:
            cause = f"{placeholder} needs its values under [space], the present one first"
            raise source.error("server", "command", cause)
    return found


def check_values(command: ServerCommand, setting: str, values: tuple[object, ...]) -> None:
    """Raises InputError if one of the values cannot be given to this setting."""
    role = command.role_of(setting)
    takes_a_count = role in ("tp", "pp", "dp", "max_seqs", "block_size") or setting == "--ep-size"
    for value in values:
        if value == "default" and setting.startswith("{"):
            raise InputError(f"{setting} is part of the command, so it needs a value")
        if value == "default":
            continue
        if isinstance(value, str) and secrets.holds_a_secret(setting, value):
            raise InputError(
                f"a value of {setting} holds a secret, which would be stored; write "
                "${MY_PASSWORD} in its place, and export that variable"
            )
        if takes_a_count and (type(value) is not int or value < 1):
            raise InputError(f"{command.label(setting)} takes whole numbers from 1, not {value!r}")
        if role == "memory_fraction" and not (isinstance(value, int | float) and 0 < value <= 1):
            raise InputError(f"memory_fraction takes fractions up to 1, not {value!r}")
        if setting in command.adapter.switches and not isinstance(value, bool):
            raise InputError(f"{command.label(setting)} takes true or false, not {value!r}")
        if isinstance(value, str) and (
            (argv.is_flag(value) and argv.is_flag(setting)) or "\0" in value
        ):
            raise InputError(f"{value!r} would not be read as a value of {setting}")


def check_table(source: Source, command: ServerCommand, notes: list[str]) -> None:
    """Refuses a lossy setting that the run does not allow, and adds to `notes` what is doubtful."""
    run = command.run
    for name, (setting, values) in zip(source.tables.space, run.space.items(), strict=True):
        if not run.allow_lossy and any(command.lossy_changes({setting: v}) for v in values):
            cause = (
                f"{name} can change the model's answers; to search it, name a gate under "
                "[accuracy], or set allow_lossy = true under [search], or pass --allow-lossy"
            )
            raise source.error("space", name, cause)
    if not run.space and not (run.default_space and list(command.catalogue)):
        notes.append(EMPTY_SPACE)
