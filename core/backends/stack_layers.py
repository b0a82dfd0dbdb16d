"""The linear layers of vLLM and SGLang, built outside any model, and the kernels that they reach.

Each layer is given activations that are quantised already, as every candidate is, so that only the
GEMM is timed. The stacks are imported only inside a worker.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from unittest import mock

from rocmtune.core.backends.backend import (
    Availability,
    Backend,
    DiscoveryContext,
    LoadCheck,
    NothingToLoadError,
    require_loaded,
    why_no_triton,
)
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.hardware import stacks
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.provider import ListedProvider
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.records import Discovery, Environment, Params
from rocmtune.core.session.settings import BUILT_IN_STACK

if TYPE_CHECKING:
    import torch
    from torch import Tensor


GEMM_FAMILIES = ("gemm", "batched_gemm")
# Each of AITER's lookups, with the tables that it serves. Those with two are given the file.
TABLE_LOOKUPS = {
    ("tuned_gemm", "get_GEMM_A16W16_config"): ("bf16",),
    ("ops.gemm_op_a8w8", "get_GEMM_config_with_quant_type"): ("a8w8_bpreshuffle", "a8w8"),
    ("ops.gemm_op_a8w8", "get_CKGEMM_config"): ("a8w8_blockscale_bpreshuffle", "a8w8_blockscale"),
}
TILE_LOOKUP = "ops.triton.utils.gemm_config_utils", "_get_gemm_config_cached"

_published: list[object] = []


def uses_aiter(stack: str, *, for_moe: bool = False) -> bool:
    """Returns whether the stack, as it is set up, gives its linear or MoE layers to AITER."""
    if stack == "vllm":
        ops = importlib.import_module("vllm._aiter_ops").rocm_aiter_ops
        return bool(ops.is_fused_moe_enabled() if for_moe else ops.is_linear_enabled())
    if stack == "sglang":
        is_asked = os.environ.get("SGLANG_USE_AITER", "").lower() in ("1", "true", "yes", "y")
        return is_asked and stacks.is_installed("aiter")
    return stack == "atom"


@functools.cache
def use_the_tables_of(stack: str) -> None:
    """Lays SGLang's own rows over AITER's tables, as its server does before the first lookup.

    SGLang does that by setting AITER's variables, and leaves alone any that is set already.
    """
    if stack != "sglang":
        return
    try:
        tables = importlib.import_module("sglang.srt.utils.aiter_tuned_tables")
    except ModuleNotFoundError:
        return  # Earlier releases have no rows of their own.
    is_on = importlib.import_module("sglang.srt.utils.aiter").use_aiter()
    # A model can bring more rows, for shapes of its own. An export must not drop those either.
    of_models = sorted(Path(str(tables.__file__)).parents[1].glob("models/**/*bf16_tuned_gemm.csv"))
    if is_on and of_models and "AITER_CONFIG_GEMM_BF16" not in os.environ:
        tables.install_intree_table(tables.GEMM_BF16, tuple(map(str, of_models)))
    tables.install_aiter_tuned_tables()


@dataclass(frozen=True)
class LoadedLayer:
    """A loaded layer is a stack's layer that holds one set of a GEMM's inputs."""

    call: Callable[[], Tensor]
    weight: Tensor
    """This is the weight as the layer keeps it, which may be shuffled, transposed or padded."""


def can_build(stack: str, gemm: StackGemm, environment: Environment, has_aiter: bool) -> bool:
    """Returns whether `load` has a layer of that stack's for the GEMM."""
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
    use_the_tables_of(stack)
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
    """Makes vLLM find a row for any per-token fp8 layer. Only then does it give one to AITER."""
    from vllm._aiter_ops import rocm_aiter_ops

    with mock.patch.object(
        rocm_aiter_ops, "is_shuffled_per_token_w8a8_gemm_tuned", return_value=True
    ):
        yield


def publish_to_sglang(settings: Any) -> None:
    """Makes these the settings that SGLang's layers read. A process has one set at a time."""
    if not any(settings is each for each in _published):
        importlib.import_module("sglang.srt.runtime_context").publish(settings, role="scheduler")
        _published[:] = [settings]


def publish_sglangs_defaults() -> None:
    publish_to_sglang(_sglangs_defaults())


@functools.cache
def _sglangs_defaults() -> Any:
    """Returns the settings of a server without flags, which the model "dummy" gives."""
    return importlib.import_module("sglang.srt.server_args").ServerArgs(model_path="dummy")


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
        w = importlib.import_module("aiter.ops.shuffle").shuffle_weight(w, (16, 16))

    def call() -> Tensor:
        out: Tensor = fp8.apply_fp8_linear(
            x, w.t(), w_scale, input_scale=x_scale, bias=bias, use_per_token_if_dynamic=is_by_rows
        )
        return out

    return LoadedLayer(call, w)


