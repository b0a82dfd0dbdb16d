"""The tiles of AITER's Triton GEMMs, from a search to a process that loads them.

With ROCMTUNE_AITER_SOURCE set to a checkout, AITER's own kernels also run in Triton's interpreter.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import installed_aiter
from support.backend_sessions import session_of
from support.commands import rows_of
from support.installed_aiter import LARGE_TILES, SMALL_TILES, SOURCE
from support.paths import TESTS
from support.sessions import amd_environment

from rocmtune.core.backends import activation
from rocmtune.core.backends.aiter import tile_families, triton_gemm
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.errors import InputError
from rocmtune.core.reports import export_formats
from rocmtune.core.tuning.optimize import tuned_tables

START = """import importlib.metadata, json, os, torch
[point] = importlib.metadata.entry_points(group="vllm.general_plugins")
point.load()()
from aiter.triton_gemms import *
from aiter.ops.triton.utils import gemm_config_utils
def at(m, gemm=gemm_a16w16):
    gemm(torch.zeros(m, 128), torch.zeros(64, 128))
    return LAUNCHED[-1]["BLOCK_SIZE_M"]
"""
DEFAULT = SMALL_TILES["BLOCK_SIZE_M"]


@pytest.fixture
def site(tmp_path, monkeypatch):
    installed_aiter.install("stand_in", tmp_path / "site", monkeypatch, "vllm")
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    return tmp_path / "site"


def in_a_server(program, export="out"):
    """Returns what the program prints as JSON, and its log, with the plug-in loaded."""
    command = ["bash", "-c", f'. {export}/activate.sh; exec "$0" -c "$1"', sys.executable]
    ran = subprocess.run([*command, START + program], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout), ran.stderr


def export(outcomes, folder="out", stack="vllm", name="session"):
    """Exports a session as release 0.1 stored it, where the tiles of each M have that height."""
    file = {"path": "/site/GEMM-A16W16-N=64-K=128.json", "today": {"any": SMALL_TILES}}
    found = {"spec": {"is_watched": True, "table": "bf16"}, "facts": {"triton": file}}
    cases = [
        (m, SMALL_TILES | {"BLOCK_SIZE_M": m, "cache_modifier": ""}, outcome, found)
        for m, outcome in outcomes.items()
    ]
    session = session_of("aiter_triton", "triton", *cases, stack=stack, name=name).session
    written = export_formats.write(session, "stack", Path(folder))
    for path in Path(folder).glob("plug-in/aiter_tiles.json"):
        # The session's GPU is made up, and the plug-in would step aside from it.
        Path(f"{folder}.json").write_text(path.read_text())
        path.write_text(json.dumps(json.loads(path.read_text()) | {"gpu": None, "tools": {}}))
    return session, written


def test_a_winner_holds_in_its_bucket_except_where_a_shape_was_measured_without_a_win(site):
    export({40: "faster", 48: "slower", 60: "faster"})
    heights, log = in_a_server("print([at(m) for m in (32, 33, 40, 41, 48, 60, 64, 65)])")
    assert heights == [DEFAULT, 40, 40, 60, DEFAULT, 60, 60, LARGE_TILES["BLOCK_SIZE_M"]]
    assert log.count("plug-in runs GEMM-A16W16 40x64x128 from") == 1


def test_only_the_measured_kernel_gets_the_tiles_and_no_layer_becomes_tuned(site):
    export({16: "faster"})
    program = """tiles, is_tuned = get_gemm_config("GEMM-A16W16", 16, 64, 128)
print(json.dumps([tiles["BLOCK_SIZE_M"], is_tuned, at(16, fused_gemm_a16w16_quant_x)]))"""
    assert in_a_server(program) == ([DEFAULT, False, DEFAULT], "")
    program = """carried, flags = gemm_config_utils._get_gemm_config_cached, []
carried.cache_clear()
def noting(*arguments):
    flags.append((answer := carried(*arguments))[1])
    return answer
