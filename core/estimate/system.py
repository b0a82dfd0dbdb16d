"""One kind of GPU in an eight-GPU node, as the estimator sees it."""

from dataclasses import dataclass

from rocmtune.core.errors import InputError
from rocmtune.core.hardware import parts, probe_cache, roofline
from rocmtune.core.hardware.parts import PARTS, Part
from rocmtune.core.session.records import Environment, Roof

GPUS_IN_A_NODE = 8
# A 400 Gb/s adapter for each GPU.
NETWORK_BYTES_S = 50e9
NAMES = [name for name, part in PARTS.items() if part.link_gb_s and part.tflops]


@dataclass(frozen=True)
class System:
    part: Part
    roof: Roof

    @property
    def name(self) -> str:
        return self.part.name.lower()

    @property
    def is_amd(self) -> bool:
        return self.part.arch.startswith("gfx")

    @property
    def memory_bytes(self) -> int:
        return self.part.memory_gib << 30

    @property
    def hardware_keys(self) -> tuple[str, str]:
        """In the performance database. AITER's tables give only the second."""
        return self.name, f"{self.part.arch}/{self.part.compute_units}"

    def precision_of(self, dtype: str) -> str:
        """Weights of a type that the GPU has no instruction for are widened as they are used."""
        return dtype if dtype in self.part.tflops else "bf16"

    def link_bytes_s(self, ranks: int) -> float:
        """AMD's GPUs are a full mesh, so a group uses only the links between its own members."""
        assert self.part.link_gb_s is not None
        if ranks > GPUS_IN_A_NODE:
            return NETWORK_BYTES_S
        share = max(ranks - 1, 1) / (GPUS_IN_A_NODE - 1) if self.is_amd else 1
        return self.part.link_gb_s * 1e9 * share


def system_named(name: str, *, with_probe: bool = True) -> System:
    key = "".join(name.lower().split())
    if key not in NAMES:
        raise InputError(f"there is no model of the GPU {name!r}; there are {', '.join(NAMES)}")
    part = PARTS[key]
    probes = probe_cache.cached() if with_probe else []
    whole = part.name, part.compute_units
    probe = next((p for p in probes if (p.key.part, p.key.compute_units) == whole), None)
    return System(part, roofline.build_roof(part.name, part, probe=probe))


def name_of(environment: Environment) -> str | None:
    """None for a CPU, a partition, or a GPU that has no model."""
    part = parts.identify(environment.name, environment.compute_units, environment.memory_bytes)
    is_whole = part is not None and part.compute_units == environment.compute_units
    return part.name.lower() if part and is_whole and part.name.lower() in NAMES else None
