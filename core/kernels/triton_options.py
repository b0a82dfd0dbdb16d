"""The built-in Triton providers share these helpers for arguments and compiler options."""

from rocmtune.core.measure.triton_binary import Argument
from rocmtune.core.plug_in.gemm import COMPILER_OPTIONS
from rocmtune.core.session.records import Environment, Params

MOST_LANES = 1024
"""A workgroup has at most this many lanes."""


def has_triton(environment: Environment) -> bool:
    return environment.kind != "cpu" and "triton" in environment.toolchain


def compiler_options(params: Params) -> tuple[tuple[str, int], ...]:
    return tuple((name, int(params[name])) for name in COMPILER_OPTIONS if name in params)


def pointer(name: str, dtype: str, largest_bytes: int, environment: Environment) -> Argument:
    within_2_gib = environment.kind == "rocm" and largest_bytes < 2**31
    return Argument(name, f"*{dtype}", multiple_of_16=True, within_2_gib=within_2_gib)


def size(name: str, value: int) -> Argument:
    return Argument(name, "i32", multiple_of_16=value % 16 == 0)


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def lanes_per_warp(environment: Environment) -> int:
    return 64 if environment.arch.startswith("gfx9") else 32
