"""This module holds the form that edits the settings of a server's trial."""

from rocmtune.core.client.commands import Edit
from rocmtune.core.engine import steering
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points, store
from rocmtune.core.session.records import Trial
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.server.additions import parse_settings
from rocmtune.tui.widgets.dialogs import Field, FormDialog

_LABEL_WIDTH = 19
_MOST_SETTINGS = 14
"""With this many, the form and its message still fit a terminal of 24 lines."""


def _end_of(name: str) -> str:
    """Shortens a name from its start, since a framework's variables all begin alike."""
    return name if len(name) <= _LABEL_WIDTH else f"...{name[3 - _LABEL_WIDTH :]}"


def edit_form(session: Session, trial: Trial) -> FormDialog[str]:
    command = ServerCommand(points.server_of(session.targets[trial.target_id]))
    searched = command.run.searched or {}
    # A space lists its most promising settings first. The others can be typed under More.
    names = list(dict.fromkeys([*command.changes(trial.params), *searched]))[:_MOST_SETTINGS]
    settings = {f"setting-{index}": name for index, name in enumerate(names)}

    def submit(values: dict[str, str]) -> str:
        changed = {name: values[key] for key, name in settings.items() if values[key] != shown[key]}
        edit = Edit(trial.id, changed | parse_settings(values["more"]))
        message = steering.send(session.folder, edit)
        if store.peek(session.folder).engine_pid is None:
            message += ", with p"
        return message

    shown = {
        key: str(trial.params.get(name, command.baseline_value(name)))
        for key, name in settings.items()
    }
    fields = [
        Field(
            key,
            shown[key],
            placeholder=", ".join(command.shown(name, value) for value in searched.get(name, ())),
            label=_end_of(command.label(name)),
        )
        for key, name in settings.items()
    ]
    fields.append(Field("more", label="More", placeholder="--any-flag=1 ANY_VARIABLE=1"))
    hint = "`default` leaves a setting out. enter queues it, tab moves, esc cancels"
    return FormDialog(f"Edit a copy of trial {trial.id}", fields, hint, submit)
