"""gpt-oss's experts on vLLM's own code, in Triton's interpreter and through its compiler.

AITER is our stand-in. With ROCMTUNE_AITER_SOURCE set to a checkout, its own kernels run too.
"""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import installed_aiter
from support.paths import TESTS, stack_source
from support.sessions import CPU, add_trial, add_verdict, new_session

from rocmtune.core.backends.reliances.check import packages
from rocmtune.core.reports import export_formats
from rocmtune.core.session.records import Discovery, Target

RELEASES = packages()["vllm"].releases
SMALL = {"M": 6, "N": 150, "K": 288, "E": 4, "topk": 2, "dtype": "fp4"}
TILES = {"block_m": 16, "block_n": 128, "block_k": 256, "split_k": 2}
TILES |= {"kpack": 2, "w_cache_modifier": ""}
LAUNCHES = [[16, 128, 256, 2, 2, None]] * 2
AITER_TILES = {"block_m": 16, "w1_block_n": 128, "w2_block_n": 256, "w_cache_modifier": ""}
AITER_TILES |= {"w1_block_k": 256, "w2_block_k": 256, "w2_kpack": 2}
AITER_LAUNCHES = [[16, 128, 256, 1, 1, None], [16, 256, 256, 1, 2, None]]
WITHOUT_A_GPU = TESTS / "support/aiter_triton_only"
NEEDS_AITER = pytest.mark.skipif(not installed_aiter.SOURCE, reason="needs ROCMTUNE_AITER_SOURCE")


def add_to_the_path(folder, monkeypatch):
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))


