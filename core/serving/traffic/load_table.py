"""Reads and writes a run file's [load] table, and the flags that stand for its values."""

import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from rocmtune.core import secrets
from rocmtune.core.errors import InputError
from rocmtune.core.serving.argv import setting_value
from rocmtune.core.serving.toml_tables import Listed, Table, toml_line
from rocmtune.core.session.traffic import Traffic, TrafficFile

if TYPE_CHECKING:
    from rocmtune.core.serving.traffic.recording import Recording

FLAGS = (
    *("isl", "osl", "prompts", "traffic", "prefix_tokens", "turns", "think_time"),
    *("concurrency", "rate", "speed"),
)
LOAD_KEYS = ("concurrency", "rate", "speed")
_KEY_OF_FLAG = {"isl": "input_tokens", "osl": "output_tokens", "think_time": "think_time_s"}
_IN_WORDS = {"input_tokens": "input_tokens (--isl)"}
_MADE_UP_KEYS = ("input_tokens", "prefix_tokens", "prefixes", "turns")
# Keys of different groups in one of these exclude each other.
_RIVALS = (
    [(key,) for key in LOAD_KEYS],
    [_MADE_UP_KEYS, ("prompts",), ("traffic",)],
)
_USUAL_SPREAD = 0.2
_USUAL_STREAMS = [4, 16, 64]
_MOST_STREAMS = 16_384
_Tokens = Annotated[int, Field(ge=1, le=10_000_000)]
_Rates = Listed[Annotated[float, Field(gt=0, le=10_000)]]


class LoadTable(Table):
    """The [load] table gives the requests that every launch is measured with."""

    input_tokens: _Tokens = 1024
    output_tokens: Annotated[_Tokens, Field(ge=2)] = 256
    length_spread: float = Field(0.0, ge=0, lt=1)
    prompts: str | None = None
    traffic: str | None = None
    prefix_tokens: int = Field(0, ge=0, le=10_000_000)
    prefixes: int = Field(1, ge=1, le=100_000)
    turns: int = Field(1, ge=1, le=1000)
    think_time_s: float = Field(0.0, ge=0, le=3600)
    concurrency: Listed[Annotated[int, Field(ge=1, le=_MOST_STREAMS)]] = Field(
        _USUAL_STREAMS, min_length=1
    )
    rate: _Rates | None = Field(None, min_length=1)
    speed: _Rates | None = Field(None, min_length=1)
    requests_per_stream: int = Field(5, ge=1, le=1000)
    duration_s: float = Field(60.0, gt=0, le=86_400)
    request: dict[str, Any] = Field(default_factory=dict)


@dataclass
class LoadReader:
    """A load reader turns a [load] table into traffic, and reads the file that it names."""

    home: Path
    """A file's path counts from this folder."""
    withholder: secrets.Withholder
    error_at: Callable[[str, str, str], InputError]
    first: int | None = None
    """Only this many conversations of a traffic file are read."""
    notes: list[str] = field(default_factory=list)
    _recording: "Recording | None" = None

    def traffic_of(self, load: LoadTable, *, seeks_a_limit: bool) -> Traffic:
        """Returns the traffic. With `seeks_a_limit` and no loads, launches find their own."""
        self._check_rivals(load)
        file = self._file_of(load) if load.traffic is not None else None
        has_loads = not load.model_fields_set.isdisjoint(LOAD_KEYS)
        rates, own_rate = load.rate, file.rate if file else None
        if own_rate and (load.speed or not has_loads):
            rates = [speed * own_rate for speed in load.speed or [1.0]]
        elif load.speed:
            cause = "speed needs a traffic file with arrival times; give rate or concurrency"
            raise self.error_at("load", "speed", cause)
        is_made_up = file is None and load.prompts is None
        plain = {"output_tokens", "requests_per_stream", "duration_s", "think_time_s"}
        return Traffic(
            file=file,
            is_open_loop=rates is not None,
            loads=tuple(sorted(set(rates or load.concurrency))),
            # At its own rate, a replay's throughput would be that rate, whatever was changed.
            finds_its_load=not has_loads and (seeks_a_limit or rates is not None),
            length_spread=0.0 if file else load.length_spread,
            request=self._request_of(load),
            **self._prompts_of(load),
            **load.model_dump(include=plain | set(_MADE_UP_KEYS if is_made_up else ())),
        )

    def _check_rivals(self, load: LoadTable) -> None:
        for groups in _RIVALS:
            used = [[key for key in group if key in load.model_fields_set] for group in groups]
            if len(named := [keys[0] for keys in used if keys]) > 1:
                first, second = (_IN_WORDS.get(key, key) for key in named[:2])
                raise self.error_at("load", named[1], f"give {first} or {second}, not both")
        if "prefixes" in load.model_fields_set and not load.prefix_tokens:
            raise self.error_at("load", "prefixes", "prefixes needs their length, prefix_tokens")

    def _path_of(self, name: str) -> Path:
        return self.home / os.path.expanduser(name)  # noqa: PTH111

    def _file_of(self, load: LoadTable) -> TrafficFile:
        # These import NumPy, which a quick command and the console's first frame do without.
        from rocmtune.core.serving.traffic import recording, summary

        path = self._path_of(load.traffic or "")
        found = recording.read(path, load.output_tokens, self.first)
        self.notes += found.notes
        self._recording = found
        return summary.summary_of(path, found)

    def check_the_context(self, context_tokens: int | None) -> None:
        """Notes how many of a file's requests exceed the context, or refuses it if all do."""
        if self._recording is None:
            return
        from rocmtune.core.serving.traffic import recording

        count = len(self._recording.turns)
        with_room = recording.fitting(self._recording, context_tokens)
        if left_out := count - len(with_room.turns):
            self.notes.append(
                f"{left_out:,} of the traffic's {count:,} requests ({left_out / count:.0%}) are "
                f"longer than the server's context of {context_tokens:,} tokens, and are left out"
            )

    def _prompts_of(self, load: LoadTable) -> dict[str, Any]:
        if load.prompts is None:
            return {}
        from rocmtune.core.serving.traffic import prompt_files

        path = self._path_of(load.prompts)
        digest = prompt_files.digest_of(prompt_files.read_prompts(path))
        return {"prompts": str(path), "prompts_digest": digest}

    def _request_of(self, load: LoadTable) -> dict[str, Any]:
        try:
            text = json.dumps(load.request, allow_nan=False)
            request: dict[str, Any] = json.loads(self.withholder.in_text(text))
        except (TypeError, ValueError) as error:
            raise self.error_at("load", "request", f"request: {error}") from None
        return request


