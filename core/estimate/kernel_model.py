"""This module predicts the time of one kernel, from measurements or from the roofline."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from rocmtune.core.errors import InputError
from rocmtune.core.estimate.operations import Op
from rocmtune.core.estimate.system import System
from rocmtune.core.kernels.gemm.shape import ELEMENT_BYTES
from rocmtune.core.kernels.registry import COLLECTIVES
from rocmtune.core.session.records import RoofLimit

if TYPE_CHECKING:
    from rocmtune.core.estimate.interpolation import Surface
LookupMode = Literal["silicon", "hybrid", "empirical", "sol"]
TimeOrigin = Literal["measured", "interpolated", "extrapolated", "empirical", "sol"]
Surfaces = Mapping[tuple[str, str, str], Sequence["Surface"]]
"""These are the measurements of each kind of op, with the most fitting software first."""

# In doublings of the sizes. What a measurement says of the roofline's error fades with distance.
_FARTHEST_ANCHOR = 5.0
# Each expert's tokens are padded to whole tiles, which adds about this many rows of arithmetic.
_PADDING_ROWS = 16


@dataclass(frozen=True)
class Constants:
    """The constants say how well a framework uses a GPU.

    An efficiency is a share of the vendor's peak. The defaults are only where a fit starts.
    """

    weight_read_efficiency: float = 0.8
    expert_read_efficiency: float = 0.7
    kv_read_efficiency: float = 0.6
    gemm_efficiency: float = 0.55
    fp4_efficiency: float = 0.65
    """Arithmetic in fp4 keeps this share of the efficiency that wider types have."""
    expert_efficiency: float = 0.3
    attention_efficiency: float = 0.3
    link_efficiency: float = 0.7
    routing_variance: float = 0.4
    """The experts' popularity varies this much around a mean of 1, so a step reads fewer."""
    kernel_us: float = 4.0
    """A kernel in a graph takes this long, however small it is."""
    scaled_block_us: float = 0.08
    """A GEMM with block scales takes this long for every 128 values of K, however few its rows."""
    collective_us: float = 12.0
    eager_launch_us: float = 40.0
    """The host takes this long for each kernel of a prefill, which no graph holds."""
    step_us: float = 500.0
    sequence_us: float = 10.0
    """Scheduling, sampling and streaming take this long for each token that a step samples."""
    request_us: float = 10_000.0
    first_compile_us: float = 500_000.0
    """A cold server compiles its MXFP4 kernels during the first requests."""

    def as_vector(self) -> list[float]:
        """Returns the constants on a scale without bounds.

        No fit on that scale can give a negative time, or an efficiency above 1.
        """
        pairs = dataclasses.asdict(self).items()
        return [math.log(1 / value - 1 if _is_share(name) else value) for name, value in pairs]

    @classmethod
    def of_vector(cls, vector: Sequence[float]) -> "Constants":
        pairs = zip(CONSTANT_NAMES, map(math.exp, vector), strict=True)
        return cls(*(1 / (1 + value) if _is_share(name) else value for name, value in pairs))


def _is_share(name: str) -> bool:
    return name.endswith("efficiency")


CONSTANT_NAMES = [field.name for field in dataclasses.fields(Constants)]
IDEAL = Constants(*(float(_is_share(name)) for name in CONSTANT_NAMES))


class KernelTime(NamedTuple):
    """This is a kernel's predicted time, with where that came from."""

    time_us: float
    origin: TimeOrigin
    surface: "Surface | None" = None


class NoDataError(InputError):
    """Silicon mode raises this for an op that has no measurement near it."""

    pass


