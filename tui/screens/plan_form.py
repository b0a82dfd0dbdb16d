"""This module holds the form that plans a deployment."""

from rocmtune.core.errors import InputError
from rocmtune.core.estimate import system
from rocmtune.core.estimate.deployment import FRAMEWORKS, Demand
from rocmtune.core.io.display import parse_counts
from rocmtune.core.planning.plan import PlanRequest, plan
from rocmtune.tui.screens.plan import PlanScreen
from rocmtune.tui.widgets.dialogs import Field, FormDialog
from rocmtune.tui.widgets.forms import expanded

_AS_THE_CONFIG = "the config's"
_MOST_GPUS = 1024


def plan_form() -> FormDialog[PlanScreen]:
    def submit(values: dict[str, str]) -> PlanScreen:
        def count(name: str, otherwise: int) -> int:
            return parse_counts(values[name])[0] if values[name] else otherwise

        if not values["model"]:
            raise InputError("name a model")
        if count("gpus", 8) > _MOST_GPUS:
            raise InputError(f"a plan is for up to {_MOST_GPUS} GPUs")
        request = PlanRequest(
            expanded(values["model"]),
            values["system"],
            count("gpus", 8),
            Demand(count("isl", 1024), count("osl", 1024), 1),
            values["framework"],
            {f"{name}_mean_ms": count(name, 0) for name in ("ttft", "tpot") if values[name]},
            None if values["weights"] == _AS_THE_CONFIG else values["weights"],
            values["kv"],
        )
        return PlanScreen(plan(request), request)

    fields = [
        Field("model", placeholder="org/model, a config.json, or its folder"),
        Field("system", label="GPU", choices=sorted(system.NAMES, key=lambda n: n != "mi300x")),
        Field("gpus", label="GPUs", placeholder="8"),
        Field("isl", label="Input tokens", placeholder="1024"),
        Field("osl", label="Output tokens", placeholder="1024"),
        Field("ttft", label="TTFT limit, ms", placeholder="none"),
        Field("tpot", label="TPOT limit, ms", placeholder="none"),
        Field("framework", choices=list(FRAMEWORKS)),
        Field("weights", choices=[_AS_THE_CONFIG, "bf16", "fp8", "fp4"]),
        Field("kv", label="KV cache", choices=["bf16", "fp8"]),
    ]
    return FormDialog(
        "Plan a deployment", fields, "enter estimates, tab moves, esc cancels", submit
    )
