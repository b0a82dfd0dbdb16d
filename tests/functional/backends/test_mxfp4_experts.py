"""gpt-oss's experts on vLLM's own code, in Triton's interpreter and through its compiler."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.paths import TESTS
from support.sessions import CPU, add_trial, add_verdict, new_session

from rocmtune.core.backends.reliances.check import packages
from rocmtune.core.reports import export_formats
from rocmtune.core.session.records import Discovery, Target

RELEASES = packages()["vllm"].releases
SMALL = {"M": 6, "N": 150, "K": 288, "E": 4, "topk": 2, "dtype": "fp4"}
TILES = {"block_m": 16, "block_n": 128, "block_k": 256, "split_k": 2}
TILES |= {"kpack": 2, "w_cache_modifier": ""}
LAUNCHES = [[16, 128, 256, 2, 2, None]] * 2


def scene(release, arch, name, *arguments, setup="export TRITON_INTERPRET=1"):
    source = Path(sys.prefix, "stack-sources", f"vllm-{release}")
    if not source.is_dir() and not os.environ.get("ROCMTUNE_NEEDS_STACK_SOURCES"):
        pytest.skip("needs scripts/fetch-stack-sources")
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


def export(discovery, tiles_by_count):
    writer = new_session(Path("s"), [], dataclasses.replace(CPU, stack="vllm", toolchain={}))
    for m, tiles in tiles_by_count.items():
        writer.save(target := Target(family="moe", name=str(m), spec=SMALL | {"M": m}))
        writer.save(Discovery(target_id=target.id, consumer="mxfp4_moe", **discovery))
        add_trial(writer, 12, 12, target_id=target.id, is_baseline=True)
        rival = add_trial(writer, 10, 10, target_id=target.id, provider="matmul_ogs", params=tiles)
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
