"""Groups a trace's kernels into the rows of the queue, and says what can tune each."""

from collections import defaultdict

from rocmtune.core.errors import InputError
from rocmtune.core.kernels import registry
from rocmtune.core.profiles import costs
from rocmtune.core.profiles.costs import OpDescription
from rocmtune.core.profiles.trace import Total, Trace, TracedOp
from rocmtune.core.session.records import ProfileRow


def rows_of(trace: Trace, *, with_experts: bool = False) -> list[ProfileRow]:
    """Returns the trace's rows. All kernels of an op with a cost make one row, as they share it."""
    described = {op: costs.describe(op) for op in trace.op_calls}
    kernels: dict[tuple[str | None, OpDescription | str], dict[str, Total]] = defaultdict(dict)
    ops: dict[tuple[str | None, OpDescription | str], set[TracedOp]] = defaultdict(set)
    for call_site, total in trace.kernels.items():
        if not call_site.in_step:
            continue
        about = described[call_site.op] if call_site.op else None
        key = (
            call_site.op.name if call_site.op else None,
            about if about and about.cost else call_site.kernel,
        )
        kernels[key].setdefault(call_site.kernel, Total()).add(total.count, total.time_us)
        ops[key].update([call_site.op] if call_site.op else [])

    rows = []
    for key, totals in kernels.items():
        op_name, about_or_name = key
        names = sorted(totals, key=lambda name: -totals[name].time_us)
        row = ProfileRow(
            name=names[0],
            op=op_name,
            kind=costs.kind_of_kernel(names[0]),
            calls=totals[names[0]].count,
            time_us=max(0.0, sum(total.time_us for total in totals.values())),
            kernels=names,
        )
        if isinstance(about_or_name, OpDescription):
            row.kind, row.shape, row.cost = (
                about_or_name.kind,
                about_or_name.shape,
                about_or_name.cost,
            )
            row.calls = sum(trace.op_calls[op] for op in ops[key])
        _find_tuner(row, about_or_name if isinstance(about_or_name, OpDescription) else None)
        if with_experts and isinstance(about_or_name, OpDescription) and about_or_name.moe:
            row.family, row.spec, row.reason = "moe", dict(about_or_name.moe), None
        rows.append(row)
    return rows


def _find_tuner(row: ProfileRow, about: OpDescription | None) -> None:
    if about is None or about.gemm is None or not about.cost or not about.cost.flops:
        if row.kind == "gemm":
            row.reason = "shape not in the trace"
        elif row.kind == "other":
            row.reason = "no provider"
        else:
            row.reason = f"{row.kind}: no provider"
        return
    target = about.gemm.target("")
    try:
        registry.workload(target.family, target.spec)
    except InputError as error:
        row.reason = str(error).partition(";")[0]
    else:
        row.family, row.spec = target.family, target.spec
