"""Each export to a stack, by its name on the command line."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rocmtune.core.backends.aiter import export
from rocmtune.core.backends.export import FILE_SUFFIXES, Deployment, Pick, picks_of
from rocmtune.core.backends.inductor import export as inductor
from rocmtune.core.backends.triton_moe import export as moe
from rocmtune.core.backends.tunableop import export as tunableop
from rocmtune.core.backends.vllm_attention import export as attention
from rocmtune.core.errors import InputError
from rocmtune.core.io.files import read_text
from rocmtune.core.session.state import Session

EVERYTHING = "stack"
PROFILE = "aiter-profile"
ACTIVATION_FILE = "activate.sh"
UNCHECKED = "this export was not tried in a new process, nor at the token counts in between"
_ONCE = "cp "


@dataclass(frozen=True)
class _Format:
    consumers: Sequence[str]
    make: Callable[[Session, Sequence[Pick], Path], Deployment]


_FORMATS = {
    "aiter": _Format(export.CONSUMERS, export.tables),
    "tunableop": _Format(tunableop.CONSUMERS, tunableop.results),
    "moe": _Format(moe.CONSUMERS, moe.configs),
    "attention": _Format(attention.CONSUMERS, attention.flag),
    "inductor": _Format(inductor.CONSUMERS, inductor.lookup_table),
    PROFILE: _Format(export.CONSUMERS, export.profiles),
}
NAMES = (EVERYTHING, *_FORMATS)
LOADABLE = tuple(name for name in _FORMATS if name != PROFILE)


def consumers_of(name: str) -> Sequence[str]:
    return _FORMATS[name].consumers


def names_for(session: Session) -> list[str]:
    consumers = {session.backend_name_of(t) for t in session.targets.values() if not t.pruned}
    names = [name for name, each in _FORMATS.items() if consumers & set(each.consumers)]
    return [EVERYTHING, *names] if names else []


def checkable_in(session: Session, name: str) -> list[str]:
    """The tables in that export which have a winner, and so can be tried in a new process."""
    return [
        each
        for each in ("aiter", "tunableop", "moe")
        if name in (each, EVERYTHING)
        and any(pick.winner for pick in picks_of(session, *_FORMATS[each].consumers))
    ]


def deployment_of(session: Session, name: str, output: Path) -> Deployment:
    if name not in names_for(session):
        if session.state != "finished" and not (session.discoveries or session.trials):
            raise InputError("the session has no results yet")
        instead = ", ".join(names_for(session))
        raise InputError(
            f"no target of this session was tuned on the kernels that --format {name} configures; "
            + (f"it has {instead}" if instead else "--stack chooses them, on a GPU")
        )
    output = output.absolute()
    if name != EVERYTHING:
        return _one(session, name, output)
    if output.suffix.lower() in FILE_SUFFIXES:
        raise InputError(f"--format {EVERYTHING} writes several files; give a folder as the output")
    whole = Deployment()
    for each in [n for n in names_for(session) if n in LOADABLE]:
        part = _one(session, each, output)
        if each == "inductor":
            part.activation = [
                f"# {line}" for line in ("in Python, before compiling:", *part.activation)
            ]
        whole.include(part)
    if once := [line for line in whole.activation if line.startswith(_ONCE)]:
        whole.warnings.append(
            f"{ACTIVATION_FILE} leaves {len(once)} of these lines for you to run once"
        )
    script = output / ACTIVATION_FILE
    whole.files = {script: _script_of(whole.activation, script), **whole.files}
    return whole


def _script_of(activation: Sequence[str], path: Path) -> str:
    """For every start, so it copies nothing. Another session's tables stay active."""
    lines = [f"# once: {line}" if line.startswith(_ONCE) else line for line in activation]
    ours = {line.partition("=")[0] for line in lines}
    earlier = read_text(path).splitlines() if path.is_file() else []
    kept = [e for e in earlier if e.strip() and e[0] != "#" and e.partition("=")[0] not in ours]
    return "".join(f"{line}\n" for line in (*kept, *lines))


def _one(session: Session, name: str, output: Path) -> Deployment:
    picks = picks_of(session, *_FORMATS[name].consumers)
    deployment = _FORMATS[name].make(session, picks, output)
    if name != PROFILE and not any(pick.winner for pick in picks):
        deployment.warnings.append(f"{name}: no confirmed win or pin, so nothing new will run")
    return deployment
