"""Applies a trial's changes to the baseline's command, for deploying it or for measuring it."""

import difflib
import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from rocmtune.core import secrets
from rocmtune.core.errors import InputError
from rocmtune.core.hardware.host import VISIBILITY_VARIABLES
from rocmtune.core.serving import argv, config_file, setting_kinds
from rocmtune.core.serving.adapters import ADAPTERS, TEMPLATE
from rocmtune.core.serving.adapters.adapter import ROLES, number
from rocmtune.core.serving.knobs.catalogue import Catalogue, catalogue_of
from rocmtune.core.session import rules
from rocmtune.core.session.records import Params
from rocmtune.core.session.server_run import UNSET, ServerRun
from rocmtune.core.session.settings import Value

LOOPBACK = "127.0.0.1"
RAISED_TIME_OUT_S = 7200
_DEPLOYMENT_FLAGS = (
    *("--uds", "--api-prefix", "--api-key-file", "--ssl-keyfile", "--ssl-certfile"),
    *("--ssl-key-file", "--ssl-cert-file", "--ssl-ca-certs", "--ssl-cert-reqs"),
)
_GUARDS_THE_SERVER = re.compile(r"--ssl.*|(?!--hf-token$)[^.]*(keys?|token|auth)")
_PLACEHOLDER = re.compile(r"(?<!\$)\{\w+\}")
_LONG_LIST = re.compile(r"\[(\d+, ?\d+),(?: ?\d+,){4,} ?(\d+)\]")
_WHEN_UNSET: dict[str | None, Value] = {"tp": 1, "pp": 1, "dp": 1, "aiter": 0}


@dataclass(frozen=True)
class Invocation:
    """An invocation holds a program's words and variables, with each secret still as `${NAME}`."""

    argv: list[str]
    env: dict[str, str]

    def as_text(self) -> str:
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join([*assignments, shlex.join(self.argv)])


