"""The reader that makes targets of AITER's lists of MoE shapes, tuned or not."""

from collections.abc import Iterator
from pathlib import Path

from rocmtune.core.backends.aiter.tables import table
from rocmtune.core.backends.aiter.tables.kinds import TABLE_KINDS
from rocmtune.core.errors import InputError
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.gemm.shape import BLOCK_SCALES, dtype_named
from rocmtune.core.session.records import Params, Target
from rocmtune.core.session.store import storable

_SIZES = {"token": "M", "inter_dim": "N", "model_dim": "K", "expert": "E", "topk": "topk"}
_OTHERS = [name for name in TABLE_KINDS["fmoe"].shape if name not in _SIZES]


def read_targets(path: Path, text: str) -> Iterator[Target] | None:
    """Returns the targets of a MoE list, or None for a file of another kind.

    Raises InputError for one of AITER's tables that rocmtune does not read.
    """
    table.refuse_other_tables(path, text)
    return read_moe_list(path) if table.has_moe_header(text) else None


def read_moe_list(path: Path) -> Iterator[Target]:
    rows = table.read_shapes(path, TABLE_KINDS["fmoe"])
    if not rows:
        raise InputError(f"{path} has a header but no shapes")
    for row in rows:
        source = path.name + row.place.removeprefix(str(path))
        yield registry.family("moe").target(spec_of(row), storable(source))


def spec_of(row: table.Row) -> Params:
    cells = row.cells
    spec: Params = {ours: int(cells[theirs]) for theirs, ours in _SIZES.items()}
    if (dtype := dtype_named(cells["q_dtype_w"])) is None:
        raise InputError(f"{row.place}: q_dtype_w is {cells['q_dtype_w']}, which is no known type")
    spec["dtype"] = dtype
    if cells["q_type"].endswith("x128"):
        spec["variant"] = BLOCK_SCALES
    return spec | {"aiter_key": " ".join(cells[name] for name in _OTHERS)}


def key_cells(spec: Params) -> dict[str, str] | None:
    """Returns the cells of a target's key, or None if it did not come from such a list."""
    if "aiter_key" not in spec:
        return None
    cells = dict(zip(_OTHERS, str(spec["aiter_key"]).split(" "), strict=True))
    cells |= {theirs: str(spec[ours]) for theirs, ours in _SIZES.items()}
    return {name: cells[name] for name in TABLE_KINDS["fmoe"].shape}
