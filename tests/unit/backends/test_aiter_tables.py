"""AITER's tuned tables: reading, merging, checking, looking up, and harvesting what they miss."""

import re
from pathlib import Path

import pytest
from support.aiter_tables import (
    BF16,
    BLOCKSCALE,
    PRESHUFFLED,
    bf16,
    merged,
    miss,
    moe,
    preshuffled,
    written,
)
from support.readers import targets_of

from rocmtune.core.backends.aiter.tables import checks, misses, sources, table_merge
from rocmtune.core.backends.aiter.tables.kinds import TABLE_KINDS
from rocmtune.core.backends.aiter.tables.lookup import Index, sizes_tried
from rocmtune.core.backends.aiter.tables.table import read_table
from rocmtune.core.errors import InputError
from rocmtune.core.inputs.detection import InputOptions, read_inputs

MOE_KEY = ",".join(TABLE_KINDS["fmoe"].shape)


@pytest.mark.parametrize("unmeasured", ["0", "0.0", "-1", "inf", "", "nan", "Null"])
def test_an_unmeasured_time_never_wins_a_merge(unmeasured):
    a = written("a.csv", BF16, bf16(1, unmeasured, 1), bf16(2, 9.5, 2), bf16(3, unmeasured, 3))
    b = written("b.csv", BF16, bf16(1, 100, 4), bf16(2, 10.5, 5), bf16(2, 1, 6, libtype="cublas"))
    for names in ((a, b), (b, a), (f"{a}:{b}",)):
        assert {(r["M"], r["solidx"]) for r in merged(*names)} == {
            ("1", "4"),
            ("2", "2"),
            ("3", "3"),
        }


def test_generations_and_spellings_meet_in_one_key_and_architectures_do_not():
    old = written(
        "old.csv",
        "cu_num;m;n;k;bias;dtype;outdtype;scaleAB;libtype;solidx;soltimes;kernelName",
        "256;1.0;64;128; FALSE; bf16;bfloat16;0;hipblaslt;-1;2,5",
    )
    new = written(
        "new.csv", BF16, bf16(1, 3, device="gfx950,256"), bf16(1, 4, device="gfx1250,256")
    )
    assert table_merge.merge(sources.read_tables([old, new])).text.splitlines() == [
        BF16,
        bf16(1, 2.5, -1, "gfx950,256"),
        bf16(1, 4, 1, "gfx1250,256"),
    ]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ((BF16, bf16("x", 1)), "b.csv, line 2: M is 'x'"),
        ((BF16, bf16(1, "fast")), "line 2: us is 'fast'"),
        ((BF16, bf16(1, 1) + "=cmd()"), "line 2: kernelName is '=cmd()'"),
        ((BF16, bf16(1, 1) + "a,b"), "line 2: 16 values under a header of 15"),
        ((BF16, "gfx942,304,1,64"), "line 2: K is missing"),
        (("M,N,K", "1,2,3"), "line 1: there is no us column"),
        (("",), "b.csv: not an AITER table"),
        ((BLOCKSCALE,), "AITER keeps each family apart"),
        ((BF16[4:], bf16(1, 1, device="7")), "line 2: cu_num does not tell which gfx"),
    ],
)
def test_a_bad_table_is_explained(lines, message):
    with pytest.raises(InputError, match=re.escape(message)):
        merged(written("a.csv", BF16), written("b.csv", *lines))


@pytest.mark.parametrize(
    ("family", "size", "n", "tried"),
    [
        ("bf16", 17, 64, [17, 32]),
        ("bf16", 33, 64, [33, 48, 64]),
        ("a8w8", 257, 64, [257, 288, 512]),
        ("a4w4", 1025, 64, [1025, 1088, 2048]),
        ("bf16", 8193, 4096, [8193, 8320, 16384]),
        ("bf16", 8193, 4097, [8193, 8320, 8192]),
        ("bf16_batched", 17, 64, [17]),
        ("fmoe", 48, 0, [64]),
        ("fmoe", 200_000, 0, [131072, 32768]),
    ],
)
def test_the_sizes_that_aiter_tries(family, size, n, tried):
    assert list(sizes_tried(TABLE_KINDS[family], size, n)) == tried


def test_a_moe_lookup_skips_fallback_rows_and_takes_the_first_of_any_activation():
    rows = f"304,{moe(4)},1,flydsl_fallback", f"304,{moe(4, 'Gelu')},2", f"304,{moe(4)},3,"
    found = sources.read_tables([written("m.csv", f"cu_num,{MOE_KEY},us,_tag", *rows)])
    [hit] = Index(found.rows, found.kind).hits({"token": "3", "act_type": "ActivationType.Silu"})
    assert hit.row.time_us == 2 and len(merged("m.csv")) == 3
    assert [finding.place for finding in checks.check(found)] == ["m.csv, line 4"]


