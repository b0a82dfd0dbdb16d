"""Pickles Triton kernels, so that another process compiles them under the same key of the cache.

A kernel that a module's file defines is sent by name. One that was built at run time, as
`triton_kernels` does for each activation, is sent as its source with the globals that it uses.
"""

import ast
import importlib
import io
import pickle
import sys
from types import FunctionType, ModuleType
from typing import Any
from unittest import mock


def dumps(value: object) -> bytes:
    """Returns bytes for `pickle.loads`. The value may hold kernels and modules."""
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        import triton

        if isinstance(value, ModuleType):
            return _module, (value.__name__, sys.modules[value.__name__.split(".")[0]].__name__)
        # Later releases have a base class, which also covers the functions of constants.
        if not isinstance(value, getattr(triton.runtime.jit, "JITCallable", triton.JITFunction)):
            return NotImplemented
        module, name = sys.modules.get(value.fn.__module__), value.fn.__name__
        if module and getattr(module, "__spec__", None) and _member(module, name) is value:
            return _member, (module, name)
        if type(value) is not triton.JITFunction:
            raise pickle.PicklingError(f"{name} is of a kind that cannot be built from its source")
        scope = value.get_capture_scope()
        names = {node.id for node in ast.walk(ast.parse(value.src)) if isinstance(node, ast.Name)}
        used = {each: scope[each] for each in sorted(names & scope.keys())}
        origin = value.fn.__module__, value.fn.__code__.co_filename, value.starting_line_number
        return _rebuilt, (name, value.src, used, *origin, value.noinline)


def _module(name: str, real_package: str) -> ModuleType:
    """Imports a module. Its package may be a vendored one, which has taken a name of its own."""
    sys.modules.setdefault(name.split(".")[0], importlib.import_module(real_package))
    return importlib.import_module(name)


def _member(module: ModuleType, name: str) -> Any:
    """Returns a module's kernel, without any heuristics or autotuner that it is wrapped in."""
    found: Any = getattr(module, name, None)
    while hasattr(found, "fn") and not isinstance(found.fn, FunctionType):
        found = found.fn
    return found


def _rebuilt(
    name: str,
    source: str,
    scope: dict[str, Any],
    module: str,
    file: str,
    line: int,
    noinline: bool | None,
) -> Any:
    import triton

    scope = scope | {"__name__": module}
    exec(compile(source, file, "exec"), scope)
    # Triton would read the function's text from its file, which does not have it.
    with mock.patch("inspect.getsourcelines", return_value=(source.splitlines(True), line)):
        return triton.JITFunction(scope.pop(name), noinline=noinline)
