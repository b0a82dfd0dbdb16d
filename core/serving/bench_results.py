"""Reads the results of `vllm bench serve`, of the older benchmark_serving.py and of SGLang's."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.io.files import read_text
from rocmtune.core.io.json_text import json_entries
from rocmtune.core.serving.load import throughput
from rocmtune.core.session import places
from rocmtune.core.session.records import LoadResult, Metrics, Params

_LATENCY = re.compile(r"(mean|median|p\d\d?(?:\.\d+)?)_(ttft|tpot|itl|e2el|e2e_latency)_ms")
# SGLang records how many requests were sent only in its default file name, after the date.
_SGLANG_FILE_NAME = re.compile(r"[a-z][a-z-]*_[01]\d[0-3]\d_(\d{1,9})_.+\.jsonl")
_COUNTS = ("completed", "total_input_tokens", "total_output_tokens", "duration")


@dataclass(frozen=True)
class Sweep:
    """A sweep holds the results of one model, label and pair of lengths, at any number of loads."""

    params: Params
    is_open_loop: bool
    gpus: int
    results: list[LoadResult]
    notes: list[str] = field(default_factory=list)
    """These say what the files leave in doubt."""


@dataclass(frozen=True)
class _Result:
    file_name: str
    model: str
    label: str
    is_open_loop: bool
    load: float
    metrics: Metrics
    notes: list[str]

    @property
    def group(self) -> tuple[object, ...]:
        # Random lengths differ a little from run to run.
        lengths = (self.metrics[f"{side}_tokens_mean"] for side in ("input", "output"))
        return self.model, self.label, self.is_open_loop, *(round(math.log2(n)) for n in lengths)


def read_sweeps(paths: Sequence[Path], gpus: int) -> list[Sweep]:
    """Returns the files' results as sweeps. Raises InputError for a result that cannot rank."""
    groups = defaultdict(list)
    for path in dict.fromkeys(paths):
        if not (entries := list(json_entries(read_text(path), path))):
            raise InputError(f"{path}: it holds no results")
        for place, fields in entries:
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
            [note for result in results for note in result.notes],
        )
        for results in groups.values()
    ]


def _positive(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return float(value) if 0 < float(value) < math.inf else None
    return None


def _result(path: Path, place: str, fields: object, gpus: int) -> _Result:
    if not isinstance(fields, dict) or not all(name in fields for name in _COUNTS):
        raise InputError(
            f"{place}: not a result of `vllm bench serve` or of SGLang's, which have "
            + ", ".join(_COUNTS)
        )
    asked = _requests_sent(path, fields) or 0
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
            metric = "e2e" if match[2].startswith("e2e") else match[2]
            found[f"{metric}_{match[1].replace('median', 'p50')}_ms"] = latency_ms
    # The older client's key ends in a colon.
    if goodput := _positive(fields.get("request_goodput") or fields.get("request_goodput:")):
        found["goodput_req_s"] = goodput
    if fields.get("request_rate") == "trace":
        raise InputError(f"{place}: it replayed a trace's times, so it has no one load to rank at")
    rate, streams = (_positive(fields.get(name)) for name in ("request_rate", "max_concurrency"))
    notes = []
    if not asked and "failed" not in fields:
        notes.append(
            f"{place}: it does not say how many requests were sent, so failed ones would go unseen"
            + ("" if rate or streams else f", and its load is taken as the {counts[0]:g} completed")
            + "; SGLang records them with --output-details"
        )
    server = fields.get("server_info")
    model = fields.get("model_id") or (isinstance(server, dict) and server.get("model_path"))
    return _Result(
        path.name,
        str(model or "model"),
        str(fields.get("label") or fields.get("tag") or ""),
        rate is not None,
        rate or streams or counts[0],
        throughput.with_interactivity(found),
        notes,
    )


def _requests_sent(path: Path, fields: dict[str, Any]) -> float | None:
    if count := _positive(fields.get("num_prompts")):
        return count
    for name in ("errors", "output_lens"):
        if isinstance(fields.get(name), list):
            return len(fields[name])
    by_name = _SGLANG_FILE_NAME.fullmatch(path.name)
    return int(by_name[1]) if by_name else None
