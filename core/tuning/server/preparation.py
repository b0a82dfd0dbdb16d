"""Reads the installed server's help and settles the space, before the first launch."""

import contextlib
import time

from rocmtune.core.errors import InputError
from rocmtune.core.serving import diagnosis, logs, space
from rocmtune.core.serving.command import Invocation, ServerCommand
from rocmtune.core.serving.help_text import Help
from rocmtune.core.serving.process import ServerProcess
from rocmtune.core.session import points
from rocmtune.core.session.records import Target, Trial
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.server import baseline_reading
from rocmtune.core.tuning.server.budget import Budget
from rocmtune.core.tuning.server.lifecycle import Steps


def read_help(session: Session, command: ServerCommand) -> Steps[Help | None]:
    """Returns the server's help, or None if flags are not checked. Raises if it lists none."""
    log, title = logs.path_of(session.folder, None), command.adapter.title
    flags = command.adapter.help_flags if command.run.check_flags else ()
    for flag in flags:
        usual = command.measured({}, 0, 0)
        invocation = Invocation([*usual.argv[: len(command.program)], flag], usual.env)
        deadline = time.monotonic() + session.settings.start_timeout_s
        with contextlib.closing(ServerProcess(invocation, command.run.folder, log)) as process:
            while process.exit_text is None and time.monotonic() < deadline:
                yield
        if found := Help.parse(logs.read(log), command.dialect):
            return found
    if not flags:
        return None
    cause = diagnosis.diagnose(logs.read(log))
    text = cause.text.rpartition("rocmtune: ")[2] if cause else "it printed nothing"
    raise InputError(
        f"`{' '.join(command.program)} {flags[-1]}` lists no flags of {title}: {text}. Correct the "
        "command, or set check_flags = false under [server] if it has no help"
    )


def with_help(run: ServerRun, server_help: Help) -> ServerRun:
    """Returns the run with what the help says of its flags, which settles any abbreviation."""
    return run.model_copy(
        update={"negatable": server_help.negatable, "listed_flags": tuple(server_help.choices)}
    )


def settle(writer: Writer, target: Target, server_help: Help | None) -> None:
    """Stores the space and the baseline's trial. Raises InputError if the baseline cannot run."""
    session, run = writer.session, points.server_of(target)
    environment = session.run.environment
    assert environment is not None
    if server_help:
        run = with_help(run, server_help)
    command = ServerCommand(run)
    if reason := space.why_invalid(command, {}, len(environment.devices)):
        raise InputError(f"the baseline cannot run: {reason}")
    before = points.complete_launches(session, ran) if (ran := session.baseline_of(target)) else []
    expected = command.gpus_needed({}) or run.capacities.get("gpus", len(environment.devices))
    if before and before[0].gpus != expected:
        raise InputError(f"the baseline was measured on {before[0].gpus} GPU(s); give it as many")
    if run.objective == "tokens_per_joule" and environment.kind == "cpu":
        raise InputError("tokens_per_joule needs a GPU's power sensor; choose another objective")
    context = baseline_reading.context_of(session, target)
    searched, notes = space.resolve(command, context, server_help)
    target.server = space.settled(run, context, searched)
    baseline = session.baseline_of(target) or Trial(
        target_id=target.id, provider=run.framework, params={}, is_baseline=True
    )
    baseline.params = {setting: command.baseline_value(setting) for setting in searched}
    with writer.transaction():
        writer.save(target, baseline)
        for note in notes:
            writer.log(note, "warning")
        if run.inherited_env:
            listed = " ".join(f"{name}={value}" for name, value in run.inherited_env.items())
            writer.log(f"the baseline includes what your shell had exported: {listed}")
        writer.log(f"space: {space.describe(command, searched) or 'empty'}")
        writer.log(Budget.of(session, target).text())


def fit_to_the_baseline(writer: Writer, target: Target, server_help: Help | None) -> None:
    """Derives the space's values again from the measured baseline, before the first proposal."""
    session, run = writer.session, points.server_of(target)
    trials = [each for each in session.trials_of(target) if each.origin == "measured"]
    if not all(trial.is_baseline or trial.by_operator for trial in trials):
        return
    command, context = ServerCommand(run), baseline_reading.context_of(session, target)
    searched, _ = space.resolve(command, context, server_help)
    before, baseline = run.searched or {}, session.baseline_of(target)
    if baseline is None or searched == before:
        return
    target.server = space.settled(run, context, searched)
    baseline.params = {setting: command.baseline_value(setting) for setting in searched}
    now = {name: searched.get(name, (command.baseline_value(name),)) for name in before | searched}
    moved = {name: values for name, values in now.items() if values != before.get(name)}
    with writer.transaction():
        writer.save(target, baseline)
        writer.log(f"space, as fitted to the baseline's steps: {space.describe(command, moved)}")
