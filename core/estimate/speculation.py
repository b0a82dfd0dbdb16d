"""This module relates the depth of speculative decoding to the tokens that a step yields.

Servers log an acceptance rate, which is the share of the drafted tokens that are kept. It falls
with depth, since one rejection discards the rest. So what carries over from one depth to another
is the chance that a token is accepted, given that those before it were.
"""

from collections.abc import Callable

MOST_DRAFT_TOKENS = 16
USUAL_CHANCE = 0.8
"""This gives rates of 80% at depth 1 and 65% at depth 3. InferenceX's measurements of five models
on SPEED-Bench's coding prompts range from 78% to 93%, and from 50% to 80%."""
CHANCES = 0.0, 0.92
"""An assumed rate's band spans these. A faulty drafter has all of its tokens rejected."""
_BISECTIONS = 24


def tokens_per_step(depth: int, chance: float | None) -> float:
    """Returns the mean number of tokens that a step adds to a reply. None is the usual chance."""
    chance = USUAL_CHANCE if chance is None else chance
    return sum(chance**position for position in range(depth + 1))


def acceptance_at(depth: int, chance: float | None) -> float:
    """Returns the share of the drafted tokens that is accepted at this depth."""
    return (tokens_per_step(depth, chance) - 1) / depth


def chance_of(acceptance: float, depth: int) -> float:
    """Returns the chance at which a server with this depth logs this acceptance rate."""
    return lowest_chance(lambda chance: acceptance_at(depth, chance) >= acceptance)


def lowest_chance(is_enough: Callable[[float], bool]) -> float:
    """Returns the lowest chance that is enough, or 1 if none is."""
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return round(high, 6)