@dataclass(frozen=True)
class _LayerKernel(Kernel):
    """This kernel builds a layer for each set of inputs, which it prepares together."""

    loader: Callable[[Sequence[Tensor]], LoadedLayer] | None = None

    def packed(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        assert self.loader is not None
        carrier: Any = inputs[0].view(inputs[0].shape)
        carrier.loaded_layer = self.loader(inputs)
        return [carrier, *inputs[1:]]


def kernel_of(stack: str, gemm: StackGemm) -> Kernel:
    """Returns the stack's layer as a kernel that can be checked and timed."""

    def run(inputs: Sequence[Any], out: Tensor, workspace: Tensor) -> list[Tensor]:
        return [inputs[0].loaded_layer.call()]

    return _LayerKernel(run, returns_outputs=True, loader=functools.partial(load, stack, gemm))


def warm_up(stack: str, gemm: StackGemm) -> None:
    """Imports what `load` needs, which can take a minute."""
    use_the_tables_of(stack)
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
    """This is the baseline of a GEMM that the stack runs on a kernel of its own."""

    def __init__(self, stack: str) -> None:
        self.name = stack

    def warm_up(self, workload: StackGemm) -> None:
        warm_up(self.name, workload)

    def bind(self, workload: StackGemm, params: Params, environment: Environment) -> Kernel:
        return kernel_of(self.name, workload)


@dataclass(frozen=True)
class TorchCall:
    """This describes a call of `linear` or `_scaled_mm`, which TunableOp would see."""

    weight_row_stride: int
    result_dtype: torch.dtype | None


@dataclass(frozen=True)
class Reached:
    """This holds what one call of a layer used.

    If nothing is set, it ran the stack's own kernel.
    """

    table: str | None
    """This names the kind of AITER table in which it looked a row up."""
    tiles: str | None
    """This names the JSON files from which one of AITER's Triton kernels took its tiles."""
    torch_call: TorchCall | None


def watch(call: Callable[[], object], has_aiter: bool) -> Reached:
    """Makes the call once, and returns which table or library function it reached."""
    import torch

    def spy_on(owner: Any, name: str) -> mock.Mock:
        return spies.enter_context(mock.patch.object(owner, name, wraps=getattr(owner, name)))

    def spy_on_aiter(module: str, name: str) -> mock.Mock:
        if has_aiter or "aiter" in sys.modules:
            # Where a lookup is gone, the call counts as the stack's own, and nothing is tuned.
            with contextlib.suppress(ImportError, AttributeError):
                return spy_on(importlib.import_module(f"aiter.{module}"), name)
        return mock.Mock()

    with contextlib.ExitStack() as spies:
        lookups = {names: spy_on_aiter(*place) for place, names in TABLE_LOOKUPS.items()}
        tiles = spy_on_aiter(*TILE_LOOKUP)
        linear, scaled = spy_on(torch.nn.functional, "linear"), spy_on(torch, "_scaled_mm")
        call()
    torch_call = None
    if scaled.called:
        weight = scaled.call_args.args[1]
        torch_call = TorchCall(weight.stride(1), scaled.call_args.kwargs.get("out_dtype"))
    elif linear.called:
        weight = linear.call_args.args[1]
        torch_call = TorchCall(weight.stride(0), weight.dtype)
    tables = (_table_of(spy, names) for names, spy in lookups.items() if spy.called)
    return Reached(
        next(filter(None, tables), None),
        str(_arguments_of(tiles)[0]) if tiles.called else None,
        torch_call,
    )


def _arguments_of(spy: mock.Mock) -> list[object]:
    return [*spy.call_args.args, *spy.call_args.kwargs.values()]


def _table_of(spy: mock.Mock, tables: tuple[str, ...]) -> str | None:
    if len(tables) == 1:
        return tables[0]
    files, given = importlib.import_module("aiter.jit.core").AITER_CONFIGS, _arguments_of(spy)
    return next((name for name in tables if getattr(files, file_setting(name)) in given), None)


def file_setting(table: str) -> str:
    """Returns the attribute of AITER's settings that holds the path of a GEMM table."""
    return f"AITER_CONFIG_GEMM_{table.upper()}_FILE"


class GemmBackend(Backend):
    """A GEMM backend gets the targets that `gemm_routes` sends to it, and claims none itself."""

    def serves(self, family: str, stack: str) -> bool:
        return family in GEMM_FAMILIES and stack != BUILT_IN_STACK

    def applies(self, context: DiscoveryContext) -> bool:
        return False

    def is_reached(self, reached: Reached, gemm: StackGemm) -> bool:
        """Returns whether a call of the stack's layer came to this backend."""
        return False

    def stack_kernel(self, workload: StackGemm, check: LoadCheck) -> Kernel:
        import torch

        if not workload.is_watched:
            return super().stack_kernel(workload, check)
        # A stack can look a row up, as vLLM does to choose a kernel, and then run something else.
        inputs = workload.make_inputs(torch.Generator(check.device).manual_seed(0))
        layer = load(workload.stack, workload, inputs)
        require_loaded(self.is_reached(watch(layer.call, uses_aiter(workload.stack)), workload))
        return kernel_of(workload.stack, workload)


class _OwnKernelBackend(GemmBackend):
    """This backend stands for a stack's own kernels, which are timed but read no table."""

    stack: ClassVar[str]
    title: ClassVar[str]

    def make_family(self) -> Family:
        return Family(self.name, StackGemm.from_spec, StackLayer(self.stack))

    def availability(self, environment: Environment) -> Iterable[Availability]:
        why_not = stacks.unavailability_reason(self.stack) or why_no_triton(environment)
        return [Availability(f"{self.title} GEMM", "layer", why_not, self.stack)]

    def discover(self, context: DiscoveryContext) -> Discovery:
        note = f"{self.stack} runs a kernel here that reads no table that rocmtune can tune"
        return Discovery(consumer=self.name, note=note)


class VllmOwnBackend(_OwnKernelBackend):
    """This backend times the GEMMs that vLLM runs on kernels of its own."""

    name, stack, title = "vllm_own", "vllm", "vLLM"


class SglangOwnBackend(_OwnKernelBackend):
    """This backend times the GEMMs that SGLang runs on kernels of its own."""

    name, stack, title = "sglang_own", "sglang", "SGLang"
