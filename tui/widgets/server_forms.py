"""This module holds the forms that start a server's run, and that edit a trial's settings."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

from rocmtune.core.client.commands import Edit
from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine import steering
from rocmtune.core.engine.launch import Launched, launch
from rocmtune.core.errors import InputError
from rocmtune.core.io.display import parse_counts, parse_duration_s
from rocmtune.core.serving import run_file, template
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.deployments import reader
from rocmtune.core.session import points, store
from rocmtune.core.session.optimization import PHASES_OF_COMMAND
from rocmtune.core.session.records import Trial
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.server.additions import parse_settings
from rocmtune.tui.widgets.dialogs import Field, FormDialog
from rocmtune.tui.widgets.forms import expanded, input_names

_LABEL_WIDTH = 19
_MOST_SETTINGS = 14
"""With this many, the form and its message still fit a terminal of 24 lines."""


def new_run_form(defaults: TuneRequest) -> FormDialog[Launched]:
    def submit(values: dict[str, str]) -> Launched:
        imported = _deployment_in(values["command"], values["pick"] or None)
        given: dict[str, object] = {
            n: values[n] for n in ("traffic", "prompts", "concurrency", "accuracy") if values[n]
        }
        given |= {n: parse_counts(values[n])[0] for n in ("gpus", "isl", "osl") if values[n]}
        given |= {n: tuple(values[n].replace(",", " ").split()) for n in ("ttft", "tpot")}
        try:
            given["space"] = tuple(shlex.split(values["space"]))
        except ValueError as error:
            raise InputError(f"space: {error}") from None
        tables = run_file.tables_of_flags(given)
        tables["search"] = {"time": values["time"]} if values["time"] else {}
        if values["trials"]:
            tables["search"]["trials"] = parse_counts(values["trials"])[0]
        path = Path(expanded(values["file"]) or "run.toml").absolute()
        # The launch below repeats the notes on the command.
        written = [f"wrote {path}", *template.write(path, tables, imported=imported)]
        launched = launch(replace(defaults, inputs=[str(path)], server_tables={}))
        return replace(launched, notes=list(dict.fromkeys([*written, *launched.notes])))

    fields = [
        Field(
            "command",
            placeholder="a command, script or manifest; or its file",
            keeps_lines=True,
        ),
        Field("pick", label="Which server", placeholder="the only one; or its number or name"),
        Field("gpus", label="GPUs", placeholder="as many as the command uses"),
        Field("traffic", label="Traffic file", placeholder="none; or chats, a log or a trace"),
        Field("isl", label="or input tokens", placeholder="1024"),
        Field("prompts", label="or prompt file", placeholder="none"),
        Field("osl", label="Output tokens", placeholder="256"),
        Field("concurrency", placeholder="4,16,64; with a limit, the highest within it"),
        Field("ttft", label="TTFT limit, ms", placeholder="none; or 500, or p99:2000"),
        Field("tpot", label="TPOT limit, ms", placeholder="none; or 30, or p99:50"),
        Field("accuracy", label="Accuracy gate", placeholder="none; or a file of questions"),
        Field("space", placeholder="the default; or tp=4,8 max_seqs=64,128"),
        Field("time", placeholder="no limit; or 4h"),
        Field("trials", placeholder="32, unless there is a time"),
        Field("file", label="Save as", placeholder="run.toml"),
    ]
    hint = "enter writes a commented run file and starts, tab moves, esc cancels"
    return FormDialog("New server run", fields, hint, submit)


def _deployment_in(text: str, choice: str | None) -> reader.Deployment:
    """Returns the server in a field, which holds a file's name or else the text itself."""
    name = expanded(text.strip())
    if not name:
        raise InputError("give the server's command, such as vllm serve org/model -tp 8")
    if os.path.lexists(name):
        return reader.from_file(Path(name), choice=choice)
    return reader.from_text(text, choice=choice)


def optimize_form(defaults: TuneRequest) -> FormDialog[Launched]:
    def submit(values: dict[str, str]) -> Launched:
        server, overrides = expanded(values["server"].strip()), dict(defaults.overrides)
        is_a_command = " " in server and not os.path.lexists(server)
        if values["time"]:
            overrides["time_s"] = parse_duration_s(values["time"])
        request = TuneRequest(
            [] if is_a_command else [server or "run.toml"],
            Path(expanded(values["session"])) if values["session"] else defaults.session,
            overrides=overrides,
            server_tables=run_file.tables_of_flags({"command": server}) if is_a_command else {},
            phases=PHASES_OF_COMMAND[values["do"]],
            changes=input_names(values["changes"]) if values["changes"] else [],
        )
        return launch(request)

    fields = [
        Field(
            "server", placeholder="run.toml; or a command, at the default load", keeps_lines=True
        ),
        Field("time", placeholder="no limit; or 8h"),
        Field("changes", placeholder="none of your own; or max_seqs=128 tuned/"),
        Field("session", placeholder="a folder named after the server, in your data folder"),
        Field("do", choices=list(PHASES_OF_COMMAND)),
    ]
    return FormDialog("Optimize a server", fields, "enter starts, tab moves, esc cancels", submit)


def _end_of(name: str) -> str:
    """Shortens a name from its start, since a framework's variables all begin alike."""
    return name if len(name) <= _LABEL_WIDTH else f"...{name[3 - _LABEL_WIDTH :]}"


def edit_form(session: Session, trial: Trial) -> FormDialog[str]:
    command = ServerCommand(points.server_of(session.targets[trial.target_id]))
    searched = command.run.searched or {}
    # A space lists its most promising settings first. The others can be typed under More.
    names = list(dict.fromkeys([*command.changes(trial.params), *searched]))[:_MOST_SETTINGS]
    settings = {f"setting-{index}": name for index, name in enumerate(names)}

    def submit(values: dict[str, str]) -> str:
        changed = {name: values[key] for key, name in settings.items() if values[key] != shown[key]}
        edit = Edit(trial.id, changed | parse_settings(values["more"]))
        message = steering.send(session.folder, edit)
        if store.peek(session.folder).engine_pid is None:
            message += ", with p"
        return message

    shown = {
        key: str(trial.params.get(name, command.baseline_value(name)))
        for key, name in settings.items()
    }
    fields = [
        Field(
            key,
            shown[key],
            placeholder=", ".join(command.shown(name, value) for value in searched.get(name, ())),
            label=_end_of(command.label(name)),
        )
        for key, name in settings.items()
    ]
    fields.append(Field("more", label="More", placeholder="--any-flag=1 ANY_VARIABLE=1"))
    hint = "`default` leaves a setting out. enter queues it, tab moves, esc cancels"
    return FormDialog(f"Edit a copy of trial {trial.id}", fields, hint, submit)