@pytest.mark.parametrize("error", ["0.97", "0.06", "12%", "inf", "-1"])
@pytest.mark.parametrize("accurate_us", [9, 0])
def test_a_faster_row_with_wrong_results_never_wins_a_merge(error, accurate_us):
    good = written("good.csv", PRESHUFFLED, preshuffled("good", accurate_us, 0.01))
    bad = written("bad.csv", PRESHUFFLED, preshuffled("bad", 2, error))
    for names in ((good, bad), (bad, good)):
        assert [row["kernelName"] for row in merged(*names)] == ["a8w8_bpreshuffle_good"]
    over_shipped = table_merge.merge(sources.read_tables([bad]), [read_table(Path(good))])
    assert [row.cells["kernelName"] for row in over_shipped.rows] == ["a8w8_bpreshuffle_good"]


def test_either_stage_of_a_moe_row_and_either_spelling_of_the_error_count():
    header = f"cu_num,{MOE_KEY},kernelName1,err1,err2,us"
    rows = [f"304,{moe(4)},{cells}" for cells in ("a,0%,30%,1", "b,9%,0%,2", "c,1%,2%,3")]
    assert [r["kernelName1"] for r in merged(written("m.csv", header, *rows))] == ["c"]
    assert [r["kernelName1"] for r in merged(written("m.csv", header, *rows[:2]))] == ["b"]
    table = written("b.csv", f"{BF16},err_ratio", f"{bf16(1, 1, 1)},0.2", f"{bf16(1, 2, 2)},0")
    assert [row["solidx"] for row in merged(table)] == ["2"]


def test_a_given_moe_row_goes_before_a_shipped_one_of_another_activation():
    header = f"cu_num,{MOE_KEY},us"
    shipped = written("s.csv", header, f"304,{moe(2)},1", f"304,{moe(4, 'Gelu')},2")
    given = sources.read_tables([written("g.csv", header, f"304,{moe(4)},3")])
    rows = table_merge.merge(given, [read_table(Path(shipped))]).rows
    [hit] = Index(rows, given.kind).hits({"token": "4"})
    assert (hit.row.time_us, len(rows)) == (3, 3)


MX_BATCHED = "gfx,b,m,n,k,libtype,kernelId,splitK,us,kernelName", "gfx950,4,8,64,128,opus,7,1,5,k"
OTHER_TABLES = [
    ("t.csv", MX_BATCHED, "MX-scale batched GEMMs"),
    ("batched_gemm_a8w8_blockscale_mxscale_untuned.csv", ("b,m,n,k", "4,8,64,128"), "MX-scale ba"),
    ("t.csv", (f"cu_num,{MOE_KEY},gate_mode", f",{moe(8)},GateMode.SEPARATED"), "grouped MoE"),
    ("t.csv", ("A title", f"cu_num;{MOE_KEY.replace(',', ';')};max_m;us"), "grouped MoE"),
    ("untuned_fhmoe.csv", (f"gfx,cu_num,{MOE_KEY}",), "MoE with a fused shared expert"),
    ("t.csv", (f"{MOE_KEY},shared_expert_id,gate_mode",), "MoE with a fused shared expert"),
    ("t.csv", ("dtype,K,V,BT,H,Hg,is_varlen", "torch.bfloat16,8,8,8,8,8,True"), "gated delta net"),
    (
        "t.csv",
        (f"{BLOCKSCALE},w_scale_block", "gfx950,256,1,2,3,ck,1,0,1,k,1x32"),
        "MX-scale GEMMs",
    ),
    ("t.csv", (BLOCKSCALE, "gfx950,256,1,2,3,opus,1,0,1,a8w8_mxscale_x"), "MX-scale GEMMs"),
    ("m_a8w8_blockscale_group32_untuned_gemm.csv", ("M,N,K", "1,2,3"), "MX-scale GEMMs"),
    ("a6w6_blockscale_untuned_gemm.csv", ("M,N,K", "1,2,3"), "fp6 GEMMs"),
]


@pytest.mark.parametrize(("name", "lines", "title"), OTHER_TABLES)
def test_aiters_other_tables_are_refused_by_name_as_tables_and_as_shapes(name, lines, title):
    written(name, *lines)
    for read in (sources.read_tables, lambda names: read_inputs(names, InputOptions())):
        with pytest.raises(InputError, match=f"{name}: this is a table of {title}"):
            read([name])


def test_a_model_that_is_named_after_its_format_keeps_its_tables():
    name = written("m3_mxfp8_tuned_fmoe.csv", f"cu_num,{MOE_KEY},us", f"304,{moe(4)},1")
    shapes = written("mxscale_shapes.csv", "M,N,K,note", "1,2,3,from a8w8_mxscale")
    assert len(read_inputs([name, shapes], InputOptions()).targets) == 2


def harvested(*lines):
    found, notes = misses.harvest([Path(written("log", *lines))])
    sizes = {family.name: [int(s["M"]) for s in shapes] for family, shapes in found.items()}
    return sizes, "\n".join(notes)


