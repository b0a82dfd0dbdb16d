"""A session's changes as a server takes them, and the search of its log for their tables' use."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rocmtune.core.backends.activation import joined
from rocmtune.core.backends.registry import backends
from rocmtune.core.errors import InputError
from rocmtune.core.kernels.runtime.winners_file import WINNERS_VARIABLE
from rocmtune.core.plug_in import KERNELS_VARIABLE
from rocmtune.core.serving import space
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session.optimization import FILES, Change
from rocmtune.core.session.records import Params
from rocmtune.core.session.server_run import UNSET
from rocmtune.core.session.state import Session

TUNED_FOLDER = "tuned"
LOGGING: Params = {"AITER_LOG_TUNED_CONFIG": 1, "AITER_LOG_LEVEL": "INFO"}
LISTS = ("PYTHONPATH", KERNELS_VARIABLE, WINNERS_VARIABLE)
"""These variables list paths, so several changes can each add theirs."""
NOT_VERIFIED = "it was not verified in the time"
_LONGEST_LINE_BYTES = 1 << 16


def state_text(change: Change) -> str:
    """Returns a change's state as it is shown. One that only lacked time has not been rejected."""
    return "unverified" if change.reason == NOT_VERIFIED else change.state


def in_play(session: Session) -> list[Change]:
    """Returns the changes that are not withdrawn. Settings come first, as tables count on them."""
    found = [change for change in session.changes.values() if change.state != "withdrawn"]
    return sorted(found, key=lambda change: bool(change.files))


def kept(session: Session) -> list[Change]:
    return [change for change in in_play(session) if change.state == "kept"]


def folder_of(change: Change, root: Path | str) -> str:
    """Returns the folder of a change's files. `root` is the session's folder, or the bundle's."""
    parts = Path(change.files or "").parts
    if len(parts) != 2 or parts[0] != TUNED_FOLDER or parts[1].startswith("."):
        raise InputError(f"the session names the folder {change.files!r}, which is not its own")
    return f"{root}/{change.files}"


def params_of(changes: Iterable[Change], root: Path | str) -> Params:
    """Returns the changes' flags and variables, with their files' paths under `root`."""
    found: Params = {}
    for change in changes:
        for name, value in change.params.items():
            if change.files and isinstance(value, str):
                value = value.replace(FILES, folder_of(change, root))
                value = joined(str(found.get(name, "")), value) if name in LISTS else value
            found[name] = value
    return found


def extend_the_lists_of(command: ServerCommand, change: Change) -> None:
    """Puts the baseline's own paths before those of a change that has files."""
    for name in [name for name in change.params if name in LISTS and change.files]:
        if (today := command.baseline_value(name)) != UNSET:
            change.params[name] = joined(str(today), str(change.params[name]))


def can_run(command: ServerCommand, changes: Iterable[Change], gpus: int) -> bool:
    return space.search_space(command, gpus).is_valid(params_of(changes, ""))


def logging_for(changes: Iterable[Change]) -> Params:
    """Returns the variables that make a server log its use of the changes' tables."""
    names = [name for change in changes if change.signs for name in change.params]
    variables = dict(LOGGING) if names else {}
    for backend in backends().values():
        if any(name.startswith(tuple(backend.log_patterns_by_variable)) for name in names):
            variables |= backend.audit_variables
    return variables


def count_log_matches(log: Path, changes: Sequence[Change], root: Path) -> dict[int, int]:
    """Returns, by change, how many of its log patterns occur in the log."""
    wanted = [
        (change.id, [_filled(fragment, change, root) for fragment in pattern])
        for change in changes
        for pattern in change.signs
    ]
    seen, earlier = set(), set()
    with log.open("rb") as file:
        for line in iter(lambda: file.readline(_LONGEST_LINE_BYTES), b"") if wanted else ():
            if (digest := hash(line)) not in earlier:
                earlier.add(digest)
                seen |= {
                    i for i, (_, pattern) in enumerate(wanted) if all(f in line for f in pattern)
                }
    return {c.id: sum(wanted[index][0] == c.id for index in seen) for c in changes if c.signs}


def _filled(fragment: str, change: Change, root: Path) -> bytes:
    text = fragment.replace(FILES, folder_of(change, root)) if change.files else fragment
    return text.encode(errors="replace")
