"""This module writes the lines of shell that start a planned layout, with its router."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from rocmtune.core.estimate.deployment import Demand, Layout
from rocmtune.core.estimate.replica import Replica
from rocmtune.core.estimate.simulator import Case
from rocmtune.core.estimate.system import GPUS_IN_A_NODE
from rocmtune.core.serving import layout_flags
from rocmtune.core.serving.adapters import ADAPTERS
from rocmtune.core.serving.command import LOOPBACK, RAISED_TIME_OUT_S, Invocation, ServerCommand
from rocmtune.core.session.records import Params
from rocmtune.core.session.server_run import ModelTraits, ServerRun
from rocmtune.core.session.traffic import Traffic

TRUST_FLAG = "--trust-remote-code"
_FIRST_PORT = 8100
_FIRST_LINK_PORT = 6300
_FIRST_INTERNAL_PORT = 9100
# A server's ranks take the ports after its own.
_PORTS_APART = 16
_SHORTEST_CONTEXT = 1024
# The estimate of the KV cache's size is rough, and a server that is short of it does not start.
_CONTEXT_MARGIN = 1.25


class _Server(NamedTuple):
    """This is one of the servers behind a router."""

    side: str
    """This is `prefill` or `decode`, or empty for a server that does both."""
    params: Params
    gpus: int
    first_gpu: int = 0

    @property
    def node(self) -> int:
        return self.first_gpu // GPUS_IN_A_NODE


def usual_command(case: Case, served_name: str, *, is_amd: bool) -> ServerCommand:
    """Returns the framework's plain command, with what the model and its traffic need.

    AITER is off unless it is asked for, and the frameworks' recipes for AMD GPUs ask for it.
    """
    adapter, model = ADAPTERS[case.framework.name], case.model
    words = [*adapter.program, served_name]
    if model.config.has_own_code:
        words.append(TRUST_FLAG)
    if case.demand.prefix_hit_rate and model.structure.states(1):
        words += adapter.caching_recurrent_states
    switch = adapter.roles.get("aiter")
    run = ServerRun(
        framework=adapter.name,
        model=served_name,
        command=tuple(words),
        env={switch: "1"} if switch and is_amd else {},
        traffic=Traffic(output_tokens=1, loads=(1,)),
        traits=ModelTraits(has_experts=model.experts is not None),
    )
    return ServerCommand(run)


def params_of(
    command: ServerCommand, replica: Replica, demand: Demand, draft_model: str | None
) -> Params:
    """Returns the settings of a server of such replicas, with those that it needs to start."""
    params = layout_flags.params_of(command, replica.layout, draft_model)
    if replica.layout.pp > 1:
        params |= command.adapter.pipelining
    if context := _shorter_context(replica):
        params[command.adapter.roles["context"]] = max(context, math.ceil(demand.longest_tokens))
    return params


def _shorter_context(replica: Replica) -> int | None:
    """Returns a context that the KV cache can hold once, if the model's own is too long for it."""
    whole = replica.model.config.optional("max_position_embeddings")
    context = whole
    while context > _SHORTEST_CONTEXT and replica.requests_in_memory(context) < _CONTEXT_MARGIN:
        context = context * 7 // 8 // _SHORTEST_CONTEXT * _SHORTEST_CONTEXT
    return max(context, _SHORTEST_CONTEXT) if context < whole else None


def script_of(
    command: ServerCommand, layout: Layout, params: Params, prefill: Params, *, is_amd: bool
) -> list[str]:
    """Returns the lines that start a layout, given the settings of each kind of its servers."""
    if layout.prefill:
        servers = [_Server("prefill", prefill, layout.prefill.tp)] * layout.prefill.dp
        servers += [_Server("decode", params, layout.tp)] * layout.dp
    else:
        servers = [_Server("", params, replace(layout, servers=1).gpus)] * layout.servers
    line = f'{command.deployed(params).as_text()} "$@"'
    if servers[0].gpus > GPUS_IN_A_NODE:
        return ["# Each server spans several nodes; add the framework's own flags for that.", line]
    if len(servers) == 1:
        return [line]
    placed, first_gpu = [], 0
    # The widest go first, so that none straddles two nodes.
    for server in sorted(servers, key=lambda each: -each.gpus):
        placed.append(server._replace(first_gpu=first_gpu))
        first_gpu += server.gpus
    return list(_Fleet(command, placed, is_amd=is_amd).lines())


