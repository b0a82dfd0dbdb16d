"""AITER's own Triton kernels and their lookups, from $ROCMTUNE_AITER_SOURCE, without an AMD GPU.

They run on an NVIDIA GPU or in Triton's interpreter, with the tiles that AITER has for gfx950. That
tests the search and the export, and says nothing of their speed on AMD's GPUs.
"""

import os
import sys
import types

import triton

_ROOT = f"{os.environ['ROCMTUNE_AITER_SOURCE']}/aiter"
_AMD_OPTIONS = {"waves_per_eu": 0, "matrix_instr_nonkdim": 16, "kpack": 1}
__path__[:] = __spec__.submodule_search_locations[:] = [_ROOT]


def _stand_in(name, **contents):
    module = sys.modules[f"aiter.{name}"] = types.ModuleType(f"aiter.{name}")
    vars(module).update(contents)


def _no_kernel(name):
    if name.startswith("__"):
        raise AttributeError(name)


# The real packages' own code imports every other kernel.
for _name in ("jit", "jit.utils", "ops", "ops.triton"):
    _stand_in(_name, __path__=[f"{_ROOT}/{_name.replace('.', '/')}"])
_stand_in("jit.utils.chip_info", get_gfx=lambda: "gfx950")
_stand_in(
    "ops.triton.utils._triton.arch_info",
    get_arch=lambda: "gfx950",
    is_fp4_avail=lambda: True,
    is_tdm_avail=lambda: False,
    _LDS_CAP_BYTES={"gfx950": 163_840},
)
_stand_in("ops.triton.utils.device_info", get_num_sms=lambda: 256, get_num_xcds=lambda: 8)
# The experts' modules import Gluon kernels that never run here, and that need a later Triton.
for _name in ("moe_op_gemm_a8w4", "moe_op_gemm_a16w4", "reduce"):
    _stand_in(f"ops.triton._gluon_kernels.gfx1250.moe.{_name}", __getattr__=_no_kernel)


def _run_without_amds_options(kernel, *ordered, _run=triton.JITFunction.run, **named):
    """NVIDIA's compiler refuses them, unless the kernel declares them and so must be given them."""
    if triton.runtime.driver.active.get_current_target().backend == "hip":
        return _run(kernel, *ordered, **named)
    declared = {name: value for name, value in _AMD_OPTIONS.items() if name in kernel.arg_names}
    others = {name: value for name, value in named.items() if name not in _AMD_OPTIONS}
    return _run(kernel, *ordered, **declared, **others)


triton.JITFunction.run = _run_without_amds_options
if os.environ.get("TRITON_INTERPRET") == "1":
    import interpreter_mends

    interpreter_mends.install()
