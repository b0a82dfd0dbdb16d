"""Makes changes of tuned tables: a kernel session's, or an export that the operator names."""

import json
import shlex
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from rocmtune.core.backends import stack_exports
from rocmtune.core.backends.aiter.tables import activation_lines
from rocmtune.core.backends.export import Pick, picks_of
from rocmtune.core.errors import InputError
from rocmtune.core.io.files import make_folder, read_text, write_atomically
from rocmtune.core.kernels.runtime.winners_file import WINNERS_VARIABLE, read_winners
from rocmtune.core.profiles import headroom
from rocmtune.core.session import attention_choice
from rocmtune.core.session.optimization import FILES, Change
from rocmtune.core.session.ranking import LeaderboardCache
from rocmtune.core.session.records import Params
from rocmtune.core.session.state import API_BACKEND, Session
from rocmtune.core.tuning.kernels import csv_exports
from rocmtune.core.tuning.optimize.changes import BUILD_VARIABLE, TUNED_FOLDER

API = "winners"
_WINNERS_FILE = "best.csv"
_REBUILD = "export AITER_REBUILD"
# By the start of the variable that activates a table, what the log says when it is used.
_SIGNS = {
    "AITER_CONFIG_FMOE": ["[fused_moe] using", "kernelName1="],
    "AITER_CONFIG_": ["is tuned", FILES],
    "PYTORCH_TUNABLEOP_FILENAME": ["ResultEntry found for"],
    "VLLM_TUNED_CONFIG_FOLDER": [f"Using configuration from {FILES}"],
    "SGLANG_MOE_CONFIG_DIR": [f"Using MoE kernel config from {FILES}"],
    WINNERS_VARIABLE: ["is tuned as", FILES],
}


def of_session(kernels: Session, root: Path, busy_share: float) -> Iterator[Change]:
    """One for each kind of table that has a winner. Its files go under `root`."""
    names = [name for name in stack_exports.names_for(kernels) if name in stack_exports.LOADABLE]
    for name in (*names, API):
        consumers = (API_BACKEND,) if name == API else stack_exports.consumers_of(name)
        # Tiles alone would have to be copied into AITER, where the baseline would read them too.
        picks = [p for p in picks_of(kernels, *consumers) if p.discovery.consumer != "aiter_triton"]
        if not (winners := [pick for pick in picks if pick.winner]):
            continue
        files = f"{TUNED_FOLDER}/{name}"
        change = Change(name=f"{name} ({len(winners)} tuned)", source="kernels", params={})
        if name == "attention":
            standings = [pick.standing for pick in reversed(picks)]
            if not (chosen := attention_choice.choose(standings, kernels.settings.margin).params):
                continue
            change.name = f"attention={chosen['backend']}"
            change.params = {"--attention-backend": chosen["backend"]}
            # It has no sign in the log: vLLM names its choice only at debug level, and refuses to
            # start with a back end that it cannot use.
        else:
            change.files, change.params = files, _write(kernels, name, root / files)
            change.signs = [sign for pick in winners for sign in _signs_of(pick, change)]
        saving_us = headroom.saving_per_step_us(kernels, LeaderboardCache(kernels), consumers)
        if saving_us and (profile := kernels.profile):
            change.projected = 1 / (1 - busy_share * saving_us * profile.steps / profile.total_us)
        yield change


def _write(kernels: Session, name: str, folder: Path) -> Params:
    shutil.rmtree(folder, ignore_errors=True)
    make_folder(folder)
    if name == API:
        write_atomically(folder / _WINNERS_FILE, csv_exports.best_csv(kernels))
        return {WINNERS_VARIABLE: f"{FILES}/{_WINNERS_FILE}"}
    deployment = stack_exports.deployment_of(kernels, name, folder)
    for path, text in deployment.files.items():
        make_folder(path.parent)
        write_atomically(path, text)
    prepare(folder)
    return _variables_in(deployment.activation, folder)


