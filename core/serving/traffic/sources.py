"""Plans the requests of one load. Every kind of traffic is a `TrafficSource`.

A plan follows from the traffic, the load and the seed alone, so both sides of a comparison get the
same one.
"""

import itertools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.serving.traffic import recording, sampling
from rocmtune.core.serving.traffic.prompt_files import digest_of, read_prompts
from rocmtune.core.serving.traffic.prompts import (
    Blocks,
    Chat,
    ChatPrompt,
    Conversation,
    MadeUpPrompt,
    Prompt,
    TextPrompt,
    Turn,
)
from rocmtune.core.serving.traffic.recording import Recording
from rocmtune.core.serving.traffic.words import TokenScale, random_words
from rocmtune.core.session.traffic import Traffic

_FEWEST_TURNS_IN_A_STRETCH = 5
_WINDOWS_TRIED = 32


@dataclass(frozen=True)
class PlanRequest:
    """A plan's request says for which load, and for which server, requests are wanted."""

    load: float
    seed: int = 0
    scale: TokenScale = field(default_factory=TokenScale)
    context_tokens: int | None = None
    """Recorded requests that are longer than this are left out."""
    is_from_the_start: bool = False
    """If true, the plan is the traffic's start on a cold cache, and not a primed sample of it."""
    first: int | None = None
    """From the start, this many conversations are sent, in place of the usual number."""


@dataclass(frozen=True)
class LoadPlan:
    """A plan holds a load's conversations. In an open loop, their turns have times."""

    conversations: list[Conversation]
    primers: list[Conversation] = field(default_factory=list)
    """These requests are not timed. They fill the cache as earlier traffic would have."""
    prefix_hit_rate: float = 0.0
    """This share of the prompts' tokens comes from the cache, if it has room for all."""
    left_out: int = 0
    """This many of the file's requests are longer than the context."""

    @property
    def requests(self) -> int:
        return sum(len(each.turns) for each in self.conversations)


class TrafficSource(ABC):
    """A traffic source makes the requests of one kind of traffic."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic

    @property
    def texts(self) -> list[str]:
        """Returns the operator's prompts that can be asked as they are, if there are any."""
        return []

    @abstractmethod
    def plan(self, request: PlanRequest) -> LoadPlan:
        """Returns the same plan for the same request. Raises InputError if nothing can be sent."""

    def check(self) -> None:  # noqa: B027
        """Raises InputError if a file no longer holds what the session was measured with."""

    def _count(self, request: PlanRequest) -> int:
        """Returns the number of requests that a load has."""
        if self._traffic.is_open_loop:
            return max(2, round(request.load * self._traffic.duration_s))
        return int(request.load) * self._traffic.requests_per_stream

    def _streams(self, request: PlanRequest) -> int:
        return 1 if self._traffic.is_open_loop else int(request.load)

    def _length(self, most: int, generator: random.Random) -> int:
        return generator.randint(math.ceil(most * (1 - self._traffic.length_spread)), most)

    def _timed(
        self, conversations: Sequence[Conversation], times_s: Sequence[float]
    ) -> list[Conversation]:
        """Gives the turns these arrival times in an open loop, and no times in a closed one."""
        if not self._traffic.is_open_loop:
            # With the longest first, the streams run out of work at about the same time.
            ordered = sorted(conversations, key=lambda each: -len(each.turns))
            return [replace(c, turns=[replace(t, due_s=None) for t in c.turns]) for c in ordered]
        # Each conversation's turns are spread over the whole load.
        order = sorted(
            ((turn + (number + 0.5) / len(conversations)) / len(each.turns), number, turn)
            for number, each in enumerate(conversations)
            for turn in range(len(each.turns))
        )
        due_s = {(n, t): time_s for (_, n, t), time_s in zip(order, times_s, strict=True)}
        return [
            replace(each, turns=[replace(t, due_s=due_s[n, i]) for i, t in enumerate(each.turns)])
            for n, each in enumerate(conversations)
        ]


def _generator_of(request: PlanRequest) -> random.Random:
    return random.Random(f"{request.seed} {request.load}")


def _poisson_times_s(count: int, rate: float, generator: random.Random) -> list[float]:
    # Given their number, the arrivals of a Poisson process are uniform over its time.
    times_s = sorted(generator.uniform(0, count / rate) for _ in range(count))
    return [time_s - times_s[0] for time_s in times_s]


class MadeUpTraffic(TrafficSource):
    """Made-up traffic is random words, which may share a prefix, and may go on for some turns."""

    def plan(self, request: PlanRequest) -> LoadPlan:
        traffic, generator = self._traffic, _generator_of(request)
        count = max(math.ceil(self._count(request) / traffic.turns), self._streams(request))
        count = request.first or count
        times_s = _poisson_times_s(count * traffic.turns, request.load, generator)
        conversations, total, reusable = [], 0, 0
        for number in range(count):
            most = traffic.input_tokens or 1, traffic.output_tokens
            lengths = [[self._length(n, generator) for n in most] for _ in range(traffic.turns)]
            prompts = self._prompts(request, number, lengths)
            conversations.append(
                Conversation([Turn(p, n) for p, (_, n) in zip(prompts, lengths, strict=True)])
            )
            history = traffic.prefix_tokens
            for new, reply in lengths:
                total, reusable = total + history + new, reusable + history
                history += new + reply
        prefixes = min(traffic.prefixes, count) if traffic.prefix_tokens else 0
        primers = [
            Conversation(
                [Turn(self._prompts(request, count * traffic.prefixes + n, [[1, 1]])[0], 1)]
            )
            for n in range(0 if request.is_from_the_start else prefixes)
        ]
        reusable -= (prefixes - len(primers)) * traffic.prefix_tokens
        return LoadPlan(self._timed(conversations, times_s), primers, reusable / total)

    def _prompts(
        self, request: PlanRequest, number: int, lengths: Sequence[Sequence[int]]
    ) -> list[Prompt]:
        """Returns a conversation's prompts, given the new tokens and the reply's of each turn."""
        traffic, prefix = self._traffic, number % self._traffic.prefixes
        own = random.Random(f"{request.seed} {request.load} {number}")
        if traffic.turns == 1:
            blocks = [(prefix, traffic.prefix_tokens), (own.getrandbits(63), lengths[0][0])]
            names, tokens = zip(*(block for block in blocks if block[1]), strict=True)
            return [MadeUpPrompt(Blocks.chained(names, tokens))]

        def message(role: str, tokens: int, generator: random.Random) -> dict[str, str]:
            words = max(1, round(tokens / request.scale.per_word))
            return {"role": role, "content": random_words(words, generator).strip()}

        messages = []
        if traffic.prefix_tokens:
            messages.append(message("system", traffic.prefix_tokens, random.Random(prefix)))
        first = len(messages) + 1
        for new, reply in lengths:
            messages += [message("user", new, own), message("assistant", reply, own)]
        chat = Chat(messages)
        return [ChatPrompt(chat, count) for count in range(first, len(messages), 2)]


