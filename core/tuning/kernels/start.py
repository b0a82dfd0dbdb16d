"""Creates a session of kernels from the operator's inputs.

The backends are imported where they are used, so that a trace's session starts sooner.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rocmtune.core.backends.tunableop.files import names_a_tunableop_file
from rocmtune.core.client.commands import Extend
from rocmtune.core.client.new_session import PreparedSession, TuneRequest, create_session, new_run
from rocmtune.core.errors import InputError
from rocmtune.core.estimate.architecture import Architecture
from rocmtune.core.estimate.collection import Collection, ops_of
from rocmtune.core.hardware import stacks
from rocmtune.core.inputs.detection import InputOptions, read_model
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.registry import COLLECTIVES
from rocmtune.core.profiles.work import InputTargets, read_work
from rocmtune.core.session import database, places, store
from rocmtune.core.session.records import Target
from rocmtune.core.session.settings import BUILT_IN_STACK, TIMING_CONDITIONS, Settings


@dataclass(frozen=True)
class KernelRequest:
    """A kernel request holds what was read from the inputs, and how and where it is to be tuned."""

    found: InputTargets
    settings: Settings
    overrides: dict[str, object]
    stack: str
    folder: Path


def prepare_kernels(request: TuneRequest) -> PreparedSession:
    """Reads the inputs' targets, and creates their session unless it exists."""
    read = read_kernel_request(request)
    found, names = read.found, [store.storable(Path(name).name or name) for name in request.inputs]
    create_session(
        read.folder, [new_run(names, read.settings), *found.targets, *filter(None, [found.profile])]
    )
    return PreparedSession(
        read.folder, Extend(names, found.targets, read.overrides, found.profile), found.notes
    )


def read_kernel_request(request: TuneRequest) -> KernelRequest:
    """Reads the inputs' targets, and creates nothing."""
    overrides = dict(request.overrides)
    settings = Settings().overridden(overrides)
    stack = likely_stack(settings)
    is_new = not (request.session and database.is_session(request.session))
    is_open = stack == BUILT_IN_STACK and settings.stack == "auto" and settings.device != "cpu"
    if is_open and is_new and any(map(names_a_tunableop_file, request.inputs)):
        stack = overrides["stack"] = "torch"
    if request.collection:
        overrides |= {"collect": True, "saturation": None}
        settings = settings.overridden(overrides)
        found = work_to_collect(request.inputs, request.collection, stack)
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
    return KernelRequest(found, settings, overrides, stack, folder)


def likely_stack(settings: Settings) -> str:
    """Returns the stack that is expected. The engine settles it once it has seen the device."""
    if settings.stack != "auto":
        return settings.stack
    return BUILT_IN_STACK if settings.device == "cpu" else stacks.detect()


def options_for(options: InputOptions, settings: Settings) -> InputOptions:
    """Returns the options for reading inputs, completed from the stack and the device."""
    return replace(options, stack=likely_stack(settings), device=settings.device)


def work_to_collect(models: Sequence[str], wanted: Collection, stack: str) -> InputTargets:
    """Returns the kernels of these models that can be timed for the performance database."""
    targets: dict[object, Target] = {}
    left_out: Counter[str] = Counter()
    for name in models:
        for op in ops_of(Architecture(read_model(name), wanted.weights), wanted):
            target = op.target(store.storable(name))
            if target and _can_be_timed(target, stack):
                targets.setdefault(target.key, target)
            else:
                left_out[" ".join(filter(None, op.kind))] += 1
    notes = [
        f"{count} shapes of {kind} are left out, as no kernel here can run them"
        for kind, count in left_out.items()
    ]
    if not targets:
        raise InputError(notes[0] if notes else "the model has no kernel of those kinds")
    return InputTargets(list(targets.values()), notes)


def _can_be_timed(target: Target, stack: str) -> bool:
    from rocmtune.core.backends.registry import runs_on_stack

    if runs_on_stack(target.family, stack) or registry.family(target.family).external_timer:
        return True
    try:
        registry.workload(target.family, target.spec)
    except InputError:
        return False
    return True


def _require_a_tunable_target(targets: Sequence[Target], stack: str) -> None:
    from rocmtune.core.backends.registry import runs_on_stack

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
