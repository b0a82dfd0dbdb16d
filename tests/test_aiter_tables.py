"""AITER's tuned tables: reading, merging, checking, looking up, and harvesting what they miss."""

import gzip
import re
from pathlib import Path

import pytest
from support import rows_of

from rocmtune.core.errors import InputError
from rocmtune.core.formats.aiter import checking, merging, misses, sources
from rocmtune.core.formats.aiter.families import FAMILIES
from rocmtune.core.formats.aiter.lookup import Index, sizes_tried
from rocmtune.core.formats.aiter.table import read_table
from rocmtune.core.formats.inputs import InputOptions, read_inputs

BF16 = (
    "gfx,cu_num,M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle,libtype,solidx,splitK,us,kernelName"
)
BLOCKSCALE = "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName"
MOE_KEY = ",".join(FAMILIES["fmoe"].shape)
TYPES = "torch.bfloat16,torch.bfloat16"


def bf16(m, us, solution=1, device="gfx942,304", libtype="hipblaslt"):
    return f"{device},{m},64,128,False,{TYPES},False,False,{libtype},{solution},0,{us},"


def moe(token, act="Silu"):
    return f"{token},64,32,8,2,ActivationType.{act},{TYPES},torch.bfloat16,QuantType.No,1,0"


def written(name, *lines):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("\n".join(lines) + "\n")
    return name


def merged(*names):
    return rows_of(merging.merge(sources.read_tables(names)).text)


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
    assert merging.merge(sources.read_tables([old, new])).text.splitlines() == [
        BF16,
        bf16(1, 2.5, -1, "gfx950,256"),
        bf16(1, 4, 1, "gfx1250,256"),
    ]


