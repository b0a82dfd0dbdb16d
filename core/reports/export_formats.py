"""Every format that a session is exported in, whatever it tunes."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from rocmtune.core.backends import stack_exports
from rocmtune.core.errors import InputError
from rocmtune.core.io import files
from rocmtune.core.planning import exports as plan_exports
from rocmtune.core.reports import report
from rocmtune.core.session.forecast import Forecast
from rocmtune.core.session.outputs import (
    CSV,
    FOLDER,
    HTML,
    MARKDOWN,
    SHELL_SCRIPT,
    SQLITE,
    FileKind,
    check_output,
    save,
)
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.kernels import csv_exports
from rocmtune.core.tuning.optimize import bundle
from rocmtune.core.tuning.server import csv_exports as tables
from rocmtune.core.tuning.server import script

SCRIPT, PLAN, PLAN_SCRIPT, BUNDLE = "script", "plan", "plan-script", "bundle"
OPTUNA = "optuna"
_REPORTS = {"html": report.as_html, "markdown": report.as_markdown}
_FILE_NAMES = {
    **dict.fromkeys((SCRIPT, PLAN_SCRIPT), "serve.sh"),
    **{BUNDLE: "bundle", "html": "report.html", "markdown": "report.md", OPTUNA: "study.db"},
}
_FILE_KINDS = {
    **dict.fromkeys((SCRIPT, PLAN_SCRIPT), SHELL_SCRIPT),
    BUNDLE: FOLDER,
    **{"html": HTML, "markdown": MARKDOWN, OPTUNA: SQLITE},
}
_TRIAL_MISPLACED = "--trial chooses the trial of --format script"


def format_names() -> list[str]:
    """Returns the name of every format. This imports the backends."""
    return [
        *dict.fromkeys([*csv_exports.FORMATS, *tables.FORMATS]),
        *(SCRIPT, PLAN, PLAN_SCRIPT, BUNDLE),
        *stack_exports.names(),
        *_REPORTS,
        OPTUNA,
    ]


def formats_of(session: Session) -> list[str]:
    if session.server_target:
        names = [SCRIPT, *tables.FORMATS, *([PLAN, PLAN_SCRIPT] if session.forecast else [])]
        return [BUNDLE] * ("bundle" in session.phases) + [*names, *_REPORTS, OPTUNA]
    return [*stack_exports.names_for(session), *csv_exports.FORMATS, *_REPORTS, OPTUNA]


def usual_file_name(format_name: str) -> str:
    if format_name in stack_exports.names():
        return "tuned"
    return _FILE_NAMES.get(format_name, f"{format_name}.csv")


def format_for(session: Session, path: Path, usual: str) -> str:
    """The format for a file whose user has chosen none: `usual`, unless its name says otherwise."""
    if _kind_of(usual).fits(path):
        return usual
    suffix = path.suffix.lower()
    return next((n for n in formats_of(session) if suffix in _kind_of(n).suffixes), usual)


def _kind_of(format_name: str) -> FileKind:
    return FOLDER if format_name in stack_exports.names() else _FILE_KINDS.get(format_name, CSV)


def text_of(session: Session, format_name: str, trial_id: int | None = None) -> str:
    if format_name in (*stack_exports.names(), BUNDLE, OPTUNA):
        raise InputError(f"--format {format_name} needs -o, with a file or a folder")
    if format_name == SCRIPT and trial_id is None and "bundle" in session.phases:
        raise InputError("its verified script is in --format bundle; --trial gives a trial's")
    if format_name not in formats_of(session):
        kind = "a session without --evaluation" if session.server_target else "a kernel session"
        raise InputError(f"{kind} has no {format_name}; it has {', '.join(formats_of(session))}")
    if trial_id is not None and format_name not in (SCRIPT, PLAN_SCRIPT):
        raise InputError(_TRIAL_MISPLACED)
    if format_name in _REPORTS:
        return _REPORTS[format_name](session)
    if session.forecast and format_name in (PLAN, PLAN_SCRIPT):
        return _text_of_forecast(session.forecast, format_name, trial_id)
    target = session.server_target
    if target is None:
        return csv_exports.FORMATS[format_name](session)
    if format_name == SCRIPT:
        return script.script_of(session, target, script.trial_to_export(session, target, trial_id))
    return tables.FORMATS[format_name](session, target)


@dataclass(frozen=True)
class Written:
    paths: list[Path]
    warnings: list[str]
    activation: list[str] = field(default_factory=list)
    """The lines that make the stack load it."""

    @property
    def text(self) -> str:
        more = len(self.paths) - 1
        return f"wrote {self.paths[0]}{f' and {more} more file(s)' if more else ''}"


def write(session: Session, format_name: str, path: Path, trial_id: int | None = None) -> Written:
    """Exports to a file or folder. What had to make way for it is named in the warnings."""
    if trial_id is not None and format_name not in (SCRIPT, PLAN_SCRIPT):
        raise InputError(_TRIAL_MISPLACED)
    if format_name in stack_exports.names():
        return _deploy(session, format_name, path)
    if format_name == BUNDLE:
        if BUNDLE not in formats_of(session):
            raise InputError("only `optimize` and `verify` make a bundle")
        notes = bundle.write(session, path)
        return Written([path], notes)
    if format_name == OPTUNA:
        from rocmtune.core.reports import optuna_storage

        check_output(path, SQLITE)
        with files.drafting(path) as draft:
            optuna_storage.write(session, draft)
            notes = files.save_draft(draft, path)
        return Written([path], notes, [shlex.join(["optuna-dashboard", f"sqlite:///{path}"])])
    text = text_of(session, format_name, trial_id)
    _check_output(session, path, text)
    notes = save(path, text, _kind_of(format_name))
    return Written([path], [*notes, *warnings_of(session, format_name, trial_id)])


def write_forecast(forecast: Forecast, format_name: str, path: Path, option: int | None) -> Written:
    text = _text_of_forecast(forecast, format_name, option)
    return Written([path], save(path, text, _kind_of(format_name)))


def _text_of_forecast(forecast: Forecast, format_name: str, option: int | None) -> str:
    if format_name == PLAN:
        return plan_exports.as_table(forecast)
    return plan_exports.script_of(forecast, option)


def _check_output(session: Session, path: Path, text: str) -> None:
    """A session keeps only its inputs' names, so a file of such a name is taken for the input,
    unless it is an export."""
    check_output(path)
    if path.name in session.run.inputs and path.is_file():
        present = path.read_bytes()
        if b"format_version" not in present and present != text.encode():
            raise InputError(f"{path} is an input of this session, and is not overwritten")


def _deploy(session: Session, format_name: str, output: Path) -> Written:
    if not str(output).isprintable():
        raise InputError(f"{str(output)!r} cannot stand in a line of shell; choose another path")
    deployment = stack_exports.export_of(session, format_name, output)
    if output.absolute() not in deployment.files:
        FOLDER.check_name(output)
    for path, text in deployment.files.items():
        _check_output(session, path, text)
    for path, text in deployment.files.items():
        files.make_folder(path.parent)
        deployment.warnings += save(path, text)
    return Written(list(deployment.files), deployment.warnings, deployment.lines)


def warnings_of(session: Session, format_name: str, trial_id: int | None = None) -> list[str]:
    target = session.server_target
    if target is None or format_name != SCRIPT:
        return []
    return script.warnings_of(session, target, trial_id)
