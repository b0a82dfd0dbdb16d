"""The shapes that AITER found no tuned row for, from a server's log."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.formats.aiter import cells, families
from rocmtune.core.formats.aiter.families import FAMILIES, Family
from rocmtune.core.formats.files import reading, unpacked

Shape = dict[str, str]

_GEMM = re.compile(
    r"shape is ((?:B:\d+, )?M:\d+, N:\d+, K:\d+.*?), not found tuned config in (.*?), will"
)
_FIELD = re.compile(r"(\w+)[:=]'?([\w.]+)")
_MOE = re.compile(r"\[fused_moe\] using [12]stage(?: xbf16)? default for \((.*?)\)")
_LONGEST_LINE_BYTES = 1 << 20
_PLAIN = ("a8w8_blockscale", "a8w8_blockscale_bpreshuffle", "a4w4")
_QUANTISED = ("a8w8", "a8w8_bpreshuffle")


def harvest(
    paths: Sequence[Path], wanted: Family | None = None
) -> tuple[dict[Family, list[Shape]], list[str]]:
    """The distinct shapes by family, and what could not be read."""
    found: dict[Family, dict[tuple[str, ...], Shape]] = defaultdict(dict)
    notes: dict[str, str] = {}
    for path in paths:
        for number, line in _lines(path):
            try:
                for family, shape in _misses_in(line, wanted):
                    if wanted in (None, family):
                        found[family].setdefault(tuple(shape.values()), shape)
            except InputError as error:
                notes.setdefault(str(error), f"{path}, line {number}: {error}")
    return {family: list(shapes.values()) for family, shapes in found.items()}, list(notes.values())


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """A log can be of any size, and in any mix of encodings."""
    with reading(path) as raw:
        file = unpacked(raw)
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE_BYTES), b""), 1):
            if b"default" in (plain := line.replace(b"\0", b"")):
                yield number, plain.decode(errors="replace")


def _misses_in(line: str, wanted: Family | None) -> Iterator[tuple[Family, Shape]]:
    """Several ranks can print onto one line."""
    for head, file_name in _GEMM.findall(line):
        fields = {"scaleAB": "False", "bpreshuffle": "False", **dict(_FIELD.findall(head))}
        fields["outdtype"] = fields.get("otype", "")
        family = _gemm_family(head, fields, file_name, wanted)
        yield family, {name: cells.canonical(name, fields.get(name, "")) for name in family.shape}
    for key in _MOE.findall(line):
        family = FAMILIES["fmoe"]
        # An enum is printed as <ActivationType.Silu: 0>.
        values = [value.strip(" '<").partition(":")[0] for value in key.split(",")]
        if len(values) <= len(family.shape) + len(families.DEVICE_COLUMNS):
            named = zip(
                family.shape,
                [*[""] * len(family.shape), *values][-len(family.shape) :],
                strict=True,
            )
            shape = {name: cells.canonical(name, value) for name, value in named}
            # AITER packs int4 into uint32, and its tuner wants the former's name.
            yield family, shape | {"q_dtype_w": shape["q_dtype_w"].replace("uint32", "int4")}


def _gemm_family(head: str, fields: Shape, file_name: str, wanted: Family | None) -> Family:
    if "B" in fields:
        return FAMILIES["bf16_batched" if "dtype is bf16" in head else "a8w8_batched"]
    if "otype" in fields:
        return FAMILIES["bf16"]
    possible = _QUANTISED if "q_dtype_w" in fields else _PLAIN
    for family in (families.named_in(Path(file_name).name), wanted):
        if family and family.name in possible:
            return family
    raise InputError(
        f"misses in {file_name} may be of {' or '.join(possible)}; --family says which"
    )
