"""This module holds the guided start's options, and makes a request of what was typed in them."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from rocmtune.core.client.delivery import refuse_if_read_only
from rocmtune.core.client.given_text import Given
from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine.launch import Launched, launch
from rocmtune.core.engine.preview import Preview, preview, session_text
from rocmtune.core.errors import InputError
from rocmtune.core.estimate import collection
from rocmtune.core.estimate.collection import Collection
from rocmtune.core.io.display import parse_counts, parse_duration_s
from rocmtune.core.io.files import numbered
from rocmtune.core.serving import run_file, template
from rocmtune.core.serving.run_file import TomlTables
from rocmtune.core.serving.traffic import load_table
from rocmtune.core.session.optimization import PHASES_OF_COMMAND
from rocmtune.core.session.outputs import check_output
from rocmtune.core.session.settings import DEFAULT_TRIALS
from rocmtune.sample_sessions import input_path, working_copy
from rocmtune.tui.widgets.dialogs import Field
from rocmtune.tui.widgets.forms import expanded, input_names

Values = Mapping[str, str]

_TUNE_SETTINGS, _COLLECT = "tune settings", "collect timings"
_TIME = Field("time", label="Time limit", placeholder="none; or 30m, 4h")
_SESSION = Field("session", placeholder="a new folder")
_OF_KERNELS = [
    Field("goal", choices=["tune kernels", _COLLECT]),
    _TIME,
    Field("trials", placeholder=f"{DEFAULT_TRIALS} for each kernel"),
    Field("device", placeholder="auto; or cpu, 0,1"),
    Field("stack", placeholder="auto; or vllm, torch"),
    Field("tp", label="Model's TP", placeholder="1"),
    Field("tokens", label="Batch tokens", placeholder="usual; or 1,16,256"),
    Field("contexts", label="KV lengths", placeholder="only to collect timings"),
    _SESSION,
]
_OF_A_LOAD = [
    Field("isl", label="Input tokens", placeholder="1024"),
    Field("osl", label="Output tokens", placeholder="256"),
    Field("concurrency", placeholder="4,16,64"),
    Field("ttft", label="TTFT limit ms", placeholder="none; or p99:2000"),
    Field("tpot", label="TPOT limit ms", placeholder="none; or 30"),
    Field("traffic", label="Traffic file", placeholder="none; or chats, a log"),
    Field("prompts", label="Prompt file", placeholder="none"),
    Field("accuracy", label="Accuracy test", placeholder="none; or its file"),
    Field("gpus", label="GPUs", placeholder="as in the command"),
    Field("device", placeholder="auto; or cpu"),
    Field("space", label="Values to try", placeholder="usual; or tp=4,8"),
    Field("trials", placeholder="32, or by the time"),
]
_OF_AN_IMPORT = [
    Field("pick", label="Which server", placeholder="if several: 1, 2…"),
    Field("file", label="Save as", placeholder="run.toml"),
]
MEANINGS = {
    "goal": "Enter lists what else can be done with this.",
    "time": "The session is planned to end in this time, with its proof.",
    "trials": "This many candidates are tried at most, today's among them.",
    "device": "These GPUs are tuned on. `auto` picks for you.",
    "stack": "This must load the winners: vllm, sglang, atom, torch or builtin.",
    "tp": "A model's shapes are those of one GPU, when it is split over this many.",
    "tokens": "A model's shapes are tuned for batches of this many tokens.",
    "contexts": "Attention is timed at these lengths of context, such as 256,4096.",
    "session": "The results go in this folder. One that has a session is carried on.",
    "isl": "Each made-up prompt has this many tokens.",
    "osl": "Each reply has about this many tokens.",
    "concurrency": "Requests at once. If empty, a limit below finds the highest within it.",
    "ttft": "The longest wait for the first token: a mean, or a percentile as p99:2000.",
    "tpot": "The longest time for each later token: a mean, or a percentile as p99:50.",
    "traffic": "Your own chats, log or trace of requests, in place of made-up prompts.",
    "prompts": "Your own prompts, in place of made-up ones.",
    "accuracy": "A file of questions, on which a winner must score as well as today's.",
    "gpus": "A trial may use this many GPUs at most.",
    "space": "Only these are tried, such as tp=4,8 max_seqs=64,128.",
    "changes": "Settings or exported files of your own, which are to be verified.",
    "pick": "If the script starts several servers, this is the number or name of one.",
    "file": "The command and these options are saved here, to edit and run again.",
}
"""The form shows the meaning of the option that has the focus."""


@dataclass(frozen=True)
class Proposal:
    """A proposal is a request that has been read and described, and that waits for a go-ahead."""

    request: TuneRequest
    preview: Preview
    run_file: Path | None = None
    """An imported server is saved in this run file, so that it can be edited and run again."""

    def start(self) -> Launched:
        refuse_if_read_only()
        request = self.request
        if self.run_file:
            template.write(self.run_file, request.server_tables, imported=request.deployment)
        # The operator has seen the notes, as the preview's warnings.
        return replace(launch(request), notes=[])


def fields_for(given: Given, goal: str) -> list[Field]:
    """Returns the options of what was given. `goal` is `optimize`, `settings` or `kernels`."""
    if TuneRequest(given.inputs).named_session:
        return [_TIME]
    if not (given.server or given.is_a_run_file):
        return _OF_KERNELS
    goals = [_TUNE_SETTINGS, *PHASES_OF_COMMAND]
    in_the_file = [replace(each, placeholder="as in the file") for each in (_TIME, *_OF_A_LOAD)]
    return [
        Field("goal", goal if goal in goals else "", choices=goals),
        *([_TIME, *_OF_A_LOAD] if given.server else in_the_file),
        Field("changes", label="Also verify", placeholder="none; or max_seqs=128"),
        *(_OF_AN_IMPORT if given.server else []),
        _SESSION,
    ]


def propose(given: Given, values: Values, defaults: TuneRequest) -> Proposal:
    """Reads what was given, with its options. It raises `InputError` if that could not start."""
    session = values.get("session")
    request = replace(
        defaults,
        inputs=[input_path(name) for name in given.inputs],
        session=Path(expanded(session)) if session else defaults.session,
    )
    overrides = dict(defaults.overrides)
    overrides |= {name: values[name] for name in ("trials", "device", "stack") if values.get(name)}
    if values.get("time"):
        overrides["time_s"] = parse_duration_s(values["time"])
    request = replace(request, overrides=overrides)
    if given.server or given.is_a_run_file:
        request = _for_a_server(request, given, values)
    elif folder := given.inputs and request.named_session:
        request = replace(request, inputs=[str(working_copy(folder))])
    else:
        request = _for_kernels(request, values)
    shown = preview(request)
    facts, warnings = [("Session", session_text(shown.folder))], list(shown.warnings)
    path = _place_of_run_file(values["file"]) if request.deployment else None
    if path:
        facts.append(("Run file", f"{path} (written at the start)"))
        if os.path.lexists(path):
            warnings.append(f"{path.name} exists, and will be kept as a .bak file")
    return Proposal(request, replace(shown, facts=shown.facts + facts, warnings=warnings), path)


def _for_kernels(request: TuneRequest, values: Values) -> TuneRequest:
    tp, tokens, contexts = (
        parse_counts(values[name]) if values[name] else () for name in ("tp", "tokens", "contexts")
    )
    if values["goal"] == _COLLECT:
        wanted = Collection(
            tp or (1,), tokens or collection.TOKENS, contexts or collection.CONTEXTS
        )
        return replace(request, collection=wanted)
    if contexts or tp[1:]:
        raise InputError(f"contexts, and more than one TP, are only for the goal `{_COLLECT}`")
    usual = request.input_options
    options = replace(usual, tp=tp[0] if tp else usual.tp, tokens=tokens or usual.tokens)
    return replace(request, input_options=options)


def _for_a_server(request: TuneRequest, given: Given, values: Values) -> TuneRequest:
    if values["changes"] and values["goal"] == _TUNE_SETTINGS:
        raise InputError("your own changes are only for the goals `optimize` and `verify`")
    tables = _tables_of(values)
    if given.server:
        # The run file then leads to the same session.
        tables["load"] = load_table.for_a_new_file(tables.get("load", {}))
    return replace(
        request,
        server_tables=tables,
        deployment=given.deployment(values.get("pick") or None),
        phases=PHASES_OF_COMMAND.get(values["goal"], ()),
        changes=input_names(values["changes"]) if values["changes"] else [],
    )


def _tables_of(values: Values) -> TomlTables:
    flags: dict[str, object] = {
        n: expanded(values[n])
        for n in ("traffic", "prompts", "concurrency", "accuracy")
        if values[n]
    }
    flags |= {n: parse_counts(values[n])[0] for n in ("gpus", "isl", "osl") if values[n]}
    flags |= {n: tuple(values[n].replace(",", " ").split()) for n in ("ttft", "tpot")}
    try:
        flags["space"] = tuple(shlex.split(values["space"]))
    except ValueError as error:
        raise InputError(f"the values to try have {str(error).lower()}") from None
    search: dict[str, object] = {"time": values["time"]} if values["time"] else {}
    if values["trials"]:
        search["trials"] = parse_counts(values["trials"])[0]
    return run_file.tables_of_flags(flags) | ({"search": search} if search else {})


def _place_of_run_file(name: str) -> Path:
    """Returns the file that was named, or else a name that no earlier run file has."""
    path = Path(expanded(name) or "run.toml").absolute()
    if not run_file.is_run_file(path.name):
        raise InputError(f"{name}: a run file's name ends in .toml")
    if not name and os.path.lexists(path):
        path = numbered(path.with_name("run"), "-", ".toml")
    check_output(path)
    return path
