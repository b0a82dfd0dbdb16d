"""What every export to a stack starts from, and what it gives."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.session import layer_moves, ranking
from rocmtune.core.session.ranking import Leaderboard
from rocmtune.core.session.records import Discovery, Target, Trial
from rocmtune.core.session.state import Session

FILE_SUFFIXES = (".csv", ".json", ".txt", ".sh")


@dataclass(frozen=True)
class Pick:
    standing: Leaderboard
    discovery: Discovery
    winner: Trial | None
    """What is exported: a pin or a confirmed win, or a tie in a layer that moves as a whole."""

    @property
    def target(self) -> Target:
        return self.standing.target

    def time_us_of(self, trial: Trial | None) -> float:
        return self.standing.value_of(trial) or 0.0


@dataclass
class Deployment:
    files: dict[Path, str] = field(default_factory=dict)
    activation: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    reach: dict[int, Callable[[], list[int]]] = field(default_factory=dict)
    """By the target of each winner that it holds, a function that lists other token counts to check
    that winner at. Finding them takes time, which an export that is not checked can save."""

    def include(self, other: "Deployment") -> None:
        self.files |= other.files
        self.activation += [line for line in other.activation if line not in self.activation]
        self.warnings += other.warnings
        self.reach |= other.reach


def picks_of(session: Session, *consumers: str) -> list[Pick]:
    """In rising order of their claim to a key that several share: pins, then larger shapes."""
    standings = [
        ranking.leaderboard_of(session, target)
        for target in session.targets.values()
        if session.backend_name_of(target) in consumers and not target.pruned
    ]
    moves = layer_moves.decide(session, standings)
    picks = [
        Pick(
            each,
            session.discoveries.get(each.target.id) or Discovery(),
            moves.rows.get(each.target.id, each.replacement),
        )
        for each in standings
    ]
    return sorted(
        picks, key=lambda p: (bool(p.winner and p.winner.pinned), int(p.target.spec.get("M", 0)))
    )


def file_at(output: Path, usual_name: str) -> Path:
    """`output` is the file if it has the file's suffix, and otherwise a folder for it."""
    suffix = Path(usual_name).suffix
    if output.is_dir() or output.suffix.lower() not in FILE_SUFFIXES:
        return output / plain_name(usual_name)
    if output.suffix.lower() != suffix:
        raise InputError(f"this export is a {suffix} file; name one, or a folder")
    return output


def plain_name(name: str) -> str:
    """A name from a session, which must not lead out of the folder."""
    if Path(name).name != name or name.startswith(".") or not name.isprintable():
        raise InputError(f"the session names the file {name!r}, which is no plain name")
    return name


def exported(variable: str, value: object) -> str:
    return f"export {variable}={shlex.quote(str(value))}"
