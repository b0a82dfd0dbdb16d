"""The settings that a server's search may change, and which combinations can run."""

from collections.abc import Mapping, Sequence

from rocmtune.core.errors import InputError
from rocmtune.core.hardware.parts import Part
from rocmtune.core.kernels.space import Space
from rocmtune.core.serving import argv, drop_in
from rocmtune.core.serving.adapters.adapter import SpaceContext, number
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.help_text import Help
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.session.server_run import UNSET, ServerRun
from rocmtune.core.session.settings import Value

Choices = dict[str, tuple[Value, ...]]

_GIB = 1 << 30
_STREAMS_PER_REQUEST_RATE = 16


def situation_on(run: ServerRun, environment: Environment) -> SpaceContext:
    return _situation(
        run,
        environment.kind,
        len(environment.devices),
        environment.memory_bytes / _GIB,
        environment.compute_units,
    )


def situation_on_part(run: ServerRun, part: Part, gpus: int) -> SpaceContext:
    kind = "rocm" if part.name.startswith("MI") else "cuda"
    return _situation(run, kind, gpus, part.memory_gib, part.compute_units)


def _situation(run: ServerRun, kind: str, gpus: int, memory_gib: float, cores: int) -> SpaceContext:
    traffic = run.traffic
    streams = traffic.loads[-1] * (_STREAMS_PER_REQUEST_RATE if traffic.is_open_loop else 1)
    return SpaceContext(
        is_amd=kind == "rocm",
        is_gpu=kind != "cpu",
        gpus=gpus,
        memory_gib=memory_gib,
        cores=cores,
        most_streams=max(1, int(streams)),
        has_real_prompts=traffic.prompts is not None,
        traits=run.traits,
    )


def defaults(command: ServerCommand, situation: SpaceContext) -> Choices:
    """Returns the framework's default space, without the values that are unsafe to deploy."""
    found = {}
    for name, values in command.adapter.default_space(situation).items():
        setting = command.setting_named(name)
        spelled = [command.spelled(setting, value) for value in values]
        allowed = [
            value
            for value in spelled
            if command.run.allow_lossy or not command.lossy_changes({setting: value})
            if not drop_in.lowers_a_capacity(command, setting, value)
        ]
        if any(value != command.baseline_value(setting) for value in allowed):
            found[setting] = tuple(allowed)
    return found


def resolve(
    command: ServerCommand, situation: SpaceContext, server_help: Help | None
) -> tuple[Choices, list[str]]:
    """The space with the baseline's values in it, and what was left out of the default one."""
    run, title, notes = command.run, command.adapter.title, []
    if server_help:
        used = [(use.flag, use.value) for use in command.dialect.uses(command.all_arguments)]
        used += [(name, value) for name, values in run.space.items() for value in values]
        check_against(server_help, command, used)
    wanted = (defaults(command, situation) if run.default_space else {}) | run.space
    found = {}
    for setting, values in wanted.items():
        objections = {
            value: server_help.objection(setting, value)
            for value in (values if server_help and argv.is_flag(setting) else ())
            if server_help
        }
        for objection in dict.fromkeys(filter(None, objections.values())):
            notes.append(f"left out of the default space for the installed {title}: {objection}")
        kept = [value for value in values if not objections.get(value)]
        for value in list(kept):
            if reason := drop_in.why_unproven(command, {setting: value}):
                kept.remove(value)
                notes.append(f"{command.describe({setting: value})} is not tried: {reason}")
        ordered = _in_order([command.baseline_value(setting), *kept])
        if len(ordered) > 1:
            found[setting] = ordered
    return found, notes


def check_against(
    server_help: Help, command: ServerCommand, settings: Sequence[tuple[str, Value]]
) -> None:
    for name, value in settings:
        is_literal = argv.is_flag(name) and value not in command.placeholders
        if is_literal and (objection := server_help.objection(name, value)):
            raise InputError(
                f"the installed {command.adapter.title} would not start: {objection} "
                "(if its help is wrong, set check_flags = false under [server])"
            )


def _in_order(values: Sequence[Value]) -> tuple[Value, ...]:
    """Numbers ascend, and the server's own default comes after them, as it is usually large."""
    distinct = list(dict.fromkeys(values))
    numbers = sorted(value for value in distinct if not isinstance(value, str))
    return (*numbers, *(value for value in distinct if isinstance(value, str)))


def why_invalid(command: ServerCommand, params: Mapping[str, Value], gpus: int) -> str | None:
    by_role, heads = command.by_role(params), command.run.traits.attention_heads
    if any(number(by_role, role) < 1 for role in ("tp", "pp", "dp")):
        return "a parallel size must be 1 or more"
    if (needed := command.gpus_needed(params) or 1) > gpus:
        return f"it needs {needed} GPUs, and the session has {gpus}"
    if heads and heads % number(by_role, "tp"):
        return f"the model's {heads} attention heads do not divide by tp={by_role['tp']}"
    if needed < (today := command.gpus_needed({}) or 1):
        return f"copies of a server on {needed} GPU(s) cannot fill the baseline's {today}"
    return None


def search_space(command: ServerCommand, gpus: int) -> Space:
    choices = command.run.searched or {}
    adapter = command.adapter
    baseline: Params = {setting: command.baseline_value(setting) for setting in choices}
    # The operator's own command runs, whatever we believe of it.
    is_trusted = not adapter.is_coherent(command.by_role({}))

    listed = command.run.listed_flags

    def is_valid(params: Params) -> bool:
        by_role = command.by_role(params)
        drafts = "--num-speculative-tokens" in command.changes(params)
        drafts_nothing = drafts and by_role.get("speculative") == UNSET
        lacks_a_flag = listed and any(name not in listed for name in command.implied(params))
        if drafts_nothing or lacks_a_flag:
            return False
        is_coherent = is_trusted or adapter.is_coherent(by_role)
        return is_coherent and why_invalid(command, params, gpus) is None

    first_tries = [
        baseline | {adapter.roles[role]: value for role, value in changes.items()}
        for changes in adapter.first_tries
    ]
    return Space(choices, is_valid, first_tries)


def describe(command: ServerCommand, choices: Mapping[str, Sequence[Value]]) -> str:
    return "; ".join(
        f"{command.label(setting)} {', '.join(map(str, values))}"
        + (" (lossy)" if any(command.lossy_changes({setting: v}) for v in values) else "")
        for setting, values in choices.items()
    )