class KernelModel:
    """A kernel model gives the time of any op on one kind of GPU, in one of four modes."""

    def __init__(
        self,
        system: System,
        constants: Constants,
        mode: LookupMode,
        surfaces: Surfaces | None = None,
    ) -> None:
        self.system, self.mode = system, mode
        self.constants = IDEAL if mode == "sol" else constants
        self.surfaces = surfaces or {}
        self.is_only_calibrated = mode == "empirical" or (mode == "hybrid" and not surfaces)
        """Every time comes from `empirical_us`."""
        self._answers: dict[Op, KernelTime] = {}
        self._rates: dict[tuple[object, ...], tuple[float, float]] = {}

    def time_of(self, op: Op) -> KernelTime:
        if (answer := self._answers.get(op)) is None:
            answer = self._answers[op] = self._work_out(op)
        return answer

    def empirical_us(self, op: Op, *, is_served: bool = False) -> float:
        """Returns the time by the fitted constants alone.

        Computing and moving the bytes are added, as real kernels hide little of one behind the
        other. A timed kernel's tokens take their experts at random, and a served one's do not.
        """
        is_collective = op.family in COLLECTIVES
        key = op.family, op.dtype, op.variant, is_collective and op.sizes[0]
        if (rates := self._rates.get(key)) is None:
            rates = self._rates[key] = self._rates_per_us(op, self.constants)
        constants, flops, moved = self.constants, op.flops, op.bytes
        if op.family == "moe":
            moved *= _share_of_even_routing(op, constants.routing_variance if is_served else 0)
            flops += 2 * _PADDING_ROWS * moved / ELEMENT_BYTES[op.dtype]
        fixed_us = constants.collective_us if is_collective else constants.kernel_us
        fixed_us += op.scaled_blocks * constants.scaled_block_us
        return fixed_us + flops / rates[0] + moved / rates[1]

    def bound_us(self, op: Op) -> float:
        """Returns the time that the roof allows, which no kernel beats."""
        flops_per_us, bytes_per_us = self._rates_per_us(op, IDEAL)
        return max(op.flops / flops_per_us, op.bytes / bytes_per_us)

    def _work_out(self, op: Op) -> KernelTime:
        if self.mode == "sol":
            return KernelTime(self.bound_us(op), "sol")
        surfaces = () if self.mode == "empirical" else self.surfaces.get(op.kind, ())
        for surface in surfaces:
            if op.sizes in surface.times_us:
                return KernelTime(surface.times_us[op.sizes], "measured", surface)
            if time_us := surface.interpolated_us(op.sizes):
                return KernelTime(time_us, "interpolated", surface)
        if self.mode == "silicon":
            raise NoDataError(
                f"silicon mode has no timing {'near' if surfaces else 'like'} {op.name} on "
                f"{self.system.part.name}; `rocmtune collect` takes them; --mode hybrid fills gaps"
            )
        if not surfaces:
            return KernelTime(self.empirical_us(op), "empirical")
        surface = min(surfaces, key=lambda each: each.nearest(op.sizes)[1])
        anchor, distance = surface.nearest(op.sizes)
        if distance > _FARTHEST_ANCHOR:
            return KernelTime(self.empirical_us(op), "empirical")
        ratio = surface.times_us[anchor.sizes] / self.empirical_us(anchor)
        time_us = self.empirical_us(op) * ratio ** (1 - (distance / _FARTHEST_ANCHOR) ** 2)
        return KernelTime(max(time_us, self.bound_us(op)), "extrapolated", surface)

    def _rates_per_us(self, op: Op, constants: Constants) -> tuple[float, float]:
        """Returns the FLOPs that such an op does in a microsecond, and the bytes that it moves."""
        system, roof = self.system, self.system.roof
        if op.family in COLLECTIVES:
            return math.inf, system.link_bytes_s(op.sizes[0]) * constants.link_efficiency / 1e6
        precision = system.precision_of(op.dtype)
        computing, reading = constants.gemm_efficiency, constants.weight_read_efficiency
        if op.family.endswith("attention"):
            precision, computing = "bf16", constants.attention_efficiency
            reading = constants.kv_read_efficiency
        elif op.family == "moe":
            computing, reading = constants.expert_efficiency, constants.expert_read_efficiency
        if precision == "fp4":
            computing *= constants.fp4_efficiency
        assert roof.vendor_bandwidth is not None
        flops_s = _capped(computing * roof.vendor_flops[precision], roof.flops[precision])
        bytes_s = _capped(reading * roof.vendor_bandwidth, roof.bandwidth)
        return flops_s / 1e6, bytes_s / 1e6


def _share_of_even_routing(op: Op, variance: float) -> float:
    """Returns the experts that a step touches, as a share of those that even routing would.

    Each expert's popularity is taken to follow a gamma distribution.
    """
    tokens, _, _, experts, top_k = op.sizes
    first = min(1.0, top_k / experts)
    # The first token has its experts to itself, however popular they are.
    picks = (tokens - 1) * first
    untouched = (1 + picks * variance) ** (-1 / variance) if variance else math.exp(-picks)
    return float((1 - (1 - first) * untouched) / (1 - (1 - first) * math.exp(-picks)))


def _capped(rate: float, roof: RoofLimit | None) -> float:
    return min(rate, roof.value) if roof else rate
