"""The kinds of value that options take."""

import math
from collections.abc import Callable, Sequence
from typing import Any, get_args

import click

from rocmtune.core.errors import InputError
from rocmtune.core.hardware.parts import PARTS
from rocmtune.core.io.display import parse_counts, parse_duration_s
from rocmtune.core.kernels.gemm.shape import dtype_named
from rocmtune.core.session.settings import (
    Weights,
)


class _Parsed(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except InputError as error:
            self.fail(str(error), param, ctx)


def _setting(text: str) -> tuple[str, str | None]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"{text!r} should be NAME=VALUE")
    return name.strip().replace("-", "_"), None if value.lower() == "none" else value


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _share(text: str) -> float:
    share = _number(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 <= share < 1:
        raise InputError(f"{text!r} is not a share, such as 0.5% or 0.005")
    return share


def _positive(text: str) -> float:
    if not 0 < _number(text) < math.inf:
        raise InputError(f"{text!r} is not a positive number")
    return float(text)


def _weights(text: str) -> str:
    if (dtype := dtype_named(text)) not in get_args(Weights):
        raise InputError(f"{text!r} is not one of {', '.join(get_args(Weights))}")
    return str(dtype)


COUNTS = _Parsed("N,N,...", parse_counts)
POSITIVE = _Parsed("number", _positive)
PART = click.Choice(list(PARTS), case_sensitive=False)
SETTING = _Parsed("NAME=VALUE", _setting)
SHARE = _Parsed("share", _share)
DURATION = _Parsed("duration", parse_duration_s)
TOKEN_COUNTS = _Parsed("M,M,...", parse_counts)
WEIGHTS = _Parsed("bf16|fp8|mxfp4|...", _weights)


class LateChoice(click.Choice):  # type: ignore[type-arg]
    """This choice lists its values only when it is used, as listing them imports more modules."""

    def __init__(self, list_values: Callable[[], Sequence[str]]) -> None:
        self._list_values, self.case_sensitive = list_values, True

    @property
    def choices(self) -> Sequence[str]:  # type: ignore[override]
        return self._list_values()
