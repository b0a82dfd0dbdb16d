"""Adds the operator's own trials to a session: an edit of another, or results from elsewhere."""

import shlex

from rocmtune.core.client.commands import Edit, Import
from rocmtune.core.errors import InputError
from rocmtune.core.io.display import counted
from rocmtune.core.serving import argv, drop_in, logs, space
from rocmtune.core.serving.bench_results import Sweep
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.help_text import Help
from rocmtune.core.serving.space import check_values
from rocmtune.core.session import points
from rocmtune.core.session.records import Launch, Params, Target, Trial
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.session.traffic import Traffic
from rocmtune.core.tuning.server.trimming import trial_with

_LENGTH_TOLERANCE = 0.25


def parse_settings(text: str) -> dict[str, str]:
    """Reads settings as they are typed: `tp=4 --enforce-eager VLLM_X=1`, or `--flag value`."""
    try:
        pieces = shlex.split(text)
    except ValueError as error:
        raise InputError(f"the settings have {str(error).lower()}") from None
    return settings_in(pieces)


def settings_in(pieces: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    bare_flag = None
    for piece in pieces:
        name, equals, value = piece.partition("=")
        if equals:
            found[name], bare_flag = value, None
        elif argv.is_flag(piece):
            found[piece], bare_flag = "true", piece
        elif bare_flag:
            found[bare_flag], bare_flag = piece, None
        else:
            raise InputError(f"{piece!r} should be NAME=VALUE")
    return found


def edit(writer: Writer, request: Edit) -> str:
    """Queues a copy of a trial with the operator's changes, and returns what to tell them."""
    session = writer.session
    target = _server_target(session)
    command = ServerCommand(points.server_of(target))
    original = session.trials.get(request.trial_id)
    if original is None:
        raise InputError(f"there is no trial {request.trial_id}; `rocmtune status` lists them")
    if original.origin != "measured":
        raise InputError(f"trial {original.id} was imported, so its settings are not known")
    params = dict(original.params) | _checked(session, command, request.settings)
    environment = session.run.environment
    if reason := space.why_invalid(command, params, len(environment.devices) if environment else 1):
        raise InputError(reason)
    if reason := drop_in.why_unproven(command, params):
        raise InputError(reason)
    if other := trial_with(session, target, params):
        again = "; `rocmtune retry` runs it again" if other.state == "failed" else ""
        raise InputError(f"trial {other.id} already has these settings{again}")
    trial = Trial(
        target_id=target.id,
        provider=original.provider,
        params=params,
        by_operator=True,
        reason=f"the operator's edit of trial {original.id}",
    )
    with writer.transaction():
        writer.save(trial)
        lossy = " (lossy: it can change answers)" if command.lossy_changes(params) else ""
        message = f"queued trial {trial.id}: {command.describe(params)}{lossy}"
        writer.log(message)
    return message


def _checked(session: Session, command: ServerCommand, settings: dict[str, str]) -> Params:
    found: Params = {}
    for name, text in settings.items():
        setting = command.setting_named(name)
        found[setting] = command.spelled(setting, argv.setting_value(text))
        check_values(command, setting, (found[setting],))
    server_help = Help.parse(logs.read(logs.path_of(session.folder, None)), command.dialect)
    if server_help and command.run.check_flags:
        space.check_against(server_help, command, list(found.items()))
    return found


def add_imported(writer: Writer, request: Import) -> str:
    """Adds results from files, and returns what to tell the operator.

    They were taken by another client at another time, so they are shown and never judged.
    """
    target = _server_target(writer.session)
    run = points.server_of(target)
    known = [trial.params for trial in writer.session.trials_of(target)]
    fresh = [sweep for sweep in request.sweeps if sweep.params not in known]
    for sweep in fresh:
        if sweep.is_open_loop != run.traffic.is_open_loop:
            kinds = ["concurrencies", "request rates"]
            raise InputError(
                f"{sweep.params['files']} has {kinds[sweep.is_open_loop]}, and the session has "
                f"{kinds[not sweep.is_open_loop]}; import it into another"
            )
    with writer.transaction():
        for sweep in fresh:
            trial = Trial(
                target_id=target.id,
                provider="imported",
                params=sweep.params,
                state="complete",
                origin="imported",
            )
            writer.save(trial)
            writer.save(
                Launch(
                    trial_id=trial.id,
                    stage="coarse",
                    state="complete",
                    activity="ended",
                    gpus=sweep.gpus,
                    results=sweep.results,
                )
            )
        count = sum(len(sweep.results) for sweep in fresh)
        message = f"imported {counted(count, 'result')} as {counted(len(fresh), 'trial')}"
        if len(fresh) < len(request.sweeps):
            message += f"; the session already had {len(request.sweeps) - len(fresh)}"
        if any(not _has_its_lengths(run.traffic, sweep) for sweep in fresh):
            message += f"; their lengths are not this session's {run.traffic.lengths_text}"
        writer.log(message)
    return message


def _has_its_lengths(traffic: Traffic, sweep: Sweep) -> bool:
    found = sweep.results[0].metrics
    wanted = {"input": traffic.input_tokens, "output": traffic.output_tokens}
    return all(
        not tokens or abs(found[f"{side}_tokens_mean"] / tokens - 1) < _LENGTH_TOLERANCE
        for side, tokens in wanted.items()
    )


def _server_target(session: Session) -> Target:
    if session.server_target is None:
        raise InputError(f"{session.folder} tunes kernels, and this is for a server's session")
    return session.server_target
