"""A shell script that starts a trial's server, as the operator would deploy it."""

import re
import shlex
import textwrap
from collections.abc import Sequence

from rocmtune.core.errors import InputError
from rocmtune.core.formats.display import first_line, printable
from rocmtune.core.hardware.visibility import visible_devices
from rocmtune.core.serving import reports, secrets, words
from rocmtune.core.serving.adapters import TEMPLATE
from rocmtune.core.serving.command import LOOPBACK, ServerCommand
from rocmtune.core.session import points, ranking
from rocmtune.core.session.records import Params, Target, Trial
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import hardware_text, verdict_text

FORMAT_VERSION = 1
# No word of a command can hold a NUL, so these stand for shell text without ambiguity.
_ADDRESS = {"host": f"\0${{HOST:-{LOOPBACK}}}\0", "port": "\0${PORT:-8000}\0"}
_SHELL_TEXT = re.compile("\0(.*?)\0")


def trial_to_export(session: Session, target: Target, trial_id: int | None) -> Trial:
    trial = (
        ranking.standing(session, target).best if trial_id is None else session.trials.get(trial_id)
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
    trial = trial_to_export(session, target, trial_id)
    verdict, found = session.verdicts.get(trial.id), []
    if trial.is_baseline and trial_id is None and not trial.pinned:
        found.append("nothing is proven faster, so this is the baseline's script")
    elif not trial.is_baseline and (verdict is None or verdict.outcome != "faster"):
        found.append(f"trial {trial.id} is not proven faster than the baseline")
    if lossy := ServerCommand(points.server_of(target)).lossy_changes(trial.params):
        found.append(f"{', '.join(lossy)} can change answers, which were not compared")
    return found


def script_of(session: Session, target: Target, trial: Trial) -> str:
    command = ServerCommand(points.server_of(target))
    return script_for(session, command, trial.params, _remarks(session, command, trial))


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
    run, deployed = command.run, command.deployed(params, **_ADDRESS)
    has_address = command.adapter is TEMPLATE or any("{port}" in word for word in run.command)
    usage = "HOST and PORT set its address; any" if has_address else "Any"
    comments = [
        f"# {line}"
        for text in (*remarks, f"{usage} arguments are passed on to the server.")
        for line in textwrap.wrap(" ".join(printable(text).split()), 98, subsequent_indent="  ")
    ]
    lines = ["#!/usr/bin/env bash", *comments, "set -euo pipefail", *first_lines]
    lines.append(f"cd {shlex.quote(run.folder)}")
    lines += [f': "${{{name}:?export it first}}"' for name in run.secret_env if name.isidentifier()]
    lines += [
        f"unset {n}"
        for n in command.changes(params)
        if words.is_variable(n) and n not in deployed.env
    ]
    environment = session.run.environment
    if environment and environment.kind != "cpu":
        devices = environment.devices[: command.gpus_needed(params)]
        mask = visible_devices([device.index for device in devices], environment.kind)
        # A server that is told its parallel sizes takes the first GPUs by itself.
        takes_the_first = [device.index for device in devices] == list(range(len(devices)))
        if not takes_the_first or command.gpus_needed(params) is None:
            lines += [f"export {name}={shlex.quote(value)}" for name, value in mask.items()]
    lines += exports_of(deployed.env)

    rows = ["exec"]
    for index, word in enumerate(deployed.argv):
        flag = deployed.argv[index - 1] if index else ""
        if secrets.is_secret(flag) and word == f"${{{secrets.variable_for(flag)}}}":
            word = f"\0${{{secrets.variable_for(flag)}:?export it first}}\0"
        if index >= len(command.program) and words.is_flag(word):
            rows.append("   ")
        rows[-1] += f" {_quoted(word)}"
    return "\n".join([*lines, " \\\n".join([*rows, '    "$@"'])]) + "\n"


def exports_of(variables: dict[str, str]) -> list[str]:
    return [f"export {shlex.quote(name)}={_quoted(value)}" for name, value in variables.items()]


def _quoted(word: str) -> str:
    pieces = _SHELL_TEXT.split(word)
    quoted = (f'"{p}"' if i % 2 else shlex.quote(p) for i, p in enumerate(pieces) if p)
    return "".join(quoted) or "''"


def _remarks(session: Session, command: ServerCommand, trial: Trial) -> list[str]:
    run, verdict = command.run, session.verdicts.get(trial.id)
    launches = points.complete_launches(session, trial)
    version = next((f" {launch.version}" for launch in launches if launch.version), "")
    if trial.is_baseline:
        standing = "This is the baseline, unchanged."
    elif verdict:
        standing = (
            f"Against the baseline: {verdict_text(verdict)}, in {verdict.pairs} pairs of launches."
        )
    else:
        standing = "NOT CONFIRMED against the baseline: any gain below may be noise."
    name, hardware = session.targets[trial.target_id].name, hardware_text(session.run.environment)
    remarks = [
        f"rocmtune launch script, format {FORMAT_VERSION}: trial {trial.id} of {name}.",
        standing,
        f"Measured with {command.adapter.title}{version} on {hardware}"
        + (f", under {run.limits_text}:" if run.limits_ms else ":"),
        *(f"- {reports.point_text(session, point)}" for point in points.points_of(session, trial)),
    ]
    if not trial.is_baseline:
        remarks.insert(1, f"Changes: {command.describe(trial.params)}")
    if lossy := command.lossy_changes(trial.params):
        remarks.append(f"LOSSY: {', '.join(lossy)} can change answers, which were not compared.")
    return remarks
