"""Tunes the profile's kernels, in a session of their own inside this one.

Its engine runs with the best server's variables, since they decide which kernels the stack calls.
"""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from rocmtune.core.client import channel
from rocmtune.core.client.commands import Extend, Stop
from rocmtune.core.client.delivery import LOG_NAME, tied_engine
from rocmtune.core.client.new_session import create_session, new_run
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.hardware import stacks
from rocmtune.core.inputs.detection import InputOptions
from rocmtune.core.io.display import first_line
from rocmtune.core.io.files import numbered
from rocmtune.core.profiles.analysis import TraceOptions
from rocmtune.core.profiles.work import read_work
from rocmtune.core.session import database, lock, rules, store
from rocmtune.core.session.optimization import KERNELS_FOLDER
from rocmtune.core.session.ranking import LeaderboardCache
from rocmtune.core.session.records import Params, Rule, Target, canonical
from rocmtune.core.session.settings import BUILT_IN_STACK, DEFAULT_TRIALS, PRESETS, Settings
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import summarise
from rocmtune.core.tuning.kernels.start import options_for
from rocmtune.core.tuning.optimize import changes, phase_support, tuned_tables
from rocmtune.core.tuning.optimize.context import PhaseContext, SkippedError
from rocmtune.core.tuning.optimize.facts import KernelsFacts, ProfileFacts
from rocmtune.core.tuning.optimize.time_plan import OutOfTimeError
from rocmtune.core.tuning.server import profile_outputs
from rocmtune.core.tuning.server.lifecycle import Steps, pause_for
from rocmtune.core.workers.jobs import Cancelled, Heartbeat

_OF_THE_SERVER_ALONE = {"trials", "time_s", "margin", "evaluation", "ray"}
# Its clock leaves out its start, and a target that has begun still gets its verdict.
_SHARE_TO_SEARCH = 0.8
_DEATHS_FORGIVEN = 3
_LOOK_EVERY_S = 0.5
_LONGEST_STOP_S = 10


@dataclass(frozen=True)
class PrepareJob:
    """This job reads a profile's inputs, and creates the session that tunes their kernels."""

    folder: Path
    inputs: list[str]
    overrides: dict[str, object]
    load: float | None
    only_specs: list[str]
    """If there are any, only the targets with these specs are tuned."""

    def run(self, heartbeat: Heartbeat) -> Extend | None:
        """Returns the request for that session's engine, or None if nothing can be tuned."""
        settings = Settings().overridden(self.overrides)
        options = options_for(InputOptions(), settings)
        work = read_work(self.inputs, options, TraceOptions())
        targets = _worth_tuning(work.targets, self.load)
        if self.only_specs:
            targets = [target for target in targets if canonical(target.spec) in self.only_specs]
        if not targets:
            return None
        names = [Path(name).name for name in self.inputs]
        records = [new_run(names, settings), *targets, *filter(None, [work.profile])]
        if settings.stack == "atom":
            # It loads no plug-in, so AITER would read Triton's tiles only from its own package.
            records.append(Rule(conditions=rules.parse("provider=triton"), pruned=True))
        create_session(self.folder, records)
        return Extend(names, targets, self.overrides, work.profile)


def _worth_tuning(targets: Sequence[Target], load: float | None) -> list[Target]:
    """Keeps a few of the batch sizes that a log names, as AITER pads M up to a tuned row."""

    def layer_of(target: Target) -> tuple[str, str]:
        return target.family, canonical({n: v for n, v in target.spec.items() if n != "M"})

    def tokens_of(target: Target) -> int:
        return int(target.spec.get("M", 1))

    largest = {layer_of(t): tokens_of(t) for t in sorted(targets, key=tokens_of)}
    return [
        target
        for target in targets
        if target.profiled_us
        or tokens_of(target).bit_count() == 1
        or tokens_of(target) in (load, largest[layer_of(target)])
    ]


