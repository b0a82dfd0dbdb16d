"""This module holds the form that exports a session. It imports every format, so it loads late."""

from pathlib import Path

from rocmtune.core.backends import stack_exports
from rocmtune.core.errors import InputError
from rocmtune.core.reports import export_formats
from rocmtune.core.session import store
from rocmtune.core.session.records import Trial
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.output_format import BUNDLE, SCRIPT, Written
from rocmtune.tui.widgets.dialogs import Field, FormDialog
from rocmtune.tui.widgets.forms import expanded


def export_form(session: Session, trial: Trial | None) -> FormDialog[Written]:
    choices: dict[str, tuple[str, int | None]] = {
        n: (n, None) for n in export_formats.formats_of(session)
    }
    has_scripts = SCRIPT in choices
    if has_scripts and trial:
        choices[f"script of trial {trial.id}"] = SCRIPT, trial.id

    warned_of: set[Path] = set()

    def submit(values: dict[str, str]) -> Written:
        format_name, trial_id = choices[values["format"]]
        if values["format"] == next(iter(choices)):
            # The user may not have looked at the format, so the file's name decides.
            format_name = export_formats.format_for(session, Path(values["file"]), format_name)
        path = Path(
            expanded(values["file"]) or export_formats.usual_file_name(format_name, session)
        ).absolute()
        if not values["file"] and path.exists() and path not in warned_of:
            warned_of.add(path)
            raise InputError(
                f"{path.name} exists. Type another name, or press enter again to replace it and "
                "keep it as a .bak."
            )
        latest = store.load(session.folder)
        written = export_formats.write(latest, format_name, path, trial_id)
        if stack_exports.checkable_in(latest, format_name):
            # The check can take minutes of builds, and the console must stay responsive.
            written.warnings.append(f"{stack_exports.UNCHECKED}; `rocmtune export` does that")
        return written

    usual_name = export_formats.usual_file_name(next(iter(choices)), session)
    fields = [
        Field("file", placeholder=f"{usual_name}, or that of the format, in this folder"),
        Field("format", choices=list(choices)),
    ]
    hint = "A row per target (best), candidate (trials) or raw timing (samples).\n"
    if "stack" in choices:
        hint = "stack writes a folder with all that your stack loads; best, a row per target.\n"
    if BUNDLE in choices:
        hint = "bundle writes a folder with the verified script, its tables and your old command.\n"
    elif has_scripts:
        hint = "script starts the proven winner or the pin, or else the baseline.\n"
        hint += "points has a row for each trial and load; front, only the best trade-offs.\n"
    hint += "A name that ends in .csv writes a table; in .html or .md, a report.\n"
    return FormDialog("Export", fields, f"{hint}enter writes, tab moves, esc cancels", submit)
