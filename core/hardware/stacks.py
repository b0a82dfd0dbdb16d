"""Finds the software stack that must load the winners, and its setup, without importing it."""

import importlib.metadata
import importlib.util
import os
import re
from dataclasses import replace
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.session.records import Environment
from rocmtune.core.session.settings import BUILT_IN_STACK

# ATOM's and SGLang's containers may hold vLLM too, and not the other way round.
SERVING_STACKS = ("atom", "sglang", "vllm")
MOST_TOKENS_IN_A_GRAPH = 512
"""By default, neither vLLM nor SGLang has a graph for a larger step."""
# ATOM's kernels are all AITER's, so tuning for it needs nothing else.
_NEEDED_MODULES = {"atom": "aiter", "sglang": "sglang", "vllm": "vllm"}
_DISTRIBUTIONS = {"aiter": ("amd-aiter", "aiter")}
_KERNEL_VARIABLES = re.compile(
    r"AITER_CONFIG_\w+|VLLM_ROCM_USE_\w+|VLLM_TUNED_CONFIG_FOLDER|SGLANG_USE_AITER|"
    r"SGLANG_MOE_CONFIG_DIR|ATOM_\w*(PRESHUFFLE|TRITON_GEMM)|PYTORCH_TUNABLEOP_(ENABLED|FILENAME)|"
    r"VLLM_ROCM_(FP8|MOE)_PADDING|SGLANG_AITER_INTREE_GEMM_TUNE|AITER_BF16_FP8_MOE_BOUND|"
    r"SGLANG_AITER_GFX942_BLOCKSCALE_USE_CK|SGLANG_ROCM_USE_AITER_FP4_ASM_GEMM|"
    r"VLLM_PLUGINS|SGLANG_PLUGINS"
)
_PATH_VARIABLES = re.compile(r"AITER_CONFIG_\w+|\w+_(FOLDER|DIR|FILENAME)")


def is_installed(module: str) -> bool:
    spec = importlib.util.find_spec(module)
    # A folder that merely has the name would count as a namespace package.
    return spec is not None and spec.origin is not None


def detect() -> str:
    """Returns the serving stack that is installed in this Python, or else the built-in stack."""
    found = (s for s in SERVING_STACKS if is_installed(s) and is_installed(_NEEDED_MODULES[s]))
    return next(found, BUILT_IN_STACK)


def unavailability_reason(stack: str) -> str | None:
    """Returns the reason why the stack cannot be used here, or None if it can."""
    module = _NEEDED_MODULES.get(stack)
    return f"this Python has no {module}" if module and not is_installed(module) else None


def with_stack(environment: Environment, wanted: str) -> tuple[Environment, list[str]]:
    """Returns the environment with its stack filled in, and warnings about the choice."""
    stack, warnings = wanted, []
    is_cpu = environment.kind == "cpu"
    if wanted == "auto":
        stack = BUILT_IN_STACK if is_cpu else detect()
        if stack == BUILT_IN_STACK and environment.kind == "rocm":
            warnings.append(
                "no serving stack is installed here, so rocmtune's own kernels are tuned; "
                "--stack torch tunes TunableOp, which any PyTorch program loads"
            )
    elif is_cpu and (wanted == "torch" or unavailability_reason(wanted)):
        stack = BUILT_IN_STACK
        lack = unavailability_reason(wanted) or "TunableOp needs a GPU"
        warnings.append(f"--stack {wanted}: {lack}, so the built-in CPU candidates are tuned")
    elif cause := unavailability_reason(wanted):
        raise InputError(f"--stack {wanted}: {cause}; install rocmtune beside your stack")
    if stack == BUILT_IN_STACK:
        return environment, warnings
    return replace(environment, stack=stack, stack_setup=setup_of(stack)), warnings


def with_absolute_paths(variables: dict[str, str], folder: str = ".") -> dict[str, str]:
    """Makes the paths in the stacks' variables absolute, for a process in another folder."""
    return variables | {
        name: os.pathsep.join(
            os.path.normpath(Path(folder, each).absolute()) for each in value.split(os.pathsep)
        )
        for name, value in variables.items()
        if value and _KERNEL_VARIABLES.fullmatch(name) and _PATH_VARIABLES.fullmatch(name)
    }


def setup_of(stack: str) -> dict[str, str]:
    """Returns the variables that choose the stack's kernels, and its libraries' versions."""
    setup = {name: value for name, value in os.environ.items() if _KERNEL_VARIABLES.fullmatch(name)}
    for module in (stack, "aiter") if stack in SERVING_STACKS else ():
        if version := version_of(module):
            setup[module] = version
    return setup


def version_of(module: str) -> str | None:
    names = _DISTRIBUTIONS.get(module, (module,))
    found = (each for name in names for each in importlib.metadata.distributions(name=name))
    return next((each.version for each in found), None)
