"""Works out which settings a server's search may change, and which combinations can run."""

from collections.abc import Mapping, Sequence

from rocmtune.core import secrets
from rocmtune.core.errors import InputError
from rocmtune.core.hardware.parts import Part
from rocmtune.core.kernels.space import Space
from rocmtune.core.serving import argv, drop_in, weights_fit
from rocmtune.core.serving.adapters.adapter import SpaceContext, number
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.help_text import Help
from rocmtune.core.serving.run_file import Source
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.session.server_run import UNSET, ServerRun
from rocmtune.core.session.settings import Value

Choices = dict[str, tuple[Value, ...]]

_GIB = 1 << 30
_STREAMS_PER_REQUEST_RATE = 16

EMPTY_SPACE = "the space is empty, so only the baseline is measured"


def context_on(run: ServerRun, environment: Environment) -> SpaceContext:
    """Returns the context of a default space on the session's own machine."""
    return _context(
        run,
        environment.kind,
        len(environment.devices),
        environment.memory_bytes / _GIB,
        environment.compute_units,
    )


def context_on_part(run: ServerRun, part: Part, gpus: int) -> SpaceContext:
    """Returns the context of a default space on that many GPUs of a named part."""
    kind = "rocm" if part.name.startswith("MI") else "cuda"
    return _context(run, kind, gpus, part.memory_gib, part.compute_units)


def _context(run: ServerRun, kind: str, gpus: int, memory_gib: float, cores: int) -> SpaceContext:
    traffic = run.traffic
    streams = traffic.loads[-1] * (_STREAMS_PER_REQUEST_RATE if traffic.is_open_loop else 1)
    return SpaceContext(
        is_amd=kind == "rocm",
        is_gpu=kind != "cpu",
        gpus=gpus,
        memory_gib=memory_gib,
        cores=cores,
        most_streams=max(1, int(streams)),
        has_real_prompts=traffic.is_real_text,
        traits=run.traits,
    )


def defaults(command: ServerCommand, context: SpaceContext) -> Choices:
    """Returns the framework's default space, without the values that are unsafe to deploy."""
    found = {}
    for name, values in command.adapter.default_space(context).items():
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
    command: ServerCommand, context: SpaceContext, server_help: Help | None
) -> tuple[Choices, list[str]]:
    """Returns the space with the baseline's values in it, and notes on what was left out."""
    run, title, notes = command.run, command.adapter.title, []
    if server_help:
        used = [(use.flag, use.value) for use in command.dialect.uses(command.all_arguments)]
        used += [(name, value) for name, values in run.space.items() for value in values]
        check_against(server_help, command, used)
    wanted = (defaults(command, context) if run.default_space else {}) | run.space
    found = {}
    for setting, values in wanted.items():
        reasons = {
            value: server_help.rejection_reason(setting, value)
            for value in (values if server_help and argv.is_flag(setting) else ())
            if server_help
        }
        for rejection in dict.fromkeys(filter(None, reasons.values())):
            notes.append(f"left out of the default space for the installed {title}: {rejection}")
        kept = [value for value in values if not reasons.get(value)]
        for value in list(kept):
            if reason := drop_in.why_unproven(command, {setting: value}):
                kept.remove(value)
                notes.append(f"{command.describe({setting: value})} is not tried: {reason}")
        ordered = _in_order([command.baseline_value(setting), *kept])
        if len(ordered) > 1:
            found[setting] = ordered
    found, unfit = weights_fit.without_the_unfit(ServerCommand(settled(run, context, {})), found)
    return found, notes + unfit


def settled(run: ServerRun, context: SpaceContext, searched: Choices) -> ServerRun:
    """Returns the run with its space, and with the memory that the space's layouts must fit in."""
    memory_gib = context.memory_gib if context.is_gpu else 0
    return run.model_copy(update={"searched": searched, "gpu_memory_gib": memory_gib})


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


def search_space(command: ServerCommand, gpus: int) -> Space:
    """Returns the settled space as the samplers take it, with its rule for valid trials."""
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
    if not run.space and not (run.default_space and command.adapter.roles):
        notes.append(EMPTY_SPACE)
