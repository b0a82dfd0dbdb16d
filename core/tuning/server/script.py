"""Writes a shell script that starts a trial's server, and a patch for the operator's own."""

import re
import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from rocmtune.core import secrets
from rocmtune.core.errors import InputError
from rocmtune.core.hardware.host import visible_devices
from rocmtune.core.io.display import first_line, printable
from rocmtune.core.serving import argv, private_home
from rocmtune.core.serving.adapters import TEMPLATE
from rocmtune.core.serving.command import LOOPBACK, RAISED_TIME_OUT_S, ServerCommand
from rocmtune.core.serving.deployments import patch
from rocmtune.core.session import points, ranking
from rocmtune.core.session.records import Params, Target, Trial, Verdict
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import hardware_text, verdict_text
from rocmtune.core.tuning.server import descriptions

FORMAT_VERSION = 1
# No word of a command can hold a NUL, so these stand for shell text without ambiguity.
_ADDRESS = {"host": f"\0${{HOST:-{LOOPBACK}}}\0", "port": "\0${PORT:-8000}\0"}
_SHELL_TEXT = re.compile("\0(.*?)\0")


def trial_to_export(session: Session, target: Target, trial_id: int | None) -> Trial:
    """Returns the trial of this number, or the best. Raises InputError unless it was measured."""
    trial = (
        ranking.leaderboard_of(session, target).best
        if trial_id is None
        else session.trials.get(trial_id)
    )
    if trial is None:
        missing = (
            "nothing has been measured" if trial_id is None else f"there is no trial {trial_id}"
        )
        raise InputError(f"{missing}; `rocmtune status` lists the trials")
    if trial.origin != "measured":
        raise InputError(f"trial {trial.id} was imported, so its command is not known")
    if trial.state != "complete":
        cause = f"failed: {first_line(trial.failure)}" if trial.failure else "has not been measured"
        raise InputError(f"trial {trial.id} {cause}")
    return trial


def warnings_of(session: Session, target: Target, trial_id: int | None) -> list[str]:
    """Returns what the operator should know before deploying this trial."""
    trial = trial_to_export(session, target, trial_id)
    verdict, found = session.verdicts.get(trial.id), []
    if trial.is_baseline and trial_id is None and not trial.pinned:
        found.append("nothing is proven faster, so this is the baseline's script")
    elif not trial.is_baseline and (verdict is None or verdict.outcome != "faster"):
        found.append(f"trial {trial.id} is not proven faster than the baseline")
    lossy = ServerCommand(points.server_of(target)).lossy_changes(trial.params)
    if lossy and not trial.accuracy:
        found.append(f"{_listed(lossy)} can change answers")
    run = points.server_of(target)
    if needed := dict.fromkeys([*run.secret_env, *secrets.references_in(" ".join(run.command))]):
        found.append(f"the script holds no secret, so export {', '.join(needed)} before it runs")
    return found + _reservations(session, trial)


def _listed(settings: list[str]) -> str:
    """Joins the names of settings, of which a template's lose their braces."""
    return ", ".join(name.strip("{}") for name in settings)


def _reservations(session: Session, trial: Trial) -> list[str]:
    """Returns what has not been shown of a trial, as of one that is asked for by its number."""
    found = []
    if trial.awaits_the_gate:
        found.append("it has not been through the accuracy gate")
    elif not (trial.is_baseline or trial.is_gated) and trial.answers is None:
        found.append("its answers were not compared with the baseline's")
    if flags := descriptions.unmeasured_settings(session, trial):
        found.append(
            f"{', '.join(flags)} is added to keep the baseline's capacity, and was not measured"
        )
    return found


def script_of(session: Session, target: Target, trial: Trial) -> str:
    """Returns a trial's script, whose comments give the evidence for it."""
    command = ServerCommand(points.server_of(target))
    return script_for(
        session, command, trial.params, _remarks(session, command, trial, "launch script")
    )


