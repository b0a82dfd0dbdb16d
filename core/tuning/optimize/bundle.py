"""The bundle, a folder with all that it takes to deploy the verified changes or to go back."""

import dataclasses
import json
import shlex
import time
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from rocmtune.core import __version__
from rocmtune.core.errors import InputError
from rocmtune.core.io.display import number_text
from rocmtune.core.io.files import drafting, make_executable, make_folder, read_text, save_folder
from rocmtune.core.io.json_text import parse_json
from rocmtune.core.io.markdown import plain
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points
from rocmtune.core.session.optimization import Change
from rocmtune.core.session.outputs import FOLDER
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import hardware_text
from rocmtune.core.tuning.optimize import changes, setup_check, tuned_tables, wording
from rocmtune.core.tuning.optimize.facts import VerifyFacts
from rocmtune.core.tuning.server import descriptions, script

FORMAT_VERSION = 1
MANIFEST = "bundle.json"
_FIND_THE_BUNDLE = 'BUNDLE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)'
_ABOUT_THE_VARIABLES = "# The variables that serve.sh adds, for a launcher of your own."
_CHECK = 'python3 "$BUNDLE/check.py" || echo "warning: starting all the same" >&2'


def write(session: Session, folder: Path) -> list[str]:
    """Writes the bundle whole or not at all. Returns a note if another had to be moved aside."""
    if (phase := session.phases.get("verify")) is None or phase.is_open:
        raise InputError("there is no bundle until the verification has ended")
    check_the_place(folder)
    make_folder(folder.resolve().parent)
    with drafting(folder) as draft:
        try:
            draft.mkdir()
            _fill(session, draft, folder.absolute())
        except OSError as error:
            raise InputError(f"cannot write the bundle {folder}: {error.strerror}") from error
        return save_folder(draft, folder)


def check_the_place(folder: Path) -> None:
    """Raises InputError unless the folder is new, is empty, or holds a bundle."""
    FOLDER.check_name(folder)
    if folder.exists() and not is_bundle(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} holds something other than a bundle; name a new folder")


def is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


class _Readable(BaseModel):
    format_version: int
    changes: list[Change] = []


def changes_in(folder: Path) -> list[Change]:
    """Returns the changes that a bundle kept, as proposals to be verified again."""
    path = folder / MANIFEST
    try:
        text = read_text(path)
        if (version := parse_json(text, path)["format_version"]) != FORMAT_VERSION:
            raise InputError(f"{path} has format {version!r}; upgrade rocmtune to read it")
        found = _Readable.model_validate_json(text).changes
    except (ValidationError, ValueError, LookupError, TypeError):
        raise InputError(f"{path} is not a bundle's manifest, or is damaged") from None
    return [
        Change(
            name=each.name,
            source="operator",
            params=each.params,
            files=each.files,
            signs=each.signs,
            projected=each.verdict.speedup if each.verdict else None,
        )
        for each in found
        if each.state == "kept"
    ]


def _fill(session: Session, folder: Path, destination: Path) -> None:
    command = ServerCommand(points.run_of(session))
    kept = changes.kept(session) if wording.verdict_of(session) else []
    files = {}
    for change in filter(lambda each: each.files, kept):
        source = Path(changes.folder_of(change, session.folder))
        if not (contents := tuned_tables.contents_of(source)):
            raise InputError(f"{source} is gone, and the bundle needs it")
        for name, data in contents.items():
            (path := folder / str(change.files) / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            files[f"{change.files}/{name}"] = setup_check.digest_of(path)
    params = changes.params_of(kept, script.shell_text("${BUNDLE}"))
    title = f"rocmtune bundle, format {FORMAT_VERSION}:"
    remarks = [f"{title} {wording.outcome_text(session)}.", "README.md says more."]
    remarks[1:1] = [
        f"- {line}" for line in descriptions.sides_of(session, wording.verdict_of(session))
    ]
    if lossy := command.lossy_changes(params):
        remarks.insert(-1, f"LOSSY: {', '.join(lossy)} can change answers.")
    first_lines = [_FIND_THE_BUNDLE, _CHECK] if kept else []
    for change in filter(lambda each: each.files, kept):
        named = f'"$BUNDLE"/{shlex.quote(str(change.files))}'
        first_lines += tuned_tables.preparing_lines(folder / str(change.files), named)
    manifest = _manifest(session, command, files)
    exports = script.exports_of({n: str(v) for n, v in params.items() if n.isidentifier()})
    texts = {
        "serve.sh": script.script_for(session, command, params, remarks, first_lines),
        "rollback.sh": script.script_for(
            session, command, {}, [f"{title} the baseline, unchanged."]
        ),
        "environment.sh": "\n".join([_ABOUT_THE_VARIABLES, _FIND_THE_BUNDLE, *exports, ""]),
        "check.py": resources.files(__package__).joinpath("setup_check.py").read_text(),
        MANIFEST: json.dumps(manifest, indent=2) + "\n",
        "README.md": _readme(session, command, manifest),
    }
    if command.run.origin:
        needs = _needs_of_the_tables(kept, folder, destination)
        in_place = changes.params_of(kept, destination)
        texts["serve.patch"] = script.patch_for(session, command, in_place, [*remarks, *needs])
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode())
    for name in ("serve.sh", "rollback.sh"):
        make_executable(folder / name)