def entry_of_flag(name: str, value: Any) -> dict[str, Any]:
    if name in ("prompts", "traffic"):
        return {name: os.path.abspath(os.path.expanduser(value))}  # noqa: PTH100, PTH111
    if name in LOAD_KEYS:
        return {name: [setting_value(each) for each in value.replace(",", " ").split()]}
    return {_KEY_OF_FLAG.get(name, name): value}


def keys_replaced_by(given: Mapping[str, Any]) -> list[str]:
    """Returns the keys of a run file that these, from the command line, take the place of."""
    replaced: list[str] = []
    for groups in _RIVALS:
        others = [group for group in groups if given.keys().isdisjoint(group)]
        if len(others) < len(groups):
            replaced += [key for group in others for key in group]
    return replaced


def for_a_new_file(given: Mapping[str, Any]) -> dict[str, Any]:
    # Replies of one length would keep the streams in step, and bring their prompts in bursts.
    return {"length_spread": _USUAL_SPREAD, **given}


def lines_of(traffic: Traffic) -> list[str]:
    """Returns the table for a new run file. What is not in use is there as a comment."""
    return [
        "[load]",
        "# Make this like your traffic: the result holds for this load alone.",
        *(_lines_of_a_file(traffic, traffic.file) if traffic.file else _lines_of_lengths(traffic)),
        toml_line(
            "think_time_s",
            traffic.think_time_s or 2,
            "between a reply and the next turn",
            is_set=bool(traffic.think_time_s),
        ),
        *_lines_of_loads(traffic),
    ]


def _lines_of_a_file(traffic: Traffic, file: TrafficFile) -> list[str]:
    return [
        toml_line("traffic", file.path, f"{file.requests:,} requests"),
        toml_line("output_tokens", traffic.output_tokens, "for a request without its own length"),
    ]


def _lines_of_lengths(traffic: Traffic) -> list[str]:
    def optional(name: str, value: object, example: object, remark: str) -> str:
        return toml_line(name, value or example, remark, is_set=bool(value))

    spread_remark = "0.2 gives lengths from 80% to 100% of the above"
    return [
        optional("traffic", None, "chats.jsonl", "chats, a log or a trace, in place of lengths"),
        toml_line("input_tokens", traffic.input_tokens or 1024, is_set=not traffic.prompts),
        optional(
            "prompts", traffic.prompts, "prompts.jsonl", "real prompts, in place of input_tokens"
        ),
        toml_line("output_tokens", traffic.output_tokens),
        optional("length_spread", traffic.length_spread, _USUAL_SPREAD, spread_remark),
        optional("prefix_tokens", traffic.prefix_tokens, 2048, "shared, before input_tokens"),
        optional("turns", traffic.turns > 1 and traffic.turns, 4, "in each conversation"),
    ]


def _lines_of_loads(traffic: Traffic) -> list[str]:
    is_open, is_listed = traffic.is_open_loop, not traffic.finds_its_load
    own_rate = traffic.file.rate if traffic.file else None
    speeds = [round(load / own_rate, 3) for load in traffic.loads] if own_rate and is_open else []
    are_speeds = bool(own_rate and speeds) and all(
        math.isclose(speed * (own_rate or 0), load)
        for speed, load in zip(speeds, traffic.loads, strict=True)
    )
    speed_line = toml_line(
        "speed", speeds or [1, 2], "times the recorded rate", is_set=are_speeds and is_listed
    )
    has_rates = is_open and not are_speeds
    return [
        "# With [limits] and no list of loads, each launch finds the highest load within them.",
        toml_line(
            "concurrency",
            _USUAL_STREAMS if is_open else traffic.loads,
            "streams; each launch sweeps them all",
            is_set=is_listed and not is_open,
        ),
        toml_line("requests_per_stream", traffic.requests_per_stream, is_set=not is_open),
        toml_line(
            "rate",
            traffic.loads if has_rates else [2, 4, 8],
            "requests a second, in place of concurrency",
            is_set=has_rates,
        ),
        *([speed_line] if own_rate else []),
        toml_line("duration_s", traffic.duration_s, "of each rate", is_set=is_open),
    ]
