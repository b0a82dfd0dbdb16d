"""The targets of a session that times a model's kernels for the performance database."""

from collections import Counter
from collections.abc import Sequence

from rocmtune.core.backends.registry import runs_on_stack
from rocmtune.core.errors import InputError
from rocmtune.core.estimate.architecture import Architecture
from rocmtune.core.estimate.collection import Collection, ops_of
from rocmtune.core.inputs.detection import read_model
from rocmtune.core.kernels import registry
from rocmtune.core.profiles.work import InputTargets
from rocmtune.core.session import store
from rocmtune.core.session.records import Target


def work_to_collect(models: Sequence[str], wanted: Collection, stack: str) -> InputTargets:
    targets: dict[object, Target] = {}
    left_out: Counter[str] = Counter()
    for name in models:
        for op in ops_of(Architecture(read_model(name), wanted.weights), wanted):
            target = op.target(store.storable(name))
            if target and can_be_timed(target, stack):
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


def can_be_timed(target: Target, stack: str) -> bool:
    if runs_on_stack(target.family, stack) or registry.family(target.family).external_timer:
        return True
    try:
        registry.workload(target.family, target.spec)
    except InputError:
        return False
    return True
