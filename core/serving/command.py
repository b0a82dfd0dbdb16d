"""The baseline's command with a trial's changes: as it is deployed, and as it is measured."""

import difflib
import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from rocmtune.core.errors import InputError
from rocmtune.core.hardware.visibility import VISIBILITY_VARIABLES
from rocmtune.core.serving import secrets, words
from rocmtune.core.serving.adapters import ADAPTERS, TEMPLATE
from rocmtune.core.serving.adapters.adapter import ROLES, number
from rocmtune.core.session import rules
from rocmtune.core.session.records import Params
from rocmtune.core.session.server_run import UNSET, ServerRun, Setting

LOOPBACK = "127.0.0.1"
_ENV_PREFIXES = (
    *("AITER_", "HSA_", "NCCL_", "RCCL_", "OMP_", "PYTORCH_", "TORCH_BLAS_", "HIPBLASLT_"),
    *("HIP_FORCE_", "ROCM_QUICK_REDUCE_", "GPU_MAX_HW_QUEUES", "ROCMTUNE_WINNERS"),
)
# They guard or address a deployment, and would only lock out the load on loopback.
_DEPLOYMENT_FLAGS = (
    *("--host", "--uds", "--api-prefix", "--api-key-file", "--ssl-keyfile", "--ssl-certfile"),
    *("--ssl-key-file", "--ssl-cert-file", "--ssl-ca-certs", "--ssl-cert-reqs"),
)
_LOSSY_SETTING = re.compile(
    r"(kv|index)_cache_dtype|cache_type_[kv]$|quant|^dtype$|load_dummy|fake_eplb|acceptance"
)
_EXACT_VALUES = (UNSET, "auto", "none", "0", "false", "bf16", "bfloat16", "f16", "f32", "float32")
_PLACEHOLDER = re.compile(r"(?<!\$)\{\w+\}")


@dataclass(frozen=True)
class Invocation:
    argv: list[str]
    env: dict[str, str]

    def as_text(self) -> str:
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join([*assignments, shlex.join(self.argv)])


