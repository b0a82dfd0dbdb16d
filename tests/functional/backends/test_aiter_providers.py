"""AITER's providers and exports, with its native kernels on the CPU.

With ROCMTUNE_AITER_SOURCE set to a checkout, and pandas installed, they also run on AITER's own
lookups, dispatch, kernel lists and signatures.
"""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import installed_aiter
from support.commands import rows_of
from support.installed_aiter import SOURCE

from rocmtune.core.api import load_linear
from rocmtune.core.backends.aiter import fused_moe, tile_families
from rocmtune.core.backends.aiter.tables import checks, sources
from rocmtune.core.backends.aiter.tables.kinds import MOE_RESULTS, TABLE_KINDS
from rocmtune.core.backends.backend import Availability
from rocmtune.core.engine import selftest
from rocmtune.core.errors import InputError
from rocmtune.core.reports import export_formats
from rocmtune.core.session import ranking
from rocmtune.core.tuning.kernels import export_check
from rocmtune.core.tuning.optimize import tuned_tables
from rocmtune.core.workers.jobs import CandidateError

pytestmark = pytest.mark.usefixtures("quiet_machine")
needs_source = pytest.mark.skipif(not SOURCE, reason="needs ROCMTUNE_AITER_SOURCE")
ATOM = ["--stack", "atom"]
MOE_LIST = f"""{",".join(TABLE_KINDS["fmoe"].shape)}
48,512,256,8,2,ActivationType.Silu,torch.bfloat16,torch.float8_e4m3fn,torch.float4_e2m1fn_x2,QuantType.per_1x32,1,0
"""


@pytest.fixture(params=["stand_in", pytest.param("from_source", marks=needs_source)])
def aiter(request, tmp_path, monkeypatch):
    installed_aiter.install(request.param, tmp_path / "site", monkeypatch)
    return request.param


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    installed_aiter.install("stand_in", tmp_path / "site", monkeypatch)
    return tmp_path / "site"


def trial_of(session, target_id, provider, **params):
    trials = session.trials_of(session.targets[target_id])
    return next(t for t in trials if t.provider == provider and params.items() <= t.params.items())


def test_bf16_goes_from_a_list_to_a_table_that_aiter_runs(cli, aiter, monkeypatch):
    # The screening times each kernel briefly, and a busy machine can hold one up for milliseconds.
    monkeypatch.setenv("SLOW_KERNEL_S", "0.015")
    monkeypatch.setenv("STAND_IN_ABORTS", "1")
    Path("s.csv").write_text("M,N,K,bias\n32,320,256,True\n24,320,256,True\n128,128,2880,True\n")
    result = cli.tune("s.csv", *ATOM, "--trials", 12)
    assert "the stack's tables have 1 target already; see --retune" in result.stderr
    assert 'died of hipblaslt {"solidx": 10}, which is left out' in result.stderr
    session = cli.load()
    assert [target.state for target in session.targets.values()] == ["done", "done", "skipped"]
    # Of -1 and six more, one refused the shape and one killed its worker.
    assert "5 of 7 hipblaslt" in session.discoveries[1].note
    assert {p["solidx"] for p in session.discoveries[1].listed["hipblaslt"][:2]} == {7, 8}
    assert trial_of(session, 1, "hipblaslt", solidx=8).failure_kind == "wrong"
    assert {t.provider for t in session.trials.values() if t.state == "complete"} == {
        *("as_today", "hipblaslt", "asm", "torch", "triton", "opus"),
        *(["flydsl"] if aiter == "stand_in" else []),
    }

    cli("pin", cli.session, trial_of(session, 1, "hipblaslt", solidx=7).id)
    cli("pin", cli.session, session.baseline_of(session.targets[2]).id)
    activation = cli("export", cli.session, "--format", "aiter", "-o", "my table.csv").stdout
    assert activation == f"export AITER_CONFIG_GEMM_BF16='{cli.folder}/my table.csv'\n"
    written = sources.read_tables(["my table.csv"])
    shipped = sources.read_tables([], TABLE_KINDS["bf16"])
    assert len(written.rows) == len({row.key(shipped.kind) for row in shipped.rows}) + 2
    assert [f for f in checks.check(written) if f.level == "error"] == []

    # M=24 was kept at its baseline, and would otherwise be padded up to the winner's row.
    program = """from aiter.tuned_gemm import get_GEMM_A16W16_config as row
for m in 32, 24, 20:
    found = row(m, 320, 256, True, "torch.bfloat16", "torch.bfloat16", False, False)
    print(found["libtype"], found["solidx"])"""
    command = ["bash", "-c", f'{activation}exec "$0" -c "$1"', sys.executable, program]
    assert subprocess.check_output(command, text=True) == "hipblaslt 7\ntorch 0\nhipblaslt 7\n"

    export_formats.write(cli.load(), "aiter-profile", Path("profile.csv"))
    profile = rows_of(Path("profile.csv").read_text())
    assert len(profile) == 22
    assert {row["us"] for row in profile if row["kernelName"] == "Cijk_8"} == {"-1"}
    with pytest.warns(UserWarning, match="--stack builtin"):
        assert load_linear(cli.session).shapes == []


