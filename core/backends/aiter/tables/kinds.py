"""The kinds of table that AITER has: those that rocmtune reads, and those that it refuses by name.

Several of the refused ones have a header that would pass for another kind's, with another meaning.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from rocmtune.core.backends.aiter.tables.prepare_script import OPUS_MODULE
from rocmtune.core.errors import InputError

DEVICE_COLUMNS = ("gfx", "cu_num")
TAG = "_tag"
# As AITER fills in a table that has no gfx, and for the other parts whose count tells.
GFX_BY_CU_COUNT = {
    256: "gfx950",
    80: "gfx942",
    304: "gfx942",
    228: "gfx942",
    104: "gfx90a",
    110: "gfx90a",
}

_MNK = ("M", "N", "K")
_MOE = (
    *("token", "model_dim", "inter_dim", "expert", "topk", "act_type", "dtype", "q_dtype_a"),
    *("q_dtype_w", "q_type", "use_g1u1", "doweight_stage1"),
)
_CK = ("ck", "cktile")
_MODULES = {
    "a8w8": "module_gemm_a8w8",
    "a8w8_bpreshuffle": "module_gemm_a8w8_bpreshuffle",
    "a8w8_blockscale": "module_gemm_a8w8_blockscale",
    "a8w8_blockscale_bpreshuffle": "module_gemm_a8w8_blockscale_bpreshuffle",
    "a4w4": "module_gemm_a4w4_blockscale",
    "a8w8_batched": "module_batched_gemm_a8w8",
    "bf16_batched": "module_batched_gemm_bf16",
}
MOE_RESULTS = (
    *("block_m", "ksplit", "us1", "kernelName1", "err1", "us2", "kernelName2", "err2", "us"),
    *("run_1stage", "xbf16", "flat", "tflops", "bw"),
)


@dataclass(frozen=True)
class TableKind:
    """A kind of table has its own variable, file name, key, and columns that select a kernel.

    The command line calls it a family.
    """

    name: str
    variable: str
    stem: str
    shape: tuple[str, ...]
    padding: Literal["gemm", "moe", "none"] = "gemm"
    libtypes: tuple[str, ...] = ()
    """This is empty if its tables have no such column."""
    marks: tuple[str, ...] = ()
    """These are parts of its kernels' names, in lower case."""

    @property
    def results(self) -> tuple[str, ...]:
        """These are the columns after the key."""
        if self.name == "fmoe":
            return MOE_RESULTS
        if self.name == "bf16":
            return "libtype", "solidx", "splitK", "us", "kernelName", "err_ratio", "tflops", "bw"
        timed = "kernelId", "splitK", "us", "kernelName", "tflops", "bw", "errRatio"
        return ("libtype", *timed) if self.libtypes else timed

    @property
    def untuned_name(self) -> str:
        return "untuned".join(self.stem.rsplit("tuned", 1)) + ".csv"

    def module_of(self, row: Mapping[str, str]) -> str | None:
        """Returns the module that must be built again for the row to take effect, if any."""
        libtype = row.get("libtype", "ck")
        if libtype == "opus":
            return OPUS_MODULE
        is_asm = self.name == "a4w4" and "_ZN" in row.get("kernelName", "")
        if self.name not in _MODULES or libtype not in _CK or is_asm:
            return None
        return _MODULES[self.name] + ("_cktile" if libtype == "cktile" else "")


