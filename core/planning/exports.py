"""This module writes a forecast as CSV, as a launch script, and as a run file."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.estimate.simulator import METRICS
from rocmtune.core.estimate.system import GPUS_IN_A_NODE
from rocmtune.core.hardware.parts import PARTS
from rocmtune.core.io.csv_table import as_csv
from rocmtune.core.io.display import printable
from rocmtune.core.planning import options, wording
from rocmtune.core.planning.plan import PlanRequest, usual_case, usual_command
from rocmtune.core.serving import layout_flags, template
from rocmtune.core.serving.run_file import TomlTables
from rocmtune.core.session import points
from rocmtune.core.session.forecast import Forecast, PlanOption
from rocmtune.core.session.server_run import UNSET

FORMAT_VERSION = 1
_COLUMNS = ("option", "layout", "origin", "state", "gpus", "load", "meets_limits", "is_best_load")
_AXES = ("tok_s_per_user", "tok_s_per_gpu")


def rows_of(forecast: Forecast) -> list[dict[str, object]]:
    """Returns a row for each option and load, and one for each option that cannot run."""
    swept = [options.points_of(forecast, option) for option in forecast.options]
    modelled = (
        each for o, each in zip(forecast.options, swept, strict=True) if o.origin == "modelled"
    )
    within = [point for each in modelled for point in each if point.meets_limits]
    front = set(map(id, points.front(within, _AXES, lambda point: point.metrics)))
    rows: list[dict[str, object]] = []
    for number, (option, found) in enumerate(zip(forecast.options, swept, strict=True), start=1):
        state, best = wording.state_of(forecast, option), options.best_point(forecast, option)
        first: dict[str, object] = dict(
            zip(_COLUMNS, (number, option.name, option.origin, state, option.gpus), strict=False)
        )
        last: dict[str, object] = {
            "unvalidated": ", ".join(option.unvalidated),
            "refusal": option.refusal,
            "command": _in_one_line(option.script),
        }
        for point in found:
            row = first | {"load": point.load, "meets_limits": point.meets_limits}
            row |= {"is_best_load": point == best, "on_front": id(point) in front, **point.metrics}
            for metric in (wording.SHOWN[0], *METRICS):
                if ends := wording.band_ends(option, point, metric):
                    row[f"{metric}_low"], row[f"{metric}_high"] = ends
            rows.append(row | last)
        if not found:
            rows.append(first | last)
    return rows


def _in_one_line(script: Sequence[str]) -> str:
    """Returns a script as one line of shell, since a cell of a CSV has no line breaks."""
    lines = [line.replace(' "$@"', "") for line in script if line[0] != "#"]
    if len(lines) < 2:
        return "".join(lines)
    # The subshell keeps the script's `trap` and `exit` away from the shell that it is pasted into.
    return f"( {' '.join(line if line.endswith('&') else f'{line};' for line in lines)} )"


def as_table(forecast: Forecast) -> str:
    return as_csv(_COLUMNS, rows_of(forecast))


def option_numbered(forecast: Forecast, number: int | None) -> PlanOption:
    """Returns that option, or the first. Raises `InputError` unless it has a command."""
    number = 1 if number is None else number
    if not 1 <= number <= len(forecast.options):
        raise InputError(f"there is no option {number}; there are {len(forecast.options)}")
    option = forecast.options[number - 1]
    if option.refusal or not option.script:
        raise InputError(
            f"option {number} has no command: {option.refusal or 'it was only measured'}"
        )
    return option


def script_of(forecast: Forecast, number: int | None = None) -> str:
    """Returns the script that starts an option, with its estimate in comments."""
    option = option_numbered(forecast, number)
    remarks = [
        f"rocmtune launch script, format {FORMAT_VERSION}: {wording.heading(forecast)}.",
        "MODELLED, NOT MEASURED. Any arguments are passed on to the server.",
        *wording.details(forecast, option, options.best_point(forecast, option)),
        *forecast.notes,
    ]
    comments = [
        f"# {line}"
        for text in remarks
        for line in textwrap.wrap(" ".join(printable(text).split()), 98, subsequent_indent="  ")
    ]
    return "\n".join(["#!/usr/bin/env bash", *comments, "set -euo pipefail", *option.script]) + "\n"


def _requests_of(request: PlanRequest) -> dict[str, object]:
    """Returns the keys of a run file that ask for the plan's requests."""
    if request.traffic:
        return {"traffic": str(request.traffic.absolute())}
    demand = request.demand
    shared = round(demand.input_tokens * demand.prefix_hit_rate)
    # A run file's lengths are the longest, and a plan's are the means.
    longest = 1 / (1 - demand.length_spread / 2)
    return {
        "input_tokens": max(1, round((demand.input_tokens - shared) * longest)),
        "output_tokens": round(demand.output_tokens * longest),
        "length_spread": demand.length_spread,
        **({"prefix_tokens": shared} if shared else {}),
    }


