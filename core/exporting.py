"""Every format that a session is exported in, whatever it tunes."""

import shlex
import stat
from dataclasses import dataclass, field
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.formats import exports
from rocmtune.core.formats.deployments import formats as deployments
from rocmtune.core.formats.files import back_up, make_folder, write_atomically
from rocmtune.core.optimize import bundle
from rocmtune.core.planning import exports as plan_exports
from rocmtune.core.reports import report
from rocmtune.core.serving import script, tables
from rocmtune.core.session.forecast import Forecast
from rocmtune.core.session.state import Session

SCRIPT, PLAN, PLAN_SCRIPT, BUNDLE = "script", "plan", "plan-script", "bundle"
OPTUNA = "optuna"
_REPORTS = {"html": report.as_html, "markdown": report.as_markdown}
_FILE_NAMES = {
    **dict.fromkeys((SCRIPT, PLAN_SCRIPT), "serve.sh"),
    **dict.fromkeys(deployments.NAMES, "tuned"),
    **{BUNDLE: "bundle", "html": "report.html", "markdown": "report.md", OPTUNA: "study.db"},
}
_TRIAL_MISPLACED = "--trial chooses the trial of --format script"
STACK_FORMATS = deployments.NAMES
LOADABLE_FORMATS = deployments.LOADABLE
FORMAT_NAMES = (
    *dict.fromkeys([*exports.FORMATS, *tables.FORMATS]),
    SCRIPT,
    PLAN,
    PLAN_SCRIPT,
    BUNDLE,
    *STACK_FORMATS,
    *_REPORTS,
    OPTUNA,
)


def formats_of(session: Session) -> list[str]:
    if session.server_target:
        names = [SCRIPT, *tables.FORMATS, *([PLAN, PLAN_SCRIPT] if session.forecast else [])]
        return [BUNDLE] * ("bundle" in session.phases) + [*names, *_REPORTS, OPTUNA]
    return [*deployments.names_for(session), *exports.FORMATS, *_REPORTS, OPTUNA]


def usual_file_name(format_name: str) -> str:
    return _FILE_NAMES.get(format_name, f"{format_name}.csv")


def text_of(session: Session, format_name: str, trial_id: int | None = None) -> str:
    if format_name in (*STACK_FORMATS, BUNDLE, OPTUNA):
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
        return exports.FORMATS[format_name](session)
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
    if format_name in STACK_FORMATS:
        if trial_id is not None:
            raise InputError(_TRIAL_MISPLACED)
        return _deploy(session, format_name, path)
    if format_name == BUNDLE:
        if BUNDLE not in formats_of(session):
            raise InputError("only `optimize` and `verify` make a bundle")
        return Written(bundle.write(session, path), [])
    exports.refuse_to_overwrite(session, path)
    if format_name == OPTUNA:
        from rocmtune.core.reports import optuna_storage

        earlier = optuna_storage.write(session, path)
        opening = shlex.join(["optuna-dashboard", f"sqlite:///{path}"])
        return Written([path], [f"the earlier file is {earlier}"] * bool(earlier), [opening])
    _write_text(path, text_of(session, format_name, trial_id), format_name)
    return Written([path], warnings_of(session, format_name, trial_id))


def write_forecast(forecast: Forecast, format_name: str, path: Path, option: int | None) -> Written:
    _write_text(path, _text_of_forecast(forecast, format_name, option), format_name)
    return Written([path], [])


def _text_of_forecast(forecast: Forecast, format_name: str, option: int | None) -> str:
    if format_name == PLAN:
        return plan_exports.as_table(forecast)
    return plan_exports.script_of(forecast, option)


def _write_text(path: Path, text: str, format_name: str) -> None:
    write_atomically(path, text)
    if format_name in (SCRIPT, PLAN_SCRIPT) and path.is_file():
        mode = path.stat().st_mode
        path.chmod(mode | stat.S_IXUSR | (mode & 0o044) >> 2)


def _deploy(session: Session, format_name: str, output: Path) -> Written:
    if not str(output).isprintable():
        raise InputError(f"{str(output)!r} cannot stand in a line of shell; choose another path")
    deployment = deployments.deployment_of(session, format_name, output)
    for path in deployment.files:
        exports.refuse_to_overwrite(session, path)
    for path, text in deployment.files.items():
        make_folder(path.parent)
        if path in deployment.backed_up and (copy := back_up(path, unless_it_is=text)):
            deployment.warnings.append(f"{path.name} is replaced; the earlier one is {copy.name}")
        write_atomically(path, text)
    return Written(list(deployment.files), deployment.warnings, deployment.activation)


def warnings_of(session: Session, format_name: str, trial_id: int | None = None) -> list[str]:
    target = session.server_target
    if target is None or format_name != SCRIPT:
        return []
    return script.warnings_of(session, target, trial_id)
