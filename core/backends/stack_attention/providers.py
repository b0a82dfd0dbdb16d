"""The candidates for a server's attention: its back ends, and the tiles of its Triton one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from rocmtune.core.backends.stack_attention import spaces
from rocmtune.core.backends.stack_attention.workload import PagedAttention
from rocmtune.core.kernels import triton_options
from rocmtune.core.kernels.provider import ListedProvider, Provider, allocating_kernel
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.plug_in import attention as carrier
from rocmtune.core.session.attention_choice import TRITON_BACKENDS
from rocmtune.core.session.records import Environment, Params

if TYPE_CHECKING:
    from torch import Tensor

_SPACES: dict[str, Callable[[PagedAttention, Environment], Space]] = {
    "vllm": spaces.of_vllm,
    "sglang": spaces.of_sglang,
}


class Layer(Protocol):
    """This is a stack's layer on one back end, set up for one step."""

    @property
    def backend(self) -> str: ...

    def filled_cache(self, keys_and_values: Tensor) -> Any:
        """Returns a new cache, in the stack's own form, which `step` takes."""

    def step(self, queries: Tensor, cache: Any, new_keys_and_values: Tensor) -> Tensor: ...


@functools.lru_cache(maxsize=16)
def layer_of(stack: str, shape: PagedAttention, backend: str | None) -> Layer:
    import torch

    # A back end keeps the functions that it finds as it is built, so the hooks must come first.
    carrier.install()
    device = torch.device("cpu" if shape.is_on_a_cpu else f"cuda:{torch.cuda.current_device()}")
    if stack == "vllm":
        from rocmtune.core.backends.stack_attention import vllm_layer

        return vllm_layer.PagedLayer(shape, backend, device)
    from rocmtune.core.backends.stack_attention import sglang_layer

    return sglang_layer.PagedLayer(shape, backend, device)


class AttentionLayer(ListedProvider[PagedAttention]):
    """This provider runs a stack's layer on a named back end or, given none, on today's."""

    def __init__(self, stack: str, name: str) -> None:
        self._stack, self.name = stack, name

    def warm_up(self, workload: PagedAttention) -> None:
        layer_of(self._stack, workload, workload.backend)

    def bind(self, workload: PagedAttention, params: Params, environment: Environment) -> Kernel:
        backend = str(params["backend"]) if params else workload.backend
        layer = layer_of(self._stack, workload, backend)
        return allocating_kernel(lambda inputs, *_: [layer.step(*inputs)], {1: layer.filled_cache})


class TritonTiles(Provider[PagedAttention]):
    """This provider searches the tiles of the Triton back end, which the plug-in can set."""

    revision = 1
    compiles_at_launch = True

    def __init__(self, stack: str) -> None:
        self._stack, self.name = stack, TRITON_BACKENDS[stack].lower()

    def space(self, workload: PagedAttention, environment: Environment) -> Space | None:
        if not (workload.takes_tiles and triton_options.has_triton(environment)):
            return None
        return _SPACES[self._stack](workload, environment)

    def bind(self, workload: PagedAttention, params: Params, environment: Environment) -> Kernel:
        layer = layer_of(self._stack, workload, TRITON_BACKENDS[self._stack])
        options = {name: int(value) for name, value in params.items()}

        def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> list[Tensor]:
            with carrier.trying(options):
                return [layer.step(*inputs)]

        return allocating_kernel(run, {1: layer.filled_cache})
