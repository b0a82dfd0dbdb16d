"""Finds what our source takes from vLLM, SGLang, AITER and ATOM, by following their values.

A use is a dotted name. Where the source does not show whose member it is, it begins with `?`.
"""

import ast
import re
from collections import defaultdict
from dataclasses import dataclass

PACKAGES = ("vllm", "sglang", "aiter", "atom")
UNKNOWN = "?"
_VARIABLE = re.compile(r"\b(?:VLLM|SGLANG|AITER|ATOM)_[A-Z0-9_]*[A-Z0-9]\b")


@dataclass(frozen=True)
class Use:
    name: str
    ordered: int | None = None
    """For a call, how many arguments it passes by position, without those of a `*sequence`."""
    named: frozenset[str] = frozenset()
    is_spread: bool = False


def variables_in(source):
    constants = [n.value for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Constant)]
    return {name for text in constants if isinstance(text, str) for name in _VARIABLE.findall(text)}


def uses_in(source, imports_only_stacks=False):
    """With `imports_only_stacks`, a module whose name is computed is taken for a stack's."""
    finder, tree = _Finder(imports_only_stacks), ast.parse(source)
    # A value can be used above the line that makes it, so this goes on until nothing is new.
    known = None
    while known != (known := len(finder.uses) + sum(map(len, finder.values.values()))):
        finder.visit(tree, "")
    return finder.uses


class _Finder:
    def __init__(self, imports_only_stacks):
        self.uses, self.values = set(), defaultdict(set)
        self._imports_only_stacks = imports_only_stacks

    def visit(self, node, scope):
        """Returns the stacks' names that the node may stand for."""
        if isinstance(node, ast.FunctionDef):
            scope = node.name
        if isinstance(node, ast.Import | ast.ImportFrom):
            return self._import(node, scope)
        if isinstance(node, ast.Name):
            return self.values[scope, node.id] | self.values["", node.id]
        if isinstance(node, ast.Attribute):
            own = self.values["", ast.unparse(node)]
            return own | self._members(self.visit(node.value, scope), node.attr)
        if isinstance(node, ast.Call):
            return self._call(node, scope)
        found = {child: self.visit(child, scope) for child in ast.iter_child_nodes(node)}
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
            for target in getattr(node, "targets", None) or [node.target]:
                self._assign(target, node.value, found[node.value], scope)
        if isinstance(node, ast.Return) and node.value:
            self.values["", f"{scope}()"] |= found[node.value]
        if isinstance(node, ast.Subscript):
            return {UNKNOWN} if found[node.value] else set()
        if isinstance(node, ast.Tuple | ast.IfExp | ast.BoolOp | ast.NamedExpr):
            return set().union(*(v for n, v in found.items() if n != getattr(node, "test", None)))
        return set()

    def _import(self, node, scope):
        for alias in node.names:
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if name.split(".")[0] in PACKAGES:
                self.uses.add(Use(name))
                first = alias.name.split(".")[0]
                is_whole = alias.asname or isinstance(node, ast.ImportFrom)
                self.values[scope, alias.asname or first].add(name if is_whole else first)
        return set()

    def _assign(self, target, value, found, scope):
        if isinstance(target, ast.Tuple):
            is_paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
            for index, each in enumerate(target.elts):
                part = value.elts[index] if is_paired else None
                whose = self.visit(part, scope) if part else found and {UNKNOWN}
                self._assign(each, part, whose, scope)
        elif isinstance(target, ast.Name):
            self.values[scope, target.id] |= found
        elif ast.unparse(target).startswith("self."):
            self.values["", ast.unparse(target)] |= found

    def _members(self, owners, name):
        found = {f"{UNKNOWN if UNKNOWN in owner else owner}.{name}" for owner in owners}
        self.uses |= set(map(Use, found))
        return found

    def _call(self, node, scope):
        function, called = ast.unparse(node.func), self.visit(node.func, scope)
        arguments = [self.visit(each, scope) for each in (*node.args, *node.keywords)]
        texts = [getattr(each, "value", None) for each in node.args[:2]]
        texts = [text if isinstance(text, str) else None for text in texts]
        if function in ("installation.module", "module"):
            return self._module("aiter" if not texts else texts[0] and f"aiter.{texts[0]}")
        if function.endswith("import_module") or function == "runpy.run_path":
            return self._module(texts[0])
        if function in ("getattr", "hasattr", "mock.patch.object") and arguments[0]:
            return self._members(arguments[0], texts[1]) if texts[1] else {UNKNOWN}
        ordered = [each for each in node.args if not isinstance(each, ast.Starred)]
        if function == "functools.partial":
            called, ordered = arguments[0], ordered[1:]
        named = frozenset(keyword.arg for keyword in node.keywords if keyword.arg)
        is_spread = len(ordered) < len(node.args)
        self.uses |= {Use(name, len(ordered), named, is_spread) for name in called}
        return {UNKNOWN} if called else self.values["", f"{function.removeprefix('self.')}()"]

    def _module(self, name):
        if name is None:
            return {UNKNOWN} if self._imports_only_stacks else set()
        found = {name} if name.split(".")[0] in PACKAGES else set()
        self.uses |= set(map(Use, found))
        return found
