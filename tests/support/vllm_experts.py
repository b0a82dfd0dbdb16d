"""Makes a release's own code for gpt-oss's experts importable without a GPU or the rest of vLLM.

Its choice of sizes, its swizzling, its routing and its `triton_kernels` are real. Every other
module of vLLM is a stand-in, and so are the device and Triton's driver.
"""

import importlib
import importlib.abc
import importlib.machinery
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

MOE = "vllm.model_executor.layers.fused_moe"
EXPERTS = f"{MOE}.experts.gpt_oss_triton_kernels_moe"
REAL = (
    *(EXPERTS, f"{MOE}.oracle.mxfp4", f"{MOE}.config", f"{MOE}.activation", f"{MOE}.utils"),
    *("vllm.model_executor.layers.quantization.utils.mxfp4_utils", "vllm.model_executor.utils"),
    *("vllm.utils.import_utils", "vllm.utils.math_utils"),
    *(f"{MOE}.experts.aiter_mxfp4_{types}_moe" for types in ("w4a8", "w4a16")),
)


class Anything(type):
    """A class of this type has every member, so it can be a base class, a function or a module."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(cls, name, member := anything(name))
        return member

    def __getitem__(cls, _):
        return cls

    def __call__(cls, *_, **__):
        return anything("result")


def anything(name):
    return Anything(name, (), {})


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, source):
        self.source = source

    def find_spec(self, name, *_):
        is_real = name in REAL or name.startswith("vllm.third_party.")
        if name.split(".")[0] not in ("vllm", "regex") or is_real:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module):
        name, members = module.__name__, anything(module.__name__)
        module.__path__ = [str(Path(self.source, *name.split(".")))]

        def member(wanted):
            if f"{name}.{wanted}" in REAL:
                return importlib.import_module(f"{name}.{wanted}")
            return getattr(members, wanted)

        module.__getattr__ = member


class Platform:
    def __init__(self, arch):
        self.arch = arch

    def is_rocm(self):
        return self.arch.startswith("gfx")

    def is_cuda(self):
        return not self.is_rocm()

    def is_device_capability(self, number):
        return self.arch == f"sm_{number}"

    def __getattr__(self, _):
        return lambda *_: False


def install(source, arch):
    is_amd = arch.startswith("gfx")
    target = GPUTarget("hip", arch, 64) if is_amd else GPUTarget("cuda", int(arch[3:]), 32)
    driver = {"get_current_target": target, "get_current_device": 0, "get_current_stream": 0}
    triton.runtime.driver.set_active(
        SimpleNamespace(**{name: lambda *_, value=value: value for name, value in driver.items()})
    )
    gpu = SimpleNamespace(multi_processor_count=8, shared_memory_per_block_optin=232_448)
    torch.cuda.get_device_properties = lambda *_: gpu
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.ops.vllm = anything("vllm")
    sys.meta_path.insert(0, StandIns(source))
    module = importlib.import_module
    module("vllm.platforms").current_platform = Platform(arch)
    for name in ("gfx942", "gfx950", "gfx1250", "rdna"):
        setattr(module("vllm.platforms.rocm"), f"on_{name}", lambda name=name: name == arch)
    module("vllm.config").SchedulerConfig.DEFAULT_MAX_NUM_BATCHED_TOKENS_FOR_BATCHED_DP = 1
    module("vllm.envs").VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4 = False
    vars(module("vllm.triton_utils")).update(triton=triton, tl=triton.language)
    module("vllm.distributed").get_tensor_model_parallel_world_size = mock.Mock(side_effect=OSError)
    if os.environ.get("TRITON_INTERPRET"):
        module("vllm.utils.import_utils").has_triton_kernels()
        module("triton_kernels.matmul_ogs").get_kernels = interpreted_kernels
        mend_the_interpreter(module("triton_kernels.tensor").Tensor)


def mend_the_interpreter(kind):
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    run = InterpretedFunction.run

    def open_closure(kernel):
        """The interpreter rebuilds a kernel from its text, and so loses its closure."""
        for name, value in inspect.getclosurevars(kernel.fn).nonlocals.items():
            kernel.fn.__globals__[name] = value
            if isinstance(value, InterpretedFunction):
                open_closure(value)

    def unwrapping(kernel, *ordered, **named):
        open_closure(kernel)
        return run(kernel, *(e.data if isinstance(e, kind) else e for e in ordered), **named)

    InterpretedFunction.run = unwrapping
    load = InterpreterBuilder.create_masked_load

    def load_with_any_mask(builder, pointers, mask, *rest):
        return load(builder, pointers, SimpleNamespace(data=mask.data.astype(bool)), *rest)

    InterpreterBuilder.create_masked_load = load_with_any_mask
    # The compiler wraps a kernel's constant arguments, and the interpreter leaves them as they are.
    triton.language.constexpr.__rmod__ = lambda constant, number: number % constant.value


launches = []
"""In the interpreter, this collects the arguments of each launch of `_matmul_ogs`."""


class Specialised:
    """The library rewrites a kernel's source for each activation, which the interpreter ignores.

    So this passes the activation and its arguments to the kernel as it is written.
    """

    def __init__(self, kernel, activation):
        self.kernel, self.activation = kernel, activation

    def __getitem__(self, grid):
        names = list(inspect.signature(self.kernel.fn).parameters)
        first = names.index("ACTIVATION_FN")
        last = first + len(self.activation.fn_arg_names)

        def launch(*ordered, **named):
            activation = self.activation.fn, ordered[first:last], ordered[last]
            ordered = *ordered[:first], *activation, None, (), *ordered[last + 1 :]
            if "BLOCK_K" in names:
                launches.append(dict(zip(names, ordered, strict=False)) | named)
            self.kernel[grid](*ordered, **named)

        return launch


def interpreted_kernels(epilogue, activation):
    library, kernels = sys.modules["triton_kernels.matmul_ogs"], ModuleType("kernels")
    for name in ("_matmul_ogs", "_reduce_grouped"):
        setattr(kernels, name, Specialised(getattr(library, name), activation))
    return kernels
