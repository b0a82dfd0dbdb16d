"""gpt-oss's experts as its checkpoint has them: MXFP4 weights, biases and a clamped SwiGLU.

The inputs are x [M, K], w1 [E, 2N, K/2] and w2 [E, K, N/2] with two values to a byte, each token's
scores and experts [M, topk], the scales of w1 and of w2, and then their biases. The rows of w1
alternate between the gate and the linear half.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rocmtune.core.kernels import tensors
from rocmtune.core.kernels.gemm.shape import FP8_ACTIVATIONS
from rocmtune.core.kernels.moe.workload import Moe
from rocmtune.core.kernels.tensors import MX_BLOCK, MX_EXPONENT_BIAS, dequantised_mxfp4
from rocmtune.core.plug_in.mxfp4_moe import A8W4
from rocmtune.core.session.records import Params

if TYPE_CHECKING:
    import torch
    from torch import Tensor

GPT_OSS_WIDTH = 2880
"""Every gpt-oss model has this hidden size, and experts that are as wide."""
MATMUL_OGS = "matmul_ogs"
ALPHA, LIMIT = 1.702, 7.0
FP8_SCALES = 2.0**-5, 2.0**-2
"""Where the inputs of the two GEMMs are in fp8, these scales keep them in range."""
# This is the deviation of random values whose scales are 1/2, 1 and 2.
_UNSCALED_DEVIATION = 3.9
# The first GEMM's results must often pass the limit, or a kernel without the clamp would be right.
_GAINS = 4.0, 0.125


def is_gpt_oss(spec: Params) -> bool:
    """Returns whether a `moe` target is of gpt-oss, the one model that gets these kernels.

    A spec names no activation, so the model is told by its hidden size.
    """
    is_mxfp4 = spec["dtype"] == "fp4" and spec.get("variant", "") in ("", FP8_ACTIVATIONS)
    return is_mxfp4 and spec["K"] == GPT_OSS_WIDTH


@dataclass(frozen=True)
class Mxfp4Moe(Moe):
    """This workload is one rank's share of the experts. `dtype` is that of the tokens."""

    today: str = "{}"
    """As JSON, this holds the layer as vLLM has loaded it, and the tiles that it gets."""
    kernel: str = MATMUL_OGS
    unrounded_n: int = 0
    """This is the target's own N, by which AITER looks up the tiles of a small step."""

    @classmethod
    def from_spec(cls, spec: Params) -> Mxfp4Moe:
        # Tensor parallelism gives a rank whole blocks of weights.
        n = math.ceil(int(spec["N"]) / MX_BLOCK) * MX_BLOCK
        moe = Moe.from_spec(spec | {"N": n, "dtype": "bf16"})
        today, kernel = str(spec.get("today", "{}")), str(spec.get("kernel", MATMUL_OGS))
        return cls(**vars(moe), today=today, kernel=kernel, unrounded_n=int(spec["N"]))

    @property
    def has_fp8_tokens(self) -> bool:
        return self.kernel == A8W4

    @property
    def least_eps(self) -> float:
        """The reference rounds to fp8 too, but a value near a tie may go either way.

        In a narrow expert, one large value that does so moves a result by a tenth.
        """
        return super().least_eps * (4 if self.has_fp8_tokens else 1)

    def _bytes_with(self, experts: float) -> int:
        return super()._bytes_with(experts * (1 / 2 + 1 / MX_BLOCK) / tensors.ELEMENT_BYTES)

    def make_inputs(self, generator: torch.Generator) -> list[Tensor]:
        inputs = super().make_inputs(generator)
        # The kernel takes the softmax itself, of scores that the router has rounded.
        inputs[3] = inputs[3].log().to(self.output_dtype)
        return inputs

    def _make_weights(self, generator: torch.Generator) -> list[Tensor]:
        import torch

        def random_bytes(lowest: int, highest: int, rows: int, columns: int) -> Tensor:
            shape = self.experts, rows, columns
            made = torch.empty(shape, dtype=torch.uint8, device=generator.device)
            return made.random_(lowest, highest + 1, generator=generator)

        values, scales, biases = [], [], []
        shapes = (2 * self.n, self.k), (self.k, self.n)
        for (rows, depth), gain in zip(shapes, _GAINS, strict=True):
            usual = MX_EXPONENT_BIAS + round(math.log2(gain / _UNSCALED_DEVIATION / depth**0.5))
            values.append(random_bytes(0, 255, rows, depth // 2))
            scales.append(random_bytes(usual - 1, usual + 1, rows, depth // MX_BLOCK))
            biases.append(tensors.normal(generator, self.output_dtype, self.experts, rows))
        if self.has_fp8_tokens:
            # That kernel stops at the unrounded N in small steps, and at the padded one in others.
            values[1][..., self.unrounded_n // 2 :] = 0
        return [*values, *scales, *biases]

    def reference(self, inputs: Sequence[Tensor]) -> Tensor:
        import torch

        torch.set_float32_matmul_precision("highest")
        x, w1, w2, scores, chosen, scales1, scales2, bias1, bias2 = inputs
        x = self._as_multiplied(x.float(), FP8_SCALES[0])
        shares = scores.float().softmax(dim=-1)
        total = torch.zeros(self.output_shape, device=x.device)
        for expert in chosen.unique().tolist():
            tokens, places = torch.where(chosen == expert)
            both = x[tokens] @ dequantised_mxfp4(w1[expert], scales1[expert]).t() + bias1[expert]
            gate, linear = both[:, ::2].clamp(max=LIMIT), both[:, 1::2].clamp(-LIMIT, LIMIT)
            hidden = gate * (ALPHA * gate).sigmoid() * (linear + 1)
            hidden = self._as_multiplied(hidden, FP8_SCALES[1])
            out = hidden @ dequantised_mxfp4(w2[expert], scales2[expert]).t() + bias2[expert]
            total[tokens] += out * shares[tokens, places, None]
        return total

    def _as_multiplied(self, values: Tensor, scale: float) -> Tensor:
        import torch

        if not self.has_fp8_tokens:
            return values
        return (values / scale).to(torch.float8_e4m3fn).float() * scale
