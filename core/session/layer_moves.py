"""Per-token fp8 layers under vLLM, which move to AITER as a whole or not at all.

vLLM gives such a layer to AITER, at every token count, as soon as a table has one row for it. So a
win at one count is no gain by itself: the layer needs a row for each count, and none may be slower.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from rocmtune.core.session.ranking import Leaderboard
from rocmtune.core.session.records import Discovery, Trial
from rocmtune.core.session.state import Session

COVERING_SIZES = tuple(2**exponent for exponent in range(15))
"""With a row at each of these M, a GEMM finds one at every M up to a server's usual largest."""
WATCHED = "is_watched"
"""A discovery's spec has this if its route and baseline are those of the stack's own layer."""
MOVES = "moves_the_layer"
"""A discovery's spec has this if the layer does not run on AITER's table today."""


@dataclass
class Moves:
    """This holds the decision about each layer that can only move as a whole."""

    rows: dict[int, Trial | None] = field(default_factory=dict)
    """By target, this is the trial that its row names, or None if the layer stays."""
    doubts: list[str] = field(default_factory=list)
    """These say why a layer with a win stays where it is."""


def decide(session: Session, leaderboards: Iterable[Leaderboard]) -> Moves:
    """Decides which layers move: those with a win, and with a win or a tie at every size."""
    layers: dict[tuple[int, int], list[Leaderboard]] = defaultdict(list)
    for leaderboard in leaderboards:
        found, spec = session.discoveries.get(leaderboard.target.id), leaderboard.target.spec
        if found and not leaderboard.target.pruned and _may_move(session, found):
            layers[int(spec["N"]), int(spec["K"])].append(leaderboard)
    moves = Moves()
    for (n, k), shapes in layers.items():
        rows = {each.target.id: _row_for(each) for each in shapes}
        has_a_win = any(each.replacement for each in shapes)
        obstacle = _obstacle(session, shapes)
        moves.rows |= rows if has_a_win and not obstacle else dict.fromkeys(rows)
        if has_a_win and obstacle:
            moves.doubts.append(
                f"the fp8 layer N={n} K={k} is left out: one row would move it to AITER at every "
                f"M, and {obstacle}"
            )
    return moves


def _may_move(session: Session, found: Discovery) -> bool:
    """Returns whether a row for the target would move its layer.

    Sessions from before layers were watched show that only by their key: a GEMM's, in fp8, that has
    no row today.
    """
    if found.spec.get(WATCHED):
        return bool(found.spec.get(MOVES))
    environment = session.run.environment
    key = found.facts.get("key", {})
    is_per_token = "M" in key and "float8" in key.get("q_dtype_w", "")
    is_vllms = environment is not None and environment.stack == "vllm"
    return is_vllms and is_per_token and not found.facts.get("today")


def _row_for(leaderboard: Leaderboard) -> Trial | None:
    """Returns the trial for a target's row. A tie will do, since it loses nothing."""
    return leaderboard.replacement or (
        leaderboard.challenger if leaderboard.outcome == "tie" else None
    )


def _obstacle(session: Session, shapes: list[Leaderboard]) -> str | None:
    if not all(session.discoveries[each.target.id].spec.get(MOVES) for each in shapes):
        return "this session did not compare AITER with what vLLM runs today; tune it again"
    sizes = {int(each.target.spec["M"]) for each in shapes}
    behind = [int(each.target.spec["M"]) for each in shapes if _row_for(each) is None]
    if behind:
        return f"AITER was not shown to keep up at M={', '.join(map(str, sorted(behind)))}"
    if missing := [size for size in COVERING_SIZES if size not in sizes]:
        return f"it was not tuned at M={', '.join(map(str, missing))}"
    return None
