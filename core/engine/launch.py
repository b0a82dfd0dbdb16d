"""From a user's inputs and options to a running session.

What only one kind of work needs is imported where it is used, so that the console starts sooner.
"""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocmtune.core import __version__
from rocmtune.core.backends.tunableop.files import names_a_tunableop_file
from rocmtune.core.client.commands import Extend, Import, Steer
from rocmtune.core.engine import steering
from rocmtune.core.errors import InputError
from rocmtune.core.estimate.collection import Collection
from rocmtune.core.hardware import stacks
from rocmtune.core.inputs.detection import InputOptions
from rocmtune.core.kernels.registry import COLLECTIVES
from rocmtune.core.profiles.analysis import TraceOptions
from rocmtune.core.profiles.work import read_work
from rocmtune.core.serving.bench_results import read_sweeps
from rocmtune.core.serving.run_file import Tables
from rocmtune.core.serving.space import EMPTY_SPACE
from rocmtune.core.session import access, database, places, store
from rocmtune.core.session.lock import WriterLock
from rocmtune.core.session.optimization import PhaseName
from rocmtune.core.session.records import Record, Run, Target
from rocmtune.core.session.settings import BUILT_IN_STACK, TIMING_CONDITIONS, Settings
from rocmtune.core.tuning.server import start
from rocmtune.core.tuning.server.start import ServerWork

_LOCK_WAIT_S = 10
_POLL_S = 0.1


@dataclass(frozen=True)
class TuneRequest:
    inputs: Sequence[str] = ()
    session: Path | None = None
    input_options: InputOptions = field(default_factory=InputOptions)
    overrides: Mapping[str, object] = field(default_factory=dict)
    """The settings that were given. The rest keep the session's values, or the defaults."""
    trace_options: TraceOptions = field(default_factory=TraceOptions)
    server_tables: Tables = field(default_factory=dict)
    """What flags put in place of a run file's values."""
    collection: Collection | None = None
    """The inputs are models, whose kernels are only to be timed."""
    phases: Sequence[PhaseName] = ()
    """The input is a server, which is to go through these."""
    changes: Sequence[str] = ()
    """The operator's own, to be verified."""
    bundle_output: str | None = None
    """An absolute path, where the engine is to write a copy of the bundle when it finishes."""

    def server_work(self) -> ServerWork | None:
        if self.named_session or self.collection:
            return None
        return start.read_server_work(self.inputs, self.server_tables, self.overrides)

    @property
    def named_session(self) -> Path | None:
        """The session, where one is named in place of any inputs."""
        if self.server_tables or self.collection:
            return None
        if len(self.inputs) == 1 and database.is_session(Path(self.inputs[0])):
            return Path(self.inputs[0])
        return None if self.inputs else self.session


@dataclass(frozen=True)
class Launched:
    folder: Path
    notes: list[str]
    """What was noticed in the inputs."""
    first_new_event: int


def launch(request: TuneRequest) -> Launched:
    """Creates the session if need be, and has an engine work on it."""
    overrides = dict(request.overrides)
    if folder := request.named_session:
        if request.session and request.session.resolve() != folder.resolve():
            raise InputError(f"{folder} is a session, and --session names another")
        if request.phases and not store.load(folder).phases:
            raise InputError(f"{folder} is a session of `tune`; give its run file")
        if request.changes:
            raise InputError("a session keeps its changes; give --change with a run file")
        overrides = start.with_strategy(overrides)
        return _start(folder, Extend(overrides=overrides, bundle_output=request.bundle_output), [])
    if work := request.server_work():
        return _launch_server(work, request)
    if request.phases:
        raise InputError("give a server's run file (`rocmtune init` writes one), or --command")
    if not request.inputs:
        raise InputError(
            "give a trace, a shape list, a model, a run file, or a session to carry on"
        )

    settings = Settings().overridden(overrides)
    stack = likely_stack(settings)
    is_new = not (request.session and database.is_session(request.session))
    is_open = stack == BUILT_IN_STACK and settings.stack == "auto" and settings.device != "cpu"
    if is_open and is_new and any(map(names_a_tunableop_file, request.inputs)):
        stack = overrides["stack"] = "torch"
    if request.collection:
        from rocmtune.core.tuning.kernels import start as collect_targets

        overrides |= {"collect": True, "saturation": None}
        settings = settings.overridden(overrides)
        found = collect_targets.work_to_collect(request.inputs, request.collection, stack)
    else:
        options = options_for(request.input_options, settings)
        found = read_work(request.inputs, options, request.trace_options)
    if found.profile is None:
        _require_a_tunable_target(found.targets, stack)
    folder = request.session or places.default_session_folder(
        Path(request.inputs[0]).stem,
        [
            sorted(target.key for target in found.targets),
            found.profile and found.profile.total_us,
            settings.device == "cpu",
            [getattr(settings, name) for name in TIMING_CONDITIONS],
            *([] if stack == BUILT_IN_STACK else [stack]),
            *(["collect"] if settings.collect else []),
        ],
    )
    names = [store.storable(Path(name).name or name) for name in request.inputs]
    create(folder, [new_run(names, settings), *found.targets, *filter(None, [found.profile])])
    return _start(folder, Extend(names, found.targets, overrides, found.profile), found.notes)


