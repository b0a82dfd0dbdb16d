"""The commands that say where the time goes, and how fast it could be."""

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from rocmtune.cli import options, requests
from rocmtune.cli.progress_bar import progress_bar
from rocmtune.cli.running import say, warn
from rocmtune.core.errors import InputError
from rocmtune.core.estimate.ceiling import DecodeLoad, decode_ceiling, model_size
from rocmtune.core.hardware import parts, probe_cache, roofline
from rocmtune.core.hardware.roofline import roof_text
from rocmtune.core.inputs.detection import read_model
from rocmtune.core.io.display import (
    UNKNOWN,
    as_table,
    counted,
    kernel_text,
    percent_text,
    printable,
    rate_text,
    shortened,
    time_text,
)
from rocmtune.core.measure import probe_runner
from rocmtune.core.profiles.analysis import Analysis, Category, analyse
from rocmtune.core.profiles.headroom import RankedRow
from rocmtune.core.session.records import RoofLimit
from rocmtune.core.session.settings import Settings, Stack
from rocmtune.core.tuning.kernels.start import likely_stack

_QUEUE_HEADER = ("priority", "share", "of roof", "bound", "time", "calls", "kernel", "op", "next")
_CATEGORY_HEADER = ("category", "share", "with a roof", "tunable", "to give back")


def queue_json(analysis: Analysis) -> dict[str, object]:
    """Returns the ranked queue of a trace, as `queue --json` prints it."""
    trace, profile = analysis.trace, analysis.profile
    by_name = trace.totals_by_name()
    inside, outside = trace.totals_by_name(in_step=True), trace.totals_by_name(in_step=False)
    return {
        **_sums(by_name.values()),
        "rows": [_row_json(entry) for entry in analysis.ranked],
        "below_floor": [_row_json(entry) for entry in analysis.below_floor],
        "min_share": profile.min_share,
        "tunable_share": analysis.tunable_share,
        "roofline_share": analysis.roofline_share,
        "recoverable_share": analysis.recoverable_share,
        "categories": [dataclasses.asdict(category) for category in analysis.categories()],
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
            else dict.fromkeys(("flops", "bytes", "precision", "link_bytes"))
        ),
        "kernels": row.kernels,
        "target": {"family": row.family, **row.spec} if row.spec else None,
        "reason": row.reason,
        "next_step": row.next_step or "tune its target",
        "layer": row.layer,
        "assumption": row.assumption,
    }


