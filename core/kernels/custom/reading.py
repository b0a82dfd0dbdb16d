"""The targets of a user's Python file."""

from pathlib import Path
from typing import cast

from rocmtune.core.errors import InputError
from rocmtune.core.formats.display import first_line
from rocmtune.core.kernels.custom.loading import DescribeJob
from rocmtune.core.measure.child import Child, Died, Raised
from rocmtune.core.session.records import Target

_TIMEOUT_S = 300


def is_definition_file(name: str) -> bool:
    return name.endswith(".py")


def read_definitions(name: str) -> list[Target]:
    child = Child([], _TIMEOUT_S)
    try:
        ending = child.run_to_the_end(DescribeJob(str(Path(name).absolute())), _TIMEOUT_S)
    finally:
        child.kill()
    if isinstance(ending, Died):
        raise InputError(f"{name}: {first_line(ending.failure.text)}")
    if isinstance(ending, Raised):
        raise InputError(ending.text)
    return cast(list[Target], ending.value)