def write_run_file(
    request: PlanRequest, forecast: Forecast, path: Path, number: int | None = None
) -> list[str]:
    """Writes a run file that measures an option and its nearest rivals, and returns notes on it.

    The option is the numbered one, or the best that is not disaggregated. Its rivals are those
    with as many servers and the same drafts, and the safest of them all is the baseline. Of
    several servers behind a router, the file tunes one.
    """
    runnable = [each for each in forecast.options if each.params and each.results]
    if not runnable:
        raise InputError("only disaggregated layouts fit, and a run file tunes a single server")
    chosen = runnable[0] if number is None else option_numbered(forecast, number)
    if not chosen.params:
        raise InputError(f"option {number} is disaggregated, and a run file tunes a single server")
    servers, usual = chosen.servers, usual_case(request)
    command, gpus = usual_command(request, usual), request.gpus // servers
    if gpus > GPUS_IN_A_NODE:
        raise InputError(f"a run file tunes one node; plan with --gpus {GPUS_IN_A_NODE} or fewer")
    drafts = layout_flags.draft_tokens_of(command, chosen.params)
    alike = [
        each
        for each in runnable
        if each.servers == servers and layout_flags.draft_tokens_of(command, each.params) == drafts
    ]
    baseline = options.safest_of(alike) or chosen
    leaders = [baseline, chosen, *alike[: options.MOST_WORTH_A_LAUNCH]]
    leaders += [each for each in alike if each.is_worth_a_launch and each not in leaders]
    names = dict.fromkeys(name for option in leaders for name in option.params)
    values = {n: list(dict.fromkeys(o.params.get(n, UNSET) for o in leaders)) for n in names}
    best = [point.load / servers for o in leaders if (point := options.best_point(forecast, o))]
    loads = {max(1, round(load)) for load in (best[0] / 2, best[0], *best[1:2], max(best))}
    demand = request.demand
    search: dict[str, object] = {"evaluation": "hybrid", "default_space": True}
    search["system"] = request.system
    tables: TomlTables = {
        "server": {"command": command.deployed(baseline.params).as_text(), "gpus": gpus},
        "load": {
            **_requests_of(request),
            "requests_per_stream": round(demand.requests_per_stream or 10),
            "concurrency": sorted(loads),
        },
        "limits": dict(forecast.limits_ms),
        "search": search | ({"weights": request.weights} if request.weights else {}),
        "space": {command.label(name): each for name, each in values.items() if len(each) > 1},
    }
    notes = template.write(path, {n: t for n, t in tables.items() if t}, PARTS[request.system])
    if servers > 1:
        notes.append(f"the run file tunes one of the {servers} servers, at its share of the load")
    if drafts and not request.traffic:
        notes.append(
            "its server drafts tokens, and made-up prompts do not show how many real ones would "
            "have accepted; name your own chats as `traffic` under [load]"
        )
    return [*_left_out(forecast, leaders), *notes]


def _left_out(forecast: Forecast, measured: Sequence[PlanOption]) -> list[str]:
    """Returns a note on each option that is worth a launch, and that the run file cannot hold."""
    return [
        f"the run file leaves out option {number}, {option.name}, which "
        + (
            f"has other drafts or another number of servers; --option {number} writes one for it"
            if option.params
            else f"is disaggregated; --option {number} --script FILE starts it"
        )
        for number, option in enumerate(forecast.options, start=1)
        if option.is_worth_a_launch and option not in measured
    ]