gemm_config_utils._get_gemm_config_cached = noting
print(json.dumps([at(16), flags]))"""
    assert in_a_server(program)[0] == [16, [False]]


def test_a_running_server_follows_its_winners_though_aiter_has_cached_the_shape(site):
    export({16: "faster"})
    export({12: "faster"}, "other", name="second")
    program = """from rocmtune_plug_in import winners
heights = [at(16)]
for folder in "other/plug-in", "":
    os.environ["ROCMTUNE_KERNELS"] = folder
    winners.entries.cache_clear()
    heights.append(at(16))
print(heights)"""
    assert in_a_server(program)[0] == [16, 12, DEFAULT]


def test_a_damaged_entry_leaves_aiters_tiles(site):
    export({16: "faster"})
    path = Path("out/plug-in/aiter_tiles.json")
    path.write_text(path.read_text().replace('"most_tokens"', '"other"'))
    height, log = in_a_server("print(at(16))")
    assert height == DEFAULT and "steps aside from AITER's tiles: KeyError" in log


def test_a_later_session_replaces_only_the_shapes_that_it_measured():
    export({16: "faster", 64: "faster"})
    path = Path("out/plug-in/aiter_tiles.json")
    path.write_text(Path("out.json").read_text())
    export({64: "tie", 256: "faster"}, name="second")
    assert [entry["M"] for entry in json.loads(path.read_text())["entries"]] == [256, 16]


@pytest.mark.parametrize("stack", ["vllm", "sglang"])
def test_with_the_plug_in_one_launch_can_have_the_tiles_and_its_log_shows_them(stack):
    session, _ = export({16: "faster"}, stack=stack)
    [change] = tuned_tables.of_session(session, Path("root"), 1)
    assert change.params.keys() == {"PYTHONPATH", "ROCMTUNE_KERNELS"}
    assert [sign[0] for sign in change.signs] == [
        "rocmtune's plug-in runs GEMM-A16W16 16x64x128 from "
    ]


def test_atom_needs_a_copy_which_no_single_launch_can_have():
    session, written = export({16: "faster"}, stack="atom")
    assert [line.split()[0] for line in written.activation] == ["cp"]
    assert list(tuned_tables.of_session(session, Path("root"), 1)) == []
    with pytest.raises(InputError, match="the baseline would read"):
        activation.read_variables(Path("out/activate.sh"))


def test_a_layer_that_vllm_gives_to_a_triton_kernel_is_tuned_through_that_layer(cli, site):
    Path("s.csv").write_text(
        "M,N,K,dtype,variant\n16,128,2880,bf16,\n16,384,512,fp8,block scales\n"
    )
    cli.tune("s.csv", "--stack", "vllm", "--trials", 2)
    session = cli.load()
    assert [trial.state for trial in session.trials.values()] == ["complete"] * 4
    for trial in filter(lambda each: each.provider == "triton", session.trials.values()):
        cli("pin", cli.session, trial.id)
    before = sorted(site.rglob("*.json"))
    result = cli("export", cli.session, "--format", "aiter", "-o", "out")
    assert "trying the aiter export" in result.stderr and "not tried" not in result.stderr
    assert "ROCMTUNE_KERNELS" in result.stdout and "cp " not in result.stdout
    assert sorted(site.rglob("*.json")) == before
    entries = json.loads(Path("out/plug-in/aiter_tiles.json").read_text())["entries"]
    assert {entry["family"] for entry in entries} == {"GEMM-A16W16", "GEMM-A8W8_BLOCKSCALE"}

    # A kernel that no longer asks for its tiles must not pass for one that runs the winner.
    kernels = site / "aiter/triton_gemms.py"
    kernels.write_text(kernels.read_text().replace("def gemm_a16w16(", "def renamed("))
    with kernels.open("a") as file:
        file.write("gemm_a16w16 = renamed\n")
    said = cli("export", cli.session, "--format", "aiter", "-o", "again", code=1).stderr
    assert "did not take the winner from the export" in said


def test_a_triton_row_of_the_block_scale_table_brings_its_tiles(cli, site):
    name = "a8w8_blockscale_bpreshuffle_untuned_gemm.csv"
    cli.tune(cli.shapes("16,256,512", name=name), "--stack", "vllm", "--trials", 6)
    cli("pin", cli.session, next(i for i, t in cli.load().trials.items() if t.provider == "triton"))
    said = cli("export", cli.session, "--format", "stack", "-o", "out").stderr
    assert "trying the aiter export" in said and "not tried" not in said
    row = rows_of(Path("out", name.replace("untuned", "tuned")).read_text())[-1]
    assert (row["M"], row["libtype"], row["kernelName"]) == ("16", "triton", "triton")
    [change] = tuned_tables.of_session(cli.load(), Path("root"), 1)
    assert "runs GEMM-A8W8_BLOCKSCALE_PRESHUFFLED 16x256x512" in change.signs[1][0]


def test_a_family_that_the_gpu_lacks_is_skipped_with_the_reason(cli, site, monkeypatch):
    monkeypatch.setenv("STAND_IN_GFX", "gfx942")
    cli.tune("gemm:M=16,N=512,K=256,dtype=fp4", "--stack", "vllm")
    assert "has no GEMM-AFP4WFP4 for this GPU" in cli.load().discoveries[1].note


def space_of(family, arch="gfx950", today=None, **spec):
    spec = {"N": 2112, "dtype": "fp8", "bias": False, "tiles": family.name} | spec
    gemm = StackGemm.from_spec(spec | {"tiles_today": json.dumps(today or {})})
    return triton_gemm.AiterTriton().space(gemm, amd_environment(arch))


def test_no_split_of_a_quantised_kernel_reads_past_k():
    space = space_of(tile_families.BLOCK_SCALE, M=16, K=2304, variant="block scales")
    assert {(p["BLOCK_SIZE_K"], p["NUM_KSPLIT"]) for p in space} == {(128, s) for s in (1, 2, 3, 6)}


def test_the_search_starts_from_todays_tiles_too_and_has_kpack_only_where_it_counts():
    space = space_of(tile_families.A8W8, "gfx942", SMALL_TILES, M=16, K=512)
    assert space.starting_points[-1] == SMALL_TILES | {"cache_modifier": "", "kpack": 1}
    assert all(point in space for point in space.starting_points)
    assert "kpack" not in space_of(tile_families.A8W8, M=16, K=512).choices


_INTERPRETED = """import sys, torch
from support.sessions import amd_environment
from rocmtune.core.backends.aiter import tile_families, tile_files, triton_gemm
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.measure.buffers import BenchmarkBuffers
environment, provider = amd_environment("gfx950"), triton_gemm.AiterTriton()
for family in map(tile_families.FAMILIES.get, sys.argv[1:]):
    for scales, m in [(scales, m) for scales in family.scales for m in (5, 40)]:
        traits = {"tensor": "scaleAB and ", "block": "block scales and "}.get(scales, "")
        spec = {"B": 1 + family.is_batched, "M": m, "N": 256, "K": 256, "bias": m == 5}
        spec |= {"dtype": {"none": "fp16", "mx": "fp4"}.get(scales, "fp8"), "stack": "vllm"}
        spec["variant"] = traits + "fp16 output"
        gemm = StackGemm.from_spec(spec | family.route_spec(StackGemm.from_spec(spec)))
        assert tile_files.file_of(family, gemm.shape).today
        buffers = BenchmarkBuffers(gemm, torch.device("cpu"), 1, 1)
        buffers.check_alone(triton_gemm.TilesToday().bind(gemm, {}, environment), 3)
        params = provider.space(gemm, environment).starting_points[0]
        buffers.check_alone(provider.bind(gemm, params, environment), 3)
"""


@pytest.mark.skipif(not SOURCE, reason="needs ROCMTUNE_AITER_SOURCE")
def test_aiters_own_kernels_give_the_right_result_with_each_familys_layouts():
    # The interpreter takes `not` of a whole tensor, which spoils the quantising of the last one.
    names = [name for name, f in tile_families.FAMILIES.items() if f != tile_families.BATCHED_FP4]
    folders = [TESTS / "support/aiter_triton_only", TESTS, os.environ.get("PYTHONPATH", TESTS)]
    variables = {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = [sys.executable, "-c", _INTERPRETED, *names]
    ran = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
