"""The linear layers of vLLM and SGLang themselves, built outside any model or server.

Each is given activations that are quantised already, as every candidate is, so that only the GEMM
is timed. The stacks are imported only inside a worker.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from unittest import mock

from rocmtune.core.backends.aiter import installation
from rocmtune.core.backends.discovery_context import NothingToLoadError
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.kernels.provider import ListedProvider
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.records import Environment, Params

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LoadedLayer:
    """A stack's layer that holds one set of a GEMM's inputs."""

    call: Callable[[], Tensor]
    weight: Tensor
    """As the layer keeps it, which may be shuffled, transposed or padded."""


def can_build(stack: str, gemm: StackGemm, environment: Environment, has_aiter: bool) -> bool:
    """Whether `load` has a layer of that stack's for the GEMM."""
    shape = gemm.shape
    is_usual_result = gemm.result_dtype == (shape.dtype if gemm.scales == "none" else "bf16")
    if shape.batch > 1 or gemm.layout or gemm.is_preshuffled or not is_usual_result:
        return False
    is_amd = environment.kind == "rocm" or has_aiter
    if stack == "vllm":
        return gemm.scales == "none" or (is_amd and shape.dtype == "fp8")
    # SGLang's block-scale layer takes its layout from how a whole checkpoint was loaded.
    is_by_rows_or_whole = shape.dtype == "fp8" and gemm.scales != "block"
    return stack == "sglang" and is_amd and (gemm.scales == "none" or is_by_rows_or_whole)


def load(stack: str, gemm: StackGemm, inputs: Sequence[Tensor]) -> LoadedLayer:
    """Builds the layer, and lets it choose its kernel and prepare its weight as in a server."""
    installation.use_the_tables_of(stack)
    if stack == "vllm":
        return (_vllm_16_bit if gemm.scales == "none" else _vllm_fp8)(gemm, inputs)
    publish_sglangs_defaults()
    return (_sglang_16_bit if gemm.scales == "none" else _sglang_fp8)(gemm, inputs)


def _module_with(**tensors: Tensor) -> Any:
    import torch

    layer = torch.nn.Module()
    for name, tensor in tensors.items():
        layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    return layer


def _vllm_16_bit(gemm: StackGemm, inputs: Sequence[Tensor]) -> LoadedLayer:
    from vllm.model_executor.layers import utils
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        raise NothingToLoadError("vLLM reads no tuned table on a CPU")
    x, w, bias = inputs[0], inputs[1], gemm.bias_in(inputs)
    if current_platform.is_rocm():
        return LoadedLayer(lambda: utils.rocm_unquantized_gemm_impl(x, w, bias), w)
    linear = utils.dispatch_unquantized_gemm()
    return LoadedLayer(lambda: linear(None, x, w, bias), w)


@functools.cache
def _vllm_defaults() -> Any:
    from vllm.config import VllmConfig

    return VllmConfig()


def _vllm_fp8(gemm: StackGemm, inputs: Sequence[Tensor]) -> LoadedLayer:
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.kernels.linear import init_fp8_linear_kernel
    from vllm.model_executor.layers.quantization.utils import fp8_utils, quant_utils

    # vLLM prepares a layer's tensors in place where it can.
    x, (w, x_scale, w_scale) = inputs[0], (tensor.clone() for tensor in inputs[1:4])
    if gemm.scales == "block":
        keys = quant_utils.kFp8Dynamic128Sym, quant_utils.kFp8Static128BlockSym
        layer = _module_with(weight=w, weight_scale=w_scale)
    elif gemm.scales == "row":
        keys = quant_utils.kFp8DynamicTokenSym, quant_utils.kFp8StaticChannelSym
        layer = _module_with(weight=w.t(), weight_scale=w_scale)
    else:
        keys = quant_utils.kFp8StaticTensorSym, quant_utils.kFp8StaticTensorSym
        padded = fp8_utils._maybe_pad_fp8_weight(w)
        layer = _module_with(weight=padded.t(), weight_scale=w_scale, input_scale=x_scale)
    with set_current_vllm_config(_vllm_defaults()):
        kernel = init_fp8_linear_kernel(
            activation_quant_key=keys[0],
            weight_quant_key=keys[1],
            input_dtype=gemm.output_dtype,
            out_dtype=gemm.output_dtype,
            weight_shape=(gemm.shape.n, gemm.shape.k),
        )
        kernel.process_weights_after_loading(layer)
    if kernel.quant_fp8.column_major_scales:
        x_scale = x_scale.t().contiguous().t()
    # The kernel quantises its input through this, and reads only the input's shape besides.
    kernel.quant_fp8 = lambda *_, **__: (x, x_scale)
    unquantised = x.new_empty(1, dtype=gemm.output_dtype).expand(x.shape)
    bias = gemm.bias_in(inputs)
    return LoadedLayer(lambda: kernel.apply_weights(layer, unquantised, bias), layer.weight)


