"""Samples a long recording down to a short load with the same lengths and prefix reuse.

A short stretch of a trace has little of its reuse, because the requests that filled the cache came
before it. So a sample comes with primers: short requests, sent before the timing starts, which put
into the cache what each sampled request would have found there.
"""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rocmtune.core.serving.traffic.prompts import Conversation, Turn
from rocmtune.core.serving.traffic.recording import Recording

_SWAPS = 600
_RIVALS_OF_A_SWAP = 64
_CLOSE_ENOUGH = 0.004
_WEIGHT_OF_THE_SPREAD = 0.15
_FEWEST_TOKENS_WORTH_PRIMING = 16


@dataclass(frozen=True)
class Sample:
    """A sample holds conversations in a random order, and their primers."""

    conversations: list[Conversation]
    primers: list[Conversation]
    prefix_hit_rate: float


def sample(
    recording: Recording, requests: int, streams: int, most_turns: int, generator: random.Random
) -> Sample:
    """Returns at least so many requests, in enough conversations to keep `streams` busy.

    A conversation of more than `most_turns` is sampled in stretches of that length. A file that is
    too small is used several times over, in copies that share no prefix.
    """
    stretches = list(_stretches_of(recording, most_turns))
    chosen = [stretches[i] for i in _choose(recording, stretches, requests, streams, generator)]
    placed = list(zip(chosen, _copies_for(recording, chosen), strict=True))
    generator.shuffle(placed)
    inputs, _, reusable = recording.lengths[[n for each in chosen for n in each]].sum(axis=0)
    return Sample(
        [Conversation([recording.turns[n] for n in each], copy) for each, copy in placed],
        list(_primers_for(recording, placed)),
        float(reusable / inputs),
    )


def _stretches_of(recording: Recording, most_turns: int) -> Iterator[range]:
    """Yields runs of request numbers, each within one conversation."""
    start = 0
    for conversation in recording.conversations:
        end = start + len(conversation.turns)
        yield from (range(n, min(n + most_turns, end)) for n in range(start, end, most_turns))
        start = end


def _choose(
    recording: Recording,
    stretches: Sequence[range],
    requests: int,
    streams: int,
    generator: random.Random,
) -> list[int]:
    """Returns the places of stretches in ascending order, whose means are those of the whole."""
    whole_copies = max(requests // len(recording.turns), streams // len(stretches))
    taken = list(range(len(stretches))) * whole_copies
    count = whole_copies * len(recording.turns)
    spare = generator.sample(range(len(stretches)), len(stretches))
    drawn: list[int] = []
    while spare and (count < requests or len(taken) + len(drawn) < streams):
        drawn.append(spare.pop())
        count += len(stretches[drawn[-1]])
    if drawn and spare:
        _swap_towards_the_mix(_deviations(recording, stretches) / count, stretches, drawn, spare)
    return sorted(taken + drawn)


def _deviations(recording: Recording, stretches: Sequence[range]) -> NDArray[np.float64]:
    """Returns how far each stretch's requests are from the average, in shares of that average.

    The square roots keep the spread of the lengths, which their means alone would not.
    """
    lengths = recording.lengths
    features = np.column_stack([lengths, np.sqrt(lengths[:, :2])])
    means = features.mean(axis=0)
    scales = means[[0, 1, 0, 3, 4]]  # Reusable tokens count as a share of the prompts'.
    scales[3:] /= _WEIGHT_OF_THE_SPREAD
    return np.add.reduceat((features - means) / scales, [each.start for each in stretches])


def _swap_towards_the_mix(
    deviations: NDArray[np.float64], stretches: Sequence[range], drawn: list[int], spare: list[int]
) -> None:
    """Exchanges drawn stretches for spare ones of as many turns, while that improves the mix."""
    sizes = np.array([len(each) for each in stretches])
    error = deviations[drawn].sum(axis=0)
    for swap in range(_SWAPS):
        if np.abs(error).max() < _CLOSE_ENOUGH:
            return
        ours = swap % len(drawn)
        places = [(swap * _RIVALS_OF_A_SWAP + n) % len(spare) for n in range(_RIVALS_OF_A_SWAP)]
        rivals = [spare[place] for place in places]
        errors = error - deviations[drawn[ours]] + deviations[rivals]
        costs = np.where(sizes[rivals] == sizes[drawn[ours]], (errors**2).sum(axis=1), np.inf)
        best = int(costs.argmin())
        if costs[best] < (error**2).sum():
            error = errors[best]
            drawn[ours], spare[places[best]] = rivals[best], drawn[ours]


def _copies_for(recording: Recording, chosen: Sequence[range]) -> Iterator[int]:
    """Yields a copy for each stretch, in which no other stretch brings what it is primed with.

    Otherwise that other one would find its own new tokens in the cache.
    """
    requests_in: list[set[int]] = []
    for stretch, repeats in itertools.groupby(chosen):
        origins = np.unique(np.concatenate([recording.origins[n] for n in stretch]))
        needed = set(origins[origins < stretch.start].tolist())
        copies = itertools.count()
        for _ in repeats:
            copy = next(
                c for c in copies if c == len(requests_in) or needed.isdisjoint(requests_in[c])
            )
            if copy == len(requests_in):
                requests_in.append(set())
            requests_in[copy].update(stretch)
            yield copy


def _primers_for(
    recording: Recording, placed: Sequence[tuple[range, int]]
) -> Iterator[Conversation]:
    """Yields a request for each prefix that a stretch shares with the requests before it."""
    covered: set[tuple[int, int]] = set()
    for stretch, copy in placed:
        for number in stretch:
            prompt = recording.turns[number].prompt
            count = int((recording.origins[number] < stretch.start).sum())
            prefix = prompt.blocks.first(count)
            is_worth_it = prefix.tokens.sum() >= _FEWEST_TOKENS_WORTH_PRIMING
            if is_worth_it and (copy, int(prefix.keys[-1])) not in covered:
                covered.update((copy, key) for key in prefix.keys.tolist())
                yield Conversation([Turn(prompt.cut(count), 1)], copy)