class ServerCommand:
    """A server command reads a run's command as its server does, and applies settings to it."""

    def __init__(self, run: ServerRun) -> None:
        self.run = run
        self.adapter = ADAPTERS.get(run.framework, TEMPLATE)
        self.dialect = self.adapter.dialect
        if run.listed_flags and self.adapter.takes_abbreviations:
            listed = (flag.replace("_", "-") for flag in run.listed_flags)
            self.dialect = replace(self.dialect, known=self.dialect.known.union(listed))
        start = self.adapter.first_argument(run.command) or _first_flag(run.command)
        self.program, self.arguments = list(run.command[:start]), list(run.command[start:])
        self.env = {n: v for n, v in run.inherited_env.items() if self.reads(n)} | run.env
        self._baseline_values: Params = {}
        self._root_of = cache(self.dialect.root_of)

    @cached_property
    def catalogue(self) -> Catalogue:
        return catalogue_of(self.adapter.catalogue, self.run.knobs)

    @cached_property
    def short_names(self) -> dict[str, str]:
        """Returns the flag or variable that each role, and each knob's label, stands for."""
        return {**self.catalogue.labelled, **self.adapter.roles}

    @cached_property
    def all_arguments(self) -> list[str]:
        """Returns the arguments with a config file's flags in its place. The command's own win."""
        if not self.run.config_flags:
            return self.arguments
        own = self.dialect.without(self.arguments, config_file.FLAG)
        from_file: list[str] = []
        overridden = {use.flag for use in self.dialect.uses(own)}
        uses = list(self.dialect.uses(self.run.config_flags))
        for use, end in zip(uses, [*(each.start for each in uses[1:]), None], strict=True):
            # A switch that is false in the file is left out where the server has no twin for it.
            is_real = not use.flag.startswith("--no-") or use.flag in self.dialect.known
            if is_real and use.flag not in overridden:
                from_file += self.run.config_flags[use.start : end]
        first = next((index for index, word in enumerate(own) if argv.is_flag(word)), len(own))
        if first:  # The command names the model itself.
            from_file = self.dialect.without(from_file, "--model")
        return [*own[:first], *from_file, *own[first:]]

    def reread_config_file(self) -> None:
        """Takes the file's secrets into memory, and refuses a file that has changed."""
        run = self.run
        now, secret_values = config_file.flags_of(self.adapter, run.command, Path(run.folder))
        if tuple(now) != run.config_flags:
            raise InputError(
                "the server's --config file is not as it was when the session began, so old and "
                "new results could not be compared; restore it, or give --session a new folder"
            )
        secrets.remember(secret_values)

    @cached_property
    def placeholders(self) -> list[str]:
        """Returns the `{name}` parts of the command whose values come from the space."""
        texts = [*self.run.command, *self.env.values()]
        found = dict.fromkeys(name for text in texts for name in _PLACEHOLDER.findall(text))
        return [name for name in found if name not in ("{host}", "{port}", "{model}")]

    def reads(self, variable: str) -> bool:
        """Returns whether a variable that happens to be exported is a setting of the server."""
        if variable in VISIBILITY_VARIABLES:
            return False
        named = [*self.run.space, *(entry["name"] for entry in self.run.knobs)]
        return variable in named or setting_kinds.is_setting(variable, self.adapter.env_prefixes)

    def setting_named(self, name: str) -> str:
        """Returns the flag, variable or placeholder that the operator means."""
        roles = self.short_names
        if f"{{{name.strip('{}')}}}" in self.placeholders:
            return f"{{{name.strip('{}')}}}"
        if name in roles:
            return roles[name]
        if argv.is_flag(name) and "=" not in name:
            flag = self.dialect.canonical(name)
            own_flags = {
                key: own for own, key in self.adapter.keys.items() if own in roles.values()
            }
            return self._tunable(own_flags.get(flag, flag))
        if argv.is_variable(name):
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
        ours = ["--host", "--port", self.adapter.port_flag, *_DEPLOYMENT_FLAGS]
        ours += [*VISIBILITY_VARIABLES, *self.run.secret_env]
        if setting in ours or secrets.is_secret(setting):
            raise InputError(f"{setting} cannot be tuned")
        if setting == config_file.FLAG and self.adapter.takes_a_config_file:
            raise InputError(
                f"{setting} cannot be tuned; list the settings in which the files differ"
            )
        return setting

    def role_of(self, setting: str) -> str | None:
        return next((role for role, name in self.adapter.roles.items() if name == setting), None)

    def spelled(self, setting: str, value: Value) -> Value:
        """Returns the value as the server takes it."""
        value = self.adapter.role_values.get(self.role_of(setting) or "", {}).get(value, value)
        if isinstance(value, bool) and not argv.is_flag(setting):
            return int(value)
        return argv.typed(value) if isinstance(value, str) else value

    def baseline_value(self, setting: str) -> Value:
        """Returns the baseline's value of a setting, or UNSET if that is left to the server."""
        if setting not in self._baseline_values:
            self._baseline_values[setting] = self._value_in_command(setting)
        return self._baseline_values[setting]

    def _value_in_command(self, setting: str) -> Value:
        if setting in self.placeholders:
            return self.run.space[setting][0]
        value: Value | None
        if argv.is_flag(setting):
            value = self.dialect.value_of(self.all_arguments, setting)
        else:
            value = argv.typed(self.env[setting]) if setting in self.env else None
        return _WHEN_UNSET.get(self.role_of(setting), UNSET) if value is None else value

    def value_in(self, params: Mapping[str, Value], setting: str) -> Value:
        """Returns a setting's value in a trial, which may set its whole object or a key of it."""
        if setting in params:
            return params[setting]
        root = self._root_of(setting)
        parts = {name: value for name, value in params.items() if self._root_of(name) == root}
        if not (changes := parts and self.changes(parts)):
            return self.baseline_value(setting)
        arguments = self.all_arguments
        for name, value in changes.items():
            arguments = self._with_flag(arguments, name, value)
        found = self.dialect.value_of(arguments, setting)
        return UNSET if found is None else found

    def changes(self, params: Mapping[str, Value]) -> Params:
        """Returns the settings that a trial chooses otherwise than the baseline."""
        return {name: value for name, value in params.items() if self._differs(name, value)}

    def _differs(self, setting: str, value: Value) -> bool:
        today = self.baseline_value(setting)
        if isinstance(value, str) and value.startswith("{") and argv.json_object(value):
            return argv.json_object(value) != argv.json_object(today)
        return value != today

    def implied(self, params: Mapping[str, Value]) -> Params:
        """Returns the settings that must follow a trial's, for it to replace the baseline.

        A server on fewer GPUs is replicated to fill the baseline's, and no capacity may shrink.
        """
        baseline, trial = self._chosen_by_role({}), self._chosen_by_role(params)
        found = dict(self.adapter.keeping_capacity(baseline, trial, self.run.capacities))
        ours, theirs = self._gpus(trial, params), self._gpus(baseline, {})
        if ours and theirs and ours < theirs and theirs % ours == 0:
            found["dp"] = int(number(trial, "dp")) * theirs // ours
        return {self.adapter.roles[role]: value for role, value in found.items()}

    def applied(self, params: Mapping[str, Value]) -> Params:
        """Returns every way in which a trial's server differs from the baseline."""
        return self.changes({**params, **self.implied(params)})

    def by_role(self, params: Mapping[str, Value]) -> Params:
        """Returns the value of each role in a trial's server, with what its settings imply."""
        return self._chosen_by_role({**params, **self.implied(params)})

    def _chosen_by_role(self, params: Mapping[str, Value]) -> Params:
        given = set(map(self._root_of, params))
        return {
            role: self.value_in(params, name)
            if self._root_of(name) in given
            else self.baseline_value(name)
            for role, name in self.adapter.roles.items()
        }

    def gpus_needed(self, params: Mapping[str, Value]) -> int | None:
        """Returns a trial's number of GPUs, or None if the server spreads over all that it sees."""
        return self._gpus(self.by_role(params), params)

    def _gpus(self, by_role: Params, params: Mapping[str, Value]) -> int | None:
        if "tp" not in by_role:
            return None
        sizes = [number(by_role, role) for role in ("tp", "pp", "dp")]
        switch, flag = self.adapter.replicas_share_gpus_with, "--prefill-context-parallel-size"
        if switch and params.get(switch, self.baseline_value(switch)) is True:
            sizes.pop()
        ranks = params.get(flag, self.baseline_value(flag))
        return int(math.prod(sizes)) * (ranks if isinstance(ranks, int) else 1)

    def lossy_changes(self, params: Mapping[str, Value]) -> list[str]:
        """Returns the changes that can alter answers by more than rounding does."""
        return [
            name
            for name, value in self.changes(params).items()
            if self.catalogue.is_lossy(name, value)
        ]

    def label(self, setting: str) -> str:
        """Returns the name under which a setting is shown, which is a short one if it has any."""
        knob = self.catalogue.get(setting)
        return self.role_of(setting) or (knob and knob.label) or setting.strip("{}")

    def shown(self, setting: str, value: Value) -> str:
        """Returns a value as it is shown: by its common name, and a long list by its ends."""
        common = self.adapter.role_values.get(self.role_of(setting) or "", {})
        short = next((k for k, v in common.items() if v == value and isinstance(k, str)), value)
        text = str(short).lower() if isinstance(short, bool) else str(short)
        return _LONG_LIST.sub(r"[\1,...,\2]", text)

    @property
    def has_random_weights(self) -> bool:
        """Returns whether the server makes its weights up, so that its answers mean nothing."""
        is_dummy = self.baseline_value("--load-format") == "dummy"
        return is_dummy or self.baseline_value("--load-dummy") not in (UNSET, False)

    def step_text(self, before: Mapping[str, Value], after: Mapping[str, Value]) -> str:
        """Names each setting in which one trial differs from another, with its new value."""
        moved = {name: value for name, value in after.items() if before.get(name) != value}
        return " ".join(f"{self.label(n)}={self.shown(n, v)}" for n, v in moved.items())

    def describe(self, params: Mapping[str, Value], *, with_implied: bool = True) -> str:
        """Returns a trial's changes, and those that they imply, as one would type them."""
        changes = self.applied(params) if with_implied else self.changes(params)
        return " ".join(f"{self.label(n)}={self.shown(n, value)}" for n, value in changes.items())

    def deployed(self, params: Mapping[str, Value], **fixed: str) -> Invocation:
        """Returns the trial's server as it is exported. `fixed` fills in {host} and {port}."""
        applied, env = self.applied(params), dict(self.env)
        arguments = self.all_arguments if self._outgrows_its_file(applied) else self.arguments
        for name, value in applied.items():
            if argv.is_flag(name):
                arguments = self._with_flag(arguments, name, value)
            elif argv.is_variable(name):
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

    def _outgrows_its_file(self, applied: Params) -> bool:
        """Returns whether the config file must be written out as flags.

        A flag can override a plain value in the file, but cannot take one away.
        """
        in_file = list(self.run.config_flags)
        removed = [use.flag for use in self.dialect.uses(in_file) if self._is_a_guard(use)]
        for name, value in applied.items():
            is_a_key = "." in name or name in self.adapter.keys
            if argv.is_flag(name) and (is_a_key or value is False or value == UNSET):
                removed += [name, name.partition(".")[0]]
        return self.dialect.without(in_file, *removed) != in_file

    def _with_flag(self, arguments: Sequence[str], flag: str, value: Value) -> list[str]:
        if value == UNSET or (value is False and "." not in flag):
            twin = [argv.negation(flag)] if value is False and flag in self.run.negatable else []
            return self.dialect.without(arguments, flag) + twin
        return self.dialect.with_value(arguments, flag, value)

    def _is_a_guard(self, use: argv.Use) -> bool:
        """Returns whether a flag guards or addresses a deployment, and would lock out our load."""
        if secrets.is_secret(use.flag) and secrets.references_in(str(use.value)):
            return bool(_GUARDS_THE_SERVER.fullmatch(use.flag))
        return use.flag in _DEPLOYMENT_FLAGS and self.adapter is not TEMPLATE

    def secrets_to_measure(self) -> list[str]:
        """Returns the variables of the command's own secrets that a launch cannot do without."""
        uses = self.dialect.uses(self.arguments)
        unneeded = [use.flag for use in uses if self._is_a_guard(use) or use.flag == "--hf-token"]
        return secrets.references_in(" ".join(self.dialect.without(self.arguments, *unneeded)))

    def measured(self, params: Mapping[str, Value], port: int, spare_port: int) -> Invocation:
        """Returns the trial's server on loopback, with the whole environment of its process."""
        adapter, deployed = self.adapter, self.deployed(params, host=LOOPBACK, port=str(port))
        arguments, env = deployed.argv[len(self.program) :], self._environment(params)
        for use in list(self.dialect.uses(arguments)):
            # A model that is at hand needs no token, so that flag goes if its value is not known.
            tokens = secrets.references_in(str(use.value)) if use.flag == "--hf-token" else []
            if self._is_a_guard(use) or not all(map(secrets.value_of, tokens)):
                arguments = self.dialect.without(arguments, use.flag)
        if adapter is not TEMPLATE:
            address = {"--host": LOOPBACK, adapter.port_flag: str(port)}
            if adapter.internal_port_flag:
                address[adapter.internal_port_flag] = str(spare_port)
            arguments = self.dialect.without(arguments, *address)
            arguments += [word for pair in address.items() for word in pair]
        for name in adapter.time_outs:
            if params.get(name, self.baseline_value(name)) != UNSET:
                continue
            if argv.is_variable(name):
                env[name] = str(RAISED_TIME_OUT_S)
            elif name in self.run.listed_flags or not self.run.listed_flags:
                arguments += [name, str(RAISED_TIME_OUT_S)]
        env = _with_one_triton_cache(env | deployed.env)
        return Invocation(deployed.argv[: len(self.program)] + arguments, env)

    def _environment(self, params: Mapping[str, Value]) -> dict[str, str]:
        """Returns the engine's environment, without settings that the baseline did not have."""
        hidden = [secrets.NOTIFY_VARIABLE, *secrets.API_KEY_VARIABLES, *self.run.unset_env]
        hidden += self.changes(params)
        found = {n: v for n, v in os.environ.items() if not self.reads(n) or secrets.is_secret(n)}
        for name in self.run.secret_env:
            found |= {name: value} if (value := secrets.value_of(name)) else {}
        kept = {name: value for name, value in found.items() if name not in hidden}
        return kept | {"PYTHONUNBUFFERED": "1", **self.adapter.tuning_env}


def _with_one_triton_cache(env: dict[str, str]) -> dict[str, str]:
    """Names Triton's usual cache, unless the operator has named one.

    Otherwise Inductor points Triton at an empty folder whenever the server compiles under new
    settings, and every kernel is built again. Triton keys a kernel by all that it depends on.
    """
    home = env.get("TRITON_HOME") or env.get("HOME") or Path.home()
    return {"TRITON_CACHE_DIR": str(Path(home, ".triton", "cache"))} | env


def _first_flag(command: Sequence[str]) -> int:
    return next(
        (index for index, word in enumerate(command) if word.startswith("--")), len(command)
    )
