"""Reads a traffic file into conversations, and works out what their prompts share."""

import functools
import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rocmtune.core.errors import InputError
from rocmtune.core.io.display import counted
from rocmtune.core.serving.traffic import records
from rocmtune.core.serving.traffic.entries import EntryReader
from rocmtune.core.serving.traffic.prompts import Conversation, Turn

MOST_REQUESTS = 100_000
MOST_CHARACTERS = 128 << 20
_MOST_BLOCKS = 16_000_000
_RECORDS_THAT_TELL_THE_BLOCK_SIZE = 200
_SHARE_THAT_SETS_THE_RATE = 0.9
_SHORTEST_SPAN_S = 1.0
# The length of real text is an estimate, so the server is left to refuse all but the longest.
_ESTIMATES_BEYOND_DOUBT = 1.5


@dataclass(frozen=True, eq=False)
class Recording:
    """A recording holds the conversations of a traffic file, with times that start at 0."""

    conversations: Sequence[Conversation]
    notes: Sequence[str] = ()
    """These say what of the file is not among the conversations."""

    @functools.cached_property
    def turns(self) -> list[Turn]:
        return [turn for conversation in self.conversations for turn in conversation.turns]

    @functools.cached_property
    def arrivals_s(self) -> list[float]:
        """Returns the times of the requests that have one, in order."""
        return sorted(turn.due_s for turn in self.turns if turn.due_s is not None)

    @property
    def rate(self) -> float | None:
        """Returns the requests a second. A few that straggle in hours later do not lower it."""
        if not self.arrivals_s:
            return None
        count = math.ceil(_SHARE_THAT_SETS_THE_RATE * len(self.arrivals_s))
        span_s = max(self.arrivals_s[count - 1], _SHORTEST_SPAN_S)
        return count / span_s * len(self.turns) / len(self.arrivals_s)

    @functools.cached_property
    def digest(self) -> str:
        """Returns a digest of the requests, which does not depend on how the file was saved."""
        digest = hashlib.sha256()
        for turn in self.turns:
            last_key, due_s = int(turn.prompt.blocks.keys[-1]), round(turn.due_s or 0, 3)
            digest.update(f"{last_key} {turn.prompt.tokens} {turn.output_tokens} {due_s};".encode())
        return digest.hexdigest()[:16]

    @functools.cached_property
    def origins(self) -> list[NDArray[np.int32]]:
        """Returns, for each request, the number of the request that first had each of its blocks.

        Those numbers ascend along a prompt, and the ones below its own mark what it can reuse.
        """
        sizes = [len(turn.prompt.blocks.keys) for turn in self.turns]
        keys = np.concatenate([turn.prompt.blocks.keys for turn in self.turns])
        owners = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        _, first_places, inverse = np.unique(keys, return_index=True, return_inverse=True)
        found = np.split(owners[first_places][inverse], np.cumsum(sizes)[:-1])
        numbers = itertools.count()
        for conversation in self.conversations:
            known = 0
            for turn, number in zip(conversation.turns, numbers, strict=False):
                # A server also holds the reply that it wrote.
                found[number][:known] = np.minimum(found[number][:known], number - 1)
                known = turn.prompt.blocks_with_the_reply
        return found

    @functools.cached_property
    def lengths(self) -> NDArray[np.float64]:
        """Returns a row for each request: its prompt's, its reply's and its reusable tokens."""
        rows = []
        for number, (turn, origins) in enumerate(zip(self.turns, self.origins, strict=True)):
            tokens = turn.prompt.blocks.tokens
            rows.append((tokens.sum(), turn.output_tokens, tokens[origins < number].sum()))
        return np.array(rows, dtype=np.float64)


