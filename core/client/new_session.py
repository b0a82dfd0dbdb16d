"""What an operator asks to have tuned, and the creation of a session for it."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocmtune.core import __version__
from rocmtune.core.client.commands import Extend, StoreCommand
from rocmtune.core.client.delivery import refuse_if_read_only
from rocmtune.core.estimate.collection import Collection
from rocmtune.core.inputs.detection import InputOptions
from rocmtune.core.profiles.analysis import TraceOptions
from rocmtune.core.serving.deployments.reader import Deployment
from rocmtune.core.serving.run_file import TomlTables
from rocmtune.core.session import access, database, store
from rocmtune.core.session.lock import WriterLock
from rocmtune.core.session.optimization import PhaseName
from rocmtune.core.session.records import Record, Run
from rocmtune.core.session.settings import Settings

_LOCK_WAIT_S = 10


@dataclass(frozen=True)
class TuneRequest:
    """A request holds the inputs and options of `tune`, or of a command like it."""

    inputs: Sequence[str] = ()
    session: Path | None = None
    input_options: InputOptions = field(default_factory=InputOptions)
    overrides: Mapping[str, object] = field(default_factory=dict)
    """These settings were given. The rest keep the session's values, or the defaults."""
    trace_options: TraceOptions = field(default_factory=TraceOptions)
    server_tables: TomlTables = field(default_factory=dict)
    """These values come from flags, and take the place of a run file's."""
    collection: Collection | None = None
    """If this is set, the inputs are models, whose kernels are only to be timed."""
    phases: Sequence[PhaseName] = ()
    """If there are phases, the input is a server, which is to go through them."""
    changes: Sequence[str] = ()
    """These are the operator's own changes, which are to be verified."""
    bundle_output: str | None = None
    """The engine writes a copy of the bundle to this absolute path when it finishes."""
    deployment: Deployment | None = None
    """This server was imported from a paste or a script, and takes the place of a run file's."""

    @property
    def named_session(self) -> Path | None:
        """Returns the session's folder, if one is named in place of any inputs."""
        if self.server_tables or self.collection or self.deployment:
            return None
        if len(self.inputs) == 1 and database.is_session(Path(self.inputs[0])):
            return Path(self.inputs[0])
        return None if self.inputs else self.session


@dataclass(frozen=True)
class PreparedSession:
    """A prepared session exists on disk, and is ready for an engine."""

    folder: Path
    request: Extend
    notes: list[str]
    """The notes say what was noticed in the inputs."""
    first_command: StoreCommand | None = None
    """This command is to be carried out before the engine starts."""


def new_run(inputs: list[str], settings: Settings) -> Run:
    """Returns the first record of a new session."""
    # As with a GPU below, an address is stored once the engine has reached it.
    settings = settings.overridden({"ray": None})
    if settings.device != "cpu":
        # A GPU is stored once the engine has found it, so that a wrong number does not stick.
        settings = settings.overridden({"device": "auto"})
    return Run(inputs=inputs, settings=settings, created_by=f"rocmtune {__version__}")


def create_session(
    folder: Path, records: Sequence[Record], prepare: Callable[[Path], None] = lambda _: None
) -> None:
    """Creates a session that only its owner can read. An existing session is left as it is."""
    refuse_if_read_only()
    if database.is_session(folder):
        return
    access.make_session_folder(folder)
    if held := WriterLock.acquire(folder, wait_s=_LOCK_WAIT_S):
        with contextlib.closing(held):
            if not database.is_session(folder):
                prepare(folder)
                store.create(folder, [replace(record) for record in records])
                access.bring_into_line(folder)
