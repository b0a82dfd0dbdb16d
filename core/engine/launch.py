"""Takes a user's inputs and options to a running session."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rocmtune.core.client.commands import Extend, Import
from rocmtune.core.client.new_session import PreparedSession, TuneRequest
from rocmtune.core.engine import steering
from rocmtune.core.errors import InputError
from rocmtune.core.session import places, store

_POLL_S = 0.1


@dataclass(frozen=True)
class Launched:
    """A launched session has been handed to an engine."""

    folder: Path
    notes: list[str]
    """The notes say what was noticed in the inputs."""
    first_new_event: int


def launch(request: TuneRequest) -> Launched:
    """Creates the session if need be, and has an engine work on it."""
    prepared = _prepare(request)
    folder = prepared.folder
    if prepared.first_command:
        steering.send(folder, prepared.first_command)
    session = store.load(folder)
    steering.start(folder, prepared.request)
    if prepared.request.overrides.get("evaluation", session.settings.evaluation) == "model":
        # It takes a moment, and there is nothing to watch until it is done.
        while store.peek(folder).engine_pid is not None:
            time.sleep(_POLL_S)
    return Launched(folder, prepared.notes, session.events[-1].id + 1 if session.events else 0)


def import_results(paths: Sequence[Path], folder: Path, gpus: int) -> str:
    """Adds result files to a server's session, or to a new one that only shows them."""
    from rocmtune.core.serving.bench_results import read_sweeps
    from rocmtune.core.tuning.server.start import create_for_imports

    sweeps = read_sweeps(paths, gpus)
    create_for_imports(folder, paths, sweeps)
    places.remember(folder)
    warnings = [f"warning: {note}" for sweep in sweeps for note in sweep.notes]
    return "\n".join([steering.send(folder, Import(sweeps)), *warnings])


def _prepare(request: TuneRequest) -> PreparedSession:
    """Hands the request to the mode that it asks for.

    What only one mode needs is imported here, so that the console starts sooner.
    """
    from rocmtune.core.tuning.server.start import prepare_server, read_server_request

    if folder := request.named_session:
        return _prepare_again(folder, request)
    if server := read_server_request(request):
        if not request.phases:
            return prepare_server(request, server)
        from rocmtune.core.tuning.optimize.start import prepare_phases

        return prepare_phases(request, server)
    if request.phases:
        raise InputError("give a server's run file (`rocmtune init` writes one), or --command")
    if not request.inputs:
        raise InputError(
            "give a trace, a shape list, a model, a run file, or a session to carry on"
        )
    from rocmtune.core.tuning.kernels.start import prepare_kernels

    return prepare_kernels(request)


def _prepare_again(folder: Path, request: TuneRequest) -> PreparedSession:
    from rocmtune.core.tuning.server.start import with_strategy

    if request.session and request.session.resolve() != folder.resolve():
        raise InputError(f"{folder} is a session, and --session names another")
    if request.phases and not store.load(folder).phases:
        raise InputError(f"{folder} is a session of `tune`; give its run file")
    if request.changes:
        raise InputError("a session keeps its changes; give --change with a run file")
    wanted = Extend(overrides=with_strategy(request.overrides), bundle_output=request.bundle_output)
    return PreparedSession(folder, wanted, [])