def test_merge_leaves_its_inputs_and_keeps_the_shipped_rows_on_request(cli, monkeypatch, tmp_path):
    written("site/aiter/__init__.py", "raise SystemExit('imported')")
    configs = "site/aiter/configs"
    written(
        f"{configs}/a8w8_blockscale_tuned_gemm.csv",
        BLOCKSCALE,
        "gfx942,304,1,2,3,ck,1,0,1.0,theirs",
    )
    written(
        f"{configs}/model_configs/m_a8w8_blockscale_tuned_gemm.csv",
        BLOCKSCALE,
        "gfx942,304,9,2,3,ck,1,0,1.0,kept",
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    mine = written("mine.csv", BLOCKSCALE, "gfx942,304,1,2,3,ck,2,0,5.0,a8w8_blockscale_1x128")
    before = Path(mine).read_bytes()
    assert "one of the inputs" in cli("configs", "merge", mine, "-o", "./mine.csv", code=2).stderr
    said = cli("configs", "merge", mine, "--with-shipped", "-o", "my table.csv").stdout
    assert f"export AITER_CONFIG_GEMM_A8W8_BLOCKSCALE='{tmp_path}/my table.csv'" in said
    assert "AITER_REBUILD" not in said and "AITER_JIT_DIR" in said
    assert "module_gemm_a8w8_blockscale" in Path("my table.prepare.py").read_text()
    assert Path(mine).read_bytes() == before
    rows = rows_of(Path("my table.csv").read_text())
    assert [row["kernelName"] for row in rows] == ["a8w8_blockscale_1x128", "kept"]
    changes = rows_of(
        cli("configs", "diff", f"{configs}/a8w8_blockscale_tuned_gemm.csv", "my table.csv").stdout
    )
    assert [(r["change"], r["M"], r["old_us"], r["new_us"]) for r in changes] == [
        ("changed", "1", "1.0", "5.0"),
        ("added", "9", "", "1.0"),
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


def test_check_finds_what_aiter_would_trip_on(cli):
    rows = [
        *(bf16(1, 1), bf16(1, 2), bf16(2, 1, device="gfx950,304"), bf16(3, 1, libtype="asm")),
        *(bf16(4, 1).replace(",torch", ", torch"), bf16(5, 1, 7, libtype="skinny"), bf16(6, "inf")),
    ]
    result = cli("configs", "check", written("t.csv", BF16, *rows), "--gpu", "mi355x", code=1)
    expected = [
        "line 3: error: the same key as t.csv, line 2",
        "line 4: error: no gfx950 has 304 CUs",
        "line 5: error: it cannot dispatch: it has no kernelName",
        "line 6: error: AITER would not take ' torch.bfloat16'",
        "line 7: error: it cannot dispatch: skinny",
        "line 8: warning: its tuning failed",
        "error: no row is for gfx950 with 256 CUs",
    ]
    assert all(text in result.stdout for text in expected), result.stdout
    assert len(result.stdout.splitlines()) == len(expected)
    assert not cli(
        "configs", "check", written("good.csv", BF16, bf16(1, 0)), "--gpu", "mi300x"
    ).stdout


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
    assert list(sizes_tried(FAMILIES[family], size, n)) == tried


def test_lookup_names_the_row_for_each_device_left_open(cli, monkeypatch):
    rows = bf16(48, 1, -1), bf16(64, 1, 2), bf16(64, 1, 3, "gfx950,256")
    monkeypatch.setenv("AITER_CONFIG_GEMM_BF16", written("t.csv", BF16, *rows))
    hits = rows_of(cli("configs", "lookup", "--family", "bf16", "33x64x128").stdout)
    assert [(hit["solidx"], hit["how"], hit["source"]) for hit in hits] == [
        ("-1", "rounded up to a multiple of 16", "t.csv, line 2"),
        ("3", "the next power of two", "t.csv, line 4"),
    ]
    assert (
        "no row at M = 33 or 48 or 64"
        in cli("configs", "lookup", "t.csv", "33,64,128", "bias=true").stderr
    )


def test_a_moe_lookup_skips_fallback_rows_and_takes_the_first_of_any_activation():
    rows = f"304,{moe(4)},1,flydsl_fallback", f"304,{moe(4, 'Gelu')},2", f"304,{moe(4)},3,"
    found = sources.read_tables([written("m.csv", f"cu_num,{MOE_KEY},us,_tag", *rows)])
    [hit] = Index(found.rows, found.family).hits({"token": "3", "act_type": "ActivationType.Silu"})
    assert hit.row.time_us == 2 and len(merged("m.csv")) == 3
    assert [finding.place for finding in checking.check(found)] == ["m.csv, line 4"]


def miss(head, file):
    tail = f"not found tuned config in {file}, will use default config!"
    return f"(Worker pid=1) [aiter] shape is {head}, {tail}"


def test_each_familys_misses_are_harvested_less_those_already_tuned(cli):
    typed = (
        "dtype='torch.bfloat16' otype='torch.bfloat16' bias=False, scaleAB=False, bpreshuffle=False"
    )
    key = "'gfx950', 256, 4, 64, 32, 8, 2, <ActivationType.Silu: 0>, " + "'torch.bfloat16', " * 3
    log = [
        *(
            miss(f"M:{m}, N:64, K:128 {typed}", "/x.csv") + " using torch solution:0"
            for m in (7, 99, 99)
        ),
        miss("M:1, N:2, K:3, q_dtype_w:torch.int8", "/t/a8w8_bpreshuffle_tuned_gemm.csv")
        + miss("M:4, N:2, K:3", "/t/a4w4_blockscale_tuned_gemm.csv"),
        miss("B:4, M:1, N:2, K:3 dtype is bf16", "CKGEMM"),
        miss("M:5, N:2, K:3", "/mine.csv"),
        f"[aiter] [fused_moe] using 2stage default for ({key}'QuantType.No', True, False) ",
    ]
    Path("log.gz").write_bytes(gzip.compress("\n".join(log).encode() + b"\n\xff"))
    assert "several families" in cli("configs", "harvest", "log.gz", code=2).stderr
    result = cli(
        "configs",
        "harvest",
        "log.gz",
        "-o",
        "out",
        "--tuned",
        written("t.csv", BF16, bf16(16, 1), bf16(99, -1)),
    )
    assert "line 6: misses in /mine.csv may be of" in result.stderr
    assert {path.name: path.read_text().splitlines()[1:] for path in Path("out").iterdir()} == {
        "bf16_untuned_gemm.csv": [f"99,64,128,False,{TYPES},False,False"],
        "a8w8_bpreshuffle_untuned_gemm.csv": ["1,2,3,torch.int8"],
        "a4w4_blockscale_untuned_gemm.csv": ["4,2,3"],
        "bf16_untuned_batched_gemm.csv": ["4,1,2,3"],
        "untuned_fmoe.csv": [moe(4)],
    }
    assert rows_of(cli("shapes", "out/bf16_untuned_gemm.csv").stdout)[0]["M"] == "99"
    found, _ = misses.harvest([Path("log.gz")], FAMILIES["a8w8_blockscale"])
    assert list(found.values()) == [[{"M": "5", "N": "2", "K": "3"}]]


def test_every_real_table_is_recognised_without_its_name_and_written_back_whole(shared_data):
    paths = [path for path in (shared_data / "aiter").glob("*.csv") if "untuned" not in path.name]
    assert len(paths) == 9
    for path in paths:
        Path("table.csv").write_bytes(path.read_bytes())
        [family] = read_table(Path("table.csv")).families
        assert family.stem in path.name
        original, ours = rows_of(path.read_text()), merged("table.csv", str(path))
        assert [{name: row[name] for name in original[0]} for row in ours] == original
        assert not [
            f for f in checking.check(sources.read_tables([str(path)])) if f.level == "error"
        ]


PRESHUFFLED = "gfx,cu_num,M,N,K,q_dtype_w,libtype,kernelId,splitK,us,kernelName,errRatio"


def preshuffled(name, us, error, m=128):
    return f"gfx942,304,{m},128,5120,torch.int8,ck,3,0,{us},a8w8_bpreshuffle_{name},{error}"


@pytest.mark.parametrize("error", ["0.97", "0.06", "12%", "inf", "-1"])
@pytest.mark.parametrize("accurate_us", [9, 0])
def test_a_faster_row_with_wrong_results_never_wins_a_merge(error, accurate_us):
    good = written("good.csv", PRESHUFFLED, preshuffled("good", accurate_us, 0.01))
    bad = written("bad.csv", PRESHUFFLED, preshuffled("bad", 2, error))
    for names in ((good, bad), (bad, good)):
        assert [row["kernelName"] for row in merged(*names)] == ["a8w8_bpreshuffle_good"]
    over_shipped = merging.merge(sources.read_tables([bad]), [read_table(Path(good))])
    assert [row.cells["kernelName"] for row in over_shipped.rows] == ["a8w8_bpreshuffle_good"]


def test_either_stage_of_a_moe_row_and_either_spelling_of_the_error_count():
    header = f"cu_num,{MOE_KEY},kernelName1,err1,err2,us"
    rows = [f"304,{moe(4)},{cells}" for cells in ("a,0%,30%,1", "b,9%,0%,2", "c,1%,2%,3")]
    assert [r["kernelName1"] for r in merged(written("m.csv", header, *rows))] == ["c"]
    assert [r["kernelName1"] for r in merged(written("m.csv", header, *rows[:2]))] == ["b"]
    table = written("b.csv", f"{BF16},err_ratio", f"{bf16(1, 1, 1)},0.2", f"{bf16(1, 2, 2)},0")
    assert [row["solidx"] for row in merged(table)] == ["2"]


def test_a_row_that_is_mostly_wrong_is_left_out_even_without_a_rival(cli):
    rows = preshuffled("bad", 2, 0.97), preshuffled("rough", 2, 0.16, m=64)
    result = cli("configs", "merge", written("t.csv", PRESHUFFLED, *rows))
    assert [row["M"] for row in rows_of(result.stdout)] == ["64"]
    assert (
        "1 row(s) gave mostly wrong results and were left out, such as t.csv, line 2"
        in result.stderr
    )
    assert "line 2: error: 97% of its outputs" in cli("configs", "check", "t.csv", code=1).stdout


def test_a_given_moe_row_goes_before_a_shipped_one_of_another_activation():
    header = f"cu_num,{MOE_KEY},us"
    shipped = written("s.csv", header, f"304,{moe(2)},1", f"304,{moe(4, 'Gelu')},2")
    given = sources.read_tables([written("g.csv", header, f"304,{moe(4)},3")])
    rows = merging.merge(given, [read_table(Path(shipped))]).rows
    [hit] = Index(rows, given.family).hits({"token": "4"})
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
    assert "2 miss(es) are left out" in notes and "line 3: this is a table of MX-scale G" in notes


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


def test_sizes_with_grouped_digits_are_written_back_plain(cli):
    name = written("a4w4_blockscale_tuned_gemm.csv", "cu_num,M,N,K,us", '256,1,"1,280",8 192,3')
    [row] = rows_of(cli("configs", "merge", name).stdout)
    assert (row["N"], row["K"]) == ("1280", "8192")


@pytest.mark.parametrize("name", ["a8w8_blockscale", "a8w8_blockscale_bpreshuffle", "a4w4"])
def test_harvested_shapes_keep_their_type_under_any_file_name(cli, name):
    family = FAMILIES[name]
    miss = f"shape is M:16, N:1280, K:8192, not found tuned config in /t/{family.stem}.csv"
    Path("log").write_text(f"[aiter] {miss}, will use default config!\n")
    outputs = ("misses.csv", family.untuned_name)
    for output in outputs:
        cli("configs", "harvest", "log", "-o", output)
    renamed, named = (read_inputs([output], InputOptions()).targets[0].spec for output in outputs)
    assert renamed == named and named["dtype"] != "bf16"
    assert Path(family.untuned_name).read_text() == "M,N,K\n16,1280,8192\n"


def test_a_row_for_another_gpu_does_not_hide_a_miss(cli):
    name = "a8w8_blockscale_tuned_gemm.csv"
    header = "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName\n"
    rows = "gfx950,256,16,1280,8192,ck,1,0,9,k\ngfx942,304,16,64,64,ck,1,0,9,k\n"
    Path(name).write_text(header + rows)
    miss = f"shape is M:16, N:1280, K:8192, not found tuned config in /t/{name}"
    Path("log").write_text(f"[aiter] {miss}, will use default config!\n")
    harvest = ("configs", "harvest", "log", "--tuned", name)
    assert "16,1280,8192" in cli(*harvest).stdout
    assert "16,1280,8192" not in cli(*harvest, "--gpu", "mi355x").stdout
    assert "splits a table's path" in cli("configs", "merge", name, "-o", "a:b.csv", code=2).stderr
