"""A MoE layer as vLLM and SGLang take it, and the calls into their fused-MoE Triton kernels."""

from __future__ import annotations

import functools
import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from rocmtune.core.backends.gemm_workload import with_row_stride
from rocmtune.core.backends.stack_layers import publish_sglangs_defaults
from rocmtune.core.errors import InputError
from rocmtune.core.kernels import tensors
from rocmtune.core.kernels.gemm.shape import BLOCK_SCALES, TENSOR_SCALES
from rocmtune.core.kernels.moe.workload import Moe
from rocmtune.core.session.records import Params

if TYPE_CHECKING:
    import torch
    from torch import Tensor


_FP8_EPS = 0.125


@dataclass(frozen=True)
class StackMoe(Moe):
    """This workload is a MoE layer whose weights may be fp8. `dtype` is that of the tokens.

    In fp8, the scales of w1 and of w2 are the last inputs.
    """

    stack: str = ""
    is_fp8: bool = False
    has_block_scales: bool = False
    today: str = "{}"
    """This is the configuration that the stack picks, as JSON."""

    @classmethod
    def from_spec(cls, spec: Params) -> StackMoe:
        if spec["dtype"] not in (*tensors.TORCH_DTYPE_NAMES, "fp8"):
            raise InputError(f"{spec['dtype']} experts cannot be tuned; only bf16, fp16 and fp8")
        if (variant := spec.get("variant")) and variant not in (BLOCK_SCALES, TENSOR_SCALES):
            raise InputError(f"experts with {variant} cannot be tuned")
        is_fp8 = spec["dtype"] == "fp8"
        moe = Moe.from_spec(spec | {"dtype": "bf16"} if is_fp8 else spec)
        has_blocks = is_fp8 and spec.get("variant") == BLOCK_SCALES
        if has_blocks and (moe.n % tensors.SCALE_BLOCK or moe.k % tensors.SCALE_BLOCK):
            raise InputError(f"block scales need N and K to be multiples of {tensors.SCALE_BLOCK}")
        found = cls(**vars(moe), is_fp8=is_fp8, has_block_scales=has_blocks)
        return replace(found, stack=str(spec.get("stack", "")), today=str(spec.get("today", "{}")))

    @property
    def block_shape(self) -> list[int] | None:
        return [tensors.SCALE_BLOCK] * 2 if self.has_block_scales else None

    @property
    def weight_shapes(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        return (self.experts, 2 * self.n, self.k), (self.experts, self.k, self.n)

    @property
    def least_eps(self) -> float:
        """With fp8 weights, the stack rounds the tokens to fp8 before each GEMM."""
        return _FP8_EPS if self.is_fp8 else super().least_eps

    def _bytes_with(self, experts: float) -> int:
        return super()._bytes_with(experts / 2 if self.is_fp8 else experts)

    def _make_weights(self, generator: torch.Generator) -> list[Tensor]:
        if not self.is_fp8:
            return super()._make_weights(generator)
        made = []
        for experts, rows, columns in self.weight_shapes:
            blocks = [math.ceil(size / tensors.SCALE_BLOCK) for size in (rows, columns)]
            scales = (experts, *blocks) if self.has_block_scales else (experts,)
            made.append(
                tensors.quantised(generator, "fp8", (experts, rows, columns), scales, columns**-0.5)
            )
        return [made[0][0], made[1][0], made[0][1], made[1][1]]

    def _expert(self, inputs: Sequence[Tensor], expert: int) -> list[Tensor]:
        if not self.is_fp8:
            return super()._expert(inputs, expert)
        return [tensors.dequantised(inputs[1 + i][expert], inputs[5 + i][expert]) for i in (0, 1)]


class MoeStack(ABC):
    """This wraps one stack's fused-MoE kernel, and the lookup of its tiles."""

    def __init__(self, package: str, configs: str) -> None:
        self._package = importlib.import_module(package)
        self._configs = importlib.import_module(f"{package}.{configs}")

    def file_name(self, moe: StackMoe) -> str:
        return str(
            self._configs.get_config_file_name(moe.experts, moe.n, _dtype(moe), moe.block_shape)
        )

    def tuned_counts(self, moe: StackMoe) -> list[int]:
        """Returns the token counts in the file that the stack loads today."""
        blocks = moe.block_shape or (0, 0)
        return list(self._configs.get_moe_configs(moe.experts, moe.n, _dtype(moe), *blocks) or ())

    def configs_today(self, moe: StackMoe, tokens: int) -> list[Params]:
        """Returns the tiles for both GEMMs, or for each if the stack keeps them apart."""
        return [self._optimal(moe, tokens)]

    def run(self, moe: StackMoe, inputs: Sequence[Tensor], config: Params | None) -> Tensor:
        # Neither's context manager restores the old value after an exception.
        holding = self._package.override_config(dict(config) if config else None)
        holding.__enter__()
        try:
            return self._experts(moe, inputs)
        finally:
            holding.__exit__(None, None, None)

    def prepack(self, moe: StackMoe) -> dict[int, Callable[[Tensor], Tensor]]:
        """Returns, by input, what the stack does to a weight when it loads it."""
        return {}

    def _optimal(self, moe: StackMoe, tokens: int, **options: bool) -> Any:
        return self._configs.try_get_optimal_moe_config(
            *moe.weight_shapes,
            moe.top_k,
            _dtype(moe),
            tokens,
            block_shape=moe.block_shape,
            **options,
        )

    @abstractmethod
    def _experts(self, moe: StackMoe, inputs: Sequence[Tensor]) -> Tensor: ...


class _Vllm(MoeStack):
    _PACKAGE = "vllm.model_executor.layers.fused_moe"

    def __init__(self) -> None:
        super().__init__(self._PACKAGE, "fused_moe")
        self._fp8 = importlib.import_module(f"{self._PACKAGE}.config").fp8_w8a8_moe_quant_config

    def prepack(self, moe: StackMoe) -> dict[int, Callable[[Tensor], Tensor]]:
        is_rocm = importlib.import_module("vllm.platforms").current_platform.is_rocm()
        pads = is_rocm and importlib.import_module("vllm.envs").VLLM_ROCM_MOE_PADDING
        return dict.fromkeys((1, 2), _padded_as_by_vllm) if pads and not moe.is_fp8 else {}

    def _experts(self, moe: StackMoe, inputs: Sequence[Tensor]) -> Tensor:
        fp8 = self._fp8(*inputs[5:], block_shape=moe.block_shape) if moe.is_fp8 else None
        out: Tensor = self._configs.fused_experts(*inputs[:5], quant_config=fp8)
        return out


class _Sglang(MoeStack):
    def __init__(self) -> None:
        publish_sglangs_defaults()
        runner = "sglang.srt.layers.moe.moe_runner"
        super().__init__(f"{runner}.triton_utils", "fused_moe_triton_config")
        self._layer = importlib.import_module(f"{runner}.base").MoeRunnerConfig

    def configs_today(self, moe: StackMoe, tokens: int) -> list[Params]:
        up, (down, _) = self._optimal(moe, tokens, return_down_config=True)
        return [up, down or up]

    def _experts(self, moe: StackMoe, inputs: Sequence[Tensor]) -> Tensor:
        x, w1, w2, weights, chosen, *scales = inputs
        layer = self._layer(num_experts=moe.experts, num_local_experts=moe.experts, inplace=True)
        fp8 = dict(zip(("w1_scale", "w2_scale"), scales, strict=False))
        # It works in place, as in a server. The copy costs the baseline and its rivals alike.
        out: Tensor = self._package.fused_experts(
            x.clone(),
            w1,
            w2,
            (weights, chosen, None),
            layer,
            use_fp8_w8a8=moe.is_fp8,
            block_shape=moe.block_shape,
            **fp8,
        )
        return out


def _padded_as_by_vllm(weight: Tensor) -> Tensor:
    """Adds 256 bytes to rows that are a multiple of 512, which changes how fast they are read."""
    columns, size = weight.shape[-1], weight.element_size()
    return weight if columns * size % 512 else with_row_stride(weight, columns + 256 // size)


def _dtype(moe: StackMoe) -> str | None:
    return "fp8_w8a8" if moe.is_fp8 else None


@functools.cache
def moe_stack(name: str) -> MoeStack:
    return _Vllm() if name == "vllm" else _Sglang()