def test_every_libtype_of_every_table_passes_the_self_test(cli, aiter, monkeypatch):
    monkeypatch.setenv("STAND_IN_WRONG_LEADS", "1")
    # AITER's own MoE tuner runs only on its GPUs.
    is_real = aiter == "from_source"
    cli("doctor", "--device", "cpu", *ATOM, "--selftest", code=int(is_real))
    outcomes = json.loads(Path("rocmtune-selftest.json").read_text())["outcomes"]
    assert [o["subject"] for o in outcomes if o["problem"]] == ["AITER fmoe"] * is_real
    tiled = {f.name for f in tile_families.FAMILIES.values()} - {
        f.name for f in tile_families.OF_TABLES.values()
    }
    assert {o["subject"] for o in outcomes} == {f"AITER {name}" for name in (*TABLE_KINDS, *tiled)}
    assert len(outcomes) == (25 if is_real else 27)


def test_the_rarer_forms_of_a_gemm_are_given_their_layouts(cli, aiter):
    Path("bf16_untuned_gemm.csv").write_text(
        "M,N,K,dtype,outdtype,scaleAB,bpreshuffle\n32,320,256,bf16,bf16,False,True\n"
        "32,320,256,bf16,fp32,False,True\n32,320,256,fp8,bf16,True,False\n"
    )
    Path("a8w8_bpreshuffle_untuned_gemm.csv").write_text("M,N,K,q_dtype_w\n32,320,256,torch.int8\n")
    names = [
        "a8w8_bpreshuffle_untuned_gemm.csv",
        "gemm:M=32,N=320,K=256,dtype=fp8,scales=row,block",
    ]
    cli(
        "tune",
        "bf16_untuned_gemm.csv",
        *names,
        "--session",
        cli.session,
        "--device",
        "cpu",
        *ATOM,
        "--trials",
        2,
        "--cache",
        "warm",
        "--set",
        "confirm_rounds=1",
        "--set",
        "confirm_ms=1",
    )
    session = cli.load()
    tables = {target: found.facts["family"] for target, found in session.discoveries.items()}
    assert [tables[target] for target in session.targets] == [
        *["bf16"] * 3,
        *["a8w8_bpreshuffle"] * 2,
        "a8w8_blockscale_bpreshuffle",
    ]
    assert [target.failure for target in session.targets.values()] == [None] * 6
    assert all(t.params["solidx"] == 8 for t in session.trials.values() if t.failure)
    assert trial_of(session, 4, "asm").state == "complete"


def test_moe_takes_the_tuners_profile_as_trials_and_confirms_the_whole_operator(
    cli, stand_in, monkeypatch
):
    # These are MXFP4 weights with fp8 activations, which the operator takes only in one gate mode.
    monkeypatch.setenv("AITER_BF16_FP8_MOE_BOUND", "0")
    Path("untuned_fmoe.csv").write_text(MOE_LIST)
    cli.tune("untuned_fmoe.csv", *ATOM)
    session = cli.load()
    standing = ranking.leaderboard_of(session, session.targets[1])
    assert (standing.best.params["kernelName1"], standing.outcome) == ("good", "faster")
    assert standing.verdict.speedup == pytest.approx(2, rel=0.02)
    assert trial_of(session, 1, "tuner", kernelName1="broken").failure_kind == "wrong"
    discarded = trial_of(session, 1, "tuner", kernelName1="discarded")
    assert "the operator did not run this row" in discarded.failure
    assert not (stand_in / "aiter/configs/profile_fmoe.csv").exists()

    assert export_check.hold_back_failures(session, "stack", print) == []
    written = export_formats.write(session, "stack", Path("out"))
    assert written.activation == [f"export AITER_CONFIG_FMOE={cli.folder}/out/tuned_fmoe.csv"]
    shipped, ours = rows_of(Path("out/tuned_fmoe.csv").read_text())
    assert (shipped["token"], ours["token"], ours["block_m"]) == ("1", "64", "32")


