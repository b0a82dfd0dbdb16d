"""The choice of one attention back end for all shapes, which is all that a server can take."""

from collections.abc import Sequence
from dataclasses import dataclass

from rocmtune.core.session.ranking import Leaderboard
from rocmtune.core.session.records import Params

BACKEND_NAME = "vllm_attention"


@dataclass(frozen=True)
class Choice:
    """A choice is the back end to export, with warnings about the shapes where it is behind."""

    params: Params | None
    """This is None if the server's own choice stays."""
    doubts: list[str]


def choose(leaderboards: Sequence[Leaderboard], margin: float) -> Choice:
    """Returns a pinned back end, or else one that wins somewhere and is behind nowhere."""
    winners = [(each.replacement, each.target) for each in leaderboards if each.replacement]
    doubts = []
    for winner, target in sorted(winners, key=lambda pair: not pair[0].pinned):
        losses = [
            each.target.name for each in leaderboards if _is_behind(each, winner.params, margin)
        ]
        doubt = [
            f"{winner.params['backend']} leads at {target.name} and not at {name}"
            for name in losses[:1]
        ]
        if winner.pinned or not losses:
            return Choice(winner.params, doubt)
        doubts += [f"{doubt[0]}, so vLLM's own choice stays; a server's session can weigh the two"]
    return Choice(None, doubts)


def _is_behind(leaderboard: Leaderboard, params: Params, margin: float) -> bool:
    trial = next((trial for trial in leaderboard.ranked if trial.params == params), None)
    speedup = leaderboard.speedup_of(trial) if trial else None
    if trial and (verdict := leaderboard.verdicts.get(trial.id)):
        # A confirmation's figure is surer than the search's.
        speedup = None if verdict.disturbance or verdict.outcome == "slower" else verdict.speedup
    return bool(leaderboard.measured) and (speedup is None or speedup < 1 - margin)