TABLE_KINDS = {
    kind.name: kind
    for kind in (
        TableKind(
            "bf16",
            "AITER_CONFIG_GEMM_BF16",
            "bf16_tuned_gemm",
            (*_MNK, "bias", "dtype", "outdtype", "scaleAB", "bpreshuffle"),
            libtypes=("hipblaslt", "torch", "triton", "asm", "skinny", "flydsl", "opus"),
        ),
        TableKind(
            "a8w8",
            "AITER_CONFIG_GEMM_A8W8",
            "a8w8_tuned_gemm",
            (*_MNK, "q_dtype_w"),
            marks=("a8w8_rowwise",),
        ),
        TableKind(
            "a8w8_bpreshuffle",
            "AITER_CONFIG_GEMM_A8W8_BPRESHUFFLE",
            "a8w8_bpreshuffle_tuned_gemm",
            (*_MNK, "q_dtype_w"),
            libtypes=(*_CK, "flydsl", "asm"),
            marks=("a8w8_bpreshuffle", "pertokeni8_bpreshuffle"),
        ),
        TableKind(
            "a8w8_blockscale",
            "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE",
            "a8w8_blockscale_tuned_gemm",
            _MNK,
            libtypes=_CK,
            marks=("a8w8_blockscale_1x",),
        ),
        TableKind(
            "a8w8_blockscale_bpreshuffle",
            "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE",
            "a8w8_blockscale_bpreshuffle_tuned_gemm",
            _MNK,
            libtypes=(*_CK, "asm", "flydsl", "triton", "opus"),
            marks=("blockscale_bpreshuffle",),
        ),
        TableKind(
            "a4w4",
            "AITER_CONFIG_GEMM_A4W4",
            "a4w4_blockscale_tuned_gemm",
            _MNK,
            marks=("f4gemm", "a4w4_blockscale"),
        ),
        TableKind(
            "a8w8_batched",
            "AITER_CONFIG_A8W8_BATCHED_GEMM",
            "a8w8_tuned_batched_gemm",
            ("B", *_MNK),
            "none",
            marks=("a8w8_batched",),
        ),
        TableKind(
            "bf16_batched",
            "AITER_CONFIG_BF16_BATCHED_GEMM",
            "bf16_tuned_batched_gemm",
            ("B", *_MNK),
            "none",
            marks=("bf16_batched",),
        ),
        TableKind("fmoe", "AITER_CONFIG_FMOE", "tuned_fmoe", _MOE, "moe"),
    )
}


def named_in(file_name: str) -> TableKind | None:
    """Returns the kind whose stem is in the file's name, as AITER finds a model's table."""
    tuned = file_name.lower().replace("untuned", "tuned")
    found = [kind for kind in TABLE_KINDS.values() if kind.stem in tuned]
    return max(found, key=lambda kind: len(kind.stem), default=None)


def fitting(
    columns: Collection[str], file_name: str, kernel_names: Sequence[str]
) -> list[TableKind]:
    """Returns the kinds that a table can be of.

    Several share a header, so the kernels' names and then the file's name narrow them down.
    """
    if "token" in columns:
        return [TABLE_KINDS["fmoe"]]
    if "solidx" in columns or "dtype" in columns:
        return [TABLE_KINDS["bf16"]]
    found = [
        kind
        for kind in TABLE_KINDS.values()
        if kind.marks
        and ("B" in kind.shape) == ("B" in columns)
        and ("q_dtype_w" in kind.shape or "q_dtype_w" not in columns)
    ]
    names = "\n".join(kernel_names).lower()
    marked = [kind for kind in found if any(mark in names for mark in kind.marks)]
    named = [kind for kind in marked or found if kind is named_in(file_name)]
    exact = [
        kind
        for kind in found
        if ("q_dtype_w" in kind.shape) == ("q_dtype_w" in columns)
        and (kind.libtypes or "libtype" not in columns)
    ]
    return named or marked or exact or found


@dataclass(frozen=True)
class OtherTable:
    """This is a kind of table that rocmtune does not read. Any one of its traits identifies it."""

    title: str
    file_name: str
    """This pattern matches AITER's names for such tables, with `untuned` read as `tuned`."""
    headers: tuple[frozenset[str], ...] = ()
    """No table that rocmtune reads has all the columns of one of these lower-case sets."""
    kernel_mark: str | None = None
    """This is a part of its kernels' names."""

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


def refuse_other_table(
    file_name: str, columns: Collection[str] = (), kernel_names: str = ""
) -> None:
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