def test_moe_keys_that_the_benchmark_cannot_run_as_a_server_does_are_refused(cli, stand_in):
    gpt_oss = (
        MOE_LIST.splitlines()[1].replace("Silu", "Swiglu").replace("float8_e4m3fn", "bfloat16")
    )
    Path("untuned_fmoe.csv").write_text(f"{MOE_LIST}{gpt_oss}\n")
    cli.tune("untuned_fmoe.csv", *ATOM)
    session = cli.load()
    assert not session.trials
    assert "looked up activations of torch.bfloat16, not of" in session.discoveries[1].note
    assert "with a bias and with padding" in session.discoveries[2].note


def printed_by(program, activation=()):
    """In a new process, after those lines of shell."""
    command = "\n".join([*activation, 'exec "$0" -c "$1"'])
    ran = subprocess.run(
        ["bash", "-c", command, sys.executable, program], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.strip(), ran.stderr


def test_the_moe_tuners_default_device_does_not_outlast_its_calls(stand_in):
    key = dict(zip(*(line.split(",") for line in MOE_LIST.splitlines()), strict=True))
    key["token"] = "512"
    program = f"""import torch
from rocmtune.core.backends.aiter import fused_moe
fused_moe.operator_time_us({key}, {{}})
print(torch.empty(1).device)"""
    assert printed_by(program)[0] == "cpu"


def test_a_moe_tuner_that_leaves_the_default_device_alone_still_gets_the_gpu(stand_in):
    script = stand_in / "csrc" / fused_moe.SCRIPT
    script.write_text(script.read_text().replace('torch.set_default_device("meta")', ""))
    program = """import torch
from rocmtune.core.backends.aiter import fused_moe
torch.cuda.is_available = lambda: True
print(fused_moe._tuner()[1])"""
    assert printed_by(program)[0] == "cuda"


@pytest.mark.parametrize("kernel", ["(kernelName1='whole', kernelName2='')", "'whole'"])
def test_either_form_of_the_operators_log_shows_which_kernel_ran(kernel):
    key = dict(zip(*(line.split(",") for line in MOE_LIST.splitlines()), strict=True))
    lines = [f"[fused_moe] using {kernel} for {tuple(key.values())}"]
    fused_moe._require_the_row(lines, key, {"kernelName1": "whole"})
    with pytest.raises(CandidateError, match="did not run this row"):
        fused_moe._require_the_row(lines, key, {"kernelName1": "who"})


def test_a_provider_that_this_aiter_lacks_costs_only_that_provider(cli, stand_in):
    (stand_in / "aiter/ops/triton/gemm/basic/gemm_a16w16.py").unlink()
    (stand_in / "hsa/gfx950/bf16gemm/bf16gemm_fp32bf16.csv").write_text("other,columns\n1,2\n")
    said = cli.tune(cli.shapes("32,320,256"), *ATOM, "--trials", 5).stderr
    providers = {t.provider for t in cli.load().trials.values()}
    assert providers == {"as_today", "hipblaslt", "torch", "flydsl", "opus"}
    reason = "AITER's triton kernels are left out of its bf16 table: ModuleNotFoundError"
    assert reason in said
    session, offer = cli.load(), Availability("AITER bf16", "triton", None)
    assert reason in selftest._outcome(session, offer, session.targets[1], None, {}).problem
    assert "AITER's asm kernels are left out" in said


def test_rows_are_for_the_gpu_that_each_lookup_names_when_aiter_is_built_for_several(
    cli, stand_in, monkeypatch
):
    monkeypatch.setenv("STAND_IN_GFX", "gfx942")
    monkeypatch.setenv("GPU_ARCHS", "gfx942;gfx950")
    shutil.rmtree(stand_in / "hsa/gfx950")
    cli.tune("gemm:M=32,N=320,K=256,dtype=int8,bf16", *ATOM, "--trials", 1)
    int8, bf16 = (cli.load().discoveries[target] for target in (1, 2))
    assert (int8.facts["key"]["gfx"], bf16.facts["key"]["gfx"]) == ("gfx942", "gfx950")
    assert bf16.listed["asm"]


def test_a_hipblaslt_row_names_its_kernel_and_is_not_activated_on_another_build(
    cli, stand_in, monkeypatch
):
    library = stand_in / "libhipblaslt.so.1.2"
    library.write_text("one build")
    monkeypatch.setenv("STAND_IN_HIPBLASLT", str(library))
    cli.tune(cli.shapes("32,320,256"), *ATOM, "--trials", 12)
    # Which solutions the search reaches depends on their timings.
    timed = (t for t in cli.load().trials.values() if t.state == "complete")
    solution = next(t for t in timed if t.provider == "hipblaslt" and t.params["solidx"] >= 0)
    cli("pin", cli.session, solution.id)
    export_formats.write(cli.load(), "stack", Path("out"))
    row = rows_of(Path("out/bf16_tuned_gemm.csv").read_text())[-1]
    assert row["kernelName"] == f"Cijk_{solution.params['solidx']}"

    program = "import os; print(os.environ.get('AITER_CONFIG_GEMM_BF16'))"
    assert printed_by(program, [". out/activate.sh"])[0].endswith("out/bf16_tuned_gemm.csv")
    library.write_text("another build")
    variable, said = printed_by(program, [". out/activate.sh"])
    assert variable == "None" and "were tuned with another build" in said
    with pytest.raises(InputError, match="were tuned with another build"):
        tuned_tables.prepare(Path("out"))


def test_a_ck_row_rebuilds_only_its_own_module_and_leaves_the_package_as_it_is(cli, stand_in):
    def built_after_a_start():
        program = """import aiter, torch
x, w = (torch.zeros(rows, 256, dtype=torch.int8) for rows in (32, 320))
aiter.gemm_a8w8(x, w, torch.ones(32, 1), torch.ones(320, 1))
aiter.batched_gemm_bf16_CK(torch.ones(2, 8, 8), torch.ones(2, 8, 8))"""
        printed_by(program, [". out/activate.sh"])
        return (stand_in / "builds.log").read_text().split()

    def export(kernel):
        cli("pin", cli.session, trial_of(cli.load(), 1, "ck", kernelName=kernel).id)
        export_formats.write(cli.load(), "stack", Path("out"))

    installed = {path: path.read_bytes() for path in stand_in.glob("aiter/jit/*.so")}
    cli.tune("gemm:M=32,N=320,K=256,dtype=int8", *ATOM, "--trials", 12)
    export("ck_6")
    assert built_after_a_start() == built_after_a_start() == ["module_gemm_a8w8"]
    # A later export has another kernel, which the module that was built lacks.
    export("ck_7")
    assert built_after_a_start() == ["module_gemm_a8w8"] * 2
    assert installed == {path: path.read_bytes() for path in stand_in.glob("aiter/jit/*.so")}
    change, files = tuned_tables.of_export(Path("out"), 1)
    assert change.params["AITER_JIT_DIR"].endswith("/aiter-jit")
    assert [name for name in files if name.endswith(".so")] == ["aiter-jit/module_gemm_a8w8.so"]


def test_flydsl_kernels_that_fit_are_listed_and_a_row_runs_without_a_build(cli, stand_in):
    cli.tune("gemm:M=32,N=320,K=256,dtype=bf16,fp8", *ATOM, "--trials", 8)
    session = cli.load()
    listed = [{p["kernelName"] for p in session.discoveries[n].listed["flydsl"]} for n in (1, 2)]
    assert listed == [
        {"flydsl_gemm_t16x64_split1_v0", "flydsl_gemm_t16x64_split2_v0"},
        {"flydsl_bpreshuffle_64"},
    ]
    for target in (1, 2):
        cli("pin", cli.session, trial_of(session, target, "flydsl").id)
    result = cli("export", cli.session, "--format", "aiter", "-o", "out")
    assert "not tried" not in result.stderr and "AITER_JIT_DIR" not in result.stdout
    for path, names in zip(sorted(Path("out").glob("*.csv"), reverse=True), listed, strict=True):
        row = rows_of(path.read_text())[-1]
        assert row["libtype"] == "flydsl" and row["kernelName"] in names


def test_of_a_long_flydsl_list_the_winners_of_other_shapes_are_among_those_timed(
    cli, stand_in, monkeypatch
):
    monkeypatch.setenv("STAND_IN_FLYDSL_VARIANTS", "2000")
    monkeypatch.setenv("SLOW_KERNEL_S", "0")
    names = {f"flydsl_gemm_t16x64_split2_v{variant}" for variant in (5, 700, 1999)}
    with (stand_in / "aiter/configs/bf16_tuned_gemm.csv").open("a") as table:
        for m, name in enumerate(names, start=1):
            key = f"gfx950,256,{m},64,256,False,torch.bfloat16,torch.bfloat16,False,False"
            table.write(f"{key},flydsl,0,2,5,{name},0,0,0\n")
    cli.tune("gemm:M=32,N=320,K=256", *ATOM, "--trials", 2)
    found = cli.load().discoveries[1]
    assert names < {params["kernelName"] for params in found.listed["flydsl"]}
    assert "128 of 128 flydsl" in found.note and "3872 less likely flydsl" in found.note


def test_opus_kernels_that_the_package_lacks_are_tuned_and_built_outside_it(
    cli, stand_in, monkeypatch
):
    monkeypatch.setenv("STAND_IN_GFX", "gfx942")
    installed = {path: path.read_bytes() for path in stand_in.glob("aiter/jit/module*")}
    Path("s.csv").write_text("M,N,K,dtype,variant\n32,256,256,bf16,\n32,256,256,fp8,block scales\n")
    cli.tune("s.csv", *ATOM, "--trials", 24)
    session = cli.load()
    listed = [session.discoveries[target].listed["opus"] for target in (1, 2)]
    assert sorted((p["solidx"], p["splitK"]) for p in listed[0]) == [(200, 0), (201, 0), (201, 2)]
    assert [params["kernelId"] for params in listed[1]] == [11000]
    cli("pin", cli.session, trial_of(session, 1, "opus", solidx=201).id)
    cli("pin", cli.session, trial_of(session, 2, "opus").id)
    assert "not tried" not in cli("export", cli.session, "--format", "stack", "-o", "out").stderr

    # Both tables need the one module, and must not have it built again at every start.
    (stand_in / "builds.log").write_text("")
    program = "from aiter.jit import core; print(set(core.get_module('module_deepgemm_opus').KIDS))"
    for _ in range(2):
        assert ast.literal_eval(printed_by(program, [". out/activate.sh"])[0]) == {200, 201, 11000}
    assert (stand_in / "builds.log").read_text().split() == ["module_deepgemm_opus"]
    assert installed == {path: path.read_bytes() for path in stand_in.glob("aiter/jit/module*")}


def test_opus_is_left_out_where_it_cannot_be_built(cli, stand_in, monkeypatch):
    monkeypatch.setenv("STAND_IN_HAS_NO_COMPILER", "1")
    said = cli.tune("gemm:M=32,N=320,K=256", *ATOM, "--trials", 2).stderr
    assert "opus kernels are left out of its bf16 table" in said and "hipcc is missing" in said


def test_a4w4_experts_also_get_the_tuners_flydsl_pair_though_it_is_timed_in_another_way(
    cli, stand_in
):
    Path("untuned_fmoe.csv").write_text(MOE_LIST.replace("float8_e4m3fn", "float4_e2m1fn_x2"))
    cli.tune("untuned_fmoe.csv", *ATOM, "--set", "finalists=1")
    session = cli.load()
    standing = ranking.leaderboard_of(session, session.targets[1])
    assert (standing.best.params["kernelName1"], standing.outcome) == ("flydsl_mxmoe_g1", "faster")
    assert standing.best.results["coarse"]["time_us"] == pytest.approx(10 * 25 / 130, rel=0.05)


def test_the_stand_ins_import_nothing_of_ours():
    for path in (
        *installed_aiter.HERE.parent.glob("aiter_*/**/*.py"),
        Path(installed_aiter.__file__),
    ):
        assert not re.search(r"(from|import) rocmtune", path.read_text()), path


@needs_source
def test_the_moe_tuner_has_the_columns_that_rocmtune_gives_it():
    script = (Path(SOURCE) / "csrc" / fused_moe.SCRIPT).read_text()
    assert f"resultList = {list(MOE_RESULTS)}" in ast.unparse(ast.parse(script))
