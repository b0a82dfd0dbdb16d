"""Parses and applies prune rules, such as `block_m=16` or `block_m>=128,num_warps=4`."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from rocmtune.core.errors import InputError
from rocmtune.core.session.records import Condition, Rule, Trial
from rocmtune.core.session.settings import Value

_CONDITION = re.compile(r"\s*([\w.-]+)\s*(==|!=|<=|>=|=|<|>)\s*([\w.+-]+)\s*(?:,|\s|$)")
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def word(name: str) -> str:
    """Returns a parameter's name as a rule spells it: `max_num_seqs` for `--max-num-seqs`."""
    return name.strip("-{}").replace("-", "_").lower()


def parse(text: str) -> list[Condition]:
    if not text.strip() or _CONDITION.sub("", text).strip():
        raise InputError(f"{text!r} is not a rule; write block_m=16 or block_m>=128,num_warps=4")
    conditions = [
        Condition(word(name), cast(Any, symbol.replace("==", "=")), value.lower())
        for name, symbol, value in _CONDITION.findall(text)
    ]
    for condition in conditions:
        if condition.operator not in ("=", "!=") and _number(condition.value) is None:
            raise InputError(f"{text!r}: {condition.operator} needs a number")
    return conditions


def as_text(conditions: Sequence[Condition]) -> str:
    return ",".join(f"{c.name}{c.operator}{c.value}" for c in conditions)


def covers(rule: Rule, target_id: int, provider: str, params: Mapping[str, Value]) -> bool:
    """Returns whether a candidate is in the rule's scope and meets all of its conditions."""
    in_scope = rule.target_id in (None, target_id)
    return in_scope and matches(rule.conditions, {**params, "provider": provider})


def values_of(trial: Trial) -> dict[str, Value]:
    return {**trial.params, "provider": trial.provider}


def matches(conditions: Sequence[Condition], params: Mapping[str, Value]) -> bool:
    values = {word(name): value for name, value in params.items()}
    return all(c.name in values and _holds(c, values[c.name]) for c in conditions)


def _holds(condition: Condition, value: Value) -> bool:
    compare = _OPERATORS[condition.operator]
    limit = _number(condition.value)
    if limit is not None and not isinstance(value, str):
        return compare(value, limit)
    return condition.operator in ("=", "!=") and compare(str(value).lower(), condition.value)


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
