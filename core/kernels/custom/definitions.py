"""What a user's file defines. Each one at the top level of the file is tuned, under its name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rocmtune.core.session.records import Params
from rocmtune.core.session.settings import Value


@dataclass(frozen=True, kw_only=True)
class _Definition:
    space: Mapping[str, Sequence[Value]] = field(default_factory=dict)
    shapes: Sequence[Mapping[str, Value]] = ({},)
    """Each is a target of its own."""
    baseline: Mapping[str, Value] | None = None
    """What runs today. Without it, the first value of each list, or the autotuner's own choice."""
    is_valid: Callable[[Params, Params], bool] | None = None
    """Takes a configuration and a shape."""


@dataclass(frozen=True, kw_only=True)
class Tunable(_Definition):
    """A function of tensors, such as the launch of a Triton kernel."""

    inputs: Callable[[Params, Any], Sequence[Any]]
    """Takes a shape and a device, and makes tensors with random values."""
    reference: Callable[..., Any]
    """Takes the inputs, and returns the right result."""
    run: Callable[..., Any]
    """Takes a configuration and the inputs, and returns a tensor, or several of one shape."""
    autotuned: Any = None
    """The `@triton.autotune` kernel that `run` launches. It is held to each configuration in turn,
    and its own configurations are the space if none is given."""


@dataclass(frozen=True, kw_only=True)
class TimedCommand(_Definition):
    """A program that prints how long something took. Only its exit status checks its result."""

    command: Sequence[str]
    """Words, in which `{name}` stands for a value of the configuration or of the shape."""
    env: Mapping[str, str] = field(default_factory=dict)
    pattern: str = r"(-?\.?[0-9](?:[0-9.,]*[0-9])?(?:[eE][-+]?[0-9]+)?)[^0-9]*\Z"
    """Its group, in its last match in the output, is the time. Unless given, the last number."""
    unit: Literal["ns", "us", "ms", "s"] = "us"


@dataclass(frozen=True, kw_only=True)
class CompiledFunction:
    """A function or module for `torch.compile`. Each reduction and pointwise kernel that Inductor
    generates for it, without gradients, is a target."""

    function: Callable[..., Any]
    inputs: Callable[[Params, Any], Sequence[Any]]
    """Takes a shape and a device, and makes the function's arguments."""
    shapes: Sequence[Mapping[str, Value]] = ({},)
    mode: str | None = None
    dynamic: bool | None = None
    """Both as your program passes them to `torch.compile`."""


Definition = Tunable | TimedCommand | CompiledFunction
