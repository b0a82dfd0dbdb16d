"""Reads and writes a run file's [load] table, and the flags that stand for its values."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from rocmtune.core import secrets
from rocmtune.core.errors import InputError
from rocmtune.core.serving.argv import setting_value
from rocmtune.core.serving.toml_tables import Listed, Table, toml_line
from rocmtune.core.serving.traffic import prompts
from rocmtune.core.session import places
from rocmtune.core.session.traffic import Traffic

FLAGS = ("isl", "osl", "prompts", "concurrency", "rate")
_RIVALS = (("concurrency", "rate"), ("input_tokens", "prompts"))
_USUAL_SPREAD = 0.2
_Tokens = Annotated[int, Field(ge=1, le=10_000_000)]
_MOST_STREAMS = 16_384


class LoadTable(Table):
    """The [load] table gives the requests that every launch is measured with."""

    input_tokens: _Tokens = 1024
    output_tokens: Annotated[_Tokens, Field(ge=2)] = 256
    length_spread: float = Field(0.0, ge=0, lt=1)
    prompts: str | None = None
    concurrency: Listed[Annotated[int, Field(ge=1, le=_MOST_STREAMS)]] = Field(
        [4, 16, 64], min_length=1
    )
    rate: Listed[Annotated[float, Field(gt=0, le=10_000)]] | None = Field(None, min_length=1)
    requests_per_stream: int = Field(5, ge=1, le=1000)
    duration_s: float = Field(60.0, gt=0, le=86_400)
    request: dict[str, Any] = Field(default_factory=dict)


def entry_of_flag(name: str, value: Any) -> dict[str, Any]:
    if name == "prompts":
        return {name: os.path.abspath(os.path.expanduser(value))}  # noqa: PTH100, PTH111
    if name in ("concurrency", "rate"):
        return {name: [setting_value(each) for each in value.replace(",", " ").split()]}
    return {{"isl": "input_tokens", "osl": "output_tokens"}[name]: value}


def keys_replaced_by(given: Mapping[str, Any]) -> list[str]:
    return [name for rivals in _RIVALS if given.keys() & set(rivals) for name in rivals]


def for_a_new_file(given: Mapping[str, Any]) -> dict[str, Any]:
    # Replies of one length would keep the streams in step, and bring their prompts in bursts.
    return {"length_spread": _USUAL_SPREAD, **given}


def traffic_of(
    load: LoadTable,
    home: Path,
    withholder: secrets.Withholder,
    error_at: Callable[[str, str, str], InputError],
) -> Traffic:
    for first, second in _RIVALS:
        if {first, second} <= load.model_fields_set:
            raise error_at("load", second, f"give {first} or {second}, not both")
    path = digest = None
    if load.prompts is not None:
        path = home / os.path.expanduser(load.prompts)  # noqa: PTH111
        digest = places.digest(json.dumps(prompts.read_prompts(path)).encode())
    try:
        request = json.loads(withholder.in_text(json.dumps(load.request, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise error_at("load", "request", f"request: {error}") from None
    return Traffic(
        input_tokens=None if path else load.input_tokens,
        prompts=str(path) if path else None,
        prompts_digest=digest,
        is_open_loop=load.rate is not None,
        loads=tuple(sorted(set(load.rate or load.concurrency))),
        request=request,
        **load.model_dump(
            include={"output_tokens", "length_spread", "requests_per_stream", "duration_s"}
        ),
    )


def lines_of(traffic: Traffic) -> list[str]:
    is_open = traffic.is_open_loop
    return [
        "[load]",
        "# Make this like your traffic: the result holds for this load alone.",
        toml_line("input_tokens", traffic.input_tokens or 1024, is_set=not traffic.prompts),
        toml_line(
            "prompts",
            traffic.prompts or "prompts.jsonl",
            "real prompts, in place of input_tokens",
            is_set=bool(traffic.prompts),
        ),
        toml_line("output_tokens", traffic.output_tokens),
        toml_line(
            "length_spread",
            traffic.length_spread or _USUAL_SPREAD,
            "0.2 gives lengths from 80% to 100% of the above",
            is_set=bool(traffic.length_spread),
        ),
        toml_line(
            "concurrency",
            [4, 16, 64] if is_open else traffic.loads,
            "streams; each launch sweeps them all",
            is_set=not is_open,
        ),
        toml_line("requests_per_stream", traffic.requests_per_stream, is_set=not is_open),
        toml_line(
            "rate",
            traffic.loads if is_open else [2, 4, 8],
            "requests a second, in place of concurrency",
            is_set=is_open,
        ),
        toml_line("duration_s", traffic.duration_s, "of each rate", is_set=is_open),
    ]
