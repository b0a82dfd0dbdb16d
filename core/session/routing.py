"""Describes how a server's steps were spread over its experts."""

from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict, Field, PositiveInt


class Routing(BaseModel):
    """This says how the steps of one size were spread over a layer's experts, on average."""

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)
    tokens: PositiveInt
    experts: PositiveInt
    active_experts: float = Field(gt=0)
    """So many experts got at least one token."""
    busiest_share: float = Field(gt=0, le=1)
    """The busiest expert got this share of the tokens."""


def routing_of(samples: Sequence[Sequence[int]]) -> tuple[Routing, ...]:
    """Averages samples, each of tokens, experts, experts in use and the busiest one's tokens."""
    by_size: dict[tuple[int, int], list[Sequence[int]]] = {}
    for tokens, experts, *counts in samples:
        if all(counts):
            by_size.setdefault((tokens, experts), []).append(counts)
    return tuple(
        Routing(
            tokens=tokens,
            experts=experts,
            active_experts=round(sum(active for active, _ in counts) / len(counts), 1),
            busiest_share=min(1, sum(busiest for _, busiest in counts) / len(counts) / tokens),
        )
        for (tokens, experts), counts in sorted(by_size.items())
    )
