"""The ways of laying a model on some GPUs, and the loads at which to estimate each."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from rocmtune.core.estimate.architecture import Architecture
from rocmtune.core.estimate.deployment import Layout
from rocmtune.core.estimate.estimator import Estimator
from rocmtune.core.estimate.simulator import Case
from rocmtune.core.session.points import slo_ratio_of
from rocmtune.core.session.records import LoadResult

_SIZES = (1, 2, 4, 8)
_MOST_STREAMS = 1 << 16
_MOST_SPLITS = 7
# A sweep ends where doubling the load gains less than this.
_SATURATED = 1.03


def aggregated(model: Architecture, gpus: int, kv_dtype: str) -> Iterator[Layout]:
    """Each fills the GPUs with as many replicas as it can."""
    for tp, pp in itertools.product(_SIZES, _SIZES):
        if dp := gpus // (tp * pp):
            layout = Layout(tp, pp, dp, kv_dtype=kv_dtype)
            yield layout
            if model.experts and tp * dp > 1:
                yield replace(layout, ep=True)


def disaggregated(gpus: int, kv_dtype: str) -> Iterator[list[Layout]]:
    """For each pair of TP sizes, the ways of dividing the GPUs between the two sides."""
    for prefill_tp, decode_tp in itertools.product(_SIZES, _SIZES):
        most = (gpus - decode_tp) // prefill_tp
        splits = [
            Layout(
                decode_tp,
                dp=(gpus - count * prefill_tp) // decode_tp,
                kv_dtype=kv_dtype,
                prefill=Layout(prefill_tp, dp=count, kv_dtype=kv_dtype),
            )
            for count in range(most, 0, -max(1, most // _MOST_SPLITS))
        ]
        if whole := [layout for layout in splits if gpus - layout.gpus < prefill_tp]:
            yield whole


def sweep(estimator: Estimator, case: Case, limits_ms: Mapping[str, float]) -> list[LoadResult]:
    """Doubling loads until it is saturated, and the highest load within the limits."""

    def at(load: int) -> LoadResult:
        return LoadResult(
            load, estimator.metrics(replace(case, demand=replace(case.demand, load=load)))
        )

    def is_within(result: LoadResult) -> bool:
        return slo_ratio_of(result.metrics, limits_ms) <= 1

    results = [at(case.layout.dp)]
    while results[-1].load < _MOST_STREAMS:
        result = at(2 * int(results[-1].load))
        if result.metrics["output_tok_s"] < _SATURATED * results[-1].metrics["output_tok_s"]:
            break
        results.append(result)
        if (held := int(result.metrics["kv_cache_requests"]) * case.layout.dp) < result.load:
            # Further streams would only queue.
            results[-1:] = [at(held)] * (held > results[-2].load)
            break
    for index, (low, high) in enumerate(itertools.pairwise(results)):
        if is_within(low) and not is_within(high):
            edge = _last(lambda load: is_within(at(load)), int(low.load), int(high.load))
            return [*results[: index + 1], *[at(edge)][: edge > low.load], *results[index + 1 :]]
    return results


def _last(holds: Callable[[int], bool], low: int, high: int) -> int:
    """To within 2%."""
    while high - low > max(1, low // 50):
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