def scene(release, arch, name, *arguments, setup="export TRITON_INTERPRET=1"):
    source = stack_source("vllm", release)
    program = [sys.executable, "-m", "support.mxfp4_scenes", str(source), arch, name]
    paths = filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])
    ran = subprocess.run(
        ["bash", "-c", f'{setup} && exec "$@"', "-", *program, *map(json.dumps, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout), ran.stderr


def export(discovery, tiles_by_count, provider="matmul_ogs"):
    writer = new_session(Path("s"), [], dataclasses.replace(CPU, stack="vllm", toolchain={}))
    for m, tiles in tiles_by_count.items():
        writer.save(target := Target(family="moe", name=str(m), spec=SMALL | {"M": m}))
        writer.save(Discovery(target_id=target.id, consumer="mxfp4_moe", **discovery))
        add_trial(writer, 12, 12, target_id=target.id, is_baseline=True)
        rival = add_trial(writer, 10, 10, target_id=target.id, provider=provider, params=tiles)
        add_verdict(writer, rival, "faster")
    export_formats.write(writer.session, "stack", Path("tuned"))


@pytest.mark.parametrize(
    ("release", "arch", "layout"),
    [(RELEASES[0], "gfx942", "StridedLayout"), (RELEASES[-1], "gfx950", "CDNA4MXScaleLayout")],
)
def test_a_candidate_is_right_and_its_export_runs_near_its_size_and_nowhere_else(
    release, arch, layout
):
    found, _ = scene(release, arch, "tuning", SMALL | {"active": 3, "busiest_pct": 90}, TILES)
    layer = {"E": 4, "topk": 2, "N": 256, "K": 512, "layout": layout}
    assert found["discovery"]["facts"] == {"layer": layer}
    assert found["matmul_ogs"][1] == LAUNCHES != found["first"] == found["as_today"][1]
    assert "AITER_MXFP4_BF16" in found["refusal"]

    # The routing has no table for tiles of that height, so the second winner fails as it runs.
    export(found["discovery"], {6: TILES, 20: TILES | {"block_m": 48}})
    active = ". tuned/activate.sh && export TRITON_INTERPRET=1"
    steps = [SMALL | each for each in ({"M": 4}, {"M": 9}, {"M": 10}, {"E": 3}, {"M": 20})]
    served, log = scene(release, arch, "serving", *steps, setup=active)
    assert [each == LAUNCHES for each in served] == [True, True, False, False, False]
    assert log.count("plug-in runs") == 1
    assert "plug-in runs MXFP4 experts 256x512 2/4 at about 6 tokens from" in log
    assert "steps aside from MXFP4 experts 256x512 2/4 at about 20 tokens" in log

    specs = [SMALL | found["discovery"]["spec"] | {"M": m} for m in (6, 20)]
    (error, problem), _ = scene(release, arch, "checking", *specs, setup=active)
    assert error < 0.03 and "did not take the winner" in problem


@pytest.mark.parametrize(
    ("release", "arch", "padded"), [(RELEASES[0], "sm_90", 2880), (RELEASES[-1], "gfx942", 3072)]
)
def test_the_pool_compiles_a_guess_under_the_workers_key_and_its_name(release, arch, padded):
    spec = SMALL | {"M": 32, "N": 256, "K": 2880}
    found, _ = scene(release, arch, "compiling", spec, setup='export TRITON_CACHE_DIR="$PWD/cache"')
    assert found["layer"]["K"] == padded and found["missing"] == []
    tiles = "x".join(str(found["tiles"][n]) for n in ("block_m", "block_n", "block_k", "split_k"))
    name = f"_matmul_ogs_NNT_bf16xbf16xmxfp4_{tiles}"
    assert found["lds_bytes"].keys() == {name, f"{name}_swiglu"}
    assert found["lds_bytes"][f"{name}_swiglu"] == pytest.approx(found["estimate_bytes"], rel=0.1)


@pytest.mark.parametrize(
    ("aiter", "release", "arch", "kernel", "n"),
    [
        ("stand_in", RELEASES[0], "gfx950", "moe_gemm_a8w4", 40),
        ("stand_in", RELEASES[-1], "gfx942", "moe_gemm_a16w4", 40),
        # The first is wide enough for vLLM to swizzle its scales.
        pytest.param("source", RELEASES[0], "gfx950", "moe_gemm_a8w4", 150, marks=NEEDS_AITER),
        pytest.param("source", RELEASES[-1], "gfx950", "moe_gemm_a8w4", 40, marks=NEEDS_AITER),
        pytest.param("source", RELEASES[-1], "gfx942", "moe_gemm_a16w4", 40, marks=NEEDS_AITER),
    ],
)
def test_on_aiter_each_gemm_gets_its_tiles_and_only_at_the_height_that_was_measured(
    aiter, release, arch, kernel, n, tmp_path, monkeypatch
):
    if aiter == "source":
        add_to_the_path(WITHOUT_A_GPU, monkeypatch)
    else:
        installed_aiter.install(aiter, tmp_path / "site", monkeypatch)
    spec = SMALL | {"N": n, "kernel": kernel}
    found, _ = scene(release, arch, "tuning", spec, AITER_TILES)
    assert found["moe_gemm"][1] == AITER_LAUNCHES != found["first"] == found["as_today"][1]

    # From 34 tokens on, the routing makes tiles of 32 rows, so the third winner must not run.
    export(found["discovery"], dict.fromkeys((6, 30, 60), AITER_TILES), "moe_gemm")
    active = ". tuned/activate.sh && export TRITON_INTERPRET=1"
    steps = [spec | each for each in ({"M": 4}, {"M": 10}, {"E": 3}, {"M": 34}, {"M": 40})]
    served, log = scene(release, arch, "serving", *steps, setup=active)
    assert [each == AITER_LAUNCHES for each in served] == [True, False, False, False, False]
    assert [each[0][0] for each in served] == [16, 16, 16, 32, 32]
    assert log.count("plug-in runs") == log.count("steps aside") == 1
    assert f"plug-in runs MXFP4 experts 256x512 2/4 on {kernel} at about 6 tokens from" in log
    assert "at about 60 tokens: RuntimeError: AITER's routing has made tiles of 32 rows" in log


@NEEDS_AITER
@pytest.mark.parametrize(
    ("arch", "kernel"), [("gfx950", "moe_gemm_a8w4"), ("gfx942", "moe_gemm_a16w4")]
)
def test_the_pool_compiles_aiters_own_kernels_under_the_workers_key(arch, kernel, monkeypatch):
    add_to_the_path(WITHOUT_A_GPU, monkeypatch)
    spec = SMALL | {"M": 16, "N": 1440, "K": 2880, "kernel": kernel}
    setup = 'export TRITON_CACHE_DIR="$PWD/cache"'
    found, _ = scene(RELEASES[-1], arch, "compiling", spec, setup=setup)
    assert found["missing"] == []
    # The estimate is for Triton 3.6. On gfx950, a later one keeps one more stage in LDS.
    assert 0.9 < max(found["lds_bytes"].values()) / found["estimate_bytes"] < 2.2


def test_experts_with_fp8_tokens_are_tuned_by_name_and_pass_the_check_of_their_export(
    cli, tmp_path, monkeypatch, quiet_machine
):
    # Its vLLM is used, and its AITER is hidden by the stand-in.
    add_to_the_path(WITHOUT_A_GPU, monkeypatch)
    installed_aiter.install("stand_in", tmp_path / "site", monkeypatch)
    name = "moe:M=3,N=360,K=2880,E=2,topk=1,dtype=fp4,activations=fp8"
    cli.tune(name, "--stack", "vllm", "--trials", 2, "--set", "confirm_rounds=1")
    session = cli.load()
    assert "_moe_gemm_a8w4 with tiles of 16x32x256x1 and 16x32x128x1" in session.discoveries[1].note
    assert {trial.state for trial in session.trials.values()} == {"complete"}
    last = session.trials[max(session.trials)]
    cli("pin", cli.session, last.id)
    said = cli("export", cli.session, "--format", "stack", "-o", "out").stderr
    assert "trying the mxfp4-moe export" in said and "not tried" not in said
    [entry] = json.loads(Path("out/plug-in/mxfp4_moe.json").read_text())["entries"]
    assert entry["tiles"] == last.params and last.provider == "moe_gemm"

    program = """import importlib.metadata, torch
[point] = importlib.metadata.entry_points(group="vllm.general_plugins")
point.load()()
from aiter.triton_experts import LAUNCHED
from rocmtune.core.backends.mxfp4_moe import layer, workload
spec = dict(M=3, N=360, K=2880, E=2, topk=1, kernel="moe_gemm_a8w4")
moe = workload.Mxfp4Moe.from_spec(spec)
step = layer.step_of(moe, moe.make_inputs(torch.Generator()))
function = layer.function_of(moe)
layer.function_of = lambda _: lambda *a, **named: function(*a, **named, expert_map=[0, 1, -1, -1])
layer.run(moe, step)
print([(each["N"], each["K"], each["block_n"]) for each in LAUNCHED])"""
    command = ["bash", "-c", '. out/activate.sh; exec "$0" -c "$1"', sys.executable, program]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    # Under expert parallelism the tiles stay AITER's, which it looks up by the unpadded sizes.
    assert ran.stdout == "[(720, 2880, 32), (2880, 360, 32)]\n" and "plug-in" not in ran.stderr
