"""Writes a run file that measures a plan's leaders."""

from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.estimate.system import GPUS_IN_A_NODE
from rocmtune.core.hardware.parts import PARTS
from rocmtune.core.planning import commands, options
from rocmtune.core.planning.plan import PlanRequest
from rocmtune.core.serving import template
from rocmtune.core.serving.run_file import TomlTables
from rocmtune.core.session.forecast import Forecast
from rocmtune.core.session.server_run import UNSET


def write(request: PlanRequest, forecast: Forecast, path: Path) -> list[str]:
    """Its baseline is the safest layout, and its space has the best that one command starts."""
    leaders = [each for each in forecast.options if each.params and each.results]
    leaders = [*filter(None, [options.safest_of(leaders)]), *leaders[: options.MOST_WORTH_A_LAUNCH]]
    if not leaders:
        raise InputError("only disaggregated layouts fit, and a run file tunes a single server")
    if request.gpus > GPUS_IN_A_NODE:
        raise InputError(f"a run file tunes one node; plan with --gpus {GPUS_IN_A_NODE} or fewer")
    is_amd = PARTS[request.system].arch.startswith("gfx")
    command = commands.usual_command(request.framework, request.served_name, is_amd=is_amd)
    names = dict.fromkeys(name for option in leaders for name in option.params)
    values = {n: list(dict.fromkeys(o.params.get(n, UNSET) for o in leaders)) for n in names}
    best = [point.load for o in leaders if (point := options.best_point(forecast, o))]
    loads = {max(1, round(load)) for load in (best[0] / 2, best[0], *best[1:2], max(best))}
    demand = request.demand
    # A run file's lengths are the longest, and a plan's are the means.
    longest = 1 / (1 - demand.length_spread / 2)
    search: dict[str, object] = {"evaluation": "hybrid", "default_space": True}
    search["system"] = request.system
    tables: TomlTables = {
        "server": {"command": command.deployed(leaders[0].params).as_text(), "gpus": request.gpus},
        "load": {
            "input_tokens": round(demand.input_tokens * longest),
            "output_tokens": round(demand.output_tokens * longest),
            "length_spread": demand.length_spread,
            "requests_per_stream": round(demand.requests_per_stream or 10),
            "concurrency": sorted(loads),
        },
        "limits": dict(forecast.limits_ms),
        "search": search | ({"weights": request.weights} if request.weights else {}),
        "space": {command.label(name): each for name, each in values.items() if len(each) > 1},
    }
    return template.write(path, {n: t for n, t in tables.items() if t}, PARTS[request.system])
