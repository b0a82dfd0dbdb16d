"""A server has one attention back end for every shape, so a win on one shape may be of no use."""

from collections.abc import Sequence
from dataclasses import dataclass

from rocmtune.core.session.ranking import Leaderboard
from rocmtune.core.session.records import Params

BACKEND_NAME = "vllm_attention"


@dataclass(frozen=True)
class Choice:
    params: Params | None
    """None where the server's own choice stays."""
    doubts: list[str]


def choose(standings: Sequence[Leaderboard], margin: float) -> Choice:
    """A pin decides. Otherwise a back end must win somewhere and be behind nowhere."""
    winners = [(each.replacement, each.target) for each in standings if each.replacement]
    doubts = []
    for winner, target in sorted(winners, key=lambda pair: not pair[0].pinned):
        losses = [each.target.name for each in standings if _is_behind(each, winner.params, margin)]
        doubt = [
            f"{winner.params['backend']} leads at {target.name} and not at {name}"
            for name in losses[:1]
        ]
        if winner.pinned or not losses:
            return Choice(winner.params, doubt)
        doubts += [f"{doubt[0]}, so vLLM's own choice stays; a server's session can weigh the two"]
    return Choice(None, doubts)


def _is_behind(standing: Leaderboard, params: Params, margin: float) -> bool:
    trial = next((trial for trial in standing.ranked if trial.params == params), None)
    speedup = standing.speedup_of(trial) if trial else None
    if trial and (verdict := standing.verdicts.get(trial.id)):
        # A confirmation's figure is surer than the search's.
        speedup = None if verdict.disturbance or verdict.outcome == "slower" else verdict.speedup
    return bool(standing.measured) and (speedup is None or speedup < 1 - margin)
