"""Says what a request would do and how long it would take, without starting or writing anything."""

import contextlib
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.hardware import host
from rocmtune.core.hardware.parts import PARTS
from rocmtune.core.io.display import counted, duration_text
from rocmtune.core.serving import space
from rocmtune.core.serving.adapters import TEMPLATE
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.deployments.text import as_shell
from rocmtune.core.serving.knobs.context import SpaceContext
from rocmtune.core.serving.run_config import SUPPLY_IT
from rocmtune.core.session import database, places, store
from rocmtune.core.session.optimization import PHASES_OF_COMMAND
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.session.settings import BUILT_IN_STACK, Settings, Value
from rocmtune.core.session.summary import hardware_text
from rocmtune.core.tuning.kernels.start import KernelRequest, read_kernel_request
from rocmtune.core.tuning.optimize import time_plan
from rocmtune.core.tuning.optimize.start import read_phase_request
from rocmtune.core.tuning.server import start_times
from rocmtune.core.tuning.server.budget import Budget
from rocmtune.core.tuning.server.start import ServerRequest, read_server_request

_TARGETS_LISTED = 40
_SESSIONS_SEARCHED = 20


@dataclass(frozen=True)
class Preview:
    """A preview puts a request into words, for the operator to check before it is launched."""

    subject: str
    duration: str
    """This says how long the work will take, and how that is known."""
    folder: Path
    facts: list[tuple[str, str]] = field(default_factory=list)
    """Each fact has a label and a text, which may have several lines."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Outlook:
    """An outlook holds the space and the budget of a server's search, before any launch."""

    machine: str
    context: SpaceContext
    choices: Mapping[str, Sequence[Value]]
    settled: ServerRun
    start: start_times.StartTime
    budget: Budget
    notes: Sequence[str]
    """These say which values are left out of the space, and why."""


def outlook_of(
    server: ServerRequest, part_name: str | None = None, start_s: float | None = None
) -> Outlook:
    """Returns the search that the server would get on the CPU, if that is asked for, or on a GPU.

    Unless one is named, that is the estimator's GPU in the run file, or else the commonest one.
    """
    run, gpus = server.config.run, len(server.config.gpus)
    if server.overrides.get("device") == "cpu" and not part_name:
        machine, context = "the CPU", space.context_on(run, host.environment())
    else:
        part = PARTS.get(part_name or str(server.overrides.get("system")), PARTS["mi300x"])
        machine, context = f"{gpus} x {part.name}", space.context_on_part(run, part, gpus)
    choices, notes = space.resolve(ServerCommand(run), context, None)
    settled, start = space.settled(run, context, choices), start_times.expected(run, start_s)
    budget = Budget.assumed(settled, Settings().overridden(server.overrides), start.start_s)
    return Outlook(machine, context, choices, settled, start, budget, notes)


def preview(request: TuneRequest) -> Preview:
    """Reads the inputs as `launch` does, and raises `InputError` for one that it would refuse."""
    if folder := request.named_session:
        return _of_a_session(folder)
    if server := read_server_request(request):
        return _of_a_server(request, server)
    if not request.inputs:
        raise InputError("paste a server's command, or name a file")
    return _of_kernels(read_kernel_request(request))


def _of_a_session(folder: Path) -> Preview:
    session = store.peek(folder)
    facts = [
        ("Inputs", ", ".join(session.run.inputs)),
        ("Hardware", hardware_text(session.run.environment)),
    ]
    duration = f"It has run for {duration_text(session.run.elapsed_s)}, and goes on from there."
    return Preview(f"Carry on a session that is {session.state}", duration, folder, facts)


