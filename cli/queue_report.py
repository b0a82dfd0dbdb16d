"""The ranked queue of a trace, as a table for people and as JSON for scripts."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from rocmtune.core.hardware.roofline import roof_text
from rocmtune.core.io.display import as_table, kernel_text, percent_text, shortened, time_text
from rocmtune.core.profiles.analysis import Analysis
from rocmtune.core.profiles.headroom import RankedRow

_HEADER = ("priority", "share", "of roof", "bound", "time", "calls", "kernel", "op", "")


def as_json(analysis: Analysis) -> dict[str, object]:
    trace, profile = analysis.trace, analysis.profile
    by_name = trace.totals_by_name()
    inside, outside = trace.totals_by_name(in_step=True), trace.totals_by_name(in_step=False)
    return {
        **_sums(by_name.values()),
        "rows": [_row_json(entry) for entry in analysis.ranked],
        "below_floor": [_row_json(entry) for entry in analysis.below_floor],
        "min_share": profile.min_share,
        "tunable_share": analysis.tunable_share,
        "in_step": {
            **_sums(inside.values()),
            "busy_us": trace.timeline.busy_us if trace.timeline else None,
            "span_us": trace.timeline.span_us if trace.timeline else None,
        },
        "outside_step": {**_sums(outside.values()), "kernels": _named(outside)},
        "kernels": _named(by_name),
        "mostly_idle": analysis.is_mostly_idle,
        "steps": trace.steps,
        "ranks": trace.ranks,
        "format": trace.format,
        "device_name": trace.machine.name if trace.machine else None,
        "compute_units": trace.machine.compute_units if trace.machine else None,
        "roof": dataclasses.asdict(profile.roof),
        "notes": profile.notes,
    }


def _sums(totals: Iterable[Any]) -> dict[str, object]:
    listed = list(totals)
    return {
        "kernel_count": sum(total.count for total in listed),
        "kernel_time_us": round(sum(total.time_us for total in listed), 3),
    }


def _named(totals: dict[str, Any]) -> list[dict[str, object]]:
    return [
        {"name": n, "count": t.count, "time_us": round(t.time_us, 3)} for n, t in totals.items()
    ]


def _row_json(entry: RankedRow) -> dict[str, object]:
    row, found = entry.row, entry.found
    return {
        "name": row.name,
        "share": entry.share,
        "attainment": entry.attainment,
        "priority": entry.priority,
        "bound": found.bound if found else None,
        "roof_layer": found.limit.layer if found else None,
        "above_roof": found is not None and found.value is None,
        "time_us": round(row.time_us, 3),
        "calls": row.calls,
        "kind": row.kind,
        "op": row.op,
        "shape": row.shape,
        **(
            dataclasses.asdict(row.cost)
            if row.cost
            else dict.fromkeys(("flops", "bytes", "precision"))
        ),
        "kernels": row.kernels,
        "target": {"family": row.family, **row.spec} if row.spec else None,
        "reason": row.reason,
    }


def as_text(analysis: Analysis) -> str:
    profile, below = analysis.profile, analysis.below_floor
    ranks = analysis.trace.ranks
    steps = f"{profile.steps // ranks} step(s)" + f" on each of {ranks} ranks" * (ranks > 1)
    lines = [
        f"{profile.source}: {time_text(profile.total_us)} of kernels in {steps}",
        roof_text(profile.roof),
        *profile.notes,
        "",
        *as_table([_HEADER, *map(_row_cells, analysis.ranked)]),
    ]
    if below:
        share = sum(entry.share for entry in below)
        lines.append(
            f"and {len(below)} row(s) under {profile.min_share * 100:g}%, {share:.1%} in all"
        )
    return "\n".join(lines)


def _row_cells(entry: RankedRow) -> list[str]:
    row, found = entry.row, entry.found
    return [
        f"{entry.priority:.1%}",
        f"{entry.share:.1%}",
        percent_text(entry.attainment),
        "" if found is None else "above roof" if found.value is None else found.bound,
        time_text(row.time_us),
        str(row.calls),
        shortened(kernel_text(row.name), 32),
        shortened(" ".join(filter(None, [(row.op or "").rpartition("::")[2], row.shape])), 48),
        row.reason or "tunable",
    ]
