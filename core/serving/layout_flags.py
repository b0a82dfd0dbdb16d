"""This module translates between a server's own flags and the estimator's layouts."""

import re
from collections.abc import Mapping

from rocmtune.core.estimate.deployment import FRAMEWORKS, Layout
from rocmtune.core.serving import argv
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session.records import Params
from rocmtune.core.session.server_run import UNSET
from rocmtune.core.session.settings import Value

PARALLEL_ROLES = ("tp", "pp", "dp", "ep", "dp_attention", "kv_dtype")
SCHEDULING_ROLES = ("max_batched_tokens", "max_seqs", "memory_fraction")
# These methods draft with one layer, a token at a time, as the estimator assumes.
_MODELLED_DRAFTING = re.compile(r"mtp|nextn|eagle", re.IGNORECASE)


def layout_of(command: ServerCommand, params: Mapping[str, Value]) -> Layout:
    """Returns the layout that the command has with these settings."""
    by_role = command.by_role(params)

    def count(role: str) -> int | None:
        return argv.count_in(by_role.get(role))

    tp, dp, sharers = count("tp") or 1, count("dp") or 1, 1
    switch, framework = command.adapter.replicas_share_gpus_with, command.adapter.name
    if by_role.get("dp_attention") is True:
        tp, sharers = 1, tp * dp
    elif (count("dp_attention") or 1) > 1 or (switch and command.value_in(params, switch) is True):
        sharers = max(dp, count("dp_attention") or 1)
        tp = max(1, tp // sharers)
    elif framework in FRAMEWORKS and FRAMEWORKS[framework].shards_experts_over_replicas:
        sharers = dp if command.run.traits.has_experts else 1
    fraction = by_role.get("memory_fraction")
    return Layout(
        tp,
        count("pp") or 1,
        max(dp, sharers),
        by_role.get("ep") is True or (count("ep") or 1) > 1,
        count("max_batched_tokens"),
        count("max_seqs"),
        float(fraction) if isinstance(fraction, int | float) else None,
        "fp8" if str(by_role.get("kv_dtype")).startswith("fp8") else "bf16",
        dp_attention=sharers > 1,
        draft_tokens=draft_tokens_of(command, params) or 0,
    )


def draft_tokens_of(command: ServerCommand, params: Mapping[str, Value]) -> int | None:
    """Returns the depth of speculation: 0 for none, and None for a method with no model."""
    drafting = command.adapter.drafting
    if not drafting or command.value_in(params, command.adapter.roles["speculative"]) == UNSET:
        return 0
    if not _MODELLED_DRAFTING.search(str(command.value_in(params, drafting.method_flag))):
        return None
    return argv.count_in(command.value_in(params, drafting.depth_flag)) or drafting.usual_depth


def can_express(command: ServerCommand, layout: Layout) -> bool:
    """Returns whether the framework has flags for one server of this layout.

    Where data-parallel attention is only a switch, it gives every GPU a replica of its own.
    """
    is_a_switch = command.adapter.roles.get("dp_attention") in command.adapter.switches
    return not (layout.dp_attention and is_a_switch and layout.tp > 1)


def params_of(command: ServerCommand, layout: Layout, draft_model: str | None = None) -> Params:
    """Returns the settings that give the command one server of this layout."""
    adapter, roles = command.adapter, command.adapter.roles
    values: dict[str, Value | None] = {
        **{role: getattr(layout, role) for role in ("tp", "pp", "dp", *SCHEDULING_ROLES)},
        "kv_dtype": "fp8" if layout.kv_dtype == "fp8" else None,
    }
    if layout.dp_attention and "dp_attention" in roles:
        # These frameworks count the replicas of attention inside the TP group.
        replicas = roles["dp_attention"] in adapter.switches or layout.dp
        values |= {"tp": layout.tp * layout.dp, "dp": 1, "dp_attention": replicas}
    if layout.ep:
        values["ep"] = roles["ep"] in adapter.switches or values["tp"]
    found = {roles[r]: command.spelled(roles[r], v) for r, v in values.items() if v is not None}
    if layout.draft_tokens and adapter.drafting:
        found |= adapter.drafting.settings(layout.draft_tokens, draft_model)
    return found


def unmodelled(command: ServerCommand, params: Mapping[str, Value]) -> Params:
    """Returns the changes to the command that the estimator cannot see."""
    adapter = command.adapter
    seen = {adapter.roles.get(role) for role in (*PARALLEL_ROLES, *SCHEDULING_ROLES)}
    if adapter.drafting and draft_tokens_of(command, params) is not None:
        seen |= adapter.drafting.settings(1, None).keys()
    return {name: value for name, value in command.changes(params).items() if name not in seen}
