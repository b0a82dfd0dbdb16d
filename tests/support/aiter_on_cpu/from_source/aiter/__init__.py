"""AITER's own Python, from the checkout at $ROCMTUNE_AITER_SOURCE, over kernels on the CPU.

Its lookups, dispatch, kernel lists and shuffles are the real ones, and a call to a native kernel
must fit that kernel's real signature. Importing it needs pandas.
"""

import collections
import enum
import importlib
import importlib.util
import inspect
import logging
import os
import re
import sys
import types
from pathlib import Path
from unittest import mock

import native_kernels
import torch

os.environ |= {"GPU_ARCHS": "gfx950", "CU_NUM": "256"}
__path__[:] = __spec__.submodule_search_locations[:] = [
    f"{os.environ['ROCMTUNE_AITER_SOURCE']}/aiter"
]
logger = logging.getLogger("aiter")
logger.setLevel(logging.INFO)


def _load(name):
    return importlib.import_module(f"aiter.{name}")


def _stand_in(name, **contents):
    module = sys.modules[f"aiter.{name}"] = types.ModuleType(name)
    vars(module).update(contents)


def _unwrapped(*_, **__):
    return lambda function: function


def _bound_to(signature, kernel):
    def call(*arguments, **options):
        bound = signature.bind(*arguments, **options)
        bound.apply_defaults()
        return kernel(*bound.args)

    return call


sys.modules["cpp_extension"] = mock.MagicMock()  # Its compiler, which looks for ROCm.
_core = _load("jit.core")
_core.compile_ops = _load("jit.utils.torch_guard").torch_compile_guard = _unwrapped
for _chip in (_load("jit.utils.chip_info"), sys.modules["chip_info"]):
    _chip._detect_native = lambda: ["gfx950"]
_stand_in("ops.enum", **{n: enum.Enum(n, "No") for n in ("ActivationType", "QuantType")})
_stand_in("ops.gemm_op_common", get_padded_m=native_kernels.padded_m)
_stand_in("ops.triton.utils._triton.arch_info", get_arch=lambda: "gfx950")
dtypes = _load("utility.dtypes")
for _name in (
    "custom",
    "gradlib",
    "gemm_op_a16w16",
    "gemm_op_a8w8",
    "gemm_op_a4w4",
    "batched_gemm_op_a8w8",
    "batched_gemm_op_bf16",
):
    _ops = vars(_load(f"ops.{_name}"))
    for _kernel in (_ops.keys() & native_kernels.KERNELS.keys()) - {"getHipblasltKernelName"}:
        _ops[_kernel] = _bound_to(inspect.signature(_ops[_kernel]), native_kernels.KERNELS[_kernel])
    globals().update(
        {name: value for name, value in _ops.items() if re.search("gemm|hipb|wv_", name)}
    )


# Its Python signature is only a placeholder for the native one.
getHipblasltKernelName = native_kernels.KERNELS["getHipblasltKernelName"]


def _triton_gemm(x, w, bias, dtype, y, config, *_):
    module = _load("ops.triton.gemm.basic.gemm_a16w16")
    config = (
        module.deserialize_str(config) if config else module._get_triton_config(len(x), *w.shape)[0]
    )
    kernel = module._gemm_a16_w16_kernel
    while not hasattr(kernel, "params"):
        kernel = kernel.fn
    options = {"num_warps", "num_stages", "waves_per_eu", "matrix_instr_nonkdim", "kpack"}
    assert config.keys() <= {*kernel.arg_names, *options} and "SPLITK_BLOCK_SIZE" in config
    return native_kernels.linear(x, w, bias, torch.empty(len(x), len(w), dtype=dtype), False, 0)


_load("ops.triton.gemm.basic.gemm_a16w16").gemm_a16w16_ = _triton_gemm

# The other Triton GEMMs keep their real lookups. aiter_triton_only runs their real kernels.
_spec = importlib.util.spec_from_file_location(
    "aiter.triton_gemms", Path(native_kernels.__file__).parent / "stand_in/aiter/triton_gemms.py"
)
_spec.loader.exec_module(_gemms := importlib.util.module_from_spec(_spec))
for _name in native_kernels.TRITON_MODULES[1:]:
    _stand_in(f"ops.triton.gemm.{_name}", **{n: f for n, f in vars(_gemms).items() if "gemm" in n})
_blocks = sys.modules["aiter.ops.triton.gemm.basic.gemm_a8w8_blockscale"]
_blocks.gemm_a8w8_blockscale_preshuffle = lambda *operands, dtype, **_: (
    _gemms.gemm_a8w8_blockscale_preshuffle(*operands, dtype)
)


def _build_opus(md_name, **_):
    numbers = Path(_core.bd_dir, "compiled_kids_opus.json").read_text()
    Path(os.environ["AITER_JIT_DIR"], f"{md_name}.py").write_text(f"KIDS = {numbers}")


def _opus_gemm(x, w, out, bias, workspace, number, splits):
    native_kernels.linear(x, w, bias, out, False, 0)


_core.build_module, _core.get_args_of_build = (
    _build_opus,
    lambda name: collections.defaultdict(list),
)
_opus = _load("ops.opus.gemm_op_a16w16")
_opus._opus_gemm_a16w16_tune_raw = _bound_to(
    inspect.signature(_opus._opus_gemm_a16w16_tune_raw), _opus_gemm
)
