"""What the tables of a run file share: how their keys are checked, and how they are written."""

import json
from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict

_COMMENT_COLUMN = 34

T = TypeVar("T")
Listed = Annotated[
    list[T], BeforeValidator(lambda value: value if isinstance(value, list) else [value])
]
"""A key of this type takes a list, or one value in its place."""


class Table(BaseModel):
    """A table of a run file refuses unknown keys, and values of another type."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True, defer_build=True)


def toml_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{toml_key(k)} = {toml_value(v)}' for k, v in value.items())} }}"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, str) and '"' in value and "'" not in value and value.isprintable():
        return f"'{value}'"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def toml_key(name: str) -> str:
    return name if name.isidentifier() and name.isascii() else json.dumps(name)


def toml_line(name: str, value: object, remark: str = "", *, is_set: bool = True) -> str:
    text = f"{'' if is_set else '# '}{toml_key(name)} = {toml_value(value)}"
    return f"{text:<{_COMMENT_COLUMN}}  # {remark}" if remark else text
