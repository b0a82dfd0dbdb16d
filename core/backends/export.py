"""An export to a stack: the results that it starts from, and the files and steps that it gives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rocmtune.core.backends import activation
from rocmtune.core.backends.activation import Step
from rocmtune.core.errors import InputError
from rocmtune.core.io.files import make_folder, write_atomically
from rocmtune.core.session import layer_moves, ranking
from rocmtune.core.session.ranking import Leaderboard
from rocmtune.core.session.records import Discovery, Params, Target, Trial
from rocmtune.core.session.state import Session

FILE_SUFFIXES = (".csv", ".json", ".txt", ".sh")
REACH = 1.5
"""A winner holds for the token counts within this factor of its own, unless another is nearer."""


@dataclass(frozen=True)
class TargetResult:
    """A result holds what a session found out about one target."""

    leaderboard: Leaderboard
    discovery: Discovery
    winner: Trial | None
    """This trial is exported: a pin, a confirmed win, or a tie in a layer that moves as a whole."""

    @property
    def target(self) -> Target:
        return self.leaderboard.target

    def time_us_of(self, trial: Trial | None) -> float:
        """Returns the trial's time, or 0 if it has none."""
        return self.leaderboard.value_of(trial) or 0.0


@dataclass
class Export:
    """An export holds the files to write, and the steps that make a stack load them.

    Making one writes nothing. Text for a shell or a program is rendered from its steps.
    """

    files: dict[Path, str] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    nearby_counts: dict[int, Callable[[], list[int]]] = field(default_factory=dict)
    """By the id of each target whose winner can be checked, this holds a function that lists the
    other token counts to check it at. That takes time, which an unchecked export saves."""

    @property
    def lines(self) -> list[str]:
        """These are the lines that a user runs to make the stack load the files."""
        return activation.lines_of(self.steps)

    @property
    def env(self) -> dict[str, str]:
        """These are the environment variables that the stack needs."""
        return activation.variables_of(self.steps)

    @property
    def flags(self) -> dict[str, str]:
        """These are the flags that the server's command needs."""
        return activation.flags_of(self.steps)

    def include(self, other: "Export") -> None:
        """Adds another export to this one. A step that both have is taken once."""
        self.files |= other.files
        self.steps += [step for step in other.steps if step not in self.steps]
        self.warnings += other.warnings
        self.nearby_counts |= other.nearby_counts

    def write_files(self) -> None:
        """Writes the files without keeping what they replace, so the folder must be our own."""
        for path, text in self.files.items():
            make_folder(path.parent)
            write_atomically(path, text)


@dataclass(frozen=True)
class ExportFormat:
    """A format is one choice of `export --format`, for the backends that list it."""

    name: str
    make: Callable[[Session, Sequence[TargetResult], Path], Export]
    """This makes the export from its backends' results. The path is of a file or a folder."""
    is_loadable: bool = True
    """If true, a stack loads its files, and `--format stack` includes them."""
    is_checked: bool = False
    """If true, `export` first tries the winners in `nearby_counts` in a new process."""
    prepare: Callable[[Path], None] | None = None
    """This readies the library for a folder of such files, and raises InputError if one is unsafe
    here. It does what the export's scripts do, without running a file that someone else wrote."""
    providers: tuple[str, ...] = ()
    """If it names any, it holds only these providers' winners, and no other format does."""
    position: int = 60
    """Formats are listed, and their steps are joined, in rising order of this number."""


def results_of(session: Session, *backend_names: str) -> list[TargetResult]:
    """Returns the results of the unpruned targets that those backends run.

    Where several share an entry of a table, the later one has the better claim to it: pins come
    last, and otherwise larger shapes come after smaller ones.
    """
    leaderboards = [
        ranking.leaderboard_of(session, target)
        for target in session.targets.values()
        if session.backend_name_of(target) in backend_names and not target.pruned
    ]
    moves = layer_moves.decide(session, leaderboards)
    results = [
        TargetResult(
            each,
            session.discoveries.get(each.target.id) or Discovery(),
            moves.rows.get(each.target.id, each.replacement),
        )
        for each in leaderboards
    ]
    return sorted(
        results, key=lambda r: (bool(r.winner and r.winner.pinned), int(r.target.spec.get("M", 0)))
    )


def reach_of(tokens: int, measured: Sequence[int]) -> range:
    """Returns the token counts that get a winner: those near it, unless another count is nearer."""
    lowest = [math.ceil(tokens / REACH), *((n + tokens) // 2 + 1 for n in measured if n < tokens)]
    highest = [int(tokens * REACH), *((n + tokens) // 2 for n in measured if n > tokens)]
    return range(max(lowest), min(highest) + 1)


def nearby_counts(
    result: TargetResult,
    results: Sequence[TargetResult],
    gets_entry: Callable[[int], bool],
    count_of: Callable[[TargetResult], int] = lambda result: int(result.target.spec["M"]),
) -> Callable[[], list[int]]:
    """Returns a function that lists other token counts at which a stack uses a winner's entry.

    They are the lowest and the highest such count within a factor of two of the winner's, and the
    counts of the same layer's other targets among `results`.
    """

    def counts() -> list[int]:
        own = count_of(result)
        reached = [n for n in range(own // 2 + 1, 2 * own + 1) if n != own and gets_entry(n)]
        others = {count_of(each) for each in results if _layer_of(each) == _layer_of(result)}
        return sorted({*reached[:1], *reached[-1:], *others.intersection(reached)})

    return counts


def _layer_of(result: TargetResult) -> Params:
    return {name: value for name, value in result.target.spec.items() if name not in ("M", "token")}


def file_at(output: Path, usual_name: str) -> Path:
    """Returns `output` if it has the usual name's suffix, and otherwise that name inside it."""
    suffix = Path(usual_name).suffix
    if output.is_dir() or output.suffix.lower() not in FILE_SUFFIXES:
        return output / plain_name(usual_name)
    if output.suffix.lower() != suffix:
        raise InputError(f"this export is a {suffix} file; name one, or a folder")
    return output


def plain_name(name: str) -> str:
    """Returns a file name from a session, and raises InputError if it could leave its folder."""
    if Path(name).name != name or name.startswith(".") or not name.isprintable():
        raise InputError(f"the session names the file {name!r}, which is no plain name")
    return name
