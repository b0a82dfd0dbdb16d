"""Between a server's own flags and the estimator's layouts."""

from collections.abc import Mapping

from rocmtune.core.estimate.deployment import Layout
from rocmtune.core.serving.argv import count_in
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session.records import Params
from rocmtune.core.session.settings import Value

PARALLEL_ROLES = ("tp", "pp", "dp", "ep", "kv_dtype")
SCHEDULING_ROLES = ("max_batched_tokens", "max_seqs", "memory_fraction")


def layout_of(command: ServerCommand, params: Mapping[str, Value]) -> Layout:
    by_role = command.by_role(params)

    def count(role: str) -> int | None:
        return count_in(by_role.get(role))

    fraction = by_role.get("memory_fraction")
    return Layout(
        count("tp") or 1,
        count("pp") or 1,
        count("dp") or 1,
        by_role.get("ep") is True or (count("ep") or 1) > 1,
        count("max_batched_tokens"),
        count("max_seqs"),
        float(fraction) if isinstance(fraction, int | float) else None,
        "fp8" if str(by_role.get("kv_dtype")).startswith("fp8") else "bf16",
    )


def params_of(command: ServerCommand, layout: Layout) -> Params:
    roles = command.adapter.roles
    is_a_switch = roles["ep"] in command.adapter.switches
    values: dict[str, Value | None] = {
        **{role: getattr(layout, role) for role in ("tp", "pp", "dp", *SCHEDULING_ROLES)},
        "ep": (is_a_switch or layout.tp) if layout.ep else None,
        "kv_dtype": "fp8" if layout.kv_dtype == "fp8" else None,
    }
    return {roles[r]: command.spelled(roles[r], v) for r, v in values.items() if v is not None}


def unmodelled(command: ServerCommand, params: Mapping[str, Value]) -> Params:
    """Its changes that the estimator cannot see."""
    modelled = (*PARALLEL_ROLES, *SCHEDULING_ROLES)
    return {n: v for n, v in command.changes(params).items() if command.role_of(n) not in modelled}
