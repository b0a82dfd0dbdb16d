"""The search for definitions in a package's source, without importing it.

Importing a stack takes a minute and needs its GPU, and importing AITER can start a build.
"""

from __future__ import annotations

import ast
import functools
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import resolve_name
from pathlib import Path

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Parameter = inspect.Parameter


@dataclass(frozen=True)
class SourceDefinition:
    """A definition is a node of the syntax tree, with the module that holds it."""

    module: str
    node: ast.AST
    """This is a module, a class, a function, or the statement that sets a variable."""
    is_bound: bool = False
    """If true, it is a method whose first parameter is filled in by Python."""


class PackageSource:
    """This resolves dotted names in the source of some packages, parsing files as it needs them."""

    def __init__(self, folders: Mapping[str, Path]) -> None:
        """Takes the folder of each top-level package, by the package's name."""
        self._folders = folders
        self._trees: dict[str, ast.Module | None] = {}
        self._being_resolved: set[tuple[str, str]] = set()

    def find(self, dotted_name: str) -> SourceDefinition | None:
        """Returns a name's definition.

        It follows imports, base classes, and variables that hold an instance of a class.
        """
        first, *others = dotted_name.split(".")
        return self._descend(self._module(first), others)

    def files(self, pattern: str) -> list[Path]:
        first, _, rest = pattern.partition("/")
        return list(self._folders[first].glob(rest)) if first in self._folders else []

    def strings_in(self, found: SourceDefinition) -> list[str]:
        """Returns the constants in a definition, as text. In an f-string, each value is `{}`."""
        return [
            "".join(str(p.value) if isinstance(p, ast.Constant) else "{}" for p in node.values)
            if isinstance(node, ast.JoinedStr)
            else str(node.value)
            for node in ast.walk(found.node)
            if isinstance(node, ast.JoinedStr | ast.Constant)
        ]

    def signature_of(self, found: SourceDefinition) -> inspect.Signature | None:
        """Returns the signature of a function or class, or None for anything else."""
        if isinstance(found.node, _Function):
            return _signature(found.node.args, found.is_bound)
        if not isinstance(found.node, ast.ClassDef):
            return None
        constructor = self._member(found, "__init__")
        if constructor:
            return self.signature_of(constructor)
        # It is a data class. Which fields are required depends on the library that makes it.
        fields = {
            statement.target.id: None
            for each in reversed(list(self._lineage(found)))
            for statement in _statements(each.node)
            if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name)
        }
        kind = _Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature([_Parameter(name, kind, default=None) for name in fields])

    def _descend(
        self, found: SourceDefinition | None, names: Sequence[str]
    ) -> SourceDefinition | None:
        for name in names:
            found = found and self._member(found, name)
        return found

    def _path_of(self, module: str) -> Path | None:
        first, *others = module.split(".")
        if first not in self._folders:
            return None
        path = self._folders[first].joinpath(*others)
        candidates = path / "__init__.py", path.with_name(f"{path.name}.py"), path
        return next((each for each in candidates if each.exists()), None)

    def _module(self, name: str) -> SourceDefinition | None:
        if name not in self._trees:
            path = self._path_of(name)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They are about another project's escapes.
                code = path.read_bytes() if path and path.is_file() else b""
                self._trees[name] = ast.parse(code, str(path)) if path else None
        tree = self._trees[name]
        return SourceDefinition(name, tree) if tree else None

    def _member(self, owner: SourceDefinition, name: str) -> SourceDefinition | None:
        if isinstance(owner.node, ast.Module):
            return self._module(f"{owner.module}.{name}") or self._global(owner, name)
        if isinstance(owner.node, ast.ClassDef):
            members = (_member_of_class(each, name) for each in self._lineage(owner))
            return next(filter(None, members), None)
        # A variable has the members of its class, and a function those of what it returns.
        for field in ("annotation", "value", "returns"):
            kind = self._evaluated(owner.module, getattr(owner.node, field, None))
            if kind and kind.node is not owner.node:
                return self._member(kind, name)
        return None

    def _global(self, module: SourceDefinition, name: str) -> SourceDefinition | None:
        if (module.module, name) in self._being_resolved:
            return None  # Modules import each other.
        self._being_resolved.add((module.module, name))
        try:
            return next(filter(None, self._bindings(module, name)), None)
        finally:
            self._being_resolved.remove((module.module, name))

    def _bindings(self, module: SourceDefinition, name: str) -> Iterator[SourceDefinition | None]:
        """Yields what a name may be bound to: the latest binding first, and `*` imports last."""
        starred = []
        for statement in reversed(_statements(module.node)):
            if name in _names_set_by(statement):
                value = getattr(statement, "value", None)
                if isinstance(value, ast.Name | ast.Attribute):
                    yield self._evaluated(module.module, value)
                yield SourceDefinition(module.module, statement)
            elif isinstance(statement, ast.ImportFrom):
                for alias in statement.names:
                    if alias.name == "*":
                        starred.append(self._origin_of(statement, module))
                    elif (alias.asname or alias.name) == name:
                        origin = self._origin_of(statement, module)
                        is_ours = origin.partition(".")[0] in self._folders
                        imported = self.find(f"{origin}.{alias.name}")
                        yield imported if is_ours else SourceDefinition(module.module, statement)
        for origin in starred:
            if other := self._module(origin):
                yield self._global(other, name)

    def _origin_of(self, statement: ast.ImportFrom, module: SourceDefinition) -> str:
        path = self._path_of(module.module)
        is_package = path is not None and path.name == "__init__.py"
        package = module.module if is_package else module.module.rpartition(".")[0]
        return resolve_name("." * statement.level + (statement.module or ""), package)

    def _evaluated(self, module: str, expression: ast.AST | None) -> SourceDefinition | None:
        """Returns what an expression names.

        An instance stands for its class, and `A | B` for `A`.
        """
        if isinstance(expression, ast.Name):
            scope = self._module(module)
            return scope and self._global(scope, expression.id)
        if isinstance(expression, ast.Attribute):
            return self._descend(self._evaluated(module, expression.value), [expression.attr])
        for kind, field in ((ast.Call, "func"), (ast.Subscript, "value"), (ast.BinOp, "left")):
            if isinstance(expression, kind):
                return self._evaluated(module, getattr(expression, field))
        return None

    def _lineage(self, found: SourceDefinition) -> Iterator[SourceDefinition]:
        yield found
        for base in getattr(found.node, "bases", ()):
            parent = self._evaluated(found.module, base)
            if parent and isinstance(parent.node, ast.ClassDef) and parent.node is not found.node:
                yield from self._lineage(parent)


