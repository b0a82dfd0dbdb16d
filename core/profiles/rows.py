"""Groups a trace's kernels into the rows of the queue, each with a cost that its time bears out."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rocmtune.core.hardware import roofline
from rocmtune.core.profiles import costs, kernel_roles
from rocmtune.core.profiles.next_steps import Tuners
from rocmtune.core.profiles.trace import OpDescription, Total, Trace, TracedOp
from rocmtune.core.session.records import Cost, ProfileRow, Roof

_DISPROVED = "its time disproves the shape that was assumed"


@dataclass
class _Group:
    kernels: dict[str, Total] = field(default_factory=lambda: defaultdict(Total))
    times_us: dict[TracedOp, float] = field(default_factory=lambda: defaultdict(float))


def rows_of(trace: Trace, roof: Roof, tuners: Tuners) -> list[ProfileRow]:
    """Returns the trace's rows. All kernels of an op with a cost make one row, as they share it."""
    described = {op: costs.describe(op) for op in trace.op_calls}
    groups: dict[object, _Group] = defaultdict(_Group)
    for (kernel, op, in_step), total in trace.kernels.items():
        if not in_step:
            continue
        about, op_name = (described[op], op.name) if op else (None, None)
        if about and about.cost:
            group = groups[about.group or (op_name, about)]
        else:
            group = groups[op_name or None, kernel, about and about.layer]
        group.kernels[kernel].add(total.count, total.time_us)
        if op:
            group.times_us[op] += total.time_us

    rows = []
    for group in groups.values():
        totals = group.kernels
        names = sorted(totals, key=lambda name: -totals[name].time_us)
        row = ProfileRow(
            name=names[0],
            op=next((op.name for op in group.times_us if op.name), None),
            kind=kernel_roles.kind_of(names[0]),
            calls=totals[names[0]].count,
            time_us=max(0.0, sum(total.time_us for total in totals.values())),
            kernels=names,
        )
        about = next((described[op] for op in group.times_us), OpDescription(row.kind))
        if about.cost:
            row.calls = sum(trace.op_calls[op] for op in group.times_us)
            parts = [(described[op], trace.op_calls[op], us) for op, us in group.times_us.items()]
            about = _borne_out(_typical(parts), roof, row.time_us / max(row.calls, 1))
            row.kind, row.shape, row.cost = about.kind, about.shape, about.cost
        row.layer, row.assumption = about.layer, about.assumption if about.cost else None
        tuners.advise(row, about, roof)
        rows.append(row)
    return rows


def _typical(parts: Sequence[tuple[OpDescription, int, float]]) -> OpDescription:
    """Returns the batch in the middle of a row's time, with the mean cost of all of its calls.

    Each part is a description with its calls and their time.
    """
    shapes = {about.shape for about, _, _ in parts}
    costed = [(about.cost, about, calls, us) for about, calls, us in parts if about.cost]
    costed.sort(key=lambda part: part[0].flops)
    elapsed_us = list(itertools.accumulate(us for *_, us in costed))
    middle = costed[bisect.bisect_left(elapsed_us, elapsed_us[-1] / 2)][1]
    if len(shapes) == 1:
        return middle
    least = middle.least and (
        _mean([(about.least[0], calls) for about, calls, _ in parts if about.least]),
        middle.least[1],
    )
    return replace(
        middle,
        shape=f"{middle.shape} (median of {len(shapes)})",
        cost=_mean([(cost, calls) for cost, _, calls, _ in costed]),
        least=least,
    )


def _mean(parts: Sequence[tuple[Cost, int]]) -> Cost:
    calls = sum(count for _, count in parts)
    flops, traffic, link_bytes = (
        sum(getattr(cost, name) * count for cost, count in parts) / calls
        for name in ("flops", "bytes", "link_bytes")
    )
    return Cost(flops, traffic, parts[0][0].precision, link_bytes)


def _borne_out(about: OpDescription, roof: Roof, time_us: float) -> OpDescription:
    """Returns the description without any assumption that would put the op above its roof."""
    if not about.assumption or not about.cost:
        return about
    for cost, assumption in filter(None, [(about.cost, about.assumption), about.least]):
        if cost.precision in ("fp4", "fp8") and cost.precision not in roof.flops and roof.flops:
            cost = replace(cost, precision="bf16")  # This GPU widens such weights to multiply them.
        found = roofline.attainment(roof, cost, time_us)
        if found is None or found.value is not None:
            return replace(about, cost=cost, assumption=assumption)
    return OpDescription(about.kind, reason=_DISPROVED)
