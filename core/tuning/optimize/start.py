"""Creates a session with phases, with the changes that the operator gives it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocmtune.core.client.commands import Steer
from rocmtune.core.client.new_session import PreparedSession, TuneRequest, create_session
from rocmtune.core.errors import InputError
from rocmtune.core.io.files import make_folder
from rocmtune.core.serving import argv, space
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.run_config import RunConfig
from rocmtune.core.serving.space import EMPTY_SPACE, check_values
from rocmtune.core.session import places, store
from rocmtune.core.session.optimization import (
    PHASES_OF_COMMAND,
    Change,
    Phase,
    PhaseName,
)
from rocmtune.core.session.records import Params, Record
from rocmtune.core.session.settings import Settings
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.optimize import (
    bundle,
    changes,
    phase_controls,
    phase_support,
    time_plan,
    tuned_tables,
)
from rocmtune.core.tuning.optimize.facts import SettingsFacts
from rocmtune.core.tuning.server.additions import parse_settings
from rocmtune.core.tuning.server.start import ServerRequest


@dataclass
class InitialRecords:
    """These are the phases, changes and files that a new session begins with."""

    phases: Sequence[PhaseName]
    chooses_evaluation: bool
    changes: list[Change] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)

    @property
    def digest(self) -> str:
        """Returns a digest of the given changes, which is part of the default folder's name."""
        contents = [(name, places.digest(data)) for name, data in self.files.items()]
        return places.digest(repr([[each.params for each in self.changes], contents]).encode())

    @property
    def records(self) -> list[Record]:
        facts = {"settings": SettingsFacts(chooses_evaluation=self.chooses_evaluation).as_stored()}
        return [*(Phase(name=n, facts=facts.get(n, {})) for n in self.phases), *self.changes]

    def copy_files_to(self, folder: Path) -> None:
        for name, data in self.files.items():
            make_folder((folder / name).parent)
            (folder / name).write_bytes(data)
        for change in filter(lambda each: each.files, self.changes):
            tuned_tables.prepare(Path(changes.folder_of(change, folder)))

    def check_against(self, session: Session) -> None:
        """Refuses a session that began with other phases or other changes."""
        given = [each for each in session.changes.values() if each.source == "operator"]
        is_changed = [each.params for each in given] != [
            each.params for each in self.changes
        ] or any(
            not (session.folder / name).is_file() or (session.folder / name).read_bytes() != data
            for name, data in self.files.items()
        )
        if list(session.phases) != list(self.phases):
            owners = {phases: name for name, phases in PHASES_OF_COMMAND.items()}
            owner = owners.get(tuple(session.phases), "tune")
            raise InputError(
                f"{session.folder} is a session of `rocmtune {owner}`; give --session a new folder"
            )
        if self.changes and is_changed:
            raise InputError(f"{session.folder} has other changes; give --session a new folder")


def prepare_phases(request: TuneRequest, server: ServerRequest) -> PreparedSession:
    """Creates the session that takes the server through the request's phases, unless it exists."""
    records = server.first_records()
    initial, folder = read_phase_request(request, server)
    create_session(folder, records + initial.records, initial.copy_files_to)
    initial.check_against(session := store.load(folder))
    notes = [note for note in server.config.notes if note != EMPTY_SPACE]
    if is_repeated := _is_to_be_repeated(session, session.settings.overridden(server.overrides)):
        notes.append("this session had finished, so all of it is measured afresh")
    return PreparedSession(
        folder,
        server.for_the_engine(request.bundle_output),
        notes,
        Steer("redo", request.phases[0]) if is_repeated else None,
    )


def _is_to_be_repeated(session: Session, settings: Settings) -> bool:
    """Returns whether `profile` or `verify` starts again, which it does once it has its result.

    A session that lacked time keeps its launches, for when it is given more.
    """
    lacked_time = time_plan.phases_left_undone(session)
    goes_on = phase_controls.phase_for_more_time(session, settings)
    has_a_search = "settings" in session.phases
    return session.state == "finished" and not (has_a_search or lacked_time or goes_on)


def read_phase_request(request: TuneRequest, server: ServerRequest) -> tuple[InitialRecords, Path]:
    """Returns what the request's session would begin with, and its folder. It creates nothing."""
    initial = _initial_records(server.config, request.phases, request.changes, server.overrides)
    return initial, request.session or server.default_folder(*request.phases, initial.digest)


def _initial_records(
    config: RunConfig,
    phases: Sequence[PhaseName],
    given: Sequence[str],
    overrides: Mapping[str, object],
) -> InitialRecords:
    command = ServerCommand(config.run)
    if overrides.get("evaluation") == "model":
        raise InputError("--evaluation model launches nothing, so nothing could be verified")
    if list(phases) == ["profile"] and (cause := phase_support.why_no_profile(config.run)):
        raise InputError(cause)
    found = InitialRecords(phases, "evaluation" not in overrides)
    for text in given:
        if os.path.lexists(text):
            _add_files(found, Path(text))
        elif "=" in text or text.startswith("--"):
            params = _settings_in(text, command)
            found.changes.append(
                Change(name=command.describe(params), source="operator", params=params)
            )
        else:
            raise InputError(f"--change {text}: there is no such file, and it is not NAME=VALUE")
    for change in found.changes:
        changes.extend_the_lists_of(command, change)
    names = [
        name
        for change in found.changes
        for name in change.params
        if not (change.files and name in changes.LISTS)
    ]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"two changes set {twice}; verify them one at a time")
    if not found.changes and "settings" not in phases and "verify" in phases:
        raise InputError("name what to verify with --change: NAME=VALUE, an export or a bundle")
    every = changes.params_of(found.changes, "")
    if reason := space.why_invalid(command, every, len(config.gpus)):
        raise InputError(f"the server cannot run with these changes: {reason}")
    return found


def _settings_in(text: str, command: ServerCommand) -> Params:
    found: Params = {}
    for name, value in parse_settings(text).items():
        setting = command.setting_named(name)
        found[setting] = command.spelled(setting, argv.setting_value(value))
        check_values(command, setting, (found[setting],))
    if not command.changes(found):
        raise InputError(f"--change {text}: the baseline has that already")
    return command.changes(found)


def _add_files(found: InitialRecords, path: Path) -> None:
    number = len(found.changes) + 1
    if not bundle.is_bundle(path):
        change, files = tuned_tables.of_export(path, number)
        found.changes.append(change)
        found.files |= {f"{change.files}/{name}": data for name, data in files.items()}
        return
    if not (kept := bundle.changes_in(path)):
        raise InputError(f"the bundle {path} has no change")
    for index, change in enumerate(kept, start=number):
        if change.files:
            contents = tuned_tables.contents_of(Path(changes.folder_of(change, path)))
            change = replace(change, files=f"{changes.TUNED_FOLDER}/given-{index}")
            found.files |= {f"{change.files}/{name}": data for name, data in contents.items()}
        found.changes.append(change)
