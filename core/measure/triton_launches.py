"""Moves the compiling of another package's Triton kernels from the timing worker to the pool.

Only a launch shows what Triton compiles, as that depends on the arguments. So the worker runs a new
candidate once with compiling turned off, and notes each kernel that was asked for. The pool then
builds those into Triton's disk cache, where the worker finds them.
"""

import contextlib
import importlib
import json
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LaunchedBinary:
    """A launched binary is a kernel of some module, with all that one launch specialised it for."""

    module: str
    function: str
    specialisation: bytes
    """This is pickled, so that the engine can pass it on without importing Triton."""

    def build(self) -> None:
        """Compiles it if it can. A real fault shows again in the worker, which reports it."""
        with contextlib.suppress(Exception):
            self.compile()

    def compile(self) -> Any:
        import triton
        from triton.compiler import ASTSource

        kernel = getattr(importlib.import_module(self.module), self.function)
        while not isinstance(kernel, triton.JITFunction):
            kernel = kernel.fn  # It is wrapped in heuristics, or in an autotuner.
        signature, constants, attributes, options, target = pickle.loads(self.specialisation)
        source = ASTSource(kernel, signature, constants, attributes)
        return triton.compile(source, target=target, options=options)


@contextlib.contextmanager
def noting_launches() -> Iterator[list[LaunchedBinary]]:
    """Gives a list of the kernels that the block launches and this process has yet to load.

    Those launches are skipped, and so are all after the first, whose inputs may be missing. The
    list stays empty under a Triton before 3.4, which has no such hook and compiles as it launches.
    """
    import triton

    noted: list[LaunchedBinary] = []
    if (knobs := getattr(triton, "knobs", None)) is None:
        yield noted
        return
    run = triton.JITFunction.run

    def skip(*, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        options = json.loads(compile["specialization_data"])["options"]
        specialisation = (
            *(compile["signature"], compile["constants"], compile["configs"][0]),
            {name: _as_tuples(value) for name, value in options.items()},
            triton.runtime.driver.active.get_current_target(),
        )
        try:
            noted.append(LaunchedBinary(fn.module, fn.name, pickle.dumps(specialisation)))
        except Exception:
            return False  # It has a constant that cannot be sent, so it is compiled here.
        return True

    def run_unless_late(kernel: Any, *arguments: Any, warmup: bool, **named: Any) -> Any:
        return run(kernel, *arguments, warmup=warmup or bool(noted), **named)

    earlier_hook, knobs.runtime.jit_cache_hook = knobs.runtime.jit_cache_hook, skip
    triton.JITFunction.run = run_unless_late
    try:
        yield noted
    finally:
        triton.JITFunction.run, knobs.runtime.jit_cache_hook = run, earlier_hook


def _as_tuples(value: object) -> object:
    """Undoes what JSON does to tuples, as Triton's cache is keyed on the options' text."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
