"""The other token counts at which a stack uses a winner's entry, where it was never measured."""

from collections.abc import Callable, Sequence

from rocmtune.core.backends.export import Pick
from rocmtune.core.session.records import Params


def to_check(
    pick: Pick, picks: Sequence[Pick], gets_it: Callable[[int], bool]
) -> Callable[[], list[int]]:
    """Lists the lowest and the highest count that get the entry, and those of the layer's other
    targets among `picks` that do. It looks no further than a factor of two from the winner's."""

    def counts() -> list[int]:
        own = token_count_of(pick)
        reached = [
            count for count in range(own // 2 + 1, 2 * own + 1) if count != own and gets_it(count)
        ]
        others = {token_count_of(each) for each in picks if _layer_of(each) == _layer_of(pick)}
        return sorted({*reached[:1], *reached[-1:], *others.intersection(reached)})

    return counts


def _layer_of(pick: Pick) -> Params:
    return {name: value for name, value in pick.target.spec.items() if name not in ("M", "token")}


def token_count_of(pick: Pick) -> int:
    return int(pick.discovery.facts.get("key", {}).get("token") or pick.target.spec["M"])
