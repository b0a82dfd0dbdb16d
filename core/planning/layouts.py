"""This module lists the ways in which a plan tries to lay a model on some GPUs."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from rocmtune.core.estimate.deployment import Layout
from rocmtune.core.estimate.simulator import Case
from rocmtune.core.estimate.system import GPUS_IN_A_NODE

_SIZES = (1, 2, 4, 8)
_MOST_SPLITS = 7


def aggregated(case: Case, gpus: int) -> Iterator[Layout]:
    """Yields the layouts in which every replica takes prompts and decodes. Each fills the GPUs."""
    has_experts = case.model.experts is not None
    # One server's own replicas need no router. But they may share the experts or step together,
    # they take requests wherever the prefix is, and they do not reach another node.
    needs_a_router = has_experts or case.demand.prefix_hit_rate > 0 or gpus > GPUS_IN_A_NODE
    found = []
    for tp, pp in itertools.product(_SIZES, _SIZES):
        if copies := gpus // (tp * pp):
            one, is_apart = replace(case.layout, tp=tp, pp=pp), needs_a_router or pp > 1
            found.append(replace(one, servers=copies) if is_apart else replace(one, dp=copies))
    group = max(size for size in _SIZES if size <= gpus)
    found += [
        replace(case.layout, tp=tp, dp=group // tp, dp_attention=True, servers=gpus // group)
        for tp in _SIZES
        if has_experts and tp < group
    ]
    for layout in found:
        yield layout
        if has_experts and layout.tp * layout.dp > 1:
            yield replace(layout, ep=True)


def disaggregated(usual: Layout, gpus: int) -> Iterator[list[Layout]]:
    """Yields, for each pair of TP sizes, the ways to divide the GPUs into prefill and decode."""
    for prefill_tp, decode_tp in itertools.product(_SIZES, _SIZES):
        most = (gpus - decode_tp) // prefill_tp
        splits = [
            replace(
                usual,
                tp=decode_tp,
                dp=(gpus - count * prefill_tp) // decode_tp,
                prefill=replace(usual, tp=prefill_tp, dp=count),
            )
            for count in range(most, 0, -max(1, most // _MOST_SPLITS))
        ]
        if whole := [layout for layout in splits if gpus - layout.gpus < prefill_tp]:
            yield whole
