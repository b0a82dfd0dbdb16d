"""The accuracy check compares a kernel's output with its reference, element by element."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch

from rocmtune.core.measure.contracts import Workload, WrongResultError

CHUNK_ELEMENTS = 1 << 25
# A vector has no rows, so runs of this length take their place. A column that is shorter than
# this may be small by chance, and is given no scale of its own.
_RUN_ELEMENTS = 64
# Large enough to survive rounding to bf16, and small enough to act linearly.
_PERTURBATION = 2.0**-5
_MOST_PERTURBATIONS = 12


def tolerance_for(workload: Workload, tolerance_eps: float) -> float:
    """Returns the largest error that a right result of this workload may have."""
    if workload.is_exact:
        return 0.0
    return tolerance_eps * max(torch.finfo(workload.output_dtype).eps, workload.least_eps)


class Reference:
    """A reference holds a right result, and the scale on which each of its elements is judged.

    An element's error is |out - reference| / (|reference| + scale), and the largest one counts. A
    norm, or a share of bad elements, would let one wrong tile through.

    The scale follows the RMS of the element's own row, and shrinks in a small column, so a kernel
    cannot drop the small parts of its output. But a row may also be small because large terms
    cancel in it, and then it carries their rounding errors. The two are told apart by perturbing
    the inputs: a row of small terms moves little, and a row of cancelling terms moves as much as a
    large one. That costs further references, so it is done only for an output that needs it.
    """

    def __init__(
        self, values: torch.Tensor, perturbed: Iterator[torch.Tensor] | None = None
    ) -> None:
        """Takes the right values. `perturbed` yields those of inputs moved by `_PERTURBATION`."""
        self._shape = values.shape
        self._blocks = self._blocks_of(values)
        self._perturbed = perturbed or iter(())
        self._sensitivities: list[torch.Tensor] = []

        row_squares, column_squares = [], []
        for block in self._blocks:
            squares = block.square()
            row_squares.append(squares.sum(dim=1, keepdim=True))
            column_squares.append(squares.sum(dim=0) if values.dim() > 1 else squares.new_zeros(1))
        total = sum(squares.sum().item() for squares in row_squares)
        self._rms = math.sqrt(total / values.numel()) or 1.0

        # Rows and columns of at least half the usual size keep the usual scale, so that chance
        # differences among them do not narrow the tolerance.
        self._row_scales = []
        for block, squares in zip(self._blocks, row_squares, strict=True):
            row_rms = (squares / block.shape[1]).sqrt()
            if values.dim() < 2 and block.shape[1] < _RUN_ELEMENTS:
                row_rms = row_rms.clamp(min=self._rms)
            self._row_scales.append(torch.maximum(row_rms, (2 * row_rms).clamp(max=self._rms)))
        self._column_factors = values.new_ones(1)
        if values.dim() > 1 and (rows := values.numel() // values.shape[-1]) >= _RUN_ELEMENTS:
            column_rms = (torch.stack(column_squares).sum(dim=0) / rows).sqrt()
            self._column_factors = (2 * column_rms / self._rms).clamp(max=1)

    @classmethod
    def of(cls, workload: Workload, inputs: Sequence[torch.Tensor]) -> "Reference":
        """Returns the workload's reference for these inputs, which must stay as they are."""
        return cls(workload.reference(inputs), _perturbed_results(workload, inputs))

    def check(
        self, out: torch.Tensor, tolerance: float, heartbeat: Callable[[], None] = lambda: None
    ) -> float:
        """Returns the error of `out`. Raises if it is above the tolerance, or not a number."""
        blocks = self._blocks_of(out)
        # No kernel answers for a difference that its own type, or the fp32 reference, cannot hold.
        negligible = max(torch.finfo(out.dtype).tiny, self._rms * 2.0**-24)
        least_scale = min(self._rms, negligible / tolerance) if tolerance else self._rms
        error = self._largest_error(blocks, least_scale)
        if error > tolerance and self._largest_error(blocks, self._rms) <= tolerance:
            while error > tolerance and self._perturb_once_more():
                heartbeat()
                error = self._largest_error(blocks, least_scale)
        if error <= tolerance:
            return error
        raise WrongResultError(self._explain(blocks, least_scale, error, tolerance), error)

    def _blocks_of(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Splits a tensor into matrices of whole rows, each small enough for its temporaries to
        fit.
        """
        flat = tensor.reshape(-1)
        width = self._shape[-1] if len(self._shape) > 1 else min(_RUN_ELEMENTS, len(flat))
        in_rows = len(flat) - len(flat) % width
        blocks = list(flat[:in_rows].view(-1, width).split(max(1, CHUNK_ELEMENTS // width)))
        return blocks if in_rows == len(flat) else [*blocks, flat[None, in_rows:]]

    def _errors(self, blocks: Sequence[torch.Tensor], least_scale: float) -> Iterator[torch.Tensor]:
        for index, (out, right) in enumerate(zip(blocks, self._blocks, strict=True)):
            scales = (self._row_scales[index] * self._column_factors).clamp_(min=least_scale)
            if self._sensitivities:
                scales = torch.maximum(scales, self._sensitivities[index])
            yield (right - out).abs_().div_(right.abs().add_(scales))

    def _largest_error(self, blocks: Sequence[torch.Tensor], least_scale: float) -> float:
        largest = [errors.max() for errors in self._errors(blocks, least_scale)]
        return float(torch.stack(largest).max())

    def _perturb_once_more(self) -> bool:
        """Raises each element's scale to the size of its terms. Returns False once it cannot."""
        if (result := next(self._perturbed, None)) is None:
            return False
        found = [
            (moved - right).abs_().div_(_PERTURBATION).nan_to_num_(0.0).clamp_(max=self._rms)
            for moved, right in zip(self._blocks_of(result), self._blocks, strict=True)
        ]
        self._sensitivities = list(map(torch.maximum, self._sensitivities or found, found))
        return True

    def _explain(
        self, blocks: Sequence[torch.Tensor], least_scale: float, error: float, tolerance: float
    ) -> str:
        wrong, first, start = 0, None, 0
        for errors in self._errors(blocks, least_scale):
            is_wrong = ~(errors <= tolerance)
            wrong += int(is_wrong.sum())
            if wrong and first is None:
                first = start + int(is_wrong.byte().argmax())
            start += errors.numel()
        position = [int(i) for i in torch.unravel_index(torch.tensor(first), self._shape)]
        cause = (
            f"the largest error is {error:.3g}, above the tolerance of {tolerance:.3g}"
            if math.isfinite(error)
            else "some were never written, or are not finite"
        )
        return f"{wrong} of {self._shape.numel()} elements are wrong, first at {position}: {cause}"


def _perturbed_results(
    workload: Workload, inputs: Sequence[torch.Tensor]
) -> Iterator[torch.Tensor]:
    """Yields references for inputs with a small random error in each element.

    Integers are indices or quantised values, and fp8 is too coarse to move a little, so both stay.
    """
    generator = torch.Generator(inputs[0].device).manual_seed(0)

    def perturbed(tensor: torch.Tensor) -> torch.Tensor:
        is_fine = tensor.is_floating_point() and tensor.element_size() > 1
        if not is_fine or tensor.device != inputs[0].device:
            return tensor
        factors = tensor.new_empty(tensor.shape).normal_(1, _PERTURBATION, generator=generator)
        return factors.mul_(tensor)

    for _ in range(_MOST_PERTURBATIONS):
        try:
            result = workload.reference([perturbed(tensor) for tensor in inputs])
        except Exception:
            # A user's reference may refuse inputs that have lost a property, such as symmetry.
            return
        yield result
