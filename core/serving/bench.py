"""Measures a server that somebody else has started.

Besides the load, it only reads /v1/models for the model's name, and /metrics for the cache's hits.
There is no warm-up and no probe, since the server may be in use.
"""

import asyncio
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from rocmtune.core import secrets
from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.io.csv_table import CsvRow, as_csv
from rocmtune.core.serving import drop_in
from rocmtune.core.serving.adapters import ADAPTERS, TEMPLATE
from rocmtune.core.serving.load import load_generator, load_search, load_warnings, replies
from rocmtune.core.serving.load.jobs import Endpoint, LoadJob, LoadReport
from rocmtune.core.serving.run_config import limits_of
from rocmtune.core.serving.run_file import Source, TomlTables
from rocmtune.core.serving.traffic.load_table import LOAD_KEYS, LoadReader
from rocmtune.core.session import points
from rocmtune.core.session.points import Point
from rocmtune.core.session.records import Launch, LoadResult
from rocmtune.core.session.server_run import ServerRun

API_KEY_VARIABLE = "ROCMTUNE_API_KEY"
_USUAL_STREAMS = 16.0
_SILENCE_S = 600.0
_ANSWER_WITHIN_S = 30.0
_ROUTES_IN_A_URL = ("/chat/completions", "/completions", "/models", "/v1")
_WITHOUT_A_CACHE_SALT = ("llama.cpp", "atom")
_COLUMNS = ("load", "load_unit", "gpus", "meets_limits", "tok_s_per_gpu", "tok_s_per_user")


@dataclass(frozen=True)
class BenchRequest:
    """A bench's request names the server, and holds the [load] and [limits] that flags gave."""

    url: str
    tables: TomlTables
    model: str | None = None
    gpus: int = 1
    requests: int | None = None
    """Only the first so many requests or conversations are sent."""
    is_a_sample: bool = False
    """If true, a traffic file is sampled down as it is for a trial."""


@dataclass
class Bench:
    """A bench holds a running server's results, which grow as `measure` goes on."""

    request: BenchRequest
    run: ServerRun
    endpoint: Endpoint
    warnings: dict[str, str] = field(default_factory=dict)
    results: list[LoadResult] = field(default_factory=list)

    def measure(self, progress: Callable[[float, int, int], None]) -> None:
        """Measures each load. `progress` gets the load, and its ended and total requests."""
        for load in self._loads():
            report = self._report_at(load, progress)
            if report.better_scale:
                self.endpoint = replace(self.endpoint, scale=report.better_scale)
                self.warnings["scale"] = (
                    "the first reply showed that the server counts made-up words otherwise, so the "
                    "load was begun again with prompts of the right lengths"
                )
                report = self._report_at(load, progress)
            if report.rejection_reason:
                reason = secrets.scrubbed(report.rejection_reason, _known_secrets())
                if "HTTP 401" in reason:
                    reason += f"; the server's key goes in ${API_KEY_VARIABLE}"
                raise RocmtuneError(f"at {self.run.traffic.load_text(load)}, {reason}")
            self.warnings = load_warnings.warnings_of(self.run.traffic, report) | self.warnings
            self.results.append(LoadResult(load, report.metrics))

    def _loads(self) -> Iterator[float]:
        if not self.run.traffic.finds_its_load:
            yield from self.run.traffic.loads
            return
        while load := load_search.next_load(self.run, self.results, None):
            yield load

    def _report_at(self, load: float, progress: Callable[[float, int, int], None]) -> LoadReport:
        request, traffic = self.request, self.run.traffic
        # A search would take too long with the whole of a file at each of its loads.
        is_a_sample = request.is_a_sample or (traffic.finds_its_load and not request.requests)
        job = LoadJob(
            self.endpoint,
            self.run,
            load,
            request.gpus,
            silence_s=_SILENCE_S,
            is_warm=True,
            is_from_the_start=not is_a_sample,
            first=request.requests,
            checks_the_scale=not self.results and "scale" not in self.warnings,
        )
        return load_generator.measure(job, lambda done, total: progress(load, done, total))

    @property
    def points(self) -> list[Point]:
        return points.pooled(self.run, [Launch(trial_id=0, stage="coarse", results=self.results)])

    @property
    def best(self) -> Point:
        """Returns the point with the most throughput within the limits, or the nearest to them."""
        found = points.operating_point(self.points, self.run.objective)
        assert found is not None
        return found

    def row_of(self, point: Point) -> CsvRow:
        """Returns a point under the names that a session's CSV exports give its columns."""
        is_rate = self.run.traffic.is_open_loop
        counts = {n: int(v) for n, v in point.metrics.items() if n.startswith("requests")}
        return {
            "load": point.load if is_rate else int(point.load),
            "load_unit": "req/s" if is_rate else "streams",
            "gpus": self.request.gpus,
            "meets_limits": point.meets_limits,
            **point.metrics,
            **counts,
        }

    def as_csv(self) -> str:
        return as_csv(_COLUMNS, [self.row_of(point) for point in self.points])


