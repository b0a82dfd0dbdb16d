"""The lines of shell that start a planned layout."""

from dataclasses import replace

from rocmtune.core.estimate.deployment import Layout
from rocmtune.core.estimate.system import GPUS_IN_A_NODE
from rocmtune.core.planning import roles
from rocmtune.core.serving.adapters import ADAPTERS
from rocmtune.core.serving.command import Invocation, ServerCommand
from rocmtune.core.session.records import Params
from rocmtune.core.session.server_run import ServerRun, Traffic

_FIRST_PORT = 8100
_FIRST_LINK_PORT = 6300
_FIRST_INTERNAL_PORT = 9100
# A server's ranks take the ports after its own.
_PORTS_APART = 16


def usual_command(framework: str, model: str, *, is_amd: bool) -> ServerCommand:
    """AITER is off unless it is asked for, and the frameworks' recipes for AMD GPUs ask for it."""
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
    """Its settings, unless it is several servers; and its lines."""
    remarks = []
    if layout.gpus > GPUS_IN_A_NODE:
        remarks.append("# This spans several nodes; add the framework's own flags for that.")
    if layout.prefill is None:
        params = roles.params_of(command, layout)
        return params, [*remarks, f'{command.deployed(params).as_text()} "$@"']

    adapter, lines, first_gpu = command.adapter, [], 0
    sides = [("prefill", layout.prefill)] * layout.prefill.dp + [("decode", layout)] * layout.dp
    for index, (side, its_layout) in enumerate(sorted(sides, key=lambda each: -each[1].tp)):
        one = command.deployed(roles.params_of(command, replace(its_layout, dp=1, prefill=None)))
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
