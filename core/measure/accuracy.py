"""Compares an output with its reference, element by element."""

import math

import torch

from rocmtune.core.measure.contracts import CandidateError

CHUNK_ELEMENTS = 1 << 25


class Reference:
    """An element's error is |out - reference| / (|reference| + RMS of the reference).

    The largest one counts. A norm, or a share of bad elements, would let one wrong tile through.
    """

    def __init__(self, values: torch.Tensor) -> None:
        self._shape = values.shape
        self._chunks = values.reshape(-1).split(CHUNK_ELEMENTS)
        squares = sum(chunk.square().sum().item() for chunk in self._chunks)
        self._rms = math.sqrt(squares / values.numel()) or 1.0

    def check(self, out: torch.Tensor, tolerance: float) -> float:
        """The error of `out`. Raises if it is above the tolerance, or not a number."""
        pairs = list(zip(out.view(-1).split(CHUNK_ELEMENTS), self._chunks, strict=True))
        error = torch.stack([self._errors(*pair).max() for pair in pairs]).max().item()
        if error <= tolerance:
            return float(error)
        raise WrongResultError(self._explain(pairs, error, tolerance), error)

    def _errors(self, out: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
        return (reference - out).abs_().div_(reference.abs().add_(self._rms))

    def _explain(
        self, pairs: list[tuple[torch.Tensor, torch.Tensor]], error: float, tolerance: float
    ) -> str:
        wrong, first = 0, None
        for index, pair in enumerate(pairs):
            is_wrong = ~(self._errors(*pair) <= tolerance)
            wrong += int(is_wrong.sum())
            if wrong and first is None:
                first = index * CHUNK_ELEMENTS + int(is_wrong.byte().argmax())
        position = [int(i) for i in torch.unravel_index(torch.tensor(first), self._shape)]
        cause = (
            f"the largest error is {error:.3g}, above the tolerance of {tolerance:.3g}"
            if math.isfinite(error)
            else "some were never written, or are not finite"
        )
        return f"{wrong} of {self._shape.numel()} elements are wrong, first at {position}: {cause}"


class WrongResultError(CandidateError):
    def __init__(self, text: str, error: float = math.nan) -> None:
        super().__init__("wrong", text)
        self.error = error if math.isfinite(error) else None