def _of_a_server(request: TuneRequest, server: ServerRequest) -> Preview:
    config, run = server.config, server.config.run
    command, outlook = ServerCommand(run), outlook_of(server)
    budget, folder = outlook.budget, request.session or server.default_folder()
    variables = " ".join(f"{name}={as_shell(value)}" for name, value in run.env.items())
    facts = [
        ("Command", " ".join(map(as_shell, run.command))),
        *([("Variables", variables)] if variables else []),
        ("Load", run.traffic.text),
        ("Limits", run.limits_text or "none"),
        *([("Accuracy", run.accuracy.text)] if run.accuracy else []),
    ]
    if not config.is_complete:
        lacking = [note for note in config.notes if note.endswith(SUPPLY_IT)]
        raise InputError("\n".join(note.removesuffix(SUPPLY_IT) for note in lacking))
    need_s, warnings = budget.total_launches * budget.launch_s, [*config.notes, *outlook.notes]
    if request.phases:
        initial, folder = read_phase_request(request, server)
        need_s = time_plan.assumed_need_s(request.phases, budget.launch_s)
        warnings = [note for note in warnings if note != space.EMPTY_SPACE]
        facts.append(("Steps", ", ".join(request.phases)))
        if initial.changes:
            facts.append(("Changes", "\n".join(change.name for change in initial.changes)))
    if outlook.choices and (not request.phases or "settings" in request.phases):
        lines = [space.describe(command, {n: values}) for n, values in outlook.choices.items()]
        fitted = ", which are fitted to this machine at the start" if run.default_space else ""
        facts.append(("Tries", "\n".join([counted(len(lines), "setting") + fitted, *lines])))
    limit_s = budget.settings.time_s
    if limit_s is not None and limit_s < need_s:
        warnings.append(
            f"{duration_text(limit_s)} may be too short to prove a gain; "
            f"it needs about {duration_text(need_s)}"
        )
    total = f"At most {duration_text(limit_s)}" if limit_s else f"About {duration_text(need_s)}"
    duration = f"{total}, at a guess of {duration_text(budget.launch_s)} for each launch."
    where = counted(len(config.gpus), "GPU")
    if budget.settings.device == "cpu":
        where = "the CPU"
    elif not host.gpu_count() and not budget.settings.ray:
        warnings.append("no GPU was found on this machine")
        where = "the CPU" if command.adapter is TEMPLATE else where
    program = command.program[0]
    if "/" not in program and not shutil.which(program, path=run.env.get("PATH")):
        warnings.append(f"{program} is not on PATH, so this server cannot start here")
    model = f" serving {run.model}" if run.model else ""
    goals = {phases: name.capitalize() for name, phases in PHASES_OF_COMMAND.items()}
    goal = goals.get(tuple(request.phases), "Tune the settings of")
    return Preview(f"{goal} {run.framework}{model} on {where}", duration, folder, facts, warnings)


def _of_kernels(read: KernelRequest) -> Preview:
    targets, settings, profile = read.found.targets, read.settings, read.found.profile
    families = Counter(target.family for target in targets)
    kinds = ", ".join(f"{count} {family}" for family, count in families.most_common())
    subject = f"{'Time' if settings.collect else 'Tune'} {counted(len(targets), 'kernel')}"
    if len(families) > 1:
        subject += f" ({kinds})"
    names = [
        f"{target.family} {target.name.removeprefix(f'{target.family} ')}"
        for target in targets[:_TARGETS_LISTED]
    ]
    if len(targets) > len(names):
        names.append(f"and {len(targets) - len(names):,} more")
    limit = settings.trial_limit
    tries = f"up to {limit} for each kernel" if limit else "as many as the time allows"
    facts = [
        *([("Trace", f"{profile.source}, {counted(profile.steps, 'step')}")] if profile else []),
        *(("Note", note) for note in (profile.notes if profile else [])),
        ("Stack", "rocmtune's own kernels" if read.stack == BUILT_IN_STACK else read.stack),
        ("Trials", tries),
        ("Kernels", "\n".join(names) or "none"),
    ]
    warnings = list(read.found.notes)
    if settings.device == "auto" and not settings.ray and not host.gpu_count():
        warnings.append("no GPU was found, so this tunes kernels for the CPU")
    return Preview(subject, _duration_of_kernels(read), read.folder, facts, warnings)


def _duration_of_kernels(read: KernelRequest) -> str:
    if read.settings.time_s:
        return f"At most {duration_text(read.settings.time_s)}."
    trials = len(read.found.targets) * (read.settings.trial_limit or 0)
    if found := _recent_pace(read):
        trial_s, folder = found
        return f"About {duration_text(max(1, trials * trial_s))}, at the pace of {folder.name}."
    return f"Up to {trials:,} trials. The time left shows once the first are timed."


def _recent_pace(read: KernelRequest) -> tuple[float, Path] | None:
    """Returns the time for a trial in the latest session of this kind that finished here."""
    is_on_a_cpu = read.settings.device == "cpu" or not host.gpu_count()
    for folder in places.recent_sessions()[:_SESSIONS_SEARCHED]:
        # A session that cannot be read has nothing to do with this request.
        with contextlib.suppress(RocmtuneError):
            session = store.peek(folder)
            there = session.run.environment
            if (
                there is not None
                and session.state == "finished"
                and (there.kind == "cpu", there.stack) == (is_on_a_cpu, read.stack)
                and session.settings.collect == read.settings.collect
                and folder.parent != places.samples_folder().resolve()
                and store.launches_of(folder) is None
                and (trials := store.count_trials(folder))
            ):
                return session.run.elapsed_s / trials, folder
    return None


def session_text(folder: Path) -> str:
    """Says where the results go, and whether earlier work is there."""
    return f"{folder} ({'it exists, and is carried on' if database.is_session(folder) else 'new'})"
