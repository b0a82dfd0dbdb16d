"""Every provider, and whether it can run on this machine."""

import importlib.util
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

from rocmtune.core.backends.aiter import quantised
from rocmtune.core.backends.aiter.tables.kinds import FAMILIES
from rocmtune.core.hardware import stacks
from rocmtune.core.hardware.architectures import fp8_names
from rocmtune.core.inputs.kernel_names import targets_named
from rocmtune.core.kernels import registry
from rocmtune.core.serving.adapters import ADAPTERS
from rocmtune.core.session.records import Environment, Target
from rocmtune.core.session.settings import BUILT_IN_STACK

_COMPILED_FUNCTION = """import torch
from rocmtune.core.api import CompiledFunction

softmax = CompiledFunction(
    function=lambda x: (x * 2).softmax(dim=-1),
    inputs=lambda shape, device: [torch.randn(300, 200, device=device)],
)
"""
_AITER_MOE_ROW = (
    "16,1024,512,8,2,ActivationType.Silu,torch.bfloat16,torch.bfloat16,torch.bfloat16,"
    "QuantType.No,1,0"
)
_FIRST_TORCH_WITH_A_LOOKUP_TABLE = (2, 9)


@dataclass(frozen=True)
class Availability:
    subject: str
    provider: str
    why_not: str | None
    stack: str = BUILT_IN_STACK
    sample: str | None = None
    """An input with one small shape, for the self-test."""
    sample_text: str | None = None
    """What that input holds, if it is a file."""


def offers(environment: Environment) -> list[Availability]:
    return [*_built_in(environment), *_of_the_stacks(environment), *_servers()]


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
    return _why_no_triton(environment) or "it has no candidate for this shape"


def _why_no_triton(environment: Environment) -> str | None:
    if environment.kind == "cpu":
        return "it needs a GPU"
    return None if "triton" in environment.toolchain else "Triton is not installed"


def _of_the_stacks(environment: Environment) -> Iterator[Availability]:
    no_triton = _why_no_triton(environment)
    version = environment.version_of("torch")
    too_old = "it needs torch 2.9" if version < _FIRST_TORCH_WITH_A_LOOKUP_TABLE else None
    yield Availability(
        "Inductor", "blocks", no_triton or too_old, "torch", "f.py", _COMPILED_FUNCTION
    )
    no_gpu = "it needs a GPU" if environment.kind == "cpu" else None
    yield Availability("TunableOp", "tunableop", no_gpu, "torch", "gemm:M=19,N=264,K=520")
    moe, attention = "moe:M=19,N=128,K=256,E=5,topk=2", "attention:B=3,H=8,HKV=2,M=1,N=200,K=128"
    no_vllm, no_sglang = (
        stacks.unavailability_reason(stack) or no_triton for stack in ("vllm", "sglang")
    )
    yield Availability("vLLM GEMM", "layer", no_vllm, "vllm")
    yield Availability("vLLM moe", "fused_moe", no_vllm, "vllm", moe)
    yield Availability(
        "vLLM MXFP4 moe", "_matmul_ogs", "no file or variable can set its tiles", "vllm"
    )
    yield Availability("vLLM attention", "backend", no_vllm, "vllm", attention)
    yield Availability("SGLang GEMM", "layer", no_sglang, "sglang")
    yield Availability("SGLang moe", "fused_moe", no_sglang, "sglang", moe)
    yield Availability(
        "SGLang attention", "backend", "only a server's session compares them", "sglang"
    )
    yield from _of_aiter(environment)


def _of_aiter(environment: Environment) -> Iterator[Availability]:
    is_usable = environment.kind == "rocm" or environment.stack == "atom"
    why_not = stacks.unavailability_reason("atom") or (None if is_usable else "it needs an AMD GPU")
    libtypes = {"bf16": ["hipblaslt", "asm", "triton"]}
    for name, table in quantised.TABLES.items():
        libtypes[name] = [*table.ck, *(["asm"] if table.asm_list else [])]
    # Each has an M of its own, so that all of them can be pinned at once.
    m = 0
    for name, providers in libtypes.items():
        family = FAMILIES[name]
        lacks = {"a4w4": ("gfx90a", "gfx942"), "bf16": (), "bf16_batched": ()}.get(
            name, ("gfx90a",)
        )
        cause = f"{environment.arch} has no such kernels" if environment.arch in lacks else None
        for provider in providers:
            m += 8
            cells = {"B": "2", "M": str(m), "N": "256", "K": "512"}
            cells["q_dtype_w"] = "torch.int8" if name == "a8w8" else "torch.float8_e4m3fnuz"
            columns = [column for column in family.shape if column in cells]
            text = f"{','.join(columns)}\n{','.join(cells[column] for column in columns)}\n"
            sample = f"{provider}_{family.untuned_name}"
            yield Availability(f"AITER {name}", provider, why_not or cause, "atom", sample, text)
    moe = FAMILIES["fmoe"]
    text = f"{','.join(moe.shape)}\n{_AITER_MOE_ROW}\n"
    yield Availability("AITER fmoe", "tuner", why_not, "atom", moe.untuned_name, text)


def _servers() -> Iterator[Availability]:
    for adapter in ADAPTERS.values():
        if program := adapter.program:
            module = program[2].partition(".")[0] if program[1] == "-m" else None
            is_there = importlib.util.find_spec(module) if module else shutil.which(program[0])
            missing = f"this Python has no {module}" if module else f"{program[0]} is not on PATH"
            yield Availability("server", adapter.name, None if is_there else missing)