class ServerCommand:
    def __init__(self, run: ServerRun) -> None:
        self.run = run
        self.adapter = ADAPTERS.get(run.framework, TEMPLATE)
        self.dialect = self.adapter.dialect
        start = self.adapter.first_argument(run.command) or _first_flag(run.command)
        self.program, self.arguments = list(run.command[:start]), list(run.command[start:])
        self.env = run.inherited_env | run.env
        self._baseline_values: Params = {}

    @cached_property
    def placeholders(self) -> list[str]:
        found = [
            n
            for word in [*self.run.command, *self.env.values()]
            for n in _PLACEHOLDER.findall(word)
        ]
        return [
            name for name in dict.fromkeys(found) if name not in ("{host}", "{port}", "{model}")
        ]

    def reads(self, variable: str) -> bool:
        """Whether a variable that happens to be exported is part of the server's settings."""
        is_known = variable.startswith(_ENV_PREFIXES + self.adapter.env_prefixes)
        return is_known and not secrets.is_secret(variable)

    def setting_named(self, name: str) -> str:
        """The flag, variable or placeholder that the operator means."""
        roles = self.adapter.roles
        if f"{{{name.strip('{}')}}}" in self.placeholders:
            return f"{{{name.strip('{}')}}}"
        if name in roles:
            return roles[name]
        if words.is_flag(name) and "=" not in name:
            return self._tunable(self.dialect.canonical(name))
        if words.is_variable(name):
            return self._tunable(name)
        own = {rules.word(s): s for s in [*roles.values(), *(self.run.searched or ())]}
        if name in own:
            return own[name]
        if name in ROLES:
            raise InputError(f"{self.adapter.title} has no setting for {name}; name its own flag")
        known = [*roles, *own, *(placeholder.strip("{}") for placeholder in self.placeholders)]
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.5)
        hint = f"did you mean {close[0]}? Any other is" if close else "name one as"
        raise InputError(
            f'there is no setting {name!r}; {hint} a "--flag" or an UPPER_CASE variable'
        )

    def _tunable(self, setting: str) -> str:
        ours = (*_DEPLOYMENT_FLAGS, "--port", self.adapter.port_flag, *VISIBILITY_VARIABLES)
        if setting in ours or secrets.is_secret(setting):
            raise InputError(f"{setting} cannot be tuned")
        return setting

    def role_of(self, setting: str) -> str | None:
        return next((role for role, name in self.adapter.roles.items() if name == setting), None)

    def spelled(self, setting: str, value: Setting) -> Setting:
        """As the server takes it."""
        value = self.adapter.role_values.get(self.role_of(setting) or "", {}).get(value, value)
        if isinstance(value, bool) and not words.is_flag(setting):
            return int(value)
        return words.typed(value) if isinstance(value, str) else value

    def baseline_value(self, setting: str) -> Setting:
        if setting not in self._baseline_values:
            self._baseline_values[setting] = self._value_in_command(setting)
        return self._baseline_values[setting]

    def _value_in_command(self, setting: str) -> Setting:
        if setting in self.placeholders:
            return self.run.space[setting][0]
        value: Setting | None
        if words.is_flag(setting):
            value = self.dialect.value_of(self.arguments, setting)
        else:
            value = words.typed(self.env[setting]) if setting in self.env else None
        if value is None:
            unset: dict[str | None, Setting] = {"tp": 1, "pp": 1, "dp": 1, "aiter": 0}
            # A file of settings may give what the flags do not.
            has_file = self.dialect.value_of(self.arguments, "--config") is not None
            return UNSET if has_file else unset.get(self.role_of(setting), UNSET)
        return value

    def changes(self, params: Mapping[str, Setting]) -> Params:
        return {name: value for name, value in params.items() if value != self.baseline_value(name)}

    def by_role(self, params: Mapping[str, Setting]) -> Params:
        roles = self.adapter.roles.items()
        return {role: params.get(name, self.baseline_value(name)) for role, name in roles}

    def gpus_needed(self, params: Mapping[str, Setting]) -> int | None:
        """None for a server that spreads itself over whatever it sees."""
        by_role = self.by_role(params)
        if "tp" not in by_role or by_role["tp"] == UNSET:
            return None
        sizes = [number(by_role, role) for role in ("tp", "pp", "dp")]
        shared, ranks = (
            params.get(flag, self.baseline_value(flag))
            for flag in ("--enable-dp-attention", "--prefill-context-parallel-size")
        )
        # Before release 1.0, SGLang's attention replicas were counted inside the TP group.
        if self.adapter.name == "sglang" and shared is True:
            sizes.pop()
        return int(math.prod(sizes)) * (ranks if isinstance(ranks, int) else 1)

    def lossy_changes(self, params: Mapping[str, Setting]) -> list[str]:
        """The changes that can alter answers by more than rounding does."""
        return [
            name
            for name, value in self.changes(params).items()
            if _LOSSY_SETTING.search(rules.word(name)) and str(value).lower() not in _EXACT_VALUES
        ]

    def label(self, setting: str) -> str:
        return self.role_of(setting) or setting.strip("{}")

    def describe(self, params: Mapping[str, Setting]) -> str:
        """Its changes, as the operator would type them."""
        pieces = []
        for name, value in self.changes(params).items():
            common = self.adapter.role_values.get(self.role_of(name) or "", {})
            short = next((k for k, v in common.items() if v == value and isinstance(k, str)), value)
            pieces.append(
                f"{self.label(name)}={str(short).lower() if isinstance(short, bool) else short}"
            )
        return " ".join(pieces)

    def deployed(self, params: Mapping[str, Setting], **fixed: str) -> Invocation:
        arguments, env = self.arguments, dict(self.env)
        for name, value in self.changes(params).items():
            if words.is_flag(name):
                arguments = self.dialect.without(arguments, name) + self._flag_words(name, value)
            elif words.is_variable(name):
                env.pop(name, None)
                env |= {} if value == UNSET else {name: str(value)}
        filling = {name: params.get(name, self.baseline_value(name)) for name in self.placeholders}
        filling |= {
            f"{{{name}}}": text for name, text in {"model": self.run.model, **fixed}.items()
        }

        def filled(word: str) -> str:
            return _PLACEHOLDER.sub(lambda match: str(filling.get(match[0], match[0])), word)

        return Invocation(
            [filled(word) for word in self.program + arguments],
            {name: filled(value) for name, value in env.items()},
        )

    def measured(self, params: Mapping[str, Setting], port: int, spare_port: int) -> Invocation:
        """On loopback, with the whole environment of its process."""
        adapter, deployed = self.adapter, self.deployed(params, host=LOOPBACK, port=str(port))
        arguments = deployed.argv[len(self.program) :]
        keys = [use.flag for use in self.dialect.uses(arguments) if secrets.is_secret(use.flag)]
        arguments = self.dialect.without(arguments, *keys)
        if adapter is not TEMPLATE:
            address = {"--host": LOOPBACK, adapter.port_flag: str(port)}
            if adapter.internal_port_flag:
                address[adapter.internal_port_flag] = str(spare_port)
            arguments = self.dialect.without(arguments, *_DEPLOYMENT_FLAGS, *address)
            arguments += [word for pair in address.items() for word in pair]
        hidden = (secrets.NOTIFY_VARIABLE, *secrets.API_KEY_VARIABLES, *self.changes(params))
        ambient = {n: v for n, v in os.environ.items() if n not in hidden and not self.reads(n)}
        env = ambient | {"PYTHONUNBUFFERED": "1", **adapter.tuning_env} | deployed.env
        return Invocation(deployed.argv[: len(self.program)] + arguments, env)

    def _flag_words(self, flag: str, value: Setting) -> list[str]:
        if value is False and flag in self.run.negatable:
            return [words.negation(flag)]
        if value is False or value == UNSET:
            return []
        return [flag] if value is True else [flag, str(value)]


def _first_flag(command: Sequence[str]) -> int:
    return next(
        (index for index, word in enumerate(command) if word.startswith("--")), len(command)
    )
