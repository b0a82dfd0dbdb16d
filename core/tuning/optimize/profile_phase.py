"""Profiles the best server under load."""

import functools
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from rocmtune.core.inputs.model_structure import structure_of
from rocmtune.core.io.display import first_line
from rocmtune.core.serving.adapters.adapter import Profiler
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.live_channel import ChannelError
from rocmtune.core.session import points
from rocmtune.core.session.records import Launch, LoadResult, Params
from rocmtune.core.session.routing import routing_of
from rocmtune.core.tuning.optimize import changes
from rocmtune.core.tuning.optimize.context import PhaseContext, SkippedError
from rocmtune.core.tuning.optimize.facts import ProfileFacts, SettingsFacts
from rocmtune.core.tuning.server import profile_outputs, profiling
from rocmtune.core.tuning.server.lifecycle import LaunchError, Server, Steps
from rocmtune.core.tuning.server.profile_outputs import GatherJob, ProfileOutputs

_MOST_WITHOUT_SHAPES = 0.1


def profile(context: PhaseContext) -> Steps[str]:
    """Runs the profile phase, and returns its note."""
    session, phase, command = context.session, context.phase, context.command
    folder, log = session.folder / profile_outputs.FOLDER, session.folder / "logs" / "profile.log"
    found = [each for each in changes.in_play(session) if each.source == "settings"]
    params = changes.params_of(found, session.folder) | changes.LOGGING
    load = yield from _load_for(context, params, log)
    gathered = yield from _profile_with(context, params, load, folder, log)
    if _needs_a_launch_without_graphs(context, params, gathered):
        context.writer.log(
            "the server's graphs hide their kernels' shapes, so it is profiled again "
            "without graphs, which shows the shapes"
        )
        kept = ProfileFacts(busy_share_with_graphs=gathered.busy_share, load=load)
        phase.facts = kept.as_stored()
        context.writer.save(phase)
        gathered = yield from _profile_with(context, params, load, folder, log)
    facts = ProfileFacts.of(session)
    if facts.busy_share_with_graphs is not None:
        # Without graphs the GPU waits for the host, as it does not in the real server.
        busy_share, most = facts.busy_share_with_graphs, gathered.recoverable_share
        gathered.recoverable_share = most and most * busy_share / gathered.busy_share
        gathered.busy_share = busy_share
    if not gathered.inputs:
        raise SkippedError(facts.problem or gathered.notes[0])
    ProfileFacts(
        inputs=gathered.inputs,
        uses_the_api=gathered.uses_the_api,
        hidden_by_graphs=gathered.hidden_by_graphs,
        busy_share=gathered.busy_share,
        recoverable_share=gathered.recoverable_share,
        load=load,
    ).add_to(phase)
    if gathered.profile:
        gathered.profile.id = session.profile.id if session.profile else 0
        context.writer.save(gathered.profile)
    for note in filter(None, [facts.problem, *gathered.notes[1:]]):
        context.writer.log(note, "warning")
    return f"at {command.run.traffic.load_text(load)}, {gathered.notes[0]}"


def _load_for(context: PhaseContext, params: Params, log: Path) -> Steps[float]:
    """Returns the load to profile at: the search's best, or the highest that is listed or held."""
    session, run = context.session, context.command.run
    if known := SettingsFacts.of(session).load or ProfileFacts.of(session).load:
        return known
    if not run.traffic.finds_its_load:
        return run.traffic.loads[-1]

    def search(server: Server) -> Steps[list[LoadResult]]:
        context.say("finding the highest load that the server holds")
        yield from server.wait_for_a_token()
        return (yield from context.passes(server).find_the_highest_load())

    results = yield from context.launch(params, log, search)
    swept = points.pooled(run, [Launch(trial_id=0, stage="coarse", results=results)])
    best = points.operating_point(swept, run.objective)
    assert best is not None
    ProfileFacts(load=best.load).add_to(context.phase)
    context.writer.save(context.phase)
    return best.load