def queue_text(analysis: Analysis) -> str:
    """Returns the ranked queue of a trace as a table."""
    profile, below = analysis.profile, analysis.below_floor
    ranks = analysis.trace.ranks
    steps = counted(profile.steps // ranks, "step")
    if ranks > 1:
        steps += f" on each of {ranks} ranks"
    rows = [entry.row for entry in analysis.ranked]
    advice = list(dict.fromkeys(f"{row.reason}; {row.next_step}" for row in rows if row.reason))
    assumptions = list(dict.fromkeys(row.assumption for row in rows if row.assumption))
    lines = [
        f"{profile.source}: {time_text(profile.total_us)} of kernels in {steps}",
        "",
        *as_table([_CATEGORY_HEADER, *map(_category_cells, analysis.categories())]),
        "",
        _recoverable_text(analysis),
        roof_text(profile.roof),
        *profile.notes,
        "",
        *as_table([_QUEUE_HEADER, *(_row_cells(e, advice, assumptions) for e in analysis.ranked)]),
    ]
    if below:
        share = sum(entry.share for entry in below)
        lines.append(
            f"and {counted(len(below), 'row')} under {profile.min_share * 100:g}%, "
            f"{share:.1%} in all"
        )
    if advice or assumptions:
        lines.append("")
    lines += [f"[{number}] {text}" for number, text in enumerate(advice, start=1)]
    lines += [f"({_letter(n)}) The cost assumes that {text}." for n, text in enumerate(assumptions)]
    return "\n".join(lines)


def _category_cells(category: Category) -> list[str]:
    shares = category.share, category.with_roofline, category.tunable, category.recoverable
    return [category.kind, *(percent_text(share, 1) for share in shares)]


def _recoverable_text(analysis: Analysis) -> str:
    if analysis.recoverable_share is None:
        return "how much tuning could give back is unknown, since no target has a roof"
    return (
        f"tuning the targets could give back at most {analysis.recoverable_share:.1%} of the "
        "kernels' time, if each reached its roof"
    )


def _letter(number: int) -> str:
    return chr(ord("a") + number)


def _row_cells(entry: RankedRow, advice: list[str], assumptions: list[str]) -> list[str]:
    """Returns a row's cells, which refer to these footnotes."""
    row, found = entry.row, entry.found
    mark = f" ({_letter(assumptions.index(row.assumption))})" if row.assumption else ""
    op = row.layer or (row.op or "").rpartition("::")[2]
    return [
        f"{entry.priority:.1%}",
        f"{entry.share:.1%}",
        percent_text(entry.attainment) + mark,
        "" if found is None else "above roof" if found.value is None else found.bound,
        time_text(row.time_us),
        str(row.calls),
        shortened(kernel_text(row.name), 32),
        shortened(" ".join(filter(None, [op, row.shape])), 56),
        f"[{advice.index(f'{row.reason}; {row.next_step}') + 1}]" if row.reason else "tune",
    ]


_json_flag = click.option("--json", "as_json", is_flag=True, help="For scripts.")
_device_option = click.option("--device", default="auto", metavar="auto|cpu|0", help="[auto]")
_COUNT = click.IntRange(1, 2**31)


@click.command()
@_device_option
@click.option("--refresh", is_flag=True, help="Measure again, even if a result is cached.")
@_json_flag
def probe(device: str, refresh: bool, as_json: bool) -> None:
    """Measure the device's matrix throughput and bandwidth. Run it while the device is idle."""
    with progress_bar():
        environment, found, is_new = probe_runner.probe_device(device, refresh=refresh)
    origin = "measured now" if is_new else "cached; --refresh measures again"
    warn(found.notes)
    say(f"{origin}: {probe_cache.path_for(found.key)}")
    if as_json:
        click.echo(probe_cache.as_json(found), nl=False)
        return
    roof = roofline.roof_of(environment, found)

    def row(name: str, limit: RoofLimit, peak: float | None, unit: str) -> list[str]:
        share = percent_text(limit.value / peak if peak else None)
        return [name, rate_text(limit.value, unit), limit.layer, rate_text(peak, unit), share]

    rows = [row(p, limit, roof.vendor_flops.get(p), "FLOP/s") for p, limit in roof.flops.items()]
    for name, rate in found.streams.items():
        rows.append(row(name, RoofLimit(rate, "probe"), roof.vendor_bandwidth, "B/s"))
    key = found.key
    click.echo(
        printable(f"{key.part}, {key.arch}, {key.compute_units} compute units, {key.runtime}")
    )
    click.echo("\n".join(as_table([["", "roof", "from", "vendor peak", "of peak"], *rows])))


@click.command()
@click.argument(
    "traces", nargs=-1, required=True, metavar="TRACE...", type=click.Path(path_type=Path)
)
@click.option("--model", help="The traced model: a Hugging Face id, a config.json, or its folder.")
@click.option("--tp", type=_COUNT, help="Its tensor parallelism [what the trace's GEMMs fit].")
@options.stack_option
@options.trace_options
@_json_flag
def queue(traces: tuple[Path, ...], stack: Stack | None, as_json: bool, **values: Any) -> None:
    """Rank a trace's kernels by the time that tuning could give back.

    TRACE is PyTorch profiler JSON, rocprofv3's JSON, CSV or rocpd, or a folder of ranks. With
    --model, a server's experts, attention and collectives get their costs too.
    """
    expected_stack = likely_stack(Settings(stack=stack or "auto"))
    if values["tp"] and not values["model"]:
        raise InputError("--tp says how a model is divided, so it needs --model")
    trace_options = requests.to_trace_options(values, values["model"])
    with progress_bar():
        analysis = analyse(traces, replace(trace_options, stack=expected_stack))
    if as_json:
        click.echo(json.dumps(queue_json(analysis), indent=2))
    else:
        click.echo(printable(queue_text(analysis)))


@click.command()
@click.argument("model")
@click.option("--gpu", type=options.PART, help="Use this part's table [this machine's roof].")
@_device_option
@click.option("--gpus", type=_COUNT, default=1, show_default=True)
@click.option("--concurrency", type=_COUNT, default=1, show_default=True)
@click.option("--isl", type=_COUNT, default=1024, show_default=True, help="Input tokens.")
@click.option("--osl", type=_COUNT, default=1024, show_default=True, help="Output tokens.")
@click.option(
    "--weights",
    type=click.Choice(["bf16", "fp16", "fp8", "int8", "fp4", "int4"]),
    help="[the config's]",
)
@click.option("--kv", type=click.Choice(["bf16", "fp16", "fp8"]), default="bf16", show_default=True)
@click.option(
    "--measured",
    type=options.POSITIVE,
    metavar="TOK/S",
    help="Output rate of all GPUs, to compare.",
)
@_json_flag
def ceiling(model: str, gpu: str | None, device: str, as_json: bool, **values: Any) -> None:
    """The most output tokens per second that MODEL can decode at. A bound, not a prediction."""
    size = model_size(read_model(model), values["weights"])
    if gpu:
        roof = roofline.build_roof(gpu, parts.PARTS[gpu])
        memory_bytes = parts.PARTS[gpu].memory_gib << 30
    else:
        environment = probe_runner.detect(device)
        roof = roofline.roof_of(environment, probe_cache.find(environment))
        memory_bytes = environment.memory_bytes
    load = DecodeLoad(
        values["gpus"], values["concurrency"], values["isl"], values["osl"], values["kv"]
    )
    found = decode_ceiling(size, load, roof)
    attainment = values["measured"] / found.tok_s if values["measured"] else None
    needed_bytes = size.weight_bytes + load.concurrency * found.kv_bytes_per_request
    if needed_bytes > load.gpus * memory_bytes:
        say(
            f"warning: {needed_bytes / 1e9:,.0f} GB of weights and KV cache "
            f"do not fit {load.gpus} x {roof.part}"
        )
    if attainment and attainment > 1:
        say("warning: that is above the ceiling; check --weights, --kv and speculative decoding")
    if as_json:
        report: dict[str, object] = {
            "tok_s": found.tok_s,
            "bound": found.bound,
            "origin": "modelled",
        }
        report |= dataclasses.asdict(found) | {"attainment": attainment, "part": roof.part}
        report |= {"weight_bytes": size.weight_bytes, "weight_dtype": size.dtype}
        click.echo(json.dumps(report, indent=2))
        return
    compute = f"{found.compute_tok_s:,.0f} tok/s" if found.compute_tok_s else UNKNOWN
    lines = [
        f"ceiling: {found.tok_s:,.0f} tok/s, bound by {found.bound} (modelled)",
        roof_text(roof, size.dtype if size.dtype in roof.flops else "bf16"),
        f"weights: {size.weight_bytes / 1e9:.1f} GB, mostly {size.dtype} (--weights changes that)",
        f"bandwidth allows {found.memory_tok_s:,.0f} tok/s: "
        f"{found.weight_bytes_per_step / 1e9:.2f} GB of weights a step, "
        f"{found.kv_bytes_per_request / 1e6:.1f} MB of KV cache a request",
        f"compute allows {compute}",
    ]
    if attainment:
        lines.append(f"measured: {values['measured']:,.0f} tok/s, {attainment:.1%} of the ceiling")
    click.echo(printable("\n".join(lines)))


COMMANDS = [probe, queue, ceiling]
