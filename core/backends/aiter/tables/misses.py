"""The shapes that AITER found no tuned row for, from a server's log."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rocmtune.core.backends.aiter.tables import cells, kinds
from rocmtune.core.backends.aiter.tables.kinds import TABLE_KINDS, TableKind
from rocmtune.core.backends.aiter.tables.lookup import Index
from rocmtune.core.backends.aiter.tables.table import Row, as_text
from rocmtune.core.errors import InputError
from rocmtune.core.io.display import counted
from rocmtune.core.io.files import log_lines, reading, unpacked
from rocmtune.core.kernels.gemm.shape import BLOCK_SCALES
from rocmtune.core.session.layer_moves import COVERING_SIZES

Shape = dict[str, str]

# The lengths are bounded so that a long line of near matches takes linear time.
_GEMM = re.compile(
    r"shape is (?P<head>(?:(?!shape is ).){1,300}?),? not found [\w/ -]{1,40}? config"
    r"(?: on (?P<device>.{1,100}?))? in (?P<file>.{1,1000}?),? (?:will use|the caller will)"
)
_FIELD = re.compile(r"(\w+)[:=] ?'?([\w.]+)")
_MOE = re.compile(r"\[fused_moe\] using [12]stage(?: xbf16)? default for \((.{1,1000}?)\)")
_LARGEST_BATCH = re.compile(r"(?:max_num_batched_tokens|chunked_prefill_size)'?[=:] ?(\d{1,9})")
_WORTH_READING = re.compile(r"not found|default for|max_num_batched_tokens|chunked_prefill_size")
_PLAIN = ("a8w8_blockscale", "a8w8_blockscale_bpreshuffle", "a4w4")
_QUANTISED = ("a8w8", "a8w8_bpreshuffle")
# These tables' keys hold no type. AITER's tuners ignore the columns that say it.
_TYPE_COLUMNS = {
    "a8w8_blockscale": {"q_dtype_w": "fp8", "variant": BLOCK_SCALES},
    "a8w8_blockscale_bpreshuffle": {"q_dtype_w": "fp8", "variant": BLOCK_SCALES},
    "a4w4": {"q_dtype_w": "fp4"},
    "a8w8_batched": {"q_dtype_w": "int8"},
}
# vLLM asks both of those tables about these M for each per-token fp8 layer, until it gets a row.
_VLLM_QUESTIONS = {1, 2, 4, *range(8, 513, 8), 1024, 1536, *(2**i for i in range(11, 19))}


@dataclass
class _Layer:
    """A layer holds the misses of one kind of table that differ only in M."""

    kind: TableKind
    shape: Shape
    sizes: dict[int, None] = field(default_factory=dict)
    is_logged_once: bool = False
    """If true, its line is of the newer form, which AITER prints only for the first M."""


def harvest(
    paths: Sequence[Path], wanted: TableKind | None = None
) -> tuple[dict[TableKind, list[Shape]], list[str]]:
    """Returns the distinct shapes by kind of table, and notes on what was skipped or inferred."""
    layers: dict[tuple[str, ...], _Layer] = {}
    first_places: dict[str, str] = {}
    counts: Counter[str] = Counter()
    largest_batch = 0
    for path in paths:
        for number, line in _lines(path):
            largest_batch = max([largest_batch, *map(int, _LARGEST_BATCH.findall(line))])
            # Several ranks can print onto one line.
            for miss in (*_GEMM.finditer(line), *_MOE.finditer(line)):
                try:
                    _add(miss, wanted, layers)
                except InputError as error:
                    first_places.setdefault(str(error), f"{path}, line {number}")
                    counts[str(error)] += 1
    notes = [
        f"{first_places[why]}: {why}; that leaves out {counted(n, 'lookup')}"
        for why, n in counts.items()
    ]
    found: dict[TableKind, list[Shape]] = defaultdict(list)
    for layer in layers.values():
        if wanted in (None, layer.kind):
            size = "M" if "M" in layer.shape else "token"
            sizes = _sizes_to_tune(layer, largest_batch)
            found[layer.kind] += [layer.shape | {size: str(each)} for each in sizes]
    return {f: shapes for f, shapes in found.items() if shapes}, notes + _notes_on(layers)


def still_untuned(
    shapes: Sequence[Shape], kind: TableKind, rows: Sequence[Row], device: Shape
) -> list[Shape]:
    """Returns the shapes that the rows do not cover on the device.

    A log does not name its GPU. So if no device is given, each GPU in the rows must cover a shape.
    """
    index = Index(rows, kind)
    named = {
        tuple((name, row.cells[name]) for name in kinds.DEVICE_COLUMNS if row.cells.get(name))
        for row in rows
    }
    devices = [device] if device or not named else [dict(each) for each in named]
    return [
        shape
        for shape in shapes
        if any(all(hit.row.has_failed for hit in index.hits(shape | each)) for each in devices)
    ]


def as_list(shapes: Sequence[Shape], kind: TableKind, path: Path | None) -> str:
    """Returns the shapes as CSV, with their type unless the file's name gives it."""
    is_named = path is not None and kinds.named_in(path.name) is kind
    types = {} if is_named else _TYPE_COLUMNS.get(kind.name, {})
    return as_text([*kind.shape, *types], [shape | types for shape in shapes])


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields the lines that may matter, with their numbers, from a log of any size."""
    with reading(path) as raw:
        for number, line in enumerate(log_lines(unpacked(raw)), start=1):
            if _WORTH_READING.search(line):
                yield number, line


def _add(
    miss: re.Match[str], wanted: TableKind | None, layers: dict[tuple[str, ...], _Layer]
) -> None:
    if miss.re is _MOE:
        kind, fields, is_logged_once = TABLE_KINDS["fmoe"], moe_fields(miss[1]), False
    else:
        fields = {"scaleAB": "False", "bpreshuffle": "False", **dict(_FIELD.findall(miss["head"]))}
        kind = _gemm_kind(miss["head"], fields, miss["file"], wanted)
        is_logged_once = bool(miss["device"]) or "M" not in fields
        fields = {"M": "1", "outdtype": fields.get("otype", ""), **fields}
    shape = {name: cells.canonical(name, fields.get(name, "")) for name in kind.shape}
    key = kind.name, *(value for name, value in shape.items() if name not in ("M", "token"))
    layer = layers.setdefault(key, _Layer(kind, shape))
    layer.sizes[int(shape.get("M") or shape["token"])] = None
    layer.is_logged_once |= is_logged_once


def moe_fields(key: str) -> Shape:
    """Returns the columns of a key as AITER logs it. The key is given without its brackets."""
    names = TABLE_KINDS["fmoe"].shape
    # An enum is printed as <ActivationType.Silu: 0>.
    values = [value.strip(" '<").partition(":")[0] for value in key.split(",")]
    if not 0 <= len(values) - len(names) <= len(kinds.DEVICE_COLUMNS):
        raise InputError("this MoE key has other columns than the fmoe table that rocmtune reads")
    fields = dict(zip(names, values[-len(names) :], strict=True))
    # AITER packs int4 into uint32, and its tuner wants the former's name.
    return fields | {"q_dtype_w": fields["q_dtype_w"].replace("uint32", "int4")}


def _gemm_kind(head: str, fields: Shape, file_name: str, wanted: TableKind | None) -> TableKind:
    kinds.refuse_other_table(Path(file_name).name, fields)
    if "B" in fields and file_name != "CKGEMM" and not kinds.named_in(Path(file_name).name):
        # The two batched tables that are read never name their file, and this one does.
        raise kinds.MX_SCALE_BATCHED.refusal()
    if "B" in fields:
        return TABLE_KINDS["bf16_batched" if "dtype is bf16" in head else "a8w8_batched"]
    if "otype" in fields:
        return TABLE_KINDS["bf16"]
    possible = _QUANTISED if "q_dtype_w" in fields else _PLAIN
    for kind in (kinds.named_in(Path(file_name).name), wanted):
        if kind and kind.name in possible:
            return kind
    raise InputError(
        f"misses in {file_name} may be of {' or '.join(possible)}; --family says which"
    )


def _is_only_asked_about(layer: _Layer) -> bool:
    """Returns whether all of vLLM's questions missed, so that it never ran the layer there."""
    return layer.kind.name in _QUANTISED and layer.sizes.keys() >= _VLLM_QUESTIONS


