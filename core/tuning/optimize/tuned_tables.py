"""The changes that load tuned tables: a kernel session's, or an export that the operator names."""

import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from rocmtune.core.backends import activation, registry, stack_exports
from rocmtune.core.backends.export import Export, results_of
from rocmtune.core.errors import InputError
from rocmtune.core.kernels.runtime.winners_file import WINNERS_VARIABLE, read_winners
from rocmtune.core.profiles import headroom
from rocmtune.core.session.optimization import FILES, Change
from rocmtune.core.session.ranking import LeaderboardCache
from rocmtune.core.session.records import Params
from rocmtune.core.session.state import API_BACKEND, Session
from rocmtune.core.tuning.kernels import csv_exports
from rocmtune.core.tuning.optimize.changes import TUNED_FOLDER

_API_NAME = "winners"
_WINNERS_FILE = "best.csv"
_WINNERS_PARAMS: Params = {WINNERS_VARIABLE: f"{FILES}/{_WINNERS_FILE}"}
_WINNERS_PATTERN = ["is tuned as", FILES]


def of_session(kernels: Session, root: Path, busy_share: float) -> Iterator[Change]:
    """Yields a change for each format that has a winner, and writes its files under `root`."""
    changes = [
        (_of_format(kernels, name, root), stack_exports.results_in(kernels, name))
        for name in stack_exports.loadable_in(kernels)
    ]
    changes.append((_of_the_api(kernels, root), results_of(kernels, API_BACKEND)))
    for change, results in changes:
        if change is None:
            continue
        winning = {result.target.id for result in results if result.winner}
        saving_us = headroom.saving_per_step_us(kernels, LeaderboardCache(kernels), winning)
        if saving_us and (profile := kernels.profile):
            change.projected = 1 / (1 - busy_share * saving_us * profile.steps / profile.total_us)
        yield change


def _of_format(kernels: Session, name: str, root: Path) -> Change | None:
    winners = [
        (registry.backend(str(kernels.backend_name_of(result.target))), result)
        for result in stack_exports.results_in(kernels, name)
        if result.winner
    ]
    if not winners:
        return None
    folder = root / TUNED_FOLDER / name
    # An export keeps what it finds in its output, which here would be an earlier attempt's.
    shutil.rmtree(folder, ignore_errors=True)
    export = stack_exports.export_of(kernels, name, folder)
    if not export.env:
        title = f"{name}={' '.join(export.flags.values())}"
        return (
            Change(name=title, source="kernels", params={**export.flags}) if export.flags else None
        )
    export.write_files()
    prepare(folder)
    return Change(
        name=f"{name} ({len(winners)} tuned)",
        source="kernels",
        params={**_relocatable(export.env, folder), **export.flags},
        files=f"{TUNED_FOLDER}/{name}",
        signs=[
            each for backend, result in winners for each in backend.log_patterns(result, export)
        ],
    )


def _of_the_api(kernels: Session, root: Path) -> Change | None:
    """Returns the change that gives a server which calls the Python API the built-in winners."""
    specs = [result.target.spec for result in results_of(kernels, API_BACKEND) if result.winner]
    if not specs:
        return None
    folder = root / TUNED_FOLDER / _API_NAME
    shutil.rmtree(folder, ignore_errors=True)
    Export({folder / _WINNERS_FILE: csv_exports.best_csv(kernels)}).write_files()
    return Change(
        name=f"{_API_NAME} ({len(specs)} tuned)",
        source="kernels",
        params=dict(_WINNERS_PARAMS),
        files=f"{TUNED_FOLDER}/{_API_NAME}",
        signs=[
            [
                f"shape is M:{spec.get('M')}, N:{spec.get('N')}, K:{spec.get('K')} ",
                *_WINNERS_PATTERN,
            ]
            for spec in specs
        ],
    )


def prepare(folder: Path) -> None:
    """Readies the libraries for the tables in a change's folder. Raises if one is unsafe here."""
    for export_format in registry.export_formats().values():
        if export_format.prepare:
            export_format.prepare(folder)


def preparing_lines(folder: Path, named: str) -> list[str]:
    """Returns shell that does what `prepare` does. `named` is the folder as a word of shell."""
    scripts = sorted(folder.glob(f"*{activation.SCRIPT_SUFFIX}"))
    return [f"python3 {named}/{shlex.quote(script.name)} || exit" for script in scripts]


def of_export(path: Path, number: int) -> tuple[Change, dict[str, bytes]]:
    """Returns the change of `export --format stack`'s folder or of a `best` CSV, and its files."""
    if path.is_dir():
        script = path / activation.SCRIPT_NAME
        if not script.is_file():
            raise InputError(f"{path} is neither a bundle nor from `export --format stack`")
        params, files = _relocatable(activation.read_variables(script), path), contents_of(path)
        flags = activation.read_flags(script)
        if flags and not params:
            return Change(name=path.resolve().name, source="operator", params={**flags}), {}
        params |= flags
        if params.pop("AITER_REBUILD", None) is not None:
            # Exports of release 0.1 set this, which would change the baseline's AITER too.
            params["AITER_JIT_DIR"] = f"{FILES}/modules"
        if not any(FILES in str(value) for value in params.values()):
            raise InputError(f"{script} names no file in {path}; was the folder moved?")
    else:
        read_winners(path)
        params, files = dict(_WINNERS_PARAMS), {_WINNERS_FILE: path.read_bytes()}
    change = Change(name=path.resolve().name, source="operator", params=params)
    change.files, change.signs = f"{TUNED_FOLDER}/given-{number}", _log_patterns_of(params)
    return change, files


def _log_patterns_of(variables: Iterable[str]) -> list[list[str]]:
    """Returns, without repeats, what a server logs when it uses a table that a variable names."""
    known = {WINNERS_VARIABLE: _WINNERS_PATTERN}
    for backend in registry.backends().values():
        known |= backend.log_patterns_by_variable
    patterns: list[list[str]] = []
    for variable in variables:
        prefix = max(filter(variable.startswith, known), key=len, default=None)
        if prefix and known[prefix] not in patterns:
            patterns.append(list(known[prefix]))
    return patterns


def contents_of(folder: Path) -> dict[str, bytes]:
    """Returns a folder's files, without what was built from them, or links to built modules."""
    paths = {file.relative_to(folder): file for file in sorted(folder.rglob("*")) if file.is_file()}
    return {
        str(name): file.read_bytes()
        for name, file in paths.items()
        if {"build", "__pycache__"}.isdisjoint(name.parts[:-1])
        if not (file.is_symlink() and file.suffix == ".so")
    }


def _relocatable(variables: Mapping[str, str], folder: Path) -> Params:
    """Returns the variables with a placeholder for the folder, so that its files can be moved."""
    return {
        name: value.replace(str(folder.resolve()), FILES).replace(str(folder.absolute()), FILES)
        for name, value in variables.items()
    }
