"""A user's file defines these objects. Each one at its top level is tuned, under its name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rocmtune.core.session.records import Params
from rocmtune.core.session.settings import Value


@dataclass(frozen=True, kw_only=True)
class _Definition:
    space: Mapping[str, Sequence[Value]] = field(default_factory=dict)
    """This maps each parameter's name to the values to try."""
    shapes: Sequence[Mapping[str, Value]] = ({},)
    """Each shape is a target of its own."""
    baseline: Mapping[str, Value] | None = None
    """This is what runs today. By default it is each list's first value, or the autotuner's choice.
    """
    is_valid: Callable[[Params, Params], bool] | None = None
    """This function takes a configuration and a shape, and says whether they can run."""


@dataclass(frozen=True, kw_only=True)
class Tunable(_Definition):
    """A tunable is a function of tensors, such as the launch of a Triton kernel."""

    inputs: Callable[[Params, Any], Sequence[Any]]
    """This function takes a shape and a device, and makes tensors with random values."""
    reference: Callable[..., Any]
    """This function takes the inputs, and returns the right result."""
    run: Callable[..., Any]
    """This takes a configuration and the inputs, and returns a tensor, or several of one shape."""
    autotuned: Any = None
    """This is the `@triton.autotune` kernel that `run` launches.

    It is held to each configuration in turn, and its own configurations are the space if none is
    given.
    """


@dataclass(frozen=True, kw_only=True)
class TimedCommand(_Definition):
    """A timed command prints how long something took. Only its exit status checks its result."""

    command: Sequence[str]
    """In these words, `{name}` stands for a value of the configuration or of the shape."""
    env: Mapping[str, str] = field(default_factory=dict)
    pattern: str = r"(-?\.?[0-9](?:[0-9.,]*[0-9])?(?:[eE][-+]?[0-9]+)?)[^0-9]*\Z"
    """The time is this pattern's group, in its last match. The default finds the last number."""
    unit: Literal["ns", "us", "ms", "s"] = "us"


@dataclass(frozen=True, kw_only=True)
class CompiledFunction:
    """A compiled function is a function or module to be tuned under `torch.compile`.

    Each reduction and pointwise kernel that Inductor generates for it, without gradients, is a
    target.
    """

    function: Callable[..., Any]
    inputs: Callable[[Params, Any], Sequence[Any]]
    """This function takes a shape and a device, and makes the arguments of `function`."""
    shapes: Sequence[Mapping[str, Value]] = ({},)
    mode: str | None = None
    dynamic: bool | None = None
    """Give `mode` and `dynamic` as your program passes them to `torch.compile`."""


Definition = Tunable | TimedCommand | CompiledFunction
