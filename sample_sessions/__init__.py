"""The bundled input, and sessions recorded on real hardware."""

import os
import shutil
from pathlib import Path

from rocmtune.core.session import database, places

DEMO_NAME = "demo"
_FOLDER = Path(__file__).resolve().parent
DEMO_INPUT = _FOLDER / "inputs" / "smollm2-135m.csv"


def input_path(name: str) -> str:
    """`demo` names the bundled input, unless the user has a file of that name."""
    is_users = os.path.isfile(name) or database.is_session(Path(name))  # noqa: PTH113
    return str(DEMO_INPUT) if name == DEMO_NAME and not is_users else name


def recorded_sessions() -> list[Path]:
    return sorted(folder for folder in _FOLDER.iterdir() if database.is_session(folder))


def working_copy(folder: Path) -> Path:
    """A copy in the user's data folder, so that pruning and pinning leave a sample as recorded."""
    if folder.resolve().parent != _FOLDER:
        return folder
    copy = places.data_folder() / "samples" / folder.resolve().name
    if not database.is_session(copy):
        copy.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / database.FILE_NAME, copy / database.FILE_NAME)
    return copy
