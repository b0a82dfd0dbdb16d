"""The export of winners that no file of a stack's can hold, with the plug-in that carries them."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocmtune.core.backends.activation import ExtendPath, SetVariable, Step
from rocmtune.core.backends.backend import LogPattern
from rocmtune.core.backends.export import FILE_SUFFIXES, Export
from rocmtune.core.errors import InputError
from rocmtune.core.io.files import read_text
from rocmtune.core.io.json_text import parse_json
from rocmtune.core.plug_in import KERNELS_VARIABLE, files, hooks, winners
from rocmtune.core.session.optimization import FILES
from rocmtune.core.session.records import Environment

STACKS = tuple(files.ALLOW_LISTS)
"""These stacks load the plug-in."""
FOLDER = "plug-in"
LOG_PATTERNS: Mapping[str, LogPattern] = {
    KERNELS_VARIABLE: [f"{hooks.LOG_PREFIX} {winners.USE_TEXT} ", FILES]
}


@dataclass(frozen=True)
class LoadWinners(ExtendPath):
    """This step names a folder of winners to the plug-in."""

    def apply(self) -> None:
        """Also attaches the plug-in, which in a server its entry point does."""
        super().apply()
        winners.entries.cache_clear()
        winners.install()


def export_of(
    environment: Environment,
    kind: str,
    entries: Sequence[winners.Entry],
    output: Path,
    is_superseded: Callable[[winners.Entry], bool],
) -> Export:
    """Returns the plug-in with these entries, in a folder under `output`.

    An entry that an earlier export left there stays, unless this session has tuned its shape.
    """
    folder = output / FOLDER
    path, setup = folder / f"{kind}.json", _setup_of(environment)
    entries = [*entries, *(e for e in _entries_in(path, setup) if not is_superseded(e))]
    if not entries and not path.is_file():
        return Export()
    if os.pathsep in str(folder):
        raise InputError(f"Python would split {folder} at its {os.pathsep!r}; choose another path")
    steps: list[Step] = [
        ExtendPath("PYTHONPATH", str(folder)),
        LoadWinners(KERNELS_VARIABLE, str(folder)),
    ]
    allow_list = files.ALLOW_LISTS[environment.stack]
    if allow_list in environment.stack_setup:
        steps.append(SetVariable(allow_list, files.allowing(environment.stack_setup[allow_list])))
    text = json.dumps({**setup, "entries": entries}, indent=2) + "\n"
    return Export({**files.texts_in(folder, with_live_changes=False), path: text}, steps)


def reaches_any(entry: winners.Entry, token_counts: Iterable[int]) -> bool:
    """Returns whether a step of any of those sizes gets an earlier export's entry."""
    fewest, most = entry.get("fewest_tokens", 0), entry.get("most_tokens", 0)
    return any(fewest <= tokens <= most for tokens in token_counts)


def require_a_folder(output: Path) -> None:
    """Raises InputError if the output of a format that has only the plug-in is named as a file."""
    if output.suffix.lower() in FILE_SUFFIXES:
        raise InputError("the plug-in has several files, so give a folder as the output")


def log_pattern(entry_name: str) -> LogPattern:
    """Returns what a server logs when it first runs that entry."""
    return [f"{hooks.LOG_PREFIX} {winners.USE_TEXT} {entry_name} from ", FILES]


def _setup_of(environment: Environment) -> dict[str, Any]:
    """Returns what the winners hold for. The plug-in steps aside where any of it differs."""
    gpu = {n: getattr(environment, n) for n in ("name", "arch", "compute_units", "memory_bytes")}
    return {
        "format_version": winners.FORMAT_VERSION,
        "gpu": None if environment.kind == "cpu" else gpu,
        "packages": {n: v for n, v in environment.stack_setup.items() if n in (*STACKS, "aiter")},
        "tools": {n: v for n, v in environment.toolchain.items() if n in ("torch", "triton")},
    }


def _entries_in(path: Path, setup: Mapping[str, Any]) -> list[winners.Entry]:
    if not path.is_file():
        return []
    earlier = parse_json(read_text(path), path)
    is_ours = isinstance(earlier, dict) and all(earlier.get(n) == v for n, v in setup.items())
    entries = earlier.get("entries") if is_ours else None
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise InputError(f"{path} is not of this stack and GPU, and is not overwritten")
    return entries
