"""Reads and evaluates a catalogue's conditions, such as `experts` or `tp > 1 or dp > 1`."""

import functools
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass

from rocmtune.core.errors import InputError
from rocmtune.core.serving.argv import count_in, typed
from rocmtune.core.session.server_run import UNSET
from rocmtune.core.session.settings import Value

Lookup = Callable[[str], Value | None]
"""A lookup gives the value of a fact or a setting, or None if it is not known."""

_OF_NUMBERS: dict[str, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "divides": lambda part, whole: part < 1 or whole % part == 0,
}
_SWITCH = re.compile(r"(not +)?([\w.-]+)")
_COMPARISON = re.compile(r"([\w.-]+) *(!=|<=|>=|=|<|>| divides ) *([\w.-]+(?: *\| *[\w.-]+)*)")


def plain(value: Value) -> str:
    """Returns one spelling for values that a server takes alike, such as 1, true and "True"."""
    text = str(value).lower()
    return {"true": "1", "false": "0"}.get(text, text)


@dataclass(frozen=True)
class _Test:
    name: str
    relation: str
    operands: tuple[Value, ...] = ()

    def holds(self, lookup: Lookup) -> bool | None:
        if (value := lookup(self.name)) is None:
            return None
        if self.relation in ("on", "off"):
            return (plain(value) in (UNSET, "0", "off", "none", "")) == (self.relation == "off")
        if self.relation in ("=", "!="):
            return (plain(value) in map(plain, self.operands)) == (self.relation == "=")
        [operand] = self.operands
        left, right = (
            count_in(each) if isinstance(each, str) else each
            for each in (value, lookup(operand) if isinstance(operand, str) else operand)
        )
        return None if left is None or right is None else _OF_NUMBERS[self.relation](left, right)


@dataclass(frozen=True)
class Condition:
    """A condition is met if any of its tests is."""

    text: str
    tests: tuple[_Test, ...]

    @property
    def names(self) -> list[str]:
        """Returns the facts and settings that the condition reads."""
        compared = [each.operands[0] for each in self.tests if each.relation in _OF_NUMBERS]
        return [each.name for each in self.tests] + [n for n in compared if isinstance(n, str)]

    def holds(self, lookup: Lookup) -> bool | None:
        """Returns None if the answer depends on a value that is not known."""
        answers = [test.holds(lookup) for test in self.tests]
        return True if True in answers else None if None in answers else False


@functools.cache
def parse(text: str) -> Condition:
    """Returns the condition that a text states, or raises InputError."""
    tests = []
    for part in map(str.strip, text.split(" or ")):
        if switch := _SWITCH.fullmatch(part):
            tests.append(_Test(switch[2], "off" if switch[1] else "on"))
            continue
        match = _COMPARISON.fullmatch(part)
        if match is None or (match[2].strip() in _OF_NUMBERS and "|" in match[3]):
            raise InputError(
                f'{text!r} is not a condition; write "experts", "not experts", "tp > 1" or '
                '"arch = gfx942|gfx950"'
            )
        operands = tuple(typed(each.strip()) for each in match[3].split("|"))
        tests.append(_Test(match[1], match[2].strip(), operands))
    return Condition(text, tuple(tests))
