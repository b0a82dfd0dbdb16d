"""This module compiles Triton kernels for a named architecture, with or without that GPU.

The compile pool and the timing worker both call `compile_binary`. Equal descriptions give equal
keys in Triton's disk cache, so the worker loads what the pool has built.
"""

import functools
import importlib
import inspect
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocmtune.core.workers.jobs import CandidateError, CompiledArtifact

Grid = tuple[int, int, int]
_NEEDED_TO_LAUNCH = (".json", ".hsaco", ".cubin")


@dataclass(frozen=True)
class Argument:
    """An argument of a kernel has a Triton type, and hints that the compiler may rely on."""

    name: str
    type: str
    multiple_of_16: bool = False
    within_2_gib: bool = False
    """This lets the AMD back end use buffer loads, as Triton's JIT does for such tensors."""


@dataclass(frozen=True)
class TritonBinary:
    """A Triton binary is described by everything that decides the kernel's machine code."""

    module: str
    function: str
    arch: str
    lds_limit_bytes: int | None
    arguments: tuple[Argument, ...]
    constants: tuple[tuple[str, int], ...]
    """These are the kernel's constexpr parameters, which follow its arguments."""
    options: tuple[tuple[str, int], ...]

    def build(self) -> None:
        """Compiles into the disk cache, and checks the LDS, which Triton leaves to the launch."""
        needed = compile_binary(self).metadata.shared
        if self.lds_limit_bytes is not None and needed > self.lds_limit_bytes:
            raise CandidateError(
                "compile", f"it needs {needed} bytes of LDS; {self.arch} has {self.lds_limit_bytes}"
            )

    def artifact(self) -> CompiledArtifact:
        compiled = compile_binary(self)
        files = {
            name: zlib.compress(Path(path).read_bytes())
            for name, path in compiled.metadata_group.items()
            if name.endswith(_NEEDED_TO_LAUNCH)
        }
        return _CacheEntry(compiled.hash, files)

    def source(self) -> Any:
        return getattr(importlib.import_module(self.module), self.function)


@dataclass(frozen=True)
class _CacheEntry(CompiledArtifact):
    """This is an entry of Triton's disk cache.

    A node whose Triton differs looks under another key, and so compiles for itself.
    """

    key: str
    files: dict[str, bytes]

    def unpack(self) -> None:
        from triton.runtime.cache import get_cache_manager

        cache = get_cache_manager(self.key)
        index = next(name for name in self.files if name.endswith(".json"))
        if not cache.get_group(index):
            paths = {n: cache.put(zlib.decompress(data), n) for n, data in self.files.items()}
            cache.put_group(index, paths)


KernelLauncher = Callable[..., None]
Loader = Callable[[TritonBinary, Grid], KernelLauncher]


def compile_binary(binary: TritonBinary) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget

    if binary.arch.startswith("gfx"):
        target = GPUTarget("hip", binary.arch, 64 if binary.arch.startswith("gfx9") else 32)
    else:
        target = GPUTarget("cuda", int(binary.arch.removeprefix("sm_")), 32)
    return triton.compile(_ast_source(binary), target=target, options=dict(binary.options))


def load(binary: TritonBinary, grid: Grid) -> KernelLauncher:
    """Returns a function that launches the binary on the current stream, given its arguments."""
    launch = _compile_once(binary)[grid]
    constants = [value for _, value in binary.constants] if _constants_are_arguments() else []
    return lambda *arguments: launch(*arguments, *constants)


# Never evicted: a captured graph must not outlive the module that holds its kernel.
_compile_once = functools.cache(compile_binary)


@functools.cache
def _constants_are_arguments() -> bool:
    """Returns whether a launch takes the constexprs too, as it does from Triton 3.3 on."""
    from triton.compiler import ASTSource

    return "constexprs" in inspect.signature(ASTSource).parameters


def _ast_source(binary: TritonBinary) -> Any:
    from triton.compiler import ASTSource

    signature = {argument.name: argument.type for argument in binary.arguments}
    constants = dict(binary.constants)
    if not _constants_are_arguments():
        from triton.backends.compiler import AttrsDescriptor

        hints = {i: 16 for i, argument in enumerate(binary.arguments) if argument.multiple_of_16}
        return ASTSource(binary.source(), signature, constants, AttrsDescriptor.from_hints(hints))

    attributes: dict[tuple[int], list[list[str | int]]] = {}
    for index, argument in enumerate(binary.arguments):
        if argument.multiple_of_16:
            attributes.setdefault((index,), []).append(["tt.divisibility", 16])
        if argument.within_2_gib:
            attributes.setdefault((index,), []).append(["tt.pointer_range", 32])
    signature |= dict.fromkeys(constants, "constexpr")
    return ASTSource(binary.source(), signature, constants, attributes)
