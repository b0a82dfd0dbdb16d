"""Moves the compiling of another package's Triton kernels from the timing worker to the pool.

Only a launch shows what Triton compiles, as that depends on the arguments. So the worker runs a new
candidate once with compiling turned off, and notes each kernel that was asked for. The pool then
builds those into Triton's disk cache, where the worker finds them.
"""

import contextlib
import json
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

from rocmtune.core.measure import triton_pickling


@dataclass(frozen=True)
class LaunchedBinary:
    """A launched binary is a kernel, with all that one launch specialised it for."""

    launch: bytes
    """This is pickled, so that the engine can pass it on without importing Triton."""

    def build(self) -> None:
        """Compiles it if it can. A real fault shows again in the worker, which reports it."""
        with contextlib.suppress(Exception):
            self.compile()

    def compile(self) -> Any:
        import triton
        from triton.compiler import ASTSource

        kernel, name, signature, constants, attributes, options, target = pickle.loads(self.launch)
        source = ASTSource(kernel, signature, constants, attributes)
        # A kernel can ask the driver what it is compiled for, and this process may have no GPU.
        driver = SimpleNamespace(get_current_target=lambda: target)
        drivers = type(triton.runtime.driver)
        with (
            mock.patch.object(drivers, "active", property(lambda _: driver), create=True),
            mock.patch.object(kernel, "repr", lambda _: name),
        ):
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
        kernel, signature, constants = fn.jit_function, compile["signature"], compile["constants"]
        try:
            launch = (
                *(kernel, _name_of(kernel, signature, constants)),
                *(signature, constants, compile["configs"][0]),
                {name: _as_tuples(value) for name, value in options.items()},
                triton.runtime.driver.active.get_current_target(),
            )
            noted.append(LaunchedBinary(triton_pickling.dumps(launch)))
        except Exception:
            return False  # It uses a value that cannot be sent, so it is compiled here.
        return True

    def run_unless_late(kernel: Any, *arguments: Any, warmup: bool, **named: Any) -> Any:
        return run(kernel, *arguments, warmup=warmup or bool(noted), **named)

    earlier_hook, knobs.runtime.jit_cache_hook = knobs.runtime.jit_cache_hook, skip
    triton.JITFunction.run = run_unless_late
    try:
        yield noted
    finally:
        triton.JITFunction.run, knobs.runtime.jit_cache_hook = run, earlier_hook


def _name_of(kernel: Any, signature: object, constants: dict[tuple[int, ...], object]) -> str:
    """Returns the name that traces show, as the function that makes it may not be picklable."""
    named = {kernel.arg_names[path[0]]: each for path, each in constants.items() if len(path) == 1}
    return str(kernel.repr(SimpleNamespace(signature=signature, constants=named)))


def _as_tuples(value: object) -> object:
    """Undoes what JSON does to tuples, as Triton's cache is keyed on the options' text."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
