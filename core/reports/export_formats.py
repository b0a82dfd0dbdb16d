"""The table of export formats: those of each mode, and the reports that every session has."""

import shlex
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.io import files
from rocmtune.core.reports import report
from rocmtune.core.session.forecast import Forecast
from rocmtune.core.session.outputs import HTML, MARKDOWN, SQLITE, check_output, save
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.modes import MODES, mode_of
from rocmtune.core.tuning.output_format import (
    BUNDLE,
    PATCH,
    PLAN,
    PLAN_SCRIPT,
    SCRIPT,
    OutputFormat,
    Written,
    check_export_path,
    free_name,
)
from rocmtune.core.tuning.server.mode import FORECAST_KINDS, forecast_export

_LISTED_FIRST = (
    "best",
    "trials",
    "samples",
    "front",
    "points",
    SCRIPT,
    PATCH,
    PLAN,
    PLAN_SCRIPT,
    BUNDLE,
)


def _write_optuna_storage(session: Session, path: Path) -> Written:
    from rocmtune.core.reports import optuna_storage

    check_output(path, SQLITE)
    with files.drafting(path) as draft:
        optuna_storage.write(session, draft)
        notes = files.save_draft(draft, path)
    return Written([path], notes, [shlex.join(["optuna-dashboard", f"sqlite:///{path}"])])


_OF_EVERY_MODE = (
    OutputFormat("html", "report.html", HTML, lambda session, _: report.as_html(session)),
    OutputFormat("markdown", "report.md", MARKDOWN, lambda session, _: report.as_markdown(session)),
    OutputFormat("optuna", "study.db", SQLITE, write=_write_optuna_storage),
)


def format_names() -> list[str]:
    """Returns the name of every format, as `--help` lists them. This imports the backends."""
    of_the_modes = [each.name for mode in MODES for each in mode.output_formats()]
    return list(dict.fromkeys([*_LISTED_FIRST, *of_the_modes, *(e.name for e in _OF_EVERY_MODE)]))


def formats_of(session: Session) -> list[str]:
    """Returns the names of the formats that the session has, with the most useful first."""
    return [*mode_of(session).offered_formats(session), *(each.name for each in _OF_EVERY_MODE)]


def usual_file_name(format_name: str, session: Session) -> str:
    return free_name(session, _format_named(format_name).file_name)


def format_for(session: Session, path: Path, usual: str) -> str:
    """Returns the format that a file's name implies, which is `usual` wherever that fits."""
    if _format_named(usual, session).kind.fits(path):
        return usual
    formats = (_format_named(name, session) for name in formats_of(session))
    return next((each.name for each in formats if path.suffix.lower() in each.kind.suffixes), usual)


def text_of(session: Session, format_name: str, trial_id: int | None = None) -> str:
    """Returns an export that is one text. Raises `InputError` for any other."""
    chosen = _format_named(format_name, session)
    if chosen.text is None:
        raise InputError(f"--format {format_name} needs -o, with a file or a folder")
    if format_name not in (offered := formats_of(session)):
        subject = chosen.lacking_it or mode_of(session).lacking_a_format
        raise InputError(f"{subject} has no {format_name}; it has {', '.join(offered)}")
    _check_trial(chosen, trial_id)
    return chosen.text(session, trial_id)


def warnings_of(session: Session, format_name: str, trial_id: int | None = None) -> list[str]:
    """Returns the warnings that go with the export that `text_of` has returned."""
    return _format_named(format_name, session).warnings(session, trial_id)


def write(session: Session, format_name: str, path: Path, trial_id: int | None = None) -> Written:
    """Exports to a file or folder. What had to make way for it is named in the warnings."""
    chosen = _format_named(format_name, session)
    _check_trial(chosen, trial_id)
    if chosen.write:
        return chosen.write(session, path)
    text = text_of(session, format_name, trial_id)
    check_export_path(session, path, text)
    paths, notes = [path], save(path, text, chosen.kind)
    if format_name == SCRIPT and PATCH in formats_of(session) and path.is_file():
        paths.append(path.with_name(f"{path.name.removesuffix('.sh')}.patch"))
        notes += save(paths[-1], text_of(session, PATCH, trial_id))
    return Written(paths, [*notes, *chosen.warnings(session, trial_id)])


def write_forecast(forecast: Forecast, format_name: str, path: Path, option: int | None) -> Written:
    """Exports a forecast that belongs to no session, as a plan or as one option's script."""
    text = forecast_export(forecast, format_name, option)
    return Written([path], save(path, text, FORECAST_KINDS[format_name]))


def _format_named(name: str, session: Session | None = None) -> OutputFormat:
    """Returns a format of the session's mode, or failing that, of any other."""
    for each in _OF_EVERY_MODE:
        if each.name == name:
            return each
    for mode in [mode_of(session), *MODES] if session else MODES:
        for each in mode.output_formats():
            if each.name == name:
                return each
    raise InputError(f"there is no format {name}; there are {', '.join(format_names())}")


def _check_trial(chosen: OutputFormat, trial_id: int | None) -> None:
    if trial_id is not None and not chosen.takes_a_trial:
        raise InputError("--trial chooses the trial of --format script or patch")