class ListedPrompts(TrafficSource):
    """Listed prompts are real texts, each sent by itself and worded so that it shares nothing."""

    @property
    def texts(self) -> list[str]:
        return read_prompts(Path(self._traffic.prompts or ""))

    def check(self) -> None:
        if digest_of(self.texts) != self._traffic.prompts_digest:
            raise _changed(self._traffic.prompts)

    def plan(self, request: PlanRequest) -> LoadPlan:
        generator, count = _generator_of(request), request.first or self._count(request)
        listed = self.texts
        texts = generator.sample(listed, min(count, len(listed)))
        times_s = _poisson_times_s(count, request.load, generator)
        conversations = [
            Conversation(
                [Turn(TextPrompt(text), self._length(self._traffic.output_tokens, generator))], copy
            )
            for copy, text in zip(range(count), itertools.cycle(texts))
        ]
        return LoadPlan(self._timed(conversations, times_s))


class RecordedTraffic(TrafficSource):
    """Recorded traffic is a file's chats, logged requests or trace, whole or sampled down."""

    def check(self) -> None:
        assert self._traffic.file is not None
        if self._whole(None).digest != self._traffic.file.digest:
            raise _changed(self._traffic.file.path)

    def _whole(self, first: int | None) -> Recording:
        assert self._traffic.file is not None
        return recording.read_once(self._traffic.file.path, self._traffic.output_tokens, first)

    def plan(self, request: PlanRequest) -> LoadPlan:
        traffic, generator, whole = (
            self._traffic,
            _generator_of(request),
            self._whole(request.first),
        )
        fitting = recording.fitting_once(whole, request.context_tokens)
        left_out, count = len(whole.turns) - len(fitting.turns), self._count(request)
        is_a_replay = traffic.is_open_loop and whole.rate is not None
        if request.is_from_the_start or (is_a_replay and count >= len(fitting.turns)):
            conversations = self._as_recorded(fitting, whole.rate, request.load, generator)
            inputs, _, reusable = fitting.lengths.sum(axis=0)
            return LoadPlan(conversations, [], float(reusable / inputs), left_out)
        most_turns = max(_FEWEST_TURNS_IN_A_STRETCH, traffic.requests_per_stream)
        found = sampling.sample(fitting, count, self._streams(request), most_turns, generator)
        count = sum(len(each.turns) for each in found.conversations)
        times_s = _arrivals_s(whole, count, request.load, generator)
        conversations = self._timed(found.conversations, times_s)
        return LoadPlan(conversations, found.primers, found.prefix_hit_rate, left_out)

    def _as_recorded(
        self, found: Recording, own_rate: float | None, load: float, generator: random.Random
    ) -> list[Conversation]:
        """Returns every conversation in the file's order, and in an open loop at its own times."""
        if self._traffic.is_open_loop and own_rate is None:
            times_s = _poisson_times_s(len(found.turns), load, generator)
            return self._timed(found.conversations, times_s)

        def timed(turn: Turn) -> Turn:
            if not (self._traffic.is_open_loop and own_rate) or turn.due_s is None:
                return replace(turn, due_s=None)
            return replace(turn, due_s=(turn.due_s - found.arrivals_s[0]) * own_rate / load)

        return [Conversation([*map(timed, each.turns)]) for each in found.conversations]


def _arrivals_s(whole: Recording, count: int, rate: float, generator: random.Random) -> list[float]:
    """Returns arrival times at this rate, with the bursts of a typical stretch of the recording."""
    recorded_s, own_rate = whole.arrivals_s, whole.rate
    if own_rate is None or len(recorded_s) <= count:
        return _poisson_times_s(count, rate, generator)
    starts = [generator.randrange(len(recorded_s) - count) for _ in range(_WINDOWS_TRIED)]
    start = min(starts, key=lambda s: abs(recorded_s[s + count] - recorded_s[s] - count / own_rate))
    window_s = [time_s - recorded_s[start] for time_s in recorded_s[start : start + count + 1]]
    return [time_s / (window_s[-1] or 1) * count / rate for time_s in window_s[:-1]]


def _changed(path: str | None) -> InputError:
    return InputError(
        f"{path} has changed, so old and new results could not be compared; restore it, or give "
        "--session a new folder"
    )


def source_of(traffic: Traffic) -> TrafficSource:
    if traffic.file:
        return RecordedTraffic(traffic)
    return ListedPrompts(traffic) if traffic.prompts else MadeUpTraffic(traffic)
