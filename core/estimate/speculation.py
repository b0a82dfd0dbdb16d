"""This module relates the depth of speculative decoding to the tokens that a step yields.

Servers log an acceptance rate, which is the share of the drafted tokens that are kept. It falls
with depth, since one rejection discards the rest. So what carries over from one depth to another
is the chance that a token is accepted, given that those before it were.
"""

MOST_DRAFT_TOKENS = 16
USUAL_CHANCE = 0.8
"""This gives rates of 80% at depth 1 and 65% at depth 3. ATOM's CI requires 82% at depth 1, and
58% to 83% at depth 3, of several models on GSM8K."""
CHANCES = 0.0, 0.92
"""An assumed rate's band spans these. Drafts of unnatural text can all be rejected."""


def acceptance_at(depth: int, chance: float = USUAL_CHANCE) -> float:
    """Returns the share of the drafted tokens that is accepted at this depth."""
    return sum(chance**position for position in range(1, depth + 1)) / depth


def tokens_per_step(depth: int, acceptance: float | None) -> float:
    """Returns the mean number of tokens that a step adds to a reply."""
    if not depth:
        return 1.0
    return 1 + depth * (acceptance_at(depth) if acceptance is None else acceptance)