@functools.lru_cache(maxsize=256)
def _statements(scope: ast.AST) -> list[ast.stmt]:
    """Returns the statements of a module or class, with those under `if`, `try` and `with`."""
    found = []
    for child in ast.iter_child_nodes(scope):
        if isinstance(child, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            found += _statements(child)
        elif isinstance(child, ast.stmt):
            found.append(child)
    return found


def _targets_of(statement: ast.AST) -> list[ast.expr]:
    if isinstance(statement, ast.AnnAssign):
        return [statement.target]
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return [each for target in targets for each in getattr(target, "elts", [target])]


def _names_set_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, _Function | ast.ClassDef):
        return [statement.name]
    return [target.id for target in _targets_of(statement) if isinstance(target, ast.Name)]


def _member_of_class(owner: SourceDefinition, name: str) -> SourceDefinition | None:
    for statement in reversed(_statements(owner.node)):
        if name in _names_set_by(statement):
            decorators = map(ast.unparse, getattr(statement, "decorator_list", ()))
            return SourceDefinition(owner.module, statement, "staticmethod" not in decorators)
    for node in ast.walk(owner.node):
        if f"self.{name}" in map(ast.unparse, _targets_of(node)):
            return SourceDefinition(owner.module, node)
    return None


def _signature(arguments: ast.arguments, is_bound: bool) -> inspect.Signature:
    ordered = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(ordered) - len(arguments.defaults)) + [*arguments.defaults]
    groups = (
        (_Parameter.POSITIONAL_OR_KEYWORD, list(zip(ordered, defaults, strict=True))[is_bound:]),
        (_Parameter.VAR_POSITIONAL, [(arguments.vararg, None)]),
        (_Parameter.KEYWORD_ONLY, zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)),
        (_Parameter.VAR_KEYWORD, [(arguments.kwarg, None)]),
    )
    return inspect.Signature(
        [
            _Parameter(argument.arg, kind, default=default or _Parameter.empty)
            for kind, pairs in groups
            for argument, default in pairs
            if argument
        ]
    )