def _needs_a_launch_without_graphs(
    context: PhaseContext, params: Params, gathered: ProfileOutputs
) -> bool:
    """Returns whether graphs have hidden the kernels' shapes from the first profile.

    A replayed kernel has no shapes of its own, and vLLM 0.36 no longer records the captures. The
    model's config usually gives them back.
    """
    command = context.command
    is_first = ProfileFacts.of(context.session).busy_share_with_graphs is None
    is_eager = params.get("--enforce-eager", command.baseline_value("--enforce-eager")) is True
    has_graphs = (
        command.adapter.without_graphs and context.environment.kind != "cpu" and not is_eager
    )
    return bool(is_first and has_graphs and gathered.shapeless_share > _MOST_WITHOUT_SHAPES)


def _profile_with(
    context: PhaseContext, params: Params, load: float, folder: Path, log: Path
) -> Steps[ProfileOutputs]:
    phase, command = context.phase, context.command
    facts = ProfileFacts.of(context.session)
    is_first, capture_folder = facts.busy_share_with_graphs is None, facts.capture_folder
    if not is_first:
        params = {**params, **command.adapter.without_graphs}
    if capture_folder is None:
        if is_first:
            _move_aside(folder, phase.attempt)
        attempts = _attempts(command, params)
        for number, (profiler, is_watched) in enumerate(attempts, start=1):
            shutil.rmtree(folder, ignore_errors=True)
            (raw := folder / profile_outputs.RAW_FOLDER).mkdir(parents=True)
            settings = {**params, **profiler.settings(str(raw))}
            try:
                work = functools.partial(_record, context, load, profiler.request, raw)
                problem = yield from context.launch(settings, log, work, with_a_channel=is_watched)
                break
            except LaunchError as error:
                if number == len(attempts):
                    raise LaunchError(f"{first_line(str(error))}; see {log}") from None
                context.writer.log(
                    f"trying the profiler with fewer settings: {first_line(str(error))}", "warning"
                )
        # From here on, a restart needs no new launch.
        capture_folder = profiler.capture_folder
        ProfileFacts(capture_folder=capture_folder, problem=problem).add_to(phase)
    context.say("reading the trace")
    routing = ProfileFacts.of(context.session).routing
    job = GatherJob.of(command, params, folder, log, capture_folder, routing)
    return cast(ProfileOutputs, (yield from context.run_in_a_worker(job)))


def _attempts(command: ServerCommand, params: Params) -> list[tuple[Profiler, bool]]:
    """Returns the profilers to try in turn, each with whether the plug-in watches the routing."""
    profilers = profiling.profilers_for(command, params)
    model = profile_outputs.served_model(command, params)
    can_watch = command.adapter.loads_the_plug_in and model and structure_of(model.config).experts
    return ([(profilers[0], True)] if can_watch else []) + [(each, False) for each in profilers]


def _record(
    context: PhaseContext,
    load: float,
    request: Mapping[str, object] | None,
    raw: Path,
    server: Server,
) -> Steps[str | None]:
    context.say("starting the server with its profiler")
    yield from server.wait_for_a_token()
    context.say(f"recording at {context.command.run.traffic.load_text(load)}")
    problem = yield from profiling.record(
        server, load, request, raw, context.session.settings.profile_s
    )
    if server.has_a_channel and not problem:
        context.say("counting which experts the steps take")
        try:
            samples = yield from server.sample_the_routing(load)
            ProfileFacts(routing=routing_of(samples)).add_to(context.phase)
        except (ChannelError, LaunchError) as error:
            text = f"experts are tuned for uniform routing, as the server's is not known: {error}"
            context.writer.log(first_line(text), "warning")
    return problem


def _move_aside(folder: Path, attempt: int) -> None:
    """Renames an earlier attempt's folder, so that its traces are kept."""
    earlier = folder.with_name(f"{folder.name}.{attempt}")
    if attempt and folder.is_dir() and not earlier.exists():
        folder.rename(earlier)
