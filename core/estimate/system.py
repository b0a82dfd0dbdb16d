"""This module describes the GPUs that the estimator has a model of."""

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
    """A system is one kind of GPU in an eight-GPU node, with its roof."""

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
        """Returns its two names in the performance database.

        AITER's tables give only the second.
        """
        return self.name, f"{self.part.arch}/{self.part.compute_units}"

    def precision_of(self, dtype: str) -> str:
        """Returns the precision in which weights of this type are multiplied.

        Weights of a type that the GPU has no instruction for are widened as they are used.
        """
        return dtype if dtype in self.part.tflops else "bf16"

    def link_bytes_s(self, ranks: int) -> float:
        """Returns the rate at which one of this many ranks sends to the others.

        AMD's GPUs are a full mesh, so a group uses only the links between its own members.
        """
        assert self.part.link_gb_s is not None
        if ranks > GPUS_IN_A_NODE:
            return NETWORK_BYTES_S
        share = max(ranks - 1, 1) / (GPUS_IN_A_NODE - 1) if self.is_amd else 1
        return self.part.link_gb_s * 1e9 * share


def system_named(name: str, *, with_probe: bool = True) -> System:
    """Returns the named system. `with_probe` uses a roof measured on this machine, if any."""
    key = "".join(name.lower().split())
    if key not in NAMES:
        raise InputError(f"there is no model of the GPU {name!r}; there are {', '.join(NAMES)}")
    part = PARTS[key]
    probes = probe_cache.cached() if with_probe else []
    whole = part.name, part.compute_units
    probe = next((p for p in probes if (p.key.part, p.key.compute_units) == whole), None)
    return System(part, roofline.build_roof(part.name, part, probe=probe))


def name_of(environment: Environment) -> str | None:
    """Returns a device's system name, or None for a CPU, a partition or a GPU with no model."""
    part = parts.identify(environment.name, environment.compute_units, environment.memory_bytes)
    is_whole = part is not None and part.compute_units == environment.compute_units
    return part.name.lower() if part and is_whole and part.name.lower() in NAMES else None
