"""Holds the bundled input, and sessions that were recorded on real hardware."""

import os
import shutil
from pathlib import Path

from rocmtune.core.session import database, places

DEMO_NAME = "demo"
_FOLDER = Path(__file__).resolve().parent
DEMO_INPUT = _FOLDER / "inputs" / "smollm2-135m.csv"


def input_path(name: str) -> str:
    """Returns the bundled input for `demo`, unless the user has a file or session of that name."""
    is_users = os.path.isfile(name) or database.is_session(Path(name))  # noqa: PTH113
    return str(DEMO_INPUT) if name == DEMO_NAME and not is_users else name


def recorded_sessions() -> list[Path]:
    return sorted(folder for folder in _FOLDER.iterdir() if database.is_session(folder))


def working_copy(folder: Path) -> Path:
    """Returns a copy of a sample, so that pruning and pinning leave it as it was recorded.

    Any other folder is returned as it is.
    """
    if folder.resolve().parent != _FOLDER:
        return folder
    copy = places.samples_folder() / folder.resolve().name
    if not database.is_session(copy):
        copy.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / database.FILE_NAME, copy / database.FILE_NAME)
    return copy