def connect(request: BenchRequest) -> Bench:
    """Reads the traffic and asks the server for its model. It sends no load yet."""
    if request.requests and request.is_a_sample:
        raise InputError("give --requests or --sample, not both")
    url, source = _base_of(request.url), Source(None, request.tables)
    load, limits_ms = source.tables.load, limits_of(source)
    reader = LoadReader(Path.cwd(), secrets.Withholder(), source.error, request.requests)
    traffic = reader.traffic_of(load, seeks_a_limit=bool(limits_ms))
    if not limits_ms and load.model_fields_set.isdisjoint(LOAD_KEYS):
        loads = traffic.loads if traffic.is_open_loop else (_USUAL_STREAMS,)
        traffic = traffic.model_copy(update={"loads": loads, "finds_its_load": False})
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip() or None
    listed = asyncio.run(_model_at(url, api_key, request.model))
    owner = str(listed.get("owned_by"))
    adapter = next((a for a in ADAPTERS.values() if a.name.replace(".", "") == owner), TEMPLATE)
    context_tokens = listed.get("max_model_len")
    capacities = {"context": context_tokens} if isinstance(context_tokens, int) else {}
    endpoint = Endpoint(
        url,
        str(listed["id"]),
        adapter.request,
        capacities=capacities,
        api_key=api_key,
        takes_a_cache_salt=adapter.name not in _WITHOUT_A_CACHE_SALT,
    )
    run = ServerRun(
        framework=adapter.name,
        model=endpoint.model,
        command=(),
        traffic=traffic,
        limits_ms=limits_ms,
    )
    drop_in.check_the_load_fits(run, capacities.get("context"))
    return Bench(request, run, endpoint, {note: note for note in reader.notes})


def _known_secrets() -> dict[str, str]:
    return {API_KEY_VARIABLE: key} if (key := os.environ.get(API_KEY_VARIABLE)) else {}


def _base_of(url: str) -> str:
    """Returns the address that /v1 follows, from any of the forms that people have at hand."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError("--url should be a server's address, such as http://localhost:8000")
    if parts.username or parts.password or parts.query:
        raise InputError(f"--url takes the address alone; put a key in ${API_KEY_VARIABLE}")
    path = parts.path.rstrip("/")
    for route in _ROUTES_IN_A_URL:
        path = path.removesuffix(route)
    return f"{parts.scheme}://{parts.netloc}{path}"


async def _model_at(url: str, api_key: str | None, wanted: str | None) -> dict[str, Any]:
    """Returns the server's entry for the wanted model, which by default is its first."""
    route = f"{url}/v1/models"
    try:
        async with (
            replies.client(_ANSWER_WITHIN_S, api_key) as http,
            http.get(route, allow_redirects=False) as response,
        ):
            if response.status in (401, 403):
                advice = f"check ${API_KEY_VARIABLE}" if api_key else f"set ${API_KEY_VARIABLE}"
                raise InputError(f"{route} answers HTTP {response.status}; {advice} for its key")
            status, listed = response.status, await _entries_in(response)
    except (aiohttp.ClientError, OSError, asyncio.TimeoutError, ValueError) as error:
        cause = getattr(error, "os_error", None) or type(error).__name__
        raise RocmtuneError(f"nothing answers at {url} ({cause})") from None
    if found := next((each for each in listed if wanted in (None, each["id"])), None):
        return found
    if wanted is None:
        raise InputError(f"{route} answers HTTP {status} and lists no model; name it with --model")
    return {"id": wanted}


async def _entries_in(response: aiohttp.ClientResponse) -> list[dict[str, Any]]:
    try:
        listed = (await response.json(content_type=None))["data"]
        return [each for each in listed if isinstance(each, dict) and each.get("id")]
    except (ValueError, LookupError, TypeError):
        return []