def _sizes_to_tune(layer: _Layer, largest_batch: int) -> list[int]:
    if _is_only_asked_about(layer):
        # vLLM prefers the preshuffled table, so that is the one that could take the layer over.
        return list(COVERING_SIZES) if layer.kind.name == "a8w8_bpreshuffle" else []
    if not layer.is_logged_once:
        return list(layer.sizes)
    # vLLM gives a per-token layer to AITER whole, so such a layer needs every row.
    is_limited = largest_batch and layer.kind.name not in _QUANTISED
    reached = [size for size in COVERING_SIZES if not is_limited or size < 2 * largest_batch]
    return sorted({*reached, *layer.sizes})


def _notes_on(layers: dict[tuple[str, ...], _Layer]) -> list[str]:
    notes = []
    if asked := {key[1:] for key, layer in layers.items() if _is_only_asked_about(layer)}:
        notes.append(
            f"vLLM only asked AITER's tables about {counted(len(asked), 'per-token fp8 layer')}, "
            "and did not run those misses; each layer is listed at the sizes that it must win at "
            "to move to the a8w8_bpreshuffle table"
        )
    if once := sum(layer.is_logged_once for layer in layers.values()):
        notes.append(
            f"this AITER logs only the first M of a layer, so the list has "
            f"{counted(once, 'layer')} at each power of two up to the server's largest batch"
        )
    return notes
