"""The `aiter` commands merge, check, look up and harvest tuned tables."""

import gzip
from pathlib import Path

import pytest
from support.aiter_tables import (
    BF16,
    BLOCKSCALE,
    PRESHUFFLED,
    TYPES,
    bf16,
    miss,
    moe,
    preshuffled,
    written,
)
from support.commands import rows_of
from support.readers import targets_of

from rocmtune.core.backends.aiter.tables import misses
from rocmtune.core.backends.aiter.tables.kinds import TABLE_KINDS
from rocmtune.core.inputs.detection import InputOptions, read_inputs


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
    found, _ = misses.harvest([Path("log.gz")], TABLE_KINDS["a8w8_blockscale"])
    assert list(found.values()) == [[{"M": "5", "N": "2", "K": "3"}]]


def test_a_row_that_is_mostly_wrong_is_left_out_even_without_a_rival(cli):
    rows = preshuffled("bad", 2, 0.97), preshuffled("rough", 2, 0.16, m=64)
    result = cli("configs", "merge", written("t.csv", PRESHUFFLED, *rows))
    assert [row["M"] for row in rows_of(result.stdout)] == ["64"]
    assert (
        "1 row gave mostly wrong results, such as t.csv, line 2; such a row is left out"
        in result.stderr
    )
    assert "line 2: error: 97% of its outputs" in cli("configs", "check", "t.csv", code=1).stdout


def test_sizes_with_grouped_digits_are_written_back_plain(cli):
    name = written("a4w4_blockscale_tuned_gemm.csv", "cu_num,M,N,K,us", '256,1,"1,280",8 192,3')
    [row] = rows_of(cli("configs", "merge", name).stdout)
    assert (row["N"], row["K"]) == ("1280", "8192")


@pytest.mark.parametrize("name", ["a8w8_blockscale", "a8w8_blockscale_bpreshuffle", "a4w4"])
def test_harvested_shapes_keep_their_type_under_any_file_name(cli, name):
    family = TABLE_KINDS[name]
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


def test_a_harvest_of_one_family_goes_into_the_folder_that_is_named(cli):
    Path("log").write_text(
        "shape is B:4, M:1, N:8, K:8, not found tuned config in CKGEMM, will use default"
    )
    cli("configs", "harvest", "log", "-o", "untuned/")
    assert targets_of("untuned/a8w8_untuned_batched_gemm.csv")[0].name == "4x1x8x8 int8"
