"""Lists the vendors' dense peaks for each device as torch sees it. The manual gives the sources."""

import re
from dataclasses import dataclass

from rocmtune.core.session.records import UNNAMED_GPUS

_GIB = 1 << 30


@dataclass(frozen=True)
class Part:
    """One model of GPU, with its published size and peak rates."""

    name: str
    name_pattern: str
    arch: str
    compute_units: int
    memory_gib: int
    boost_mhz: int
    bandwidth_tb_s: float
    tflops: dict[str, float]
    bandwidth_fraction: float | None = None
    """A streaming read has been measured to reach this share of the peak bandwidth."""
    link_gb_s: float | None = None
    """This is the rate to the node's other GPUs, in one direction, over all links together."""


def _cdna2(half: float) -> dict[str, float]:
    return {"fp32": half / 4, "bf16": half, "fp16": half, "int8": half}


def _cdna3(half: float) -> dict[str, float]:
    return _cdna2(half) | {"fp32": half / 8, "tf32": half / 2, "fp8": 2 * half, "int8": 2 * half}


def _cdna4(half: float) -> dict[str, float]:
    return _cdna2(half) | {"fp32": half / 16, "fp8": 2 * half, "int8": 2 * half, "fp4": 4 * half}


_MI355X = "MI355X|MI355_OAM"
_HOPPER = {"fp32": 67, "tf32": 494.5, "bf16": 989, "fp16": 989, "fp8": 1979, "int8": 1979}

PARTS = {
    part.name.lower(): part
    for part in (
        Part("MI210", "MI210", "gfx90a", 104, 64, 1700, 1.6384, _cdna2(181.0)),
        # One of the card's two dies.
        Part("MI250X", "MI250X", "gfx90a", 110, 64, 1700, 1.6384, _cdna2(191.5), None, 175),
        Part("MI300A", "MI300A", "gfx942", 228, 128, 2100, 5.3, _cdna3(980.6)),
        Part("MI300X", "MI300X", "gfx942", 304, 192, 2100, 5.3, _cdna3(1307.4), None, 448),
        # Its clock and matrix rates are not published, so only a probe gives it a compute roof.
        Part("MI308X", "MI308X", "gfx942", 80, 192, 0, 5.3, {}),
        Part("MI325X", "MI325X", "gfx942", 304, 256, 2100, 6.0, _cdna3(1307.4), None, 448),
        Part("MI350X", "MI350X", "gfx950", 256, 288, 2200, 8.0, _cdna4(2306.9), None, 535.5),
        Part("MI355X", _MI355X, "gfx950", 256, 288, 2400, 8.0, _cdna4(2516.6), 0.89, 535.5),
        Part("H100", "H100 (80GB HBM3|SXM)", "sm_90", 132, 80, 1830, 3.35, _HOPPER, None, 450),
        Part("H200", r"\bH200(?! NVL)", "sm_90", 132, 141, 1830, 4.8, _HOPPER, 0.97, 450),
    )
}

# Of each card and of its virtual function, as the amdgpu driver lists them.
_PCI_DEVICE_IDS = {
    "MI210": ("0x740f",),
    "MI250X": ("0x7408",),
    "MI300A": ("0x74a0", "0x74b4"),
    "MI300X": ("0x74a1", "0x74b5", "0x74a9"),
    "MI308X": ("0x74a2", "0x74b6", "0x74a8"),
    "MI325X": ("0x74a5", "0x74b9"),
    "MI350X": ("0x75a0", "0x75b0"),
    "MI355X": ("0x75a3", "0x75b3"),
}


def name_of_amd_gpu(reported: str, pci_device_id: str) -> str:
    """Returns the driver's name for a GPU, or else the name that its PCI id stands for.

    An unnamed MI350X and MI355X look alike in every other way.
    """
    if reported not in UNNAMED_GPUS:
        return reported
    known = (name for name, ids in _PCI_DEVICE_IDS.items() if pci_device_id in ids)
    return next((f"AMD Instinct {name}" for name in known), reported)


def identify(name: str, compute_units: int | None, memory_bytes: int | None) -> Part | None:
    """Returns the part of this name. For an unnamed GPU, the CUs and memory may identify it."""
    for part in PARTS.values():
        if re.search(part.name_pattern, name, re.IGNORECASE):
            return part
    if name not in UNNAMED_GPUS or not memory_bytes:
        return None
    alike = [
        part
        for part in PARTS.values()
        if part.compute_units == compute_units
        and abs(memory_bytes / _GIB / part.memory_gib - 1) < 0.03
    ]
    return alike[0] if len(alike) == 1 else None