def shell_text(text: str) -> str:
    """Marks a part of a value that the script's shell is to expand."""
    return f"\0{text}\0"


def script_for(
    session: Session,
    command: ServerCommand,
    params: Params,
    remarks: Sequence[str],
    first_lines: Sequence[str] = (),
) -> str:
    """Returns the script for these settings, with `remarks` as its opening comments."""
    run, deployed = command.run, command.deployed(params, **_ADDRESS)
    has_address = command.adapter is TEMPLATE or any("{port}" in word for word in run.command)
    usage = "HOST and PORT set its address; any" if has_address else "Any"
    comments = _comments([*remarks, f"{usage} arguments are passed on to the server."])
    lines = ["#!/usr/bin/env bash", *comments, "set -euo pipefail", *first_lines]
    # A script is often copied to a machine that lacks this folder, and may not need it there.
    lines.append(
        f'cd {shlex.quote(run.folder)} || echo "warning: relative paths now start from $PWD" >&2'
    )
    lines += [f': "${{{name}:?export it first}}"' for name in run.secret_env if name.isidentifier()]
    unset = [n for n in [*run.unset_env, *command.changes(params)] if n not in deployed.env]
    lines += [f"unset {name}" for name in unset if name.isidentifier()]
    lines += _masks(session, command, params) + exports_of(deployed.env)
    if command.changes(params):
        lines += [f"export {n}=${{{n}:-{v}}}" for n, v in _longer_start(session, command).items()]
        lines += private_home.shell_lines(command, params)

    rows = ["exec"]
    for index, word in enumerate(deployed.argv):
        if index >= len(command.program) and argv.is_flag(word):
            rows.append("   ")
        word = secrets.with_references_replaced(
            word, lambda n: shell_text(f"${{{n}:?export it first}}")
        )
        rows[-1] += f" {_quoted(word)}"
    return "\n".join([*lines, " \\\n".join([*rows, '    "$@"'])]) + "\n"


def patch_of(session: Session, target: Target, trial: Trial) -> str:
    """Returns a trial's patch, whose comments give the evidence for it."""
    command = ServerCommand(points.server_of(target))
    return patch_for(session, command, trial.params, _remarks(session, command, trial, "patch"))


def patch_for(
    session: Session, command: ServerCommand, params: Params, remarks: Sequence[str]
) -> str:
    """Returns these settings as changes to the script or manifest that the server came from."""
    origin, trial = command.run.origin, command.deployed(params)
    assert origin is not None
    if not command.changes(params):
        return "\n".join(_comments([*remarks, "There is nothing to change."])) + "\n"
    trial = replace(trial, env=_longer_start(session, command) | trial.env)
    found = patch.patch_of(origin, command.dialect, command.deployed({}), trial)
    source = shlex.quote(origin.name or "YOUR_SCRIPT")
    usage = [f"Apply it with `patch {source} THIS_FILE`; `patch -R` takes it back."]
    if cache := command.adapter.shared_cache:
        usage.append(
            f"BY HAND: empty ~/{cache} before the first start, as {command.adapter.title} would "
            "load graphs that were compiled under other settings."
        )
    return "\n".join([*_comments([*remarks, *usage, *found.remarks]), found.diff])


