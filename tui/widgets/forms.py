"""This module holds the forms that add to a session, prune it and save a text."""

import os
import shlex
from pathlib import Path

from rocmtune.core.client.commands import Control
from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine import steering
from rocmtune.core.engine.launch import launch
from rocmtune.core.errors import InputError
from rocmtune.core.io.display import duration_text, parse_duration_s
from rocmtune.core.session import store
from rocmtune.core.session.outputs import FileKind, save
from rocmtune.core.session.records import Target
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


def input_names(text: str) -> list[str]:
    """Returns the inputs in a field, which holds one path or else a shell's words."""
    try:
        names = [text] if os.path.lexists(expanded(text)) else shlex.split(text)
    except ValueError as error:
        raise InputError(f"input: {error}") from None
    return [input_path(expanded(name)) for name in names]


def expanded(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser raises for an unknown user
