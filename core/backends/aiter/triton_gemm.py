"""The provider of AITER's Triton GEMM.

A row can only select it, and a JSON file gives its tiles.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rocmtune.core.backends.aiter import installation
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.kernels.gemm.triton_space import at_most, blocks, fits
from rocmtune.core.kernels.provider import Provider, allocating_kernel
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.session.settings import Value

if TYPE_CHECKING:
    from torch import Tensor

CONFIG_NAME = "GEMM-A16W16"
CONFIG_MODULES = ("ops.triton.utils.config_utils", "ops.triton.utils.core")


def applies_to(gemm: StackGemm) -> bool:
    is_plain = gemm.table == "bf16" and not gemm.is_preshuffled
    return gemm.has_triton and is_plain and gemm.shape.dtype == gemm.result_dtype == "bf16"


def tile_file_of(gemm: StackGemm) -> installation.TileFile:
    """Returns the file that AITER would look for, with the buckets that it uses today.

    Raises if this AITER lacks anything that the provider needs.
    """
    installation.module("ops.triton.gemm.basic.gemm_a16w16")
    root, gfx = _configs_folder(), installation.gfx_of_the_gpu()
    name = f"{CONFIG_NAME}-N={gemm.shape.n}-K={gemm.shape.k}.json"
    nested = root / gfx / "triton" / "gemm" / "gemm_a16w16"
    if (default := nested / "DEFAULT.json").exists():
        path = nested / name
    else:
        default, path = (root / "gemm" / f"{gfx}-{n}" for n in (f"{CONFIG_NAME}.json", name))
    today = json.loads((path if path.exists() else default).read_text())
    return installation.TileFile(path=str(path), today=today)


def _configs_folder() -> Path:
    """Returns AITER's folder of tiles. Its constant moved to `config_utils` in September 2026."""
    for name in CONFIG_MODULES:
        with contextlib.suppress(ImportError, AttributeError):
            return Path(installation.module(name).AITER_TRITON_CONFIGS_PATH)
    raise ImportError(f"none of {', '.join(CONFIG_MODULES)} has AITER_TRITON_CONFIGS_PATH")


def read_as_if_copied(copies: Sequence[Sequence[Path]]) -> None:
    """Makes this process read each file as if it were at its destination, inside AITER's package.

    The package stays as it is: the process gets a folder of links beside the first file.
    """
    root, shadow = _configs_folder(), Path(tempfile.mkdtemp(dir=copies[0][0].parent))
    shutil.copytree(root, shadow, copy_function=os.symlink, dirs_exist_ok=True)
    for file, destination in copies:
        link = shadow / destination.parent.resolve().relative_to(root.resolve()) / destination.name
        link.parent.chmod(0o700)
        link.unlink(missing_ok=True)
        link.symlink_to(file)
    # Some releases import the constant into the module that uses it.
    for name in (*CONFIG_MODULES, "ops.triton.utils.gemm_config_utils"):
        with contextlib.suppress(ImportError):
            installation.module(name).AITER_TRITON_CONFIGS_PATH = str(shadow)


def has_the_tiles(gemm: StackGemm, params: Params) -> bool:
    """Returns whether AITER's own lookup gives these tiles for the shape."""
    utilities, shape = installation.module("ops.triton.utils.gemm_config_utils"), gemm.shape
    config, _ = utilities.get_gemm_config(CONFIG_NAME, shape.m, shape.n, shape.k)
    return all((config.get(name) or None) == (value or None) for name, value in params.items())


class AiterTriton(Provider[StackGemm]):
    """This provider searches the tiles of AITER's Triton kernel for bf16 GEMMs."""

    name = "triton"
    revision = 1
    compiles_at_launch = True

    def space(self, workload: StackGemm, environment: Environment) -> Space | None:
        if not applies_to(workload):
            return None
        m, n, k = workload.shape.m, workload.shape.n, workload.shape.k
        choices: dict[str, Sequence[Value]] = {
            "BLOCK_SIZE_M": blocks(m, smallest=16),
            "BLOCK_SIZE_N": blocks(n, smallest=16),
            "BLOCK_SIZE_K": blocks(k, smallest=32),
            "GROUP_SIZE_M": (1,) if m <= 64 else (1, 4, 8),
            "num_warps": (2, 4, 8),
            "num_stages": (1, 2, 3),
            "waves_per_eu": (0, 1, 2, 4),
            "matrix_instr_nonkdim": (16, 32),
            "cache_modifier": ("", ".cg"),
            "NUM_KSPLIT": [s for s in (1, 2, 4, 8) if s == 1 or (m <= 256 and 256 * s <= k)],
        }

        def is_valid(params: Params) -> bool:
            ours = params | {f"block_{s.lower()}": params[f"BLOCK_SIZE_{s}"] for s in "MNK"}
            return fits(ours, environment)

        def guess(block_n: int, block_k: int) -> Params:
            wanted = {"BLOCK_SIZE_M": min(2 * m, 128), "BLOCK_SIZE_N": block_n, "num_warps": 4}
            wanted |= {"BLOCK_SIZE_K": block_k, "num_stages": 2, "waves_per_eu": 2}
            wanted["NUM_KSPLIT"] = environment.compute_units * block_n // n
            numbers = {
                name: at_most(wanted.get(name, 0), values)
                for name, values in choices.items()
                if name != "cache_modifier"
            }
            return numbers | {"cache_modifier": ".cg" if m <= 64 else ""}

        return Space(choices, is_valid, [guess(32, 256), guess(64, 128), guess(128, 64)])

    def bind(self, workload: StackGemm, params: Params, environment: Environment) -> Kernel:
        gemm = installation.module("ops.triton.gemm.basic.gemm_a16w16").gemm_a16w16
        utilities = installation.module("ops.triton.utils.gemm_config_utils")
        config = {**params, "cache_modifier": params["cache_modifier"] or None}
        config = utilities.compute_splitk_params(config, workload.shape.k)

        def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> list[Tensor]:
            bias = workload.bias_in(inputs)
            return [gemm(*inputs[:2], bias=bias, dtype=out.dtype, config=config)]

        return allocating_kernel(run)
