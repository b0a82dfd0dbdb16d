"""Defines what rocmtune must know of one serving framework. Everything else is shared."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rocmtune.core.serving.argv import Dialect
from rocmtune.core.session.settings import Value

Roles = Mapping[str, Value]

ROLES = (
    *("tp", "pp", "dp", "ep", "max_seqs", "max_batched_tokens", "memory_fraction", "context"),
    *("block_size", "kv_dtype", "attention", "aiter", "speculative", "quantised_all_reduce"),
    "dp_attention",
)
"""A role is a setting's name that means the same for every framework that has the setting."""


@dataclass(frozen=True)
class Profiler:
    """A profiler holds what makes a server answer /start_profile and /stop_profile."""

    settings: Callable[[str], Mapping[str, Value]]
    """Given the folder for the traces, this returns the flags and variables that turn it on."""
    request: Mapping[str, object] | None = None
    """This is the body of the request to /start_profile."""
    capture_folder: str = "capture_traces"
    records_captures: bool = False
    """If true, it also records the capture of each graph as the server starts."""


@dataclass(frozen=True)
class Router:
    """A router is the framework's program that stands in front of several of its servers."""

    program: Sequence[str]
    probe: Sequence[str]
    """This command succeeds if the router is installed."""
    source: str
    """This sentence says where to get it."""
    disaggregation_flag: str = "--pd-disaggregation"
    takes_link_ports: bool = True


@dataclass(frozen=True)
class Drafting:
    """This says how a framework spells speculative decoding with a layer that drafts."""

    settings: Callable[[int, str | None], Mapping[str, Value]]
    """Given a depth, and an EAGLE-3 head or None for the model's own, this returns the flags."""
    method_flag: str
    depth_flag: str
    usual_depth: int = 1


