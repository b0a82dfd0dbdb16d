"""A session's exports to a stack, by their names on the command line.

The functions here import the backends, so a program that must start quickly calls them late.
"""

from dataclasses import replace
from pathlib import Path

from rocmtune.core.backends import activation, registry
from rocmtune.core.backends.export import FILE_SUFFIXES, Export, TargetResult, results_of
from rocmtune.core.errors import InputError
from rocmtune.core.session.state import API_BACKEND, Session

EVERYTHING = "stack"
"""This format writes every other one that a stack loads, with a script that activates them all."""
UNCHECKED = "this export was not tried in a new process, nor at the token counts in between"


def names() -> list[str]:
    """Returns the name of every format that is exported to a stack."""
    return [EVERYTHING, *registry.export_formats()]


def names_for(session: Session) -> list[str]:
    """Returns the names of the formats that have a target in this session."""
    in_use = {session.backend_name_of(t) for t in session.targets.values() if not t.pruned}
    if not in_use - {None, API_BACKEND}:
        return []  # The backends need not be imported.
    tried = {trial.provider for trial in session.trials.values()}
    found = [
        each.name
        for each in registry.export_formats().values()
        if in_use & set(backends_of(each.name))
        if not each.providers or not tried.isdisjoint(each.providers)
    ]
    return [EVERYTHING, *found] if found else []


def loadable_in(session: Session) -> list[str]:
    """Returns the names of the session's formats that `--format stack` is made of."""
    formats = registry.export_formats()
    return [name for name in names_for(session) if name in formats and formats[name].is_loadable]


def checkable_in(session: Session, name: str) -> list[str]:
    """Returns the formats in that export that have a winner to try in a new process."""
    return [
        each.name
        for each in registry.export_formats().values()
        if each.is_checked
        and name in (each.name, EVERYTHING)
        and any(result.winner for result in results_in(session, each.name))
    ]


def backends_of(name: str) -> list[str]:
    """Returns the names of the backends whose winners a format holds."""
    return [
        backend.name
        for backend in registry.backends().values()
        if any(each.name == name for each in backend.export_formats)
    ]


def results_in(session: Session, name: str) -> list[TargetResult]:
    """Returns the results of a format's targets. Raises InputError if their facts are damaged."""
    backend_names = backends_of(name)
    for found in session.discoveries.values():
        if found.consumer and found.consumer in backend_names:
            registry.backend(found.consumer).facts_model.of(found)
    return [
        replace(result, winner=None)
        if result.winner and not _holds(name, result.winner.provider)
        else result
        for result in results_of(session, *backend_names)
    ]


def _holds(name: str, provider: str) -> bool:
    formats = registry.export_formats()
    owners = [each.name for each in formats.values() if provider in each.providers]
    return name in owners if owners or formats[name].providers else True


def export_of(session: Session, name: str, output: Path) -> Export:
    """Returns the session's export in that format, for the file or folder `output`.

    Nothing is written. Raises InputError if the session has no target of that format.
    """
    if name not in names_for(session):
        if session.state != "finished" and not (session.discoveries or session.trials):
            raise InputError("the session has no results yet")
        instead = ", ".join(names_for(session))
        raise InputError(
            f"no target of this session was tuned on the kernels that --format {name} configures; "
            + (f"it has {instead}" if instead else "--stack chooses them, on a GPU")
        )
    output = output.absolute()
    return _everything(session, output) if name == EVERYTHING else _one(session, name, output)


def _everything(session: Session, folder: Path) -> Export:
    if folder.suffix.lower() in FILE_SUFFIXES:
        raise InputError(f"--format {EVERYTHING} writes several files; give a folder as the output")
    whole = Export()
    for name in loadable_in(session):
        whole.include(_one(session, name, folder))
    whole.steps = activation.for_shell(whole.steps)
    if once := activation.lines_of(step for step in whole.steps if step.kind == "once"):
        whole.warnings.append(
            f"{activation.SCRIPT_NAME} leaves {len(once)} of these lines for you to run once"
        )
    script = folder / activation.SCRIPT_NAME
    whole.files = {script: activation.script_text(whole.steps, script), **whole.files}
    return whole


def _one(session: Session, name: str, output: Path) -> Export:
    export_format, results = registry.export_formats()[name], results_in(session, name)
    export = export_format.make(session, results, output)
    if export_format.is_loadable and not any(result.winner for result in results):
        export.warnings.append(f"{name}: no confirmed win or pin, so nothing new will run")
    return export