def fitting(whole: Recording, context_tokens: int | None) -> Recording:
    """Returns the recording without the requests that are known to exceed the context.

    Raises InputError if that leaves none.
    """
    if context_tokens is None:
        return whole

    def fits(turn: Turn) -> bool:
        doubt = _ESTIMATES_BEYOND_DOUBT if turn.prompt.is_real_text else 1
        return turn.prompt.tokens / doubt + turn.output_tokens <= context_tokens

    def kept(turns: Sequence[Turn]) -> list[Turn]:
        # A chat's later turns hold its earlier ones, whereas an agent may start afresh.
        is_a_chat = turns[0].prompt.reply_index is not None
        return list((itertools.takewhile if is_a_chat else filter)(fits, turns))

    shortened = (kept(conversation.turns) for conversation in whole.conversations)
    if not (conversations := [Conversation(turns) for turns in shortened if turns]):
        raise InputError(
            f"each of the traffic's {len(whole.turns):,} requests is longer than the server's "
            f"context of {context_tokens:,} tokens"
        )
    return Recording(conversations, whole.notes)


fitting_once = functools.lru_cache(maxsize=1)(fitting)


@functools.lru_cache(maxsize=1)
def read_once(path: str, output_tokens: int, first: int | None = None) -> Recording:
    """Returns what `read` does, but reads the file only once for all the loads of a launch."""
    return read(Path(path), output_tokens, first)


def read(path: Path, output_tokens: int, first: int | None = None) -> Recording:
    """Returns the file's conversations, or only the `first` so many. It reads no further than that.

    A request without a length of its own gets `output_tokens`. Without `first`, reading stops at
    the limits, which bounds the time and the memory that a file of any size takes.
    """
    entries = EntryReader(path)
    found: list[Conversation] = []
    requests = blocks = 0
    notes: list[str] = []
    other_routes: Counter[str] = Counter()
    listed = _conversations_in(entries, output_tokens, other_routes)
    for conversation in itertools.islice(listed, first):
        is_full = entries.characters > MOST_CHARACTERS or blocks > _MOST_BLOCKS
        if found and (is_full or requests >= max(MOST_REQUESTS, first or 0)):
            notes.append(f"{path.name} is read only as far as its first {requests:,} requests")
            break
        found.append(conversation)
        requests += len(conversation.turns)
        blocks += sum(len(turn.prompt.blocks.keys) for turn in conversation.turns)
    if not found:
        raise InputError(f"{path}: it holds no requests{' for text' if other_routes else ''}")
    if other_routes:
        routes = ", ".join(route for route, _ in other_routes.most_common(3))
        notes.append(
            f"left out {counted(other_routes.total(), 'request')} of {path.name} to {routes}, "
            "where no text is written"
        )
    return Recording(_from_zero(found, path), notes)


def _conversations_in(
    entries: EntryReader, output_tokens: int, other_routes: Counter[str]
) -> Iterator[Conversation]:
    listed = iter(entries)
    opening = list(itertools.islice(listed, 1))
    if opening and isinstance(opening[0][1], dict) and "hash_ids" in opening[0][1]:
        opening += itertools.islice(listed, _RECORDS_THAT_TELL_THE_BLOCK_SIZE)
    block_size = records.block_size_of([value for _, value in opening])
    reader = records.RecordReader(output_tokens, block_size, other_routes)
    for place, entry in itertools.chain(opening, listed):
        yield from (each for each in reader.conversations_in(entry, place) if each.turns)


def _from_zero(conversations: Sequence[Conversation], path: Path) -> Sequence[Conversation]:
    starts_s = [each.turns[0].due_s for each in conversations]
    known_s = [start_s for start_s in starts_s if start_s is not None]
    if not known_s:
        return conversations
    if len(known_s) < len(starts_s):
        raise InputError(
            f"{path}: request {starts_s.index(None) + 1} has no time, although others have one"
        )
    origin_s = min(known_s)

    def moved(turn: Turn) -> Turn:
        return turn if turn.due_s is None else replace(turn, due_s=max(0, turn.due_s - origin_s))

    # A log is written as replies end, so its requests can be out of order.
    in_order = sorted(conversations, key=lambda each: each.turns[0].due_s or 0.0)
    return [Conversation([moved(turn) for turn in each.turns]) for each in in_order]
