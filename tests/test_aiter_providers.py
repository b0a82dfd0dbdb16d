"""AITER's providers and exports, with its native kernels on the CPU.

With ROCMTUNE_AITER_SOURCE set to a checkout, and pandas installed, they also run on AITER's own
lookups, dispatch, kernel lists and signatures.
"""

import ast
import json
import subprocess
import sys
from pathlib import Path

import installed_aiter
import pytest
from installed_aiter import SOURCE
from support import rows_of

from rocmtune.core import exporting
from rocmtune.core.api import load_linear
from rocmtune.core.formats.aiter import checking, sources
from rocmtune.core.formats.aiter.families import FAMILIES, MOE_RESULTS
from rocmtune.core.kernels.stacks.aiter import fused_moe
from rocmtune.core.session import ranking

needs_source = pytest.mark.skipif(not SOURCE, reason="needs ROCMTUNE_AITER_SOURCE")
ATOM = ["--stack", "atom"]
MOE_LIST = f"""{",".join(FAMILIES["fmoe"].shape)}
48,512,256,8,2,ActivationType.Swiglu,torch.bfloat16,torch.bfloat16,torch.float4_e2m1fn_x2,QuantType.per_1x32,1,0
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
    Path("s.csv").write_text("M,N,K,bias\n32,320,256,True\n24,320,256,True\n128,128,2880,True\n")
    result = cli.tune("s.csv", *ATOM, "--trials", 8)
    assert "1 target(s) are in the stack's tables already; --retune" in result.stderr
    assert 'died of hipblaslt {"solidx": 10}, which is left out' in result.stderr
    session = cli.load()
    assert [target.state for target in session.targets.values()] == ["done", "done", "skipped"]
    # Of -1 and six more, one refused the shape and one killed its worker.
    assert "5 of 7 hipblaslt" in session.discoveries[1].note
    assert {p["solidx"] for p in session.discoveries[1].listed["hipblaslt"][:2]} == {7, 8}
    assert trial_of(session, 1, "hipblaslt", solidx=8).failure_kind == "wrong"
    assert {t.provider for t in session.trials.values() if t.state == "complete"} == {
        *("as_today", "hipblaslt", "asm", "torch", "triton")
    }

    cli("pin", cli.session, trial_of(session, 1, "hipblaslt", solidx=7).id)
    cli("pin", cli.session, session.baseline_of(session.targets[2]).id)
    activation = cli("export", cli.session, "--format", "aiter", "-o", "my table.csv").stdout
    assert activation == f"export AITER_CONFIG_GEMM_BF16='{cli.folder}/my table.csv'\n"
    written = sources.read_tables(["my table.csv"])
    shipped = sources.read_tables([], FAMILIES["bf16"])
    assert len(written.rows) == len({row.key(shipped.family) for row in shipped.rows}) + 2
    assert [f for f in checking.check(written) if f.level == "error"] == []

    # M=24 was kept at its baseline, and would otherwise be padded up to the winner's row.
    program = """from aiter.tuned_gemm import get_GEMM_A16W16_config as row
for m in 32, 24, 20:
    found = row(m, 320, 256, True, "torch.bfloat16", "torch.bfloat16", False, False)
    print(found["libtype"], found["solidx"])"""
    command = ["bash", "-c", f'{activation}exec "$0" -c "$1"', sys.executable, program]
    assert subprocess.check_output(command, text=True) == "hipblaslt 7\ntorch 0\nhipblaslt 7\n"

    exporting.write(cli.load(), "aiter-profile", Path("profile.csv"))
    profile = rows_of(Path("profile.csv").read_text())
    assert len(profile) == 14
    assert {row["us"] for row in profile if row["solidx"] == "8"} == {"-1"}
    with pytest.warns(UserWarning, match="--stack builtin"):
        assert load_linear(cli.session).shapes == []


@pytest.mark.long
def test_every_libtype_of_every_table_passes_the_self_test(cli, aiter):
    # AITER's own MoE tuner runs only on its GPUs.
    is_real = aiter == "from_source"
    cli("doctor", "--device", "cpu", *ATOM, "--selftest", code=int(is_real))
    outcomes = json.loads(Path("rocmtune-selftest.json").read_text())["outcomes"]
    assert [o["subject"] for o in outcomes if o["problem"]] == ["AITER fmoe"] * is_real
    assert {o["subject"] for o in outcomes} == {f"AITER {name}" for name in FAMILIES}
    assert len(outcomes) == 16


@pytest.mark.long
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


def test_moe_takes_the_tuners_profile_as_trials_and_confirms_the_whole_operator(cli, stand_in):
    Path("untuned_fmoe.csv").write_text(MOE_LIST)
    cli.tune("untuned_fmoe.csv", *ATOM)
    session = cli.load()
    standing = ranking.standing(session, session.targets[1])
    assert (standing.best.params["kernelName1"], standing.outcome) == ("good", "faster")
    assert standing.verdict.speedup == pytest.approx(2, rel=0.02)
    assert trial_of(session, 1, "tuner", kernelName1="broken").failure_kind == "wrong"
    assert not (stand_in / "aiter/configs/profile_fmoe.csv").exists()

    written = exporting.write(session, "stack", Path("out"))
    assert written.activation == [f"export AITER_CONFIG_FMOE={cli.folder}/out/tuned_fmoe.csv"]
    shipped, ours = rows_of(Path("out/tuned_fmoe.csv").read_text())
    assert (shipped["token"], ours["token"], ours["block_m"]) == ("1", "64", "32")


@needs_source
def test_the_moe_tuner_has_what_rocmtune_calls():
    script = (Path(SOURCE) / "csrc" / fused_moe.SCRIPT).read_text()
    base = (Path(SOURCE) / "aiter/utility/base_tuner.py").read_text()
    methods = {
        method.name: [argument.arg for argument in method.args.args][1:]
        for text, name in ((base, "TunerCommon"), (script, "FmoeTuner"))
        for node in ast.parse(text).body
        if getattr(node, "name", "") == name
        for method in node.body
        if isinstance(method, ast.FunctionDef)
    }
    assert methods["__init__"] == ["name", "key", "resultList", "description"]
    assert [
        len(methods[n]) for n in ("get_untuned_gemm_list", "run_config", "_clear_op_caches")
    ] == [1, 1, 0]
    assert all(f'"{flag}",' in base for flag in ("-i", "-o", "-o2", "--mp"))
    assert '"e2e_us": us' in script and 'status = "ok"' in script
    assert f"resultList = {list(MOE_RESULTS)}" in ast.unparse(ast.parse(script))
