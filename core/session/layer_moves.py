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
"""In a discovery's spec: the route and the baseline are those of the stack's own layer."""
MOVES = "moves_the_layer"
"""In a discovery's spec: the layer does not run on AITER's table today."""


@dataclass
class Moves:
    rows: dict[int, Trial | None] = field(default_factory=dict)
    """For each target of such a layer, the trial that its row names; None if the layer stays."""
    doubts: list[str] = field(default_factory=list)
    """Why a layer with a win stays where it is."""


def decide(session: Session, standings: Iterable[Leaderboard]) -> Moves:
    layers: dict[tuple[int, int], list[Leaderboard]] = defaultdict(list)
    for standing in standings:
        found, spec = session.discoveries.get(standing.target.id), standing.target.spec
        if found and not standing.target.pruned and _may_move(session, found):
            layers[int(spec["N"]), int(spec["K"])].append(standing)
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
    if found.spec.get(WATCHED):
        return bool(found.spec.get(MOVES))
    environment = session.run.environment
    is_per_token = "float8" in found.facts.get("key", {}).get("q_dtype_w", "")
    is_vllms = environment is not None and environment.stack == "vllm" and found.consumer == "aiter"
    return is_vllms and is_per_token and not found.facts.get("today")


def _row_for(standing: Leaderboard) -> Trial | None:
    """A tie will do, since it loses nothing."""
    return standing.replacement or (standing.challenger if standing.outcome == "tie" else None)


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
