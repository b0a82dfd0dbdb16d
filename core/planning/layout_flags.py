"""This module translates between a server's own flags and the estimator's layouts."""

from collections.abc import Mapping
from dataclasses import replace

from rocmtune.core.estimate.deployment import Layout
from rocmtune.core.estimate.system import GPUS_IN_A_NODE
from rocmtune.core.serving.adapters import ADAPTERS
from rocmtune.core.serving.argv import count_in
from rocmtune.core.serving.command import Invocation, ServerCommand
from rocmtune.core.session.records import Params
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.session.settings import Value
from rocmtune.core.session.traffic import Traffic

PARALLEL_ROLES = ("tp", "pp", "dp", "ep", "kv_dtype")
SCHEDULING_ROLES = ("max_batched_tokens", "max_seqs", "memory_fraction")
_FIRST_PORT = 8100
_FIRST_LINK_PORT = 6300
_FIRST_INTERNAL_PORT = 9100
# A server's ranks take the ports after its own.
_PORTS_APART = 16


def layout_of(command: ServerCommand, params: Mapping[str, Value]) -> Layout:
    """Returns the layout that the command has with these settings."""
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
    """Returns the settings that give the command this layout."""
    roles = command.adapter.roles
    is_a_switch = roles["ep"] in command.adapter.switches
    values: dict[str, Value | None] = {
        **{role: getattr(layout, role) for role in ("tp", "pp", "dp", *SCHEDULING_ROLES)},
        "ep": (is_a_switch or layout.tp) if layout.ep else None,
        "kv_dtype": "fp8" if layout.kv_dtype == "fp8" else None,
    }
    return {roles[r]: command.spelled(roles[r], v) for r, v in values.items() if v is not None}


def unmodelled(command: ServerCommand, params: Mapping[str, Value]) -> Params:
    """Returns the changes to the command that the estimator cannot see."""
    modelled = (*PARALLEL_ROLES, *SCHEDULING_ROLES)
    return {n: v for n, v in command.changes(params).items() if command.role_of(n) not in modelled}


def usual_command(framework: str, model: str, *, is_amd: bool) -> ServerCommand:
    """Returns the framework's plain command for a model.

    AITER is off unless it is asked for, and the frameworks' recipes for AMD GPUs ask for it.
    """
    adapter = ADAPTERS[framework]
    switch = adapter.roles.get("aiter")
    run = ServerRun(
        framework=framework,
        model=model,
        command=(*adapter.program, model),
        env={switch: "1"} if switch and is_amd else {},
        traffic=Traffic(output_tokens=1, loads=(1,)),
    )
    return ServerCommand(run)


def launch_of(command: ServerCommand, layout: Layout, *, is_amd: bool) -> tuple[Params, list[str]]:
    """Returns a layout's settings, and the lines of shell that start it.

    A disaggregated layout is several servers, so it has no settings.
    """
    remarks = []
    if layout.gpus > GPUS_IN_A_NODE:
        remarks.append("# This spans several nodes; add the framework's own flags for that.")
    if layout.prefill is None:
        params = params_of(command, layout)
        return params, [*remarks, f'{command.deployed(params).as_text()} "$@"']

    adapter, lines, first_gpu = command.adapter, [], 0
    sides = [("prefill", layout.prefill)] * layout.prefill.dp + [("decode", layout)] * layout.dp
    for index, (side, its_layout) in enumerate(sorted(sides, key=lambda each: -each[1].tp)):
        one = command.deployed(params_of(command, replace(its_layout, dp=1, prefill=None)))
        gpus = ",".join(str((first_gpu + i) % GPUS_IN_A_NODE) for i in range(its_layout.tp))
        link_port = str(_FIRST_LINK_PORT + _PORTS_APART * index)
        words = [word.replace("LINK_PORT", link_port) for word in adapter.disaggregation[side]]
        words += [adapter.port_flag, str(_FIRST_PORT + index)]
        if adapter.internal_port_flag:
            words += [adapter.internal_port_flag, str(_FIRST_INTERNAL_PORT + _PORTS_APART * index)]
        env = {f"{'HIP' if is_amd else 'CUDA'}_VISIBLE_DEVICES": gpus, **one.env}
        if adapter.link_port_variable:
            env[adapter.link_port_variable] = link_port
        line = f'{Invocation([*one.argv, *words], env).as_text()} "$@" &'
        if layout.gpus > GPUS_IN_A_NODE:
            line = f'if [ "$NODE" = {first_gpu // GPUS_IN_A_NODE + 1} ]; then {line} fi'
        lines += [f"# {side}", line]
        first_gpu += its_layout.tp
    if layout.gpus > GPUS_IN_A_NODE:
        remarks = [': "${NODE:?run this on each node, with NODE=1, 2 and so on}"']
    remarks.append(f"# Put {adapter.title}'s router for disaggregated serving in front of these.")
    return {}, [*remarks, *lines, "wait"]
