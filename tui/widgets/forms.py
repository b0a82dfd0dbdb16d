"""This module holds the forms that start a run, add to it, prune it and save a text."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

from rocmtune.core.client.commands import Control
from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine import steering
from rocmtune.core.engine.launch import Launched, launch
from rocmtune.core.errors import InputError
from rocmtune.core.io.display import duration_text, parse_counts, parse_duration_s
from rocmtune.core.session import store
from rocmtune.core.session.outputs import FileKind, save
from rocmtune.core.session.records import Target
from rocmtune.core.session.settings import DEFAULT_TRIALS
from rocmtune.core.session.state import Session
from rocmtune.sample_sessions import input_path
from rocmtune.tui.widgets.dialogs import Field, FormDialog


def text_form(usual_name: str, text: str, kind: FileKind | None = None) -> FormDialog[str]:
    def submit(values: dict[str, str]) -> str:
        path = Path(expanded(values["file"]) or usual_name).absolute()
        return "; ".join([f"wrote {path}", *save(path, text, kind)])

    return FormDialog("Export", [Field("file", placeholder=usual_name)], "enter writes", submit)


def addition_form(session: Session, *, with_targets: bool) -> FormDialog[str]:
    def submit(values: dict[str, str]) -> str:
        now = store.peek(session.folder)
        settings, overrides = now.settings, dict[str, object]()
        if values["time"]:
            so_far_s = max(settings.time_s or 0, now.run.elapsed_s)
            overrides |= {"time_s": so_far_s + parse_duration_s(values["time"])}
        if values["trials"] and settings.trial_limit is None:
            raise InputError("only its time limits this session, so add time")
        if more := values["trials"]:
            if not (more.isdecimal() and len(more) < 10 and int(more)):
                raise InputError(f"{more!r} is not a number of trials, such as 16")
            overrides["trials"] = (settings.trial_limit or 0) + int(more)
        names = input_names(values["targets"]) if values.get("targets") else []
        if not overrides and not names:
            raise InputError("there is nothing to add")
        launched = launch(TuneRequest(names, session.folder, overrides=overrides))
        return "; ".join(["added; the session goes on", *launched.notes])

    settings = session.settings
    limit = duration_text(settings.time_s) if settings.time_s else "no limit"
    fields = [
        Field("time", label="More time", placeholder=f"such as 30m; it has {limit}"),
        Field(
            "trials",
            label="More trials",
            placeholder=f"each target has {settings.trial_limit or 'no limit'}",
        ),
    ]
    if with_targets:
        fields.append(
            Field(
                "targets",
                label="More targets",
                placeholder="gemm:M=8,N=4096,K=4096, a CSV or a trace",
            )
        )
    return FormDialog("Add to the session", fields, "enter adds, tab moves, esc cancels", submit)


def rule_form(
    session: Session, example: str, target: Target | None = None, *, with_scope: bool
) -> FormDialog[str]:
    """Returns the form that prunes by a rule. `with_scope` offers to limit that to `target`."""
    scopes = ["every target", *([f"only {target.name}"] if target else [])]

    def submit(values: dict[str, str]) -> str:
        target_id = target.id if target and values.get("scope", scopes[0]) != scopes[0] else None
        return steering.send(
            session.folder, Control("prune", rule=values["rule"], target_id=target_id)
        )

    fields = [Field("rule", placeholder=example)]
    if with_scope:
        fields.append(Field("scope", choices=scopes))
    hint = f"Parameters: {', '.join(session.parameter_names())}"
    return FormDialog("Prune a region", fields, hint, submit)


def new_run_form(defaults: TuneRequest) -> FormDialog[Launched]:
    def submit(values: dict[str, str]) -> Launched:
        overrides = dict(defaults.overrides)
        overrides |= {name: values[name] for name in ("trials", "device", "stack") if values[name]}
        if values["time"]:
            overrides["time_s"] = parse_duration_s(values["time"])
        options = defaults.input_options
        if values["TP"]:
            options = replace(options, tp=parse_counts(values["TP"])[0])
        if values["tokens"]:
            options = replace(options, tokens=parse_counts(values["tokens"]))
        session = Path(expanded(values["session"])) if values["session"] else defaults.session
        names = input_names(values["input"])
        return launch(TuneRequest(names, session, options, overrides, defaults.trace_options))

    fields = [
        Field("input", placeholder="a trace, shapes.csv, org/model, run.toml or demo"),
        Field("trials", placeholder=f"{DEFAULT_TRIALS} candidates per target"),
        Field("time", placeholder="no limit; or 10m"),
        Field("device", placeholder="auto; or cpu, or 0,1"),
        Field("stack", placeholder="auto; or vllm, sglang, atom, torch or builtin"),
        Field("TP", placeholder="1 (models only)"),
        Field("tokens", placeholder="1,16,32,64,128,256,512,2048 (models only)"),
        Field("session", placeholder="a folder named after the input, in your data folder"),
    ]
    return FormDialog("New run", fields, "enter starts, tab moves, esc cancels", submit)


def input_names(text: str) -> list[str]:
    """Returns the inputs in a field, which holds one path or else a shell's words."""
    try:
        names = [text] if os.path.lexists(expanded(text)) else shlex.split(text)
    except ValueError as error:
        raise InputError(f"input: {error}") from None
    return [input_path(expanded(name)) for name in names]


def expanded(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser raises for an unknown user