def tune(context: PhaseContext) -> Steps[str]:
    """Runs the kernels phase, and returns its note."""
    session, phase = context.session, context.phase
    profile, folder = ProfileFacts.of(session), session.folder / KERNELS_FOLDER
    if (most := profile.recoverable_share) is not None and most < session.settings.margin:
        raise SkippedError(f"tuning could save at most {most:.1%} of the server's time")
    settled = changes.params_of([c for c in changes.in_play(session) if c.source == "settings"], "")
    _make_room(context, folder, {n: v for n, v in settled.items() if n.isidentifier()})
    context.say("listing the kernels")
    inputs = [str(session.folder / profile_outputs.FOLDER / name) for name in profile.inputs]
    job = PrepareJob(
        folder,
        inputs,
        _overrides(context, folder),
        profile.load,
        _only_specs(context),
    )
    request = cast(Extend | None, (yield from context.run_in_a_worker(job)))
    if request is None:
        raise SkippedError("nothing in the profile can be tuned")
    variables = context.command.measured(settled, 0, 0).env
    variables = stacks.with_absolute_paths(variables, context.command.run.folder)
    context.interference.note_start(context.environment.devices)
    try:
        for _ in range(_DEATHS_FORGIVEN + 1):
            kernels = yield from _run_its_engine(context, folder, request, variables)
            if kernels.run.ending is not None:
                break
    except OutOfTimeError:
        kernels, phase.was_short_of_time = store.load(folder), True
    finally:
        context.interference.note_end(context.environment.devices, [])
    if problem := kernels.run.refusal or kernels.run.failure:
        raise RocmtuneError(f"{first_line(problem)}; see {folder / LOG_NAME}")
    phase.was_short_of_time |= any(t.search_ended_by == "time" for t in kernels.targets.values())
    summary = summarise(kernels)
    return f"{summary.verdict_text()}; {summary.progress_text()}"


def _only_specs(context: PhaseContext) -> list[str]:
    """Returns the only specs worth tuning where the host is the bottleneck, and otherwise none.

    Our kernels take the host longer to launch than torch's do, by more than they save.
    """
    specs = ProfileFacts.of(context.session).hidden_by_graphs
    if not specs or phase_support.stack_of(context.session) != BUILT_IN_STACK:
        return []
    context.writer.log("the GPU mostly waits for the host, so only what runs in a graph is tuned")
    return specs


def propose_the_winners(context: PhaseContext) -> None:
    """Turns the tuned kernels into changes once the phase is over, however it ended."""
    session, phase = context.session, context.session.phases.get("kernels")
    folder = session.folder / KERNELS_FOLDER
    facts = KernelsFacts.of(session)
    if phase is None or phase.is_open or facts.has_proposed:
        return
    found = []
    if facts.variables is not None and database.is_session(folder):
        busy_share = ProfileFacts.of(session).busy_share
        try:
            found = list(tuned_tables.of_session(store.load(folder), session.folder, busy_share))
        except RocmtuneError as error:
            context.writer.log(f"the kernels' winners cannot be exported: {error}", "warning")
    for change in found:
        changes.extend_the_lists_of(context.command, change)
    KernelsFacts(has_proposed=True).add_to(phase)
    context.writer.save(phase, *found)


def _make_room(context: PhaseContext, folder: Path, variables: Params) -> None:
    """Sets aside a session that ran under other variables, as it timed other kernels."""
    marker = folder / "variables.json"
    text = canonical({name: str(value) for name, value in variables.items()})
    if marker.is_file() and marker.read_text() != text:
        folder.rename(numbered(folder, "."))
    folder.mkdir(exist_ok=True)
    marker.write_text(text)
    KernelsFacts(variables=variables).add_to(context.phase)


def _overrides(context: PhaseContext, folder: Path) -> dict[str, object]:
    settings, environment = context.session.settings, context.environment
    found = settings.model_dump(exclude_defaults=True, exclude=_OF_THE_SERVER_ALONE)
    numbers = ",".join(str(device.index) for device in environment.devices)
    found["device"] = "cpu" if environment.kind == "cpu" else numbers
    found["stack"] = phase_support.stack_of(context.session)
    found["trials"] = settings.kernel_trials or DEFAULT_TRIALS
    if settings.time_s is not None:
        spent_s = store.peek(folder).run.elapsed_s if database.is_session(folder) else 0
        found["time_s"] = spent_s + max(1.0, _SHARE_TO_SEARCH * context.phase.left_s)
        found["trials"] = settings.kernel_trials or PRESETS["thorough"]["trials"]
    return found


def _run_its_engine(
    context: PhaseContext, folder: Path, request: Extend, variables: dict[str, str]
) -> Steps[Session]:
    with tied_engine(folder, request, variables):
        kernels = store.load(folder)
        standings = LeaderboardCache(kernels)
        try:
            while kernels.engine_pid is not None:
                summary = summarise(kernels, standings)
                context.say(f"{summary.progress_text()}; {summary.verdict_text()}")
                yield from context.watching(pause_for(_LOOK_EVERY_S))
                store.refresh(kernels)
        except (Cancelled, OutOfTimeError):
            with contextlib.suppress(RocmtuneError):
                channel.ask(folder, Stop())
            deadline = time.monotonic() + _LONGEST_STOP_S
            while lock.engine_pid(folder) is not None and time.monotonic() < deadline:
                yield
            raise
    return kernels
