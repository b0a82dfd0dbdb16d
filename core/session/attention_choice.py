"""The choice of one attention back end for all shapes, which is all that a server can take."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rocmtune.core.session.ranking import Leaderboard
from rocmtune.core.session.records import Trial
from rocmtune.core.session.state import Session

BACKEND_NAME = "vllm_attention"
TRITON = "TRITON_ATTN"
"""A trial that names no back end has tiles for this one."""


@dataclass(frozen=True)
class Choice:
    """A choice is the back end to export, with warnings about the shapes where it is behind."""

    backend: str | None
    """This is None if the server's own choice stays, with the tiles that it has."""
    doubts: list[str]
    trials: dict[int, Trial] = field(default_factory=dict)
    """By target, this holds the trial that stands for that back end, unless the baseline does."""


def choose(session: Session, leaderboards: Sequence[Leaderboard]) -> Choice:
    """Returns a pinned back end, or else one that wins somewhere and is behind nowhere."""
    winners = [(each.replacement, each.target) for each in leaderboards if each.replacement]
    doubts = []
    for winner, target in sorted(winners, key=lambda pair: not pair[0].pinned):
        backend = backend_of(winner)
        best = [(each, _best_on(session, each, backend)) for each in leaderboards if each.measured]
        losses = [each.target.name for each, trial in best if _is_behind(session, each, trial)]
        doubt = [f"{backend} leads at {target.name} and not at {name}" for name in losses[:1]]
        if winner.pinned or not losses:
            rivals = {each.target.id: t for each, t in best if t and not t.is_baseline}
            return Choice(backend, doubt, rivals)
        doubts += [f"{doubt[0]}, so vLLM's own choice stays; a server's session can weigh the two"]
    return Choice(None, list(dict.fromkeys(doubts)))


def backend_of(rival: Trial) -> str:
    return str(rival.params.get("backend", TRITON))


def _best_on(session: Session, leaderboard: Leaderboard, backend: str) -> Trial | None:
    if leaderboard.replacement and backend_of(leaderboard.replacement) == backend:
        return leaderboard.replacement
    found = session.discoveries.get(leaderboard.target.id)
    if found and found.spec.get("today") == backend:
        return leaderboard.baseline
    rivals = (trial for trial in leaderboard.ranked if not trial.is_baseline)
    return next((trial for trial in rivals if backend_of(trial) == backend), None)


def _is_behind(session: Session, leaderboard: Leaderboard, trial: Trial | None) -> bool:
    if trial is None or trial.is_baseline:
        return trial is None
    speedup = leaderboard.speedup_of(trial)
    if verdict := leaderboard.verdicts.get(trial.id):
        # A confirmation's figure is surer than the search's.
        speedup = None if verdict.disturbance or verdict.outcome == "slower" else verdict.speedup
    return speedup is None or speedup < 1 - session.settings.margin
