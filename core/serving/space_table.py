"""A run file's [space], in the server's own words and checked."""

from rocmtune.core import secrets
from rocmtune.core.errors import InputError
from rocmtune.core.serving import argv, space
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.run_file import Source

EMPTY_SPACE = "the space is empty, so only the baseline is measured"


def read(source: Source, command: ServerCommand) -> space.Choices:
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


def check(source: Source, command: ServerCommand, notes: list[str]) -> None:
    run = command.run
    for name, (setting, values) in zip(source.tables.space, run.space.items(), strict=True):
        if not run.allow_lossy and any(command.lossy_changes({setting: v}) for v in values):
            cause = (
                f"{name} can change the model's answers; to search it, set allow_lossy = true "
                "under [search], or pass --allow-lossy"
            )
            raise source.error("space", name, cause)
        if command.role_of(setting) == "speculative" and not run.traffic.prompts:
            notes.append("drafts are accepted differently on random words; give real prompts")
    if not run.space and not (run.default_space and command.adapter.roles):
        notes.append(EMPTY_SPACE)