@contextlib.contextmanager
def as_if_vllm_found_a_preshuffled_row() -> Iterator[None]:
    """vLLM gives a per-token fp8 layer to AITER only if a table has a row for that layer."""
    from vllm._aiter_ops import rocm_aiter_ops

    with mock.patch.object(
        rocm_aiter_ops, "is_shuffled_per_token_w8a8_gemm_tuned", return_value=True
    ):
        yield


@functools.cache
def publish_sglangs_defaults() -> None:
    """Its layers read a server's settings. The model "dummy" stands for the defaults."""
    arguments = importlib.import_module("sglang.srt.server_args").ServerArgs(model_path="dummy")
    importlib.import_module("sglang.srt.runtime_context").publish(arguments, role="scheduler")


def _sglang_16_bit(gemm: StackGemm, inputs: Sequence[Tensor]) -> LoadedLayer:
    unquantised = importlib.import_module("sglang.srt.layers.quantization.unquant")
    method, layer = unquantised.UnquantizedLinearMethod(), _module_with(weight=inputs[1])
    method.process_weights_after_loading(layer)
    x, bias = inputs[0], gemm.bias_in(inputs)
    return LoadedLayer(lambda: method.apply(layer, x, bias), layer.weight)


def _sglang_fp8(gemm: StackGemm, inputs: Sequence[Tensor]) -> LoadedLayer:
    fp8 = importlib.import_module("sglang.srt.layers.quantization.fp8_utils")
    x, w, x_scale, w_scale = inputs[:4]
    is_by_rows, bias = gemm.scales == "row", gemm.bias_in(inputs)
    if is_by_rows and fp8.use_aiter_bpreshuffle_gemm(gemm.shape.n):
        w = installation.module("ops.shuffle").shuffle_weight(w, (16, 16))

    def call() -> Tensor:
        out: Tensor = fp8.apply_fp8_linear(
            x, w.t(), w_scale, input_scale=x_scale, bias=bias, use_per_token_if_dynamic=is_by_rows
        )
        return out

    return LoadedLayer(call, w)


@dataclass(frozen=True)
class _LayerKernel(Kernel):
    """A layer prepares its weight and its scales together, so each set of inputs gets its own."""

    loader: Callable[[Sequence[Tensor]], LoadedLayer] | None = None

    def packed(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        assert self.loader is not None
        carrier: Any = inputs[0].view(inputs[0].shape)
        carrier.loaded_layer = self.loader(inputs)
        return [carrier, *inputs[1:]]


def kernel_of(stack: str, gemm: StackGemm) -> Kernel:
    """The stack's layer as something to check and to time."""

    def run(inputs: Sequence[Any], out: Tensor, workspace: Tensor) -> list[Tensor]:
        return [inputs[0].loaded_layer.call()]

    return _LayerKernel(run, returns_outputs=True, loader=functools.partial(load, stack, gemm))


def warm_up(stack: str, gemm: StackGemm) -> None:
    """Imports what `load` needs, which can take a minute."""
    installation.use_the_tables_of(stack)
    if stack == "sglang":
        publish_sglangs_defaults()
        importlib.import_module("sglang.srt.layers.quantization.unquant")
        importlib.import_module("sglang.srt.layers.quantization.fp8_utils")
    elif gemm.scales == "none":
        importlib.import_module("vllm.model_executor.layers.utils")
    else:
        importlib.import_module("vllm.model_executor.kernels.linear")
        _vllm_defaults()


class StackLayer(ListedProvider[StackGemm]):
    """The baseline of a GEMM that the stack does not take from one of AITER's CSV tables."""

    def __init__(self, name: str, stack: str = "") -> None:
        """Without `stack`, it is the workload's."""
        self.name, self._stack = name, stack

    def warm_up(self, workload: StackGemm) -> None:
        warm_up(self._stack or workload.stack, workload)

    def bind(self, workload: StackGemm, params: Params, environment: Environment) -> Kernel:
        return kernel_of(self._stack or workload.stack, workload)
