"""Result files of `vllm bench serve` and of its forerunner benchmark_serving.py."""

import contextlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.formats.files import read_text
from rocmtune.core.serving import throughput
from rocmtune.core.serving.prompts import parsed_json
from rocmtune.core.session import places
from rocmtune.core.session.records import LoadResult, Metrics, Params

_LATENCY = re.compile(r"(mean|median|p\d\d?(?:\.\d+)?)_(ttft|tpot|itl|e2el)_ms")
_COUNTS = ("completed", "total_input_tokens", "total_output_tokens", "duration")


@dataclass(frozen=True)
class Sweep:
    """The results of one model, label and pair of lengths, at any number of loads."""

    params: Params
    is_open_loop: bool
    gpus: int
    results: list[LoadResult]


@dataclass(frozen=True)
class _Result:
    file_name: str
    model: str
    label: str
    is_open_loop: bool
    load: float
    metrics: Metrics

    @property
    def group(self) -> tuple[object, ...]:
        # Random lengths differ a little from run to run.
        lengths = (self.metrics[f"{side}_tokens_mean"] for side in ("input", "output"))
        return self.model, self.label, self.is_open_loop, *(round(math.log2(n)) for n in lengths)


def read_sweeps(paths: Sequence[Path], gpus: int) -> list[Sweep]:
    groups = defaultdict(list)
    for path in dict.fromkeys(paths):
        for place, fields in _objects(path):
            result = _result(path, place, fields, gpus)
            groups[result.group].append(result)
    return [
        Sweep(
            {
                "model": results[0].model,
                "label": results[0].label,
                "files": ", ".join(dict.fromkeys(result.file_name for result in results)),
                "digest": places.digest(repr([result.metrics for result in results]).encode()),
            },
            results[0].is_open_loop,
            gpus,
            [LoadResult(r.load, r.metrics) for r in sorted(results, key=lambda r: r.load)],
        )
        for results in groups.values()
    ]


def _objects(path: Path) -> Iterator[tuple[str, object]]:
    """`--append-result` writes an object on each line."""
    text = read_text(path)
    lines = [(n, line) for n, line in enumerate(text.split("\n"), start=1) if line.strip()]
    is_appended = False
    with contextlib.suppress(ValueError, RecursionError):
        is_appended = len(lines) > 1 and isinstance(json.loads(lines[0][1]), dict)
    if is_appended:
        yield from ((f"{path}, line {n}", parsed_json(line, path, n)) for n, line in lines)
        return
    found = parsed_json(text, path)
    if isinstance(found, list) and found:
        yield from ((f"{path}, entry {n}", each) for n, each in enumerate(found, start=1))
    else:
        yield str(path), found


def _positive(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return float(value) if 0 < float(value) < math.inf else None
    return None


def _result(path: Path, place: str, fields: object, gpus: int) -> _Result:
    if not isinstance(fields, dict) or not all(name in fields for name in _COUNTS):
        raise InputError(
            f"{place}: not a result of `vllm bench serve`, which has {', '.join(_COUNTS)}"
        )
    asked = _positive(fields.get("num_prompts")) or 0
    failed = max(
        _positive(fields.get("failed")) or 0, asked - (_positive(fields["completed"]) or 0)
    )
    if failed:
        raise InputError(f"{place}: {failed:g} of its requests failed, so it cannot rank")
    if isinstance(fields.get("output_lens"), list) and not all(fields["output_lens"]):
        raise InputError(f"{place}: some of its replies were empty, so it cannot rank")
    counts = []
    for name in _COUNTS:
        if (count := _positive(fields[name])) is None:
            raise InputError(f"{place}: {name} should be a positive number")
        counts.append(count)
    found = throughput.totals(round(counts[0]) or 1, counts[1], counts[2], counts[3], gpus)
    for name, value in fields.items():
        if (match := _LATENCY.fullmatch(name)) and (latency_ms := _positive(value)):
            found[f"{match[2].replace('e2el', 'e2e')}_{match[1].replace('median', 'p50')}_ms"] = (
                latency_ms
            )
    # The older client's key ends in a colon.
    if goodput := _positive(fields.get("request_goodput") or fields.get("request_goodput:")):
        found["goodput_req_s"] = goodput
    rate = _positive(fields.get("request_rate"))
    return _Result(
        path.name,
        str(fields.get("model_id") or "model"),
        str(fields.get("label") or ""),
        rate is not None,
        rate or _positive(fields.get("max_concurrency")) or counts[0],
        throughput.with_interactivity(found),
    )
