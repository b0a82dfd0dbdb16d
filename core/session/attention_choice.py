"""The choice of an attention back end for all the shapes that one flag of a server's governs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from rocmtune.core.session.ranking import Leaderboard
from rocmtune.core.session.records import Params, Trial
from rocmtune.core.session.state import Session

BACKEND_NAMES = {"vllm": "vllm_attention", "sglang": "sglang_attention"}
TRITON_BACKENDS = {"vllm": "TRITON_ATTN", "sglang": "triton"}
"""A trial that names no back end has tiles for its stack's entry here."""


@dataclass(frozen=True)
class Choice:
    """A choice is the back end to give a flag, with warnings of the shapes where it is behind."""

    flag: str
    backend: str | None
    """This is None if the server's own choice stays, with the tiles that it has."""
    doubts: list[str]
    trials: dict[int, Trial] = field(default_factory=dict)
    """By target, this holds the trial that stands for that back end, unless the baseline does."""
    is_a_change: bool = False
    """The server runs another back end today, at one of the shapes at least."""


def flag_of(stack: str, spec: Params) -> str:
    """Returns the flag that selects the back end of a shape. SGLang has one for each phase."""
    if stack == "vllm":
        return "--attention-backend"
    return "--decode-attention-backend" if spec["M"] == 1 else "--prefill-attention-backend"


def backend_of(rival: Trial, stack: str) -> str:
    return str(rival.params.get("backend", TRITON_BACKENDS[stack]))


def choose(session: Session, leaderboards: Sequence[Leaderboard]) -> list[Choice]:
    """Returns a choice for each flag that governs any of these targets. Others are ignored."""
    stacks = {name: stack for stack, name in BACKEND_NAMES.items()}
    governed: dict[tuple[str, str], list[Leaderboard]] = defaultdict(list)
    for each in leaderboards:
        if stack := stacks.get(session.backend_name_of(each.target) or ""):
            governed[stack, flag_of(stack, each.target.spec)].append(each)
    for its in governed.values():
        # Where two back ends would both do, the larger shape decides, whoever is asking.
        its.sort(key=lambda each: (int(each.target.spec["M"]), each.target.id), reverse=True)
    return [_choose(session, stack, flag, its) for (stack, flag), its in sorted(governed.items())]


def _choose(session: Session, stack: str, flag: str, leaderboards: Sequence[Leaderboard]) -> Choice:
    """Returns a pinned back end, or else one that wins somewhere and is behind nowhere."""
    winners = [(each.replacement, each.target) for each in leaderboards if each.replacement]
    measured, doubts = [each for each in leaderboards if each.measured], []
    for winner, target in sorted(winners, key=lambda pair: not pair[0].pinned):
        backend = backend_of(winner, stack)
        best = [(each, _best_on(session, each, stack, backend)) for each in measured]
        losses = [each.target.name for each, trial in best if _is_behind(session, each, trial)]
        standing = "is pinned" if winner.pinned else f"leads at {target.name}"
        doubt = [f"{backend} {standing}, but is behind or untimed at {e}" for e in losses[:1]]
        if winner.pinned or not losses:
            rivals = {each.target.id: t for each, t in best if t and not t.is_baseline}
            is_a_change = any(_todays(session, each) != backend for each in leaderboards)
            return Choice(flag, backend, doubt, rivals, is_a_change)
        doubts += [f"{doubt[0]}, so today's back end stays; a server's session can weigh the two"]
    return Choice(flag, None, list(dict.fromkeys(doubts)))


def _todays(session: Session, leaderboard: Leaderboard) -> object:
    return session.discoveries[leaderboard.target.id].spec.get("today")


def _best_on(session: Session, leaderboard: Leaderboard, stack: str, backend: str) -> Trial | None:
    if leaderboard.replacement and backend_of(leaderboard.replacement, stack) == backend:
        return leaderboard.replacement
    if _todays(session, leaderboard) == backend:
        return leaderboard.baseline
    rivals = (trial for trial in leaderboard.ranked if not trial.is_baseline)
    return next((trial for trial in rivals if backend_of(trial, stack) == backend), None)


def _is_behind(session: Session, leaderboard: Leaderboard, trial: Trial | None) -> bool:
    if trial is None or trial.is_baseline:
        return trial is None
    speedup = leaderboard.speedup_of(trial)
    if verdict := leaderboard.verdicts.get(trial.id):
        # A confirmation's figure is surer than the search's.
        speedup = None if verdict.disturbance or verdict.outcome == "slower" else verdict.speedup
    return speedup is None or speedup < 1 - session.settings.margin
