"""Holds what torch does not report about a GPU, from AMD's GPU architecture tables."""

from dataclasses import dataclass

KIB = 1 << 10
MIB = 1 << 20


@dataclass(frozen=True)
class GpuArchitecture:
    """The sizes that all GPUs of one `gfx` architecture share."""

    lds_bytes: int
    last_level_cache_bytes: int
    most_units_per_xcd: int | None = None


AMD = {
    "gfx90a": GpuArchitecture(64 * KIB, 8 * MIB),
    # torch reports the 4 MiB L2 of one XCD; the Infinity Cache behind it is what must be cleared.
    "gfx942": GpuArchitecture(64 * KIB, 256 * MIB, most_units_per_xcd=38),
    "gfx950": GpuArchitecture(160 * KIB, 256 * MIB, most_units_per_xcd=32),
}
# Overstating a cache costs time, while understating it flatters the wrong candidates.
UNKNOWN_AMD = GpuArchitecture(64 * KIB, 256 * MIB)

_MI308X_UNITS_PER_XCD = 20


def xcd_count(arch: str, compute_units: int) -> int:
    """Returns the number of XCDs, from the CU count, since a partitioned GPU keeps its name."""
    per_xcd = AMD.get(arch, UNKNOWN_AMD).most_units_per_xcd
    if per_xcd is None:
        return 1
    if compute_units % per_xcd:
        per_xcd = _MI308X_UNITS_PER_XCD
    return max(1, compute_units // per_xcd)


def fp8_names(arch: str) -> tuple[str, str] | None:
    """Returns Triton's and torch's names for the architecture's own fp8, or None if it has none.

    The other flavour would compile too, but to fp16 instructions.
    """
    if arch == "gfx90a" or (arch.startswith("sm_") and int(arch[3:]) < 89):
        return None
    return ("fp8e4b8", "float8_e4m3fnuz") if arch == "gfx942" else ("fp8e4nv", "float8_e4m3fn")
