"""Decides the tests and the arithmetic of a script, where its own text is enough for that.

An outcome of None means that only running the script could tell.
"""

import ast
import fnmatch
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

Outcome = bool | None

_COMPARISONS = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_LARGEST = 1 << 63


def _quotient(left: int, right: int) -> int:
    """Divides as C does, towards zero."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_OPERATIONS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
    ast.Mod: lambda left, right: left - right * _quotient(left, right),
    ast.Pow: lambda left, right: left ** min(right, 64),
    ast.LShift: lambda left, right: left << min(right, 64),
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def calculate(expression: str) -> int | None:
    """Returns the value of a shell's arithmetic on numbers, or None if it is beyond this module."""
    if choice := re.fullmatch(r"([^?]+)\?([^?:]+):(.+)", expression, re.DOTALL):
        condition = calculate(choice[1])
        return None if condition is None else calculate(choice[2] if condition else choice[3])
    in_python = expression.replace("&&", " and ").replace("||", " or ")
    try:
        return _number(ast.parse(" ".join(in_python.split()), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ArithmeticError, RecursionError, MemoryError):
        return None


def _number(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(value)):
            result = value
        case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
            result = _OPERATIONS[type(operation)](_number(left), _number(right))
        case ast.UnaryOp(sign, operand):
            result = _OPERATIONS[type(sign)](_number(operand))
        case ast.BoolOp(joint, values):
            result = (all if isinstance(joint, ast.And) else any)(map(_number, values))
        case _:
            raise ValueError(node)
    if abs(result) >= _LARGEST:
        raise OverflowError
    return int(result)


def negated(outcome: Outcome) -> Outcome:
    return None if outcome is None else not outcome


def either(outcomes: Sequence[Outcome]) -> Outcome:
    return True if True in outcomes else None if None in outcomes else False


def both(outcomes: Sequence[Outcome]) -> Outcome:
    return negated(either([negated(outcome) for outcome in outcomes]))


def matches(value: str, pattern: str) -> Outcome:
    if pattern != "*" and "\0" in value + pattern:
        return None
    return fnmatch.fnmatchcase(value, pattern)


def test(words: Sequence[str], *, has_patterns: bool) -> Outcome:
    """Returns the outcome of `[ … ]`, or with `has_patterns`, of `[[ … ]]`.

    A test of a file is left open, since the script may be meant for another machine.
    """
    if "(" in words:
        return None
    for joints, combined in ((("||", "-o"), either), (("&&", "-a"), both)):
        if at := next((i for i, word in enumerate(words) if i and word in joints), None):
            sides = (words[:at], words[at + 1 :])
            return combined([test(side, has_patterns=has_patterns) for side in sides])
    match words:
        case ["!", *rest] if rest:
            return negated(test(rest, has_patterns=has_patterns))
        case _ if "\0" in "".join(words):
            return None
        case [] | [""] | ["-n", ""]:
            return False
        case [_] | ["-n", _]:
            return True
        case ["-z", value]:
            return not value
        case [left, "=" | "==" | "!=" as sign, right]:
            return (matches(left, right) if has_patterns else left == right) != (sign == "!=")
        case [left, sign, right] if sign in _COMPARISONS:
            numbers = [calculate(side or "0") for side in (left, right)]
            return None if None in numbers else bool(_COMPARISONS[sign](*numbers))
    return None
