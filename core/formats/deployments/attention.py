"""The flag that selects vLLM's attention back end, which is one choice for every shape."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from rocmtune.core.formats.deployments.deployment import Deployment, Pick, file_at
from rocmtune.core.session.records import Params
from rocmtune.core.session.state import Session

CONSUMERS = ("vllm_attention",)


def flag(session: Session, picks: Sequence[Pick], output: Path) -> Deployment:
    """A pin decides. Otherwise a back end must win somewhere and be behind nowhere."""
    path, warnings = file_at(output, "attention.txt"), []
    for pick in reversed(picks):
        if pick.winner is None:
            continue
        name = str(pick.winner.params["backend"])
        losses = [p for p in picks if _is_behind(p, pick.winner.params, session.settings.margin)]
        if pick.winner.pinned or not losses:
            words = f"--attention-backend {shlex.quote(name)}"
            return Deployment({path: f"{words}\n"}, [f"# add to `vllm serve`: {words}"])
        warnings.append(
            f"{name} wins at {pick.target.name} and not at {losses[0].target.name}, so vLLM's own "
            "choice stays; a server's session can weigh the two under your load"
        )
    return Deployment({path: ""}, [], warnings)


def _is_behind(pick: Pick, params: Params, margin: float) -> bool:
    standing = pick.standing
    trial = next((trial for trial in standing.ranked if trial.params == params), None)
    speedup = standing.speedup_of(trial) if trial else None
    return bool(standing.measured) and (speedup is None or speedup < 1 - margin)
