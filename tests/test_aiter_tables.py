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
    said = cli("configs", "merge", mine, "--with-shipped", "-o", "my table.csv").stderr
    assert f"export AITER_CONFIG_GEMM_A8W8_BLOCKSCALE='{tmp_path}/my table.csv'" in said
    assert "export AITER_REBUILD=1" in said and Path(mine).read_bytes() == before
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
