"""Repeats a load on a running server until its figures can be trusted.

A pass is one undisturbed measurement of a load. A disturbed attempt is retaken, and a short load
gets several passes.
"""

from collections.abc import Callable
from dataclasses import dataclass

from rocmtune.core.errors import InputError
from rocmtune.core.serving import log_signs
from rocmtune.core.serving.load import load_search, precision
from rocmtune.core.serving.load.jobs import LoadReport
from rocmtune.core.session import points
from rocmtune.core.session.records import LoadResult, Metrics
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.server import stalls
from rocmtune.core.tuning.server.lifecycle import Server, Steps


@dataclass(frozen=True)
class Passes:
    """This takes passes of one server's loads, and gives `warn` the cause of each retake."""

    session: Session
    server: Server
    warn: Callable[[str], None]

    def measure(
        self, load: float, longest_s: float | None = None, most_requests: int | None = None
    ) -> Steps[tuple[LoadReport, LoadResult]]:
        """Returns a load's figures. On GPUs, those of a short load are means over several passes.

        The report is that of the first pass.
        """
        assert self.session.run.environment is not None
        report, result = yield from self._take_one(load, longest_s, most_requests)
        if self.session.run.environment.kind == "cpu":
            # Every step on a CPU is outside graphs, and there is no GPU to be kept waiting.
            result.metrics.pop("outside_graphs_share", None)
            return report, result
        if result.disturbance:
            return report, result
        passes, windows = [result.metrics], [report.window]
        for _ in range(precision.passes_for(result.metrics["duration_s"]) - 1):
            repeated, again = yield from self._take_one(load, longest_s, most_requests)
            if again.disturbance:
                break
            passes.append(again.metrics)
            windows.append(repeated.window)
        metrics = points.mean_metrics(passes) | {"passes": len(passes)}
        if (busy_share := self.server.sensors.busy_share(windows)) is not None:
            metrics["gpu_busy_share"] = busy_share
        return report, LoadResult(load, metrics)

    def find_the_highest_load(self, start: float | None = None) -> Steps[list[LoadResult]]:
        """Searches for the highest load that the server holds, and returns what it measured."""
        results: list[LoadResult] = []
        while load := load_search.next_load(points.run_of(self.session), results, start):
            results.append((yield from self.measure(load))[1])
        return results

    def _take_one(
        self, load: float, longest_s: float | None, most_requests: int | None
    ) -> Steps[tuple[LoadReport, LoadResult]]:
        """Returns the first undisturbed measurement, or else the last, flagged, with its power."""
        server = self.server
        earlier: list[Metrics] = []
        for retakes_left in range(self.session.settings.retakes, -1, -1):
            report = yield from server.measure(load, longest_s, most_requests)
            disturbance = server.sensors.disturbance(report.window)
            disturbance = disturbance or ("a kernel build" if server.has_built else None)
            # A stall that every attempt has is the server's own, so the last is not flagged for it.
            cause = disturbance or stalls.unusual_in(self.session, report.metrics, earlier)
            if not cause or not retakes_left:
                break
            earlier.append(report.metrics)
            self.warn(cause)
        metrics = report.metrics | log_signs.metrics_of(server.log)
        if power_w := server.sensors.power_w(report.window):
            metrics |= {"power_w": power_w, "tokens_per_joule": metrics["output_tok_s"] / power_w}
        if (objective := points.run_of(self.session).objective) not in metrics:
            raise InputError(
                f"{objective} was not measured: a load must last a few seconds, and power needs a "
                "sensor on every GPU"
            )
        return report, LoadResult(load, metrics, disturbance)
