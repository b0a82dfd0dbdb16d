"""AITER's own Triton GEMMs and their lookups, from $ROCMTUNE_AITER_SOURCE, without an AMD GPU.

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


# The real packages' own code imports every other kernel.
for _name in ("jit", "jit.utils", "ops", "ops.triton"):
    _stand_in(_name, __path__=[f"{_ROOT}/{_name.replace('.', '/')}"])
_stand_in("jit.utils.chip_info", get_gfx=lambda: "gfx950")
_stand_in(
    "ops.triton.utils._triton.arch_info", get_arch=lambda: "gfx950", is_fp4_avail=lambda: True
)


def _run_without_amds_options(kernel, *ordered, _run=triton.JITFunction.run, **named):
    """NVIDIA's compiler refuses them, unless the kernel declares them and so must be given them."""
    declared = {name: value for name, value in _AMD_OPTIONS.items() if name in kernel.arg_names}
    others = {name: value for name, value in named.items() if name not in _AMD_OPTIONS}
    return _run(kernel, *ordered, **declared, **others)


triton.JITFunction.run = _run_without_amds_options
if os.environ.get("TRITON_INTERPRET") == "1":
    from triton.runtime.interpreter import InterpreterBuilder

    # One kernel assumes a positive stride for a bias that it does not have, and never uses it.
    InterpreterBuilder.create_assume = lambda builder, condition: None