def likely_stack(settings: Settings) -> str:
    """The engine settles it, once it has seen the device."""
    if settings.stack != "auto":
        return settings.stack
    return BUILT_IN_STACK if settings.device == "cpu" else stacks.detect()


def options_for(options: InputOptions, settings: Settings) -> InputOptions:
    is_serving = likely_stack(settings) in stacks.SERVING_STACKS
    return replace(options, with_experts=is_serving, device=settings.device)


def import_results(paths: Sequence[Path], folder: Path, gpus: int) -> str:
    """Into a server's session, or a new one that only shows them."""
    sweeps = read_sweeps(paths, gpus)
    run = replace(
        new_run([store.storable(path.name) for path in paths], Settings()), ending="finished"
    )
    create(folder, [run, start.target_for_imports(sweeps)])
    places.remember(folder)
    warnings = [f"warning: {note}" for sweep in sweeps for note in sweep.notes]
    return "\n".join([steering.send(folder, Import(sweeps)), *warnings])


def _launch_server(work: ServerWork, request: TuneRequest) -> Launched:
    settings, target = Settings().overridden(work.overrides), work.target
    identity, names = [target.key, settings.device == "cpu"], [store.storable(work.source)]
    records: list[Record] = [new_run(names, settings), target]
    if not request.phases:
        folder = request.session or places.default_session_folder(target.name, identity)
        create(folder, records)
    else:
        from rocmtune.core.tuning.optimize.start import _initial_records

        beginning = _initial_records(
            work.description, request.phases, request.changes, work.overrides
        )
        identity += [*request.phases, beginning.digest]
        folder = request.session or places.default_session_folder(target.name, identity)
        create(folder, records + beginning.records, beginning.copy_files_to)
        beginning.check_against(session := store.load(folder))
        if session.state == "finished" and "settings" not in session.phases:
            # Asked again, `profile` and `verify` measure again.
            steering.send(folder, Steer("redo", request.phases[0]))
    notes = [
        note for note in work.description.notes if not (request.phases and note == EMPTY_SPACE)
    ]
    wanted = Extend(
        names,
        [target],
        work.overrides,
        bundle_output=request.bundle_output,
        secret_values=work.description.secret_values,
    )
    return _start(folder, wanted, notes)


def new_run(inputs: list[str], settings: Settings) -> Run:
    # As with a GPU below, an address is stored once the engine has reached it.
    settings = settings.overridden({"ray": None})
    if settings.device != "cpu":
        # A GPU is stored once the engine has found it, so that a wrong number does not stick.
        settings = settings.overridden({"device": "auto"})
    return Run(inputs=inputs, settings=settings, created_by=f"rocmtune {__version__}")


def _start(folder: Path, request: Extend, notes: list[str]) -> Launched:
    session = store.load(folder)
    events = session.events
    steering.start(folder, request)
    if request.overrides.get("evaluation", session.settings.evaluation) == "model":
        # It takes a moment, and there is nothing to watch until it is done.
        while store.peek(folder).engine_pid is not None:
            time.sleep(_POLL_S)
    return Launched(folder, notes, events[-1].id + 1 if events else 0)


def _require_a_tunable_target(targets: Sequence[Target], stack: str) -> None:
    from rocmtune.core.backends.registry import runs_on_stack
    from rocmtune.core.kernels import registry

    refusals = []
    for target in targets:
        if runs_on_stack(target.family, stack) or target.family in COLLECTIVES:
            return
        try:
            registry.workload(target.family, target.spec)
            return
        except InputError as error:
            refusals.append(f"{target.source}: {error}")
    raise InputError(refusals[0])


def create(
    folder: Path, records: Sequence[Record], prepare: Callable[[Path], None] = lambda _: None
) -> None:
    """Creates a session that only its owner can read. An existing session is left as it is."""
    steering.refuse_if_read_only()
    if database.is_session(folder):
        return
    access.make_session_folder(folder)
    if held := WriterLock.acquire(folder, wait_s=_LOCK_WAIT_S):
        with contextlib.closing(held):
            if not database.is_session(folder):
                prepare(folder)
                store.create(folder, [replace(record) for record in records])
                access.bring_into_line(folder)
