"""The list of every provider, with whether it can run on this machine."""

import importlib.util
import shutil
from collections.abc import Iterator

from rocmtune.core.backends.backend import Availability, why_no_triton
from rocmtune.core.backends.registry import backends
from rocmtune.core.hardware.architectures import fp8_names
from rocmtune.core.inputs.kernel_names import targets_named
from rocmtune.core.kernels import registry
from rocmtune.core.serving.adapters import ADAPTERS
from rocmtune.core.session.records import Environment, Target

_STACK_ORDER = ("torch", "vllm", "sglang", "atom")


def providers_in(environment: Environment) -> list[Availability]:
    """Returns the built-in providers, then the backends' by stack, and then the servers."""
    rows = [row for each in backends().values() for row in each.availability(environment)]
    rows.sort(key=lambda row: _STACK_ORDER.index(row.stack) if row.stack in _STACK_ORDER else -1)
    return [*_built_in(environment), *rows, *_servers()]


def _built_in(environment: Environment) -> Iterator[Availability]:
    families = registry.families().nameable()
    for subject, name in (pair for family in families for pair in family.selftest_shapes.items()):
        [target] = targets_named(name)
        available = registry.spaces(target.family, target.spec, environment)
        for provider in registry.family(target.family).providers:
            is_there = provider.name in available
            why_not = None if is_there else _why_not_built_in(provider.name, target, environment)
            yield Availability(subject, provider.name, why_not, sample=name)


def _why_not_built_in(provider: str, target: Target, environment: Environment) -> str:
    if provider == "cpu":
        return "it needs --device cpu"
    if target.spec["dtype"] == "fp8" and not fp8_names(environment.arch):
        return f"{environment.arch} has no fp8 instructions"
    return why_no_triton(environment) or "it has no candidate for this shape"


def _servers() -> Iterator[Availability]:
    for adapter in ADAPTERS.values():
        if program := adapter.program:
            module = program[2].partition(".")[0] if program[1] == "-m" else None
            is_there = importlib.util.find_spec(module) if module else shutil.which(program[0])
            missing = f"this Python has no {module}" if module else f"{program[0]} is not on PATH"
            yield Availability("server", adapter.name, None if is_there else missing)