@pytest.mark.parametrize(
    ("encoding", "damage"), [("utf-16", b""), ("utf-8", b"\xff\xe9 cut\0\0\n"), ("utf-8-sig", b"")]
)
def test_a_log_is_harvested_however_it_was_saved_and_whatever_else_wrote_to_it(encoding, damage):
    line = miss("M:24, N:512, K:2048", "/c/a8w8_blockscale_tuned_gemm.csv")
    Path("log").write_bytes(damage + f"é {'x' * 3_000_000}\r\n{line}".encode(encoding))
    found, _ = misses.harvest([Path("log")])
    assert list(found.values()) == [[{"M": "24", "N": "512", "K": "2048"}]]


def test_misses_of_a_table_that_is_not_read_are_counted_and_hide_no_others():
    batched = (
        "[aiter] shape is B:4, M:24, N:512, K:2048, not found tuned/padded config in "
        "/c/batched_gemm_a8w8_blockscale_mxscale_tuned.csv, the caller will fall back!"
    )
    sizes, notes = harvested(
        batched + miss("M:24, N:512, K:2048", "/c/a8w8_blockscale_tuned_gemm.csv"),
        batched,
        miss("M:8, N:512, K:2048", "/c/a8w8_blockscale_group32_tuned_gemm.csv"),
    )
    assert sizes == {"a8w8_blockscale": [24]}
    assert "line 1: this is a table of MX-scale batched GEMMs, which rocmtune does not " in notes
    assert "leaves out 2 lookups" in notes and "line 3: this is a table of MX-scale G" in notes


def test_vllms_questions_about_a_per_token_layer_are_not_taken_for_calls():
    asked = [1, 2, 4, *range(8, 513, 8), 1024, 1536, *(2**i for i in range(11, 19))]

    def misses_of(n, sizes, table):
        heads = (f"M:{m}, N:{n}, K:512, q_dtype_w:torch.float8_e4m3fnuz" for m in sizes)
        return [miss(head, f"/c/{table}_tuned_gemm.csv") for head in heads]

    sizes, notes = harvested(
        *misses_of(64, asked, "a8w8_bpreshuffle"),
        *misses_of(64, asked, "a8w8"),
        *misses_of(128, [1, 2, 37], "a8w8"),
    )
    assert sizes == {"a8w8_bpreshuffle": [2**i for i in range(15)], "a8w8": [1, 2, 37]}
    assert "vLLM only asked AITER's tables about 1 per-token fp8 layer" in notes


def test_a_miss_that_is_logged_once_for_a_layer_stands_for_the_servers_batch_sizes():
    line = miss("M:24, N:512, K:2048", "/c/a4w4_blockscale_tuned_gemm.csv")
    sizes, notes = harvested(
        "Chunked prefill is enabled with max_num_batched_tokens=48.",
        line.replace("config in", "config on AMD Instinct MI355X (gfx950) in"),
    )
    assert sizes == {"a4w4": [1, 2, 4, 8, 16, 24, 32, 64]} and "only the first M" in notes


SIZES = {"gfx": "gfx950", "cu_num": 256, "M": 16, "N": 256, "K": 512}
RESULTS = {"kernelId": 3, "splitK": 0, "us": 12.5, "tflops": 0.34, "bw": 11.5, "errRatio": 0.0}
CK, INT8 = {"libtype": "ck"}, {"q_dtype_w": "torch.int8"}


@pytest.mark.parametrize(
    ("kind", "cells", "kernel", "dtype"),
    [
        ("a8w8", INT8, "a8w8_rowwise_1", "int8"),
        ("a8w8_bpreshuffle", INT8 | CK, "a8w8_bpreshuffle_1", "int8"),
        ("a8w8_blockscale", CK, "a8w8_blockscale_1x128x128_1", "fp8"),
        ("a8w8_blockscale_bpreshuffle", CK, "a8w8_blockscale_bpreshuffle_1", "fp8"),
        ("a4w4", {}, "a4w4_blockscale_1", "fp4"),
        ("a8w8_batched", {"B": 4}, "a8w8_batched_1", "int8"),
        ("bf16_batched", {"B": 4}, "bf16_batched_1", "bf16"),
    ],
)
def test_a_table_is_known_by_its_kernels_and_written_back_whole(kind, cells, kernel, dtype):
    row = {name: str(v) for name, v in (SIZES | cells | RESULTS | {"kernelName": kernel}).items()}
    name = written("table.csv", ",".join(row), ",".join(row.values()))
    tables = sources.read_tables([name])
    assert tables.kind.name == kind
    assert merged(name, written("copy.csv", Path(name).read_text().strip())) == [row]
    assert not [finding for finding in checks.check(tables) if finding.level == "error"]
    assert [target.spec["dtype"] for target in targets_of(name)] == [dtype]
