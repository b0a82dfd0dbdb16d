"""The few numbers that say how well a framework uses a GPU. The defaults are only a fit's start."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    """An efficiency is a share of the vendor's peak."""

    weight_read_efficiency: float = 0.8
    expert_read_efficiency: float = 0.7
    kv_read_efficiency: float = 0.6
    gemm_efficiency: float = 0.55
    fp4_efficiency: float = 0.35
    expert_efficiency: float = 0.3
    attention_efficiency: float = 0.3
    link_efficiency: float = 0.7
    kernel_us: float = 4.0
    """What a kernel in a graph takes, however small."""
    collective_us: float = 12.0
    eager_launch_us: float = 40.0
    """The host's time for each kernel of a prefill, which no graph holds."""
    step_us: float = 500.0
    sequence_us: float = 10.0
    """Scheduling, sampling and streaming, for each sequence in a step."""
    request_us: float = 10_000.0
    first_compile_us: float = 500_000.0
    """A cold server compiles its MXFP4 kernels during the first requests."""

    def as_vector(self) -> list[float]:
        """Unbounded, so that no fit can give a negative time or an efficiency above 1."""
        pairs = dataclasses.asdict(self).items()
        return [math.log(1 / value - 1 if _is_share(name) else value) for name, value in pairs]

    @classmethod
    def of_vector(cls, vector: Sequence[float]) -> "Constants":
        pairs = zip(NAMES, map(math.exp, vector), strict=True)
        return cls(*(1 / (1 + value) if _is_share(name) else value for name, value in pairs))


def _is_share(name: str) -> bool:
    return name.endswith("efficiency")


NAMES = [field.name for field in dataclasses.fields(Constants)]
IDEAL = Constants(*(float(_is_share(name)) for name in NAMES))