@dataclass(frozen=True)
class ReportedLimit:
    """A reported limit says where in the JSON of a route a running server states a capacity."""

    role: str
    route: str
    path: tuple[str | int, ...]


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """An adapter describes one serving framework: its command, its routes and its peculiarities.

    No other code in this package asks for a framework by name. tests/contracts/test_adapters.py
    holds what every adapter must keep to.
    """

    name: str
    title: str
    marker: str
    """This pattern matches the word of a command after which the server's own arguments begin."""
    program: Sequence[str] = ()
    """These are the words of the usual command, up to the model."""
    model_flags: Sequence[str] = ("--model",)
    port_flag: str = "--port"
    internal_port_flag: str | None = None
    help_flags: Sequence[str] = ("--help",)
    """These flags are tried in turn, until one prints a list of the server's flags."""
    version_routes: Mapping[str, str] = field(default_factory=dict)
    """This maps each route that may state the server's release to the key that holds it."""
    roles: Mapping[str, str] = field(default_factory=dict)
    """This maps each role to the flag or variable that fills it."""
    role_values: Mapping[str, Mapping[Value, Value]] = field(default_factory=dict)
    """This maps a role's common values, such as fp8, to the framework's own spelling."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    switches: Sequence[str] = ()
    lists: Sequence[str] = ("--api-key",)
    """These flags take several words."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """Each of these flags stands for one key of a JSON flag."""
    takes_abbreviations: bool = True
    takes_a_config_file: bool = False
    env_prefixes: tuple[str, ...] = ()
    tuning_env: Mapping[str, str] = field(default_factory=dict)
    """These variables are set while the server is measured, and are not exported."""
    time_outs: Sequence[str] = ()
    """After these flags' and variables' seconds, the server gives up on a slow build."""
    start_time_out: tuple[str, float] | None = None
    """This is the time-out that bounds the server's start, with its default in seconds."""
    capacity_reports: Sequence[ReportedLimit] = (
        ReportedLimit("context", "/v1/models", ("data", 0, "max_model_len")),
    )
    default_capacities: Mapping[str, float] = field(default_factory=dict)
    """This gives, by role, the most that the server takes where the command does not say."""
    keeping_capacity: Callable[[Roles, Roles, Mapping[str, int]], Roles] = lambda *_: {}
    """Given the baseline's roles, a trial's, and the capacities that the baseline reported, this
    returns the roles that must change too, so that the trial can hold as much."""
    context_per_request: Callable[[int, Roles, Sequence[str]], int] = lambda tokens, *_: tokens
    """Given the context that a command states, its roles and its arguments, this returns the most
    tokens that one request can have."""
    replicas_share_gpus_with: str | None = None
    """With this switch, data-parallel replicas lie within the TP group and take no more GPUs."""
    shared_cache: str | None = None
    """The key of this cache, within the home folder, leaves out settings that change graphs."""
    request: Mapping[str, object] = field(default_factory=dict)
    """These fields are added to every request."""
    blank_replies_allowed: float = 0.0
    """This share of replies may have tokens but no text, where special tokens cannot be shown."""
    broken_character_errors: Sequence[str] = ()
    """With these errors the server gives up on a reply in which the model wrote part of a
    character. That is chance, and no fault of the settings."""
    disaggregation: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """These words make a `prefill` or a `decode` server. LINK_PORT stands for its own port."""
    link_variables: tuple[str, str] | None = None
    """These two variables give such a server its own address and LINK_PORT."""
    router: Router | None = None
    drafting: Drafting | None = None
    pipelining: Mapping[str, Value] = field(default_factory=dict)
    """A server with pipeline stages does not start without these settings."""
    caching_recurrent_states: Sequence[str] = ()
    """Without these words, a model with linear attention has no prefix cache in some releases."""
    profilers: Sequence[Profiler] = ()
    """These are tried in turn, since earlier releases lack some settings."""
    without_graphs: Mapping[str, Value] = field(default_factory=dict)
    """These settings run the same kernels outside graphs, where a profile shows their shapes."""
    counters_flag: str | None = None
    """The server has no counters in /metrics without this flag."""
    admin_key_variable: str | None = None
    """If a profiler's settings give this variable a key, requests to the profiler must have it."""
    loads_the_plug_in: bool = False
    """With this, the knobs whose cost is `live` are changed in a running server."""
    typical_start_s: float = 180.0
    catalogue: str | None = None
    """This file lists the framework's knobs. A relative path begins in core/serving/knobs."""

    @cached_property
    def dialect(self) -> Dialect:
        """Returns the spellings of the flags that rocmtune acts on. The help adds the others."""
        named = [*self.roles.values(), *self.aliases, *self.aliases.values(), *self.switches]
        named += [*self.lists, *self.keys, *self.model_flags, *self.time_outs]
        named += [self.port_flag, "--host", "--port", "--hf-token"]
        known = named if self.takes_abbreviations else []
        return Dialect(
            self.aliases,
            frozenset(self.switches),
            frozenset(self.lists),
            self.keys,
            frozenset(flag.replace("_", "-") for flag in known if flag.startswith("--")),
        )

    def first_argument(self, command: Sequence[str]) -> int | None:
        """Returns the index of the server's first argument, past wrappers such as numactl.

        The result is None for a command of another framework.
        """
        for index, word in enumerate(command):
            if re.fullmatch(self.marker, word):
                has_a_subcommand = list(command[index + 1 : index + 2]) == ["serve"]
                return index + (2 if has_a_subcommand else 1)
        return None

    def tells_of_a_broken_character(self, error: str | None) -> bool:
        """Returns whether a reply's error is one of `broken_character_errors`."""
        return any(text in (error or "") for text in self.broken_character_errors)


def number(by_role: Mapping[str, Value], role: str, otherwise: int = 1) -> float:
    """Returns a role's value if it is a number, and `otherwise` if it is unset or text."""
    value = by_role.get(role)
    return value if isinstance(value, int | float) else otherwise
