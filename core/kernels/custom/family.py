"""This module describes the `custom` and `command` families, and runs a user's `Tunable`."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rocmtune.core.errors import InputError
from rocmtune.core.kernels.custom import loader
from rocmtune.core.kernels.custom.definitions import Tunable
from rocmtune.core.kernels.custom.timed_command import CommandTimer
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.provider import Provider, allocating_kernel
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Kernel, Workload
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.workers.jobs import CandidateError

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class UserWorkload(Workload):
    """This workload is one shape of a user's definition.

    Its sizes are known only once its file has run, which happens in a worker.
    """

    file: str
    digest: str
    name: str
    shape: str
    baseline: str
    choices: str
    valid: str

    @classmethod
    def from_spec(cls, spec: Params) -> UserWorkload:
        names = ("_file", "_digest", "definition", "shape", "baseline", "_choices", "_valid")
        return cls(*(str(spec[name]) for name in names))

    @property
    def tunable(self) -> Tunable:
        found = loader.definitions_in(self.file, self.digest)[self.name]
        assert isinstance(found, Tunable)
        return found

    @property
    def input_bytes(self) -> int:
        return _sizes(self)[0]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return _sizes(self)[1]

    @property
    def output_dtype(self) -> torch.dtype:
        return _sizes(self)[2]

    @property
    def is_exact(self) -> bool:
        """Returns whether the result is integers, since an index that is off by one is simply
        wrong.
        """
        return _sizes(self)[3]

    def make_inputs(self, generator: torch.Generator) -> list[Tensor]:
        import torch

        torch.manual_seed(generator.initial_seed())
        made = self.tunable.inputs(json.loads(self.shape), generator.device)
        inputs: list[Any] = list(made) if isinstance(made, list | tuple) else [made]
        if not inputs or not all(isinstance(each, torch.Tensor) for each in inputs):
            raise InputError(f"`inputs` of {self.name} should return a list of tensors")
        return inputs

    def reference(self, inputs: Sequence[Tensor]) -> Tensor:
        import torch

        outputs = _as_list(self.tunable.reference(*(each.clone() for each in inputs)))
        # fp64 holds any index exactly.
        is_float = all(each.is_floating_point() for each in outputs)
        return torch.stack([o.float() if is_float else o.double() for o in outputs]).squeeze(0)


@functools.cache
def _sizes(workload: UserWorkload) -> tuple[int, tuple[int, ...], torch.dtype, bool]:
    """Returns the inputs' size, the output's shape and dtype, and whether the output is exact.

    The result is judged in the precision of the narrowest floating input, or else of fp32.
    """
    import torch

    # The worker's timer has started its GPU by now, if it has one.
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    try:
        inputs = workload.make_inputs(torch.Generator(device))
        reference = workload.reference(inputs)
    except InputError:
        raise
    except Exception as error:
        raise loader.explained(workload.file, error) from None
    floats = [each.dtype for each in inputs if each.is_floating_point()]
    dtype = min([*floats, torch.float32], key=lambda each: each.itemsize)
    if is_exact := reference.dtype == torch.float64:
        dtype = torch.float64
    input_bytes = sum(each.nbytes for each in inputs)
    return (
        input_bytes,
        tuple(reference.shape),
        torch.bfloat16 if dtype.itemsize < 2 else dtype,
        is_exact,
    )


def _as_list(result: Any) -> list[Tensor]:
    import torch

    outputs = list(result) if isinstance(result, tuple | list) else [result]
    if (
        not all(isinstance(each, torch.Tensor) for each in outputs)
        or len({o.shape for o in outputs}) != 1
    ):
        raise CandidateError(
            "error", "`run` and `reference` should return a tensor, or several of one shape"
        )
    return outputs


class UserFunction(Provider[UserWorkload]):
    """This provider runs a user's function with one configuration of its space."""

    revision = 1

    def __init__(self, name: str) -> None:
        self.name = name

    def space(self, workload: UserWorkload, environment: Environment) -> Space:
        return loader.space_of(workload.choices, workload.valid)

    def bind(self, workload: UserWorkload, params: Params, environment: Environment) -> Kernel:
        tunable, config = workload.tunable, params or json.loads(workload.baseline)
        autotuner = loader.autotuner_of(tunable)
        held = [loader.triton_config(config, autotuner.configs)] if autotuner and config else None

        def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> list[Tensor]:
            with _holding(autotuner, held):
                outputs = _as_list(tunable.run(dict(config), *inputs))
            found = outputs[0].shape if len(outputs) == 1 else (len(outputs), *outputs[0].shape)
            if found != out.shape:
                raise CandidateError(
                    "wrong", f"it returned {list(found)}, and the reference {list(out.shape)}"
                )
            return outputs

        return allocating_kernel(run)


@contextlib.contextmanager
def _holding(autotuner: Any, configs: list[Any] | None) -> Iterator[None]:
    """Leaves an autotuner only these configurations. With a single one, it times nothing."""
    if configs is None:
        yield
        return
    usual, autotuner.configs = autotuner.configs, configs
    try:
        yield
    finally:
        autotuner.configs = usual


def families() -> list[Family]:
    as_today, varied = UserFunction("as_today"), UserFunction("varied")
    return [
        Family("custom", UserWorkload.from_spec, as_today, [varied]),
        Family("command", UserWorkload.from_spec, as_today, [varied], external_timer=CommandTimer),
    ]