def _needs_of_the_tables(kept: list[Change], folder: Path, destination: Path) -> list[str]:
    """Returns what a launcher other than serve.sh must do for the bundle's tables to be loaded."""
    tables = [str(change.files) for change in kept if change.files]
    lines = [
        line.removesuffix(" || exit")
        for each in tables
        for line in tuned_tables.preparing_lines(
            folder / each, shlex.quote(str(destination / each))
        )
    ]
    needs = [
        f"BY HAND: the server must find the tables in {destination}, so mount that folder in "
        "any container."
    ]
    needs += [f"BY HAND: run `{line}` where the server runs, before it starts." for line in lines]
    return needs if tables else []


def _manifest(session: Session, command: ServerCommand, files: dict[str, str]) -> dict[str, Any]:
    phase, environment = session.phases["verify"], session.run.environment
    checks = [each for each in session.checks.values() if each.attempt == phase.attempt]
    versions = [each.version for each in checks] + [e.version for e in session.launches.values()]
    ended_at = max((each.ended_at for each in checks), default=session.run.created_at)
    return {
        "format_version": FORMAT_VERSION,
        "created_by": f"rocmtune {__version__}",
        "measured_on": time.strftime("%Y-%m-%d", time.gmtime(ended_at)),
        "is_proven_faster": wording.verdict_of(session) is not None,
        "verdict": phase.verdict and dataclasses.asdict(phase.verdict),
        "accuracy_gate": command.run.accuracy and command.run.accuracy.model_dump(mode="json"),
        "projected_gain": wording.projected_gain(session),
        "hardware": hardware_text(environment),
        "device_kind": environment and environment.kind,
        "server_version": next(filter(None, versions), None),
        "holds_for": VerifyFacts.of(session).holds_for or {},
        "program": command.program,
        "folder": command.run.folder,
        "load": command.run.traffic.model_dump(),
        "limits_ms": command.run.limits_ms,
        "changes": TypeAdapter(list[Change]).dump_python(changes.in_play(session), mode="json"),
        "files": files,
    }


def _readme(session: Session, command: ServerCommand, manifest: dict[str, Any]) -> str:
    run, verdict, outcome = command.run, wording.verdict_of(session), wording.outcome_text(session)
    lines = [f"# {plain(run.model)}: {outcome}", ""]
    if verdict:
        label = descriptions.label_of(session, verdict.metric or "")
        sides = [
            f"{number_text(value)} {label} at {run.traffic.load_text(load or 0)}"
            for value, load in (
                (verdict.value, verdict.load),
                (verdict.baseline_value, verdict.baseline_load),
            )
        ]
        lines += [
            f"Measured on {manifest['measured_on']} in {verdict.pairs} alternating pairs of "
            f"launches, with {run.traffic.lengths_in_words}: {sides[0]}, against the baseline's "
            f"{sides[1]}. The interval allows for the pairs having been judged after each one, "
            f"and has at least {session.settings.confidence:.1%} confidence."
            + (f" Limits: {run.limits_text}." if run.limits_ms else ""),
            "",
            *(f"- {plain(line)}" for line in descriptions.sides_of(session, verdict)),
            "",
            "## Apply and roll back",
            "",
            "`./serve.sh` starts the server. Its tables are beside it, so move the folder whole.",
            "`./rollback.sh` starts the command that you gave. Nothing installed was changed.",
        ]
        if run.origin:
            source = plain(run.origin.name or "the text that you pasted")
            lines.append(f"`serve.patch` makes the same changes to {source}.")
    else:
        lines.append(
            "Keep what you run today: `serve.sh` and `rollback.sh` both start the baseline."
        )
    if shortage := wording.shortage_text(session):
        lines += ["", f"The session is incomplete: {shortage}."]
    lines += ["", "## Changes", ""]
    for change in changes.in_play(session):
        projected = f" (projected ~{change.projected:.3f}x)" if change.projected else ""
        lines.append(f"- {changes.state_text(change).upper()} {plain(change.name)}{projected}")
        lines += [f"  - {plain(detail)}" for detail in wording.change_details(change)]
    if not changes.in_play(session):
        lines.append("None was proposed.")
    lines += [
        "",
        "## It holds for",
        "",
    ]
    facts = {"Hardware": manifest["hardware"]}
    facts |= {command.adapter.title: manifest["server_version"], **manifest["holds_for"]}
    # The lines on the hardware and on the server have said these already.
    facts.pop("CPU", None)
    facts.pop("GPU", None)
    if manifest["server_version"]:
        facts.pop(run.framework, None)
    facts["Load"] = run.traffic.text
    facts["Weights"] = descriptions.weights_text(session)
    facts["Accuracy gate"] = run.accuracy and run.accuracy.text
    lines += [f"- {plain(f'{name}: {value}')}" for name, value in facts.items() if value]
    again = "rocmtune verify RUN.toml --change THIS_FOLDER"
    if verdict:
        lines += ["", f"Elsewhere `serve.sh` warns, and `{again}` measures it again."]
    lines += ["", "## Phases", ""]
    lines += [
        f"- {phase.name}: {phase.state}. {plain(phase.note or '')}"
        for phase in session.phases.values()
        if phase.name != "bundle"
    ]
    return "\n".join(lines) + "\n"