def prepare(folder: Path) -> None:
    """Makes AITER ready for the tables in a change's folder. Raises if one is unsafe here."""
    for table in sorted(folder.glob("*.csv")):
        activation_lines.prepare(table)


def preparing_lines(folder: Path, named: str) -> list[str]:
    """The same for a shell script, where `named` is the folder as a word of that script."""
    scripts = sorted(folder.glob(f"*{activation_lines.SCRIPT_SUFFIX}"))
    return [f"python3 {named}/{shlex.quote(script.name)} || exit" for script in scripts]


def _signs_of(pick: Pick, change: Change) -> list[list[str]]:
    assert pick.winner is not None
    found = pick.discovery
    spec = pick.target.spec | found.spec
    sizes = f"M:{spec.get('M')}, N:{spec.get('N')}, K:{spec.get('K')}"
    if found.consumer == "aiter":
        # A shape that is padded up to the row uses it too.
        return [
            [sizes if "B" in spec else f"padded_M: {sizes.removeprefix('M:')} ", "is tuned", FILES]
        ]
    if found.consumer == "aiter_moe":
        return [["[fused_moe] using", repr(pick.winner.params.get("kernelName1"))]]
    if found.consumer == "tunableop":
        return [[f"ResultEntry found for {found.spec['table']}"]]
    if found.consumer == "moe_json":
        return [[*_general_signs(change.params)[0], str(found.facts["file"])]]
    return [[f"shape is {sizes} ", "is tuned as", FILES]]


def _general_signs(params: Params) -> list[list[str]]:
    signs = (next((s for p, s in _SIGNS.items() if n.startswith(p)), None) for n in params)
    return list(map(list, dict.fromkeys(map(tuple, filter(None, signs)))))


def of_export(path: Path, number: int) -> tuple[Change, dict[str, bytes]]:
    """From `export --format stack`'s folder, or a `best` CSV; with the files to copy."""
    params: Params
    if path.is_dir():
        script = path / stack_exports.ACTIVATION_FILE
        if not script.is_file():
            raise InputError(f"{path} is neither a bundle nor from `export --format stack`")
        lines = [line.removeprefix("# once: ") for line in read_text(script).splitlines()]
        if any(line.startswith("cp ") for line in lines):
            raise InputError(
                f"{script} needs a file copied into AITER's package, which the baseline would read "
                "too; tune without those winners: rocmtune prune DIR provider=triton"
            )
        params, files = _variables_in(lines, path), contents_of(path)
        if not any(FILES in str(value) for value in params.values()):
            raise InputError(f"{script} names no file in {path}; was the folder moved?")
    else:
        read_winners(path)
        params, files = (
            {WINNERS_VARIABLE: f"{FILES}/{_WINNERS_FILE}"},
            {_WINNERS_FILE: path.read_bytes()},
        )
    change = Change(name=path.resolve().name, source="operator", params=params)
    change.files, change.signs = f"{TUNED_FOLDER}/given-{number}", _general_signs(params)
    return change, files


def contents_of(folder: Path) -> dict[str, bytes]:
    """Without the intermediate files of AITER's builds, and the links to its prebuilt modules."""
    paths = {file.relative_to(folder): file for file in sorted(folder.rglob("*")) if file.is_file()}
    return {
        str(name): file.read_bytes()
        for name, file in paths.items()
        if "build" not in name.parts[:-1] and not (file.is_symlink() and file.suffix == ".so")
    }


def _variables_in(activation: Iterable[str], folder: Path) -> Params:
    found: Params = {}
    for line in activation:
        if line.startswith(_REBUILD):
            # Exports of release 0.1 have this line, which would change the baseline's AITER too.
            found[BUILD_VARIABLE] = f"{FILES}/modules"
        elif line.startswith("export "):
            try:
                name, _, value = shlex.split(line)[1].partition("=")
            except (ValueError, IndexError):
                raise InputError(f"{folder}: cannot read the line {json.dumps(line)}") from None
            for spelling in (folder.resolve(), folder.absolute()):
                value = value.replace(str(spelling), FILES)
            found[name] = value
    return found
