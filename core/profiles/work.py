"""Reads the targets of any mix of inputs: traces, shape lists, models and users' Python files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rocmtune.core.inputs.detection import InputOptions, read_inputs
from rocmtune.core.inputs.python_file import is_definition_file, read_definitions
from rocmtune.core.profiles import detection
from rocmtune.core.profiles.analysis import TraceOptions, analyse
from rocmtune.core.session.records import Profile, Target


@dataclass(frozen=True)
class InputTargets:
    """The targets that some inputs give, with notes on them and the profile of any traces."""

    targets: list[Target]
    notes: list[str]
    profile: Profile | None = None


def read_work(
    names: Sequence[str], options: InputOptions, trace_options: TraceOptions
) -> InputTargets:
    traces = [name for name in names if detection.trace_files(Path(name))]
    defined = list(dict.fromkeys(filter(is_definition_file, names)))
    listed = read_inputs([name for name in names if name not in traces + defined], options)
    listed.targets.extend(
        target for name in defined for target in read_definitions(name, options.device)
    )
    if not traces:
        return InputTargets(listed.targets, listed.notes)
    trace_options = replace(trace_options, stack=options.stack, listed=tuple(listed.targets))
    analysis = analyse([Path(name) for name in dict.fromkeys(traces)], trace_options)
    targets = {target.key: target for target in analysis.targets()}
    for target in listed.targets:
        targets.setdefault(target.key, target)
    return InputTargets(list(targets.values()), listed.notes, analysis.profile)
