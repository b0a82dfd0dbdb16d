"""These providers are plain torch functions: baselines, and real alternatives on a CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rocmtune.core.kernels.provider import Provider, W
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.records import Environment, Params

if TYPE_CHECKING:
    from torch import Tensor

TorchRoute = Callable[[W, Sequence["Tensor"]], Sequence["Tensor"]]
"""A route takes a workload and its inputs, and returns the outputs.

It must be a module's own function, so that it can be pickled.
"""


class TorchBaseline(Provider[W]):
    """This baseline runs one torch function."""

    name = "torch"
    revision = 1

    def __init__(self, route: TorchRoute[W]) -> None:
        self._route = route

    def space(self, workload: W, environment: Environment) -> Space:
        return Space()

    def bind(self, workload: W, params: Params, environment: Environment) -> Kernel:
        return Kernel(lambda inputs, *_: self._route(workload, inputs), returns_outputs=True)


class CpuRoutes(Provider[W]):
    """This provider offers each of several torch functions at several thread counts, on a CPU."""

    name = "cpu"
    revision = 1

    def __init__(self, routes: Mapping[str, TorchRoute[W]]) -> None:
        self._routes = routes

    def space(self, workload: W, environment: Environment) -> Space | None:
        if environment.kind != "cpu":
            return None
        return Space({"route": tuple(self._routes), "threads": thread_counts(environment)})

    def bind(self, workload: W, params: Params, environment: Environment) -> Kernel:
        route = self._routes[str(params["route"])]

        def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> Sequence[Tensor]:
            with threads(int(params["threads"])):
                return route(workload, inputs)

        return Kernel(run, returns_outputs=True)


def thread_counts(environment: Environment) -> list[int]:
    return sorted({1, *(max(1, environment.compute_units // divisor) for divisor in (1, 2, 4, 8))})


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """Sets torch's thread count for a while.

    It is used inside the timed call, since a program that runs the winner pays for the switch too.
    """
    import torch

    usual = torch.get_num_threads()
    if count == usual:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)
