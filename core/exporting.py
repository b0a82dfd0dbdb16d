"""Every format that a session is exported in, whatever it tunes."""

import stat
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.formats import exports
from rocmtune.core.formats.files import write_atomically
from rocmtune.core.serving import script, tables
from rocmtune.core.session.state import Session

SCRIPT = "script"
FORMAT_NAMES = (*dict.fromkeys([*exports.FORMATS, *tables.FORMATS]), SCRIPT)


def formats_of(session: Session) -> list[str]:
    return [SCRIPT, *tables.FORMATS] if session.server_target else list(exports.FORMATS)


def usual_file_name(format_name: str) -> str:
    return "serve.sh" if format_name == SCRIPT else f"{format_name}.csv"


def text_of(session: Session, format_name: str, trial_id: int | None = None) -> str:
    if format_name not in formats_of(session):
        raise InputError(
            f"a kernel session has no {format_name}; it has {', '.join(formats_of(session))}"
        )
    if trial_id is not None and format_name != SCRIPT:
        raise InputError("--trial chooses the trial of --format script")
    target = session.server_target
    if target is None:
        return exports.FORMATS[format_name](session)
    if format_name == SCRIPT:
        return script.script_of(session, target, script.trial_to_export(session, target, trial_id))
    return tables.FORMATS[format_name](session, target)


def write(session: Session, format_name: str, path: Path, trial_id: int | None = None) -> None:
    exports.refuse_to_overwrite(session, path)
    write_atomically(path, text_of(session, format_name, trial_id))
    if format_name == SCRIPT and path.is_file():
        mode = path.stat().st_mode
        path.chmod(mode | stat.S_IXUSR | (mode & 0o044) >> 2)


def warnings_of(session: Session, format_name: str, trial_id: int | None = None) -> list[str]:
    target = session.server_target
    if target is None or format_name != SCRIPT:
        return []
    return script.warnings_of(session, target, trial_id)