class _Fleet:
    """A fleet is several servers behind one router, on one node or on several."""

    def __init__(self, command: ServerCommand, servers: list[_Server], *, is_amd: bool) -> None:
        assert command.adapter.router is not None
        self._command, self._adapter, self._router = (
            command,
            command.adapter,
            command.adapter.router,
        )
        self._servers, self._nodes = servers, servers[-1].node + 1
        self._mask_variable = f"{'HIP' if is_amd else 'CUDA'}_VISIBLE_DEVICES"

    def lines(self) -> Iterator[str]:
        router = self._router
        yield "# Clients go to the router, at ROUTER_HOST:ROUTER_PORT. If one part ends, all do."
        if self._nodes > 1:
            yield ': "${NODE:?run this on each node, with NODE=1, 2 and so on}"'
            yield 'read -ra addresses <<< "${NODES:?list the addresses of the nodes, in order}"'
            yield f': "${{addresses[{self._nodes - 1}]:?NODES must list {self._nodes} addresses}}"'
        missing = shlex.quote(f"The router is missing. {router.source}")
        check = f"{shlex.join(router.probe)} > /dev/null || {{ echo {missing} >&2; exit 1; }};"
        yield self._on_node(0, check).removesuffix(";")
        yield "trap 'kill $(jobs -p) 2> /dev/null || true; wait' EXIT"
        for index, server in enumerate(self._servers):
            yield f"# {server.side or 'server'} {index + 1}"
            yield self._on_node(server.node, f'{self._server_line(index, server)} "$@" &')
        yield "# router"
        yield self._on_node(0, f"{self._router_line()} &")
        yield "wait -n"

    def _on_node(self, node: int, line: str) -> str:
        return f'if [ "$NODE" = {node + 1} ]; then {line} fi' if self._nodes > 1 else line

    def _address(self, server: _Server) -> str:
        return f"${{addresses[{server.node}]}}" if self._nodes > 1 else LOOPBACK

    def _server_line(self, index: int, server: _Server) -> str:
        adapter, one = self._adapter, self._command.deployed(server.params)
        gpus = range(server.first_gpu % GPUS_IN_A_NODE, GPUS_IN_A_NODE)[: server.gpus]
        env, words = {self._mask_variable: ",".join(map(str, gpus)), **one.env}, list(one.argv)
        address, link_port, link_host = f'"{self._address(server)}"', _link_port(index), ""
        if server.side:
            words += [
                w.replace("LINK_PORT", link_port) for w in adapter.disaggregation[server.side]
            ]
            if adapter.link_variables:
                link_host = f"{adapter.link_variables[0]}={address} "
                env[adapter.link_variables[1]] = link_port
        if adapter.internal_port_flag:
            words += [adapter.internal_port_flag, str(_FIRST_INTERNAL_PORT + _PORTS_APART * index)]
        words += [adapter.port_flag, str(_FIRST_PORT + index)]
        return f"{link_host}{Invocation(words, env).as_text()} --host {address}"

    def _router_line(self) -> str:
        router, is_disaggregated = self._router, bool(self._servers[0].side)
        words = [
            *router.program,
            f'--host "${{ROUTER_HOST:-{LOOPBACK}}}" --port "${{ROUTER_PORT:-8000}}"',
            f"--prometheus-host {LOOPBACK} --worker-startup-timeout-secs {RAISED_TIME_OUT_S}",
            # This sends a request where its prefix is, or else to the server with the least load.
            "--policy cache_aware",
            router.disaggregation_flag if is_disaggregated else "--worker-urls",
        ]
        for index, server in enumerate(self._servers):
            words += [f"--{server.side}"] if server.side else []
            words.append(f'"http://{self._address(server)}:{_FIRST_PORT + index}"')
            if server.side == "prefill" and router.takes_link_ports:
                words.append(_link_port(index))
        return " ".join(words)


def _link_port(index: int) -> str:
    return str(_FIRST_LINK_PORT + _PORTS_APART * index)