def _comments(remarks: Sequence[str]) -> list[str]:
    texts = (" ".join(printable(text).split()) for text in remarks)
    return [
        f"# {line}"
        for text in texts
        for line in textwrap.wrap(
            text, 98, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
    ]


def _masks(session: Session, command: ServerCommand, params: Params) -> list[str]:
    """Returns the lines that give the server the GPUs that it was measured on."""
    environment, inherited = session.run.environment, command.run.inherited_masks
    if environment is None or environment.kind == "cpu":
        return []
    # A job scheduler may give the next job other GPUs, so a mask that is set then still holds.
    lines = [f"export {name}=${{{name}-{shlex.quote(mask)}}}" for name, mask in inherited.items()]
    needed = command.gpus_needed(params)
    indices = [device.index for device in environment.devices[:needed]]
    # A server that is told its parallel sizes takes the first GPUs by itself.
    if needed is None or indices != list(range(len(indices))):
        masks = visible_devices(indices, environment.kind, inherited)
        lines += [f"export {name}={shlex.quote(mask)}" for name, mask in masks.items()]
    return lines


def _longer_start(session: Session, command: ServerCommand) -> dict[str, str]:
    """Raises the start's time-out for a slow starter, as it was raised for tuning."""
    if command.adapter.start_time_out is None:
        return {}
    name, default_s = command.adapter.start_time_out
    starts_s = [launch.start_s or 0 for launch in session.launches.values()]
    starts_s += [check.wall_s for check in session.checks.values() if check.answers]
    is_slow = max(starts_s, default=0) > default_s / 2
    return {name: str(RAISED_TIME_OUT_S)} if is_slow else {}


def exports_of(variables: dict[str, str]) -> list[str]:
    return [f"export {shlex.quote(name)}={_quoted(value)}" for name, value in variables.items()]


def _quoted(word: str) -> str:
    pieces = _SHELL_TEXT.split(word)
    quoted = (f'"{p}"' if i % 2 else shlex.quote(p) for i, p in enumerate(pieces) if p)
    return "".join(quoted) or "''"


def _remarks(session: Session, command: ServerCommand, trial: Trial, kind: str) -> list[str]:
    run, verdict = command.run, session.verdicts.get(trial.id)
    launches = points.complete_launches(session, trial)
    version = next((f" {launch.version}" for launch in launches if launch.version), "")
    name, hardware = session.targets[trial.target_id].name, hardware_text(session.run.environment)
    remarks = [f"rocmtune {kind}, format {FORMAT_VERSION}: trial {trial.id} of {name}."]
    if trial.is_baseline:
        remarks.append("This is the baseline, unchanged.")
    else:
        remarks.append(f"Changes: {command.describe(trial.params)}")
        remarks += _evidence(session, command, trial, verdict)
    limits = f", under {run.limits_text}" if run.limits_ms else ""
    measured = f"Measured with {command.adapter.title}{version} on {hardware}{limits}"
    if sides := descriptions.sides_of(session, verdict):
        remarks += [f"{measured}, in those launches:", *(f"- {line}" for line in sides)]
    else:
        swept = points.points_of(session, trial)
        remarks += [
            f"{measured}:",
            *(f"- {descriptions.point_text(session, each)}" for each in swept),
        ]
    if lossy := command.lossy_changes(trial.params):
        remarks.append(f"LOSSY: {_listed(lossy)} can change answers.")
    if trial.accuracy and not (verdict and verdict.accuracy):
        remarks.append(f"Its {trial.accuracy.line}.")
    if trial.accuracy and run.accuracy:
        remarks.append(f"The accuracy gate: {run.accuracy.text}.")
    return remarks


def _evidence(
    session: Session, command: ServerCommand, trial: Trial, verdict: Verdict | None
) -> list[str]:
    if verdict is None or not points.fills_the_gpus(session, trial):
        found = ["NOT CONFIRMED against the baseline: any gain below may be noise."]
    else:
        found = [
            f"Against the baseline: {verdict_text(verdict)}, in {verdict.pairs} pairs of launches."
        ]
    if trial.answers:
        found.append(f"Its answers hold: {trial.answers}.")
    is_trimmed = any(each.trimmed_to == trial.id for each in session.trials.values())
    if verdict and len(command.changes(trial.params)) > 1 and not is_trimmed:
        found.append("Its changes were timed as one, so some of them may not matter.")
    if failures := sum(launch.state == "failed" for launch in session.launches_of(trial)):
        found.append(f"{failures} of its launches failed, and were made again.")
    return found + [f"Note that {text}." for text in _reservations(session, trial)]
