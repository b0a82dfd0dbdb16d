"""Recognises the tables of AITER's that rocmtune does not read, so that each is refused by name.

Several of them have a header that would pass for another family's, with another meaning.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from rocmtune.core.errors import InputError


@dataclass(frozen=True)
class OtherTable:
    """One kind of table. Any one of its signs identifies it."""

    title: str
    file_name: str
    """A pattern for the names that AITER gives such tables, with `untuned` read as `tuned`."""
    headers: tuple[frozenset[str], ...] = ()
    """Sets of columns, in lower case, that no table of a family that is read has together."""
    kernel_mark: str | None = None
    """A part of its kernels' names."""

    def refusal(self) -> InputError:
        return InputError(f"this is a table of {self.title}, which rocmtune does not read")


def _headers(*headers: str) -> tuple[frozenset[str], ...]:
    return tuple(frozenset(header.split()) for header in headers)


MX_SCALE_BATCHED = OtherTable(
    "MX-scale batched GEMMs",
    "batched_gemm_a8w8_blockscale_mxscale",
    _headers("b w_scale_block", "gfx b m libtype"),
    "bmm_a8w8_mxscale",
)
# The first that fits is named, so the more particular come first.
_OTHER_TABLES = (
    OtherTable(
        "MoE with a fused shared expert (FHMOE)", "tuned_fhmoe", _headers("shared_expert_id")
    ),
    OtherTable("grouped MoE", "grouped_fmoe", _headers("max_m", "gate_mode model_dim")),
    OtherTable(
        "gated delta net (GDN) kernels",
        "gdn_h_.*tuned|gdr_decode_tuned",
        _headers("hg is_varlen", "total_chunks", "num_k_heads"),
    ),
    MX_SCALE_BATCHED,
    OtherTable(
        "MX-scale GEMMs",
        r"a[48]w[48]\w*_(mxscale|group32|mxfp8)\w*_tuned_gemm|asm_a8w8_mxfp8|a16w8_mxfp8",
        _headers("w_scale_block", "b_intype"),
        "_mxscale",
    ),
    OtherTable("fp6 GEMMs", r"(a6w[46]|a4w6)\w*_tuned_gemm"),
    OtherTable("convolutions", r"tuned_conv\dd"),
)


def refuse(file_name: str, columns: Collection[str] = (), kernel_names: str = "") -> None:
    """Raises InputError if the name, the header or the kernels are those of such a table."""
    name = file_name.lower().replace("untuned", "tuned")
    header = {column.lower() for column in columns}
    for other in _OTHER_TABLES:
        if (
            re.search(other.file_name, name)
            or any(each <= header for each in other.headers)
            or (other.kernel_mark and other.kernel_mark in kernel_names.lower())
        ):
            raise other.refusal()
