"""Reads the YAML file that vLLM and SGLang take with `--config` as the flags that it stands for."""

import json
from collections.abc import Sequence
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.io.display import first_line
from rocmtune.core.io.files import read_text
from rocmtune.core.secrets import Withholder
from rocmtune.core.serving.adapters.adapter import Adapter
from rocmtune.core.serving.argv import is_flag, negation

FLAG = "--config"
_LARGEST_BYTES = 1 << 20


def path_of(adapter: Adapter, command: Sequence[str], folder: Path) -> Path | None:
    name = adapter.dialect.value_of(command, FLAG) if adapter.takes_a_config_file else None
    return None if name is None else folder / str(name)


def flags_of(
    adapter: Adapter, command: Sequence[str], folder: Path
) -> tuple[list[str], dict[str, str]]:
    """Returns the flags in the command's config file, if it names one, and their secrets."""
    withholder = Withholder("config-")
    path = path_of(adapter, command, folder)
    flags = [] if path is None else withholder.in_command(_read(path))
    return flags, withholder.values


def _read(path: Path) -> list[str]:
    """Returns the file's flags. A false switch becomes `--no-`, even if the server lacks that."""
    import yaml

    text = read_text(path, _LARGEST_BYTES)
    try:
        # Nested aliases can make a small file stand for gigabytes of JSON.
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > 16:
            raise InputError(f"{path}: it has more than the limit of 16 YAML aliases")
        settings = yaml.safe_load(text) or {}
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or first_line(str(error))
        raise InputError(f"{path}{line}: not valid YAML: {cause}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path}: a server's config file holds lines of `name: value`")
    words: list[str] = []
    for name, value in settings.items():
        if not is_flag(flag := f"--{name}"):
            raise InputError(
                f"{path}: {name!r} is not a flag's name; leave out any dashes in front"
            )
        if isinstance(value, bool):
            words.append(flag if value else negation(flag))
        elif isinstance(value, list):
            words += [flag, *map(str, value)] if value else []
        else:
            words += [
                flag,
                json.dumps(value, default=str) if isinstance(value, dict) else str(value),
            ]
    return words
