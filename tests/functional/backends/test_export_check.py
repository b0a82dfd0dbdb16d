"""An export is tried by the stack's layer in a new process, on the stand-ins for AITER and vLLM."""

import os
from pathlib import Path

import pytest
from support import installed_aiter
from support.commands import rows_of
from support.sessions import add_trial, add_verdict, new_session

from rocmtune.core.backends import stack_exports
from rocmtune.core.backends.aiter import fused_moe
from rocmtune.core.backends.aiter.tables.kinds import TABLE_KINDS
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.hardware import stacks
from rocmtune.core.measure import probe_runner
from rocmtune.core.session import ranking
from rocmtune.core.session.records import Discovery
from rocmtune.core.tuning.kernels import export_check
from rocmtune.core.workers.jobs import CandidateError

BF16 = {"bias": "False", "dtype": "torch.bfloat16", "outdtype": "torch.bfloat16"}
BF16 |= {"scaleAB": "False", "bpreshuffle": "False", "gfx": "gfx950", "cu_num": "256"}
EXPORT = "export", "session", "--format", "aiter", "-o", "t.csv"


@pytest.fixture
def site(tmp_path, monkeypatch):
    installed_aiter.install("stand_in", tmp_path / "site", monkeypatch, "vllm")
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    return tmp_path / "site"


def session_with(winners, *, pinned=False, n=320):
    """By M, whether hipBLASLt's fast solution was confirmed for vLLM's layer."""
    environment, _ = stacks.with_stack(probe_runner.detect("cpu"), "vllm")
    writer = new_session(
        Path("session"),
        [(m, n, 256) for m in winners],
        environment,
        cache="warm",
        warmup_ms=1,
        bundle=1,
    )
    for number, (m, has_won) in enumerate(winners.items(), start=1):
        key = BF16 | {"M": str(m), "N": str(n), "K": "256"}
        spec = {"table": "bf16", "stack": "vllm", "is_watched": True}
        facts = {"family": "bf16", "key": key, "base": "", "today": None}
        writer.save(Discovery(target_id=number, consumer="aiter", spec=spec, facts=facts))
        add_trial(writer, 2000, 2000, target_id=number, is_baseline=True)
        rival = {"provider": "hipblaslt", "params": {"solidx": 7}, "pinned": pinned}
        trial = add_trial(writer, 1000, 1000, target_id=number, **rival)
        add_verdict(writer, trial, "faster" if has_won else "tie")
    return writer.session


def exported_counts():
    return [int(row["M"]) for row in rows_of(Path("t.csv").read_text()) if row["solidx"] == "7"]


def test_the_counts_that_are_checked_are_those_that_get_a_winners_row(site):
    session = session_with({16: True, 24: False, 32: True, 48: True, 64: True, 8192: True}, n=8192)
    reach = stack_exports.export_of(session, "aiter", Path("out")).nearby_counts
    assert {session.targets[id].spec["M"]: counts() for id, counts in reach.items()} == {
        16: [9, 15],
        32: [17, 24, 31],
        48: [33, 47],
        64: [49, 63],
        8192: [4097, 16384],
    }


@pytest.mark.parametrize(
    ("variable", "cause"),
    [("FAST_KERNEL_STALLS_AT_M", "as long with it at M=17"), ("FAST_KERNEL_ERRS_AT_M", "at M=17")],
)
def test_a_winner_that_is_slower_or_wrong_between_two_counts_is_left_out(
    cli, site, monkeypatch, variable, cause
):
    monkeypatch.setenv("SLOW_KERNEL_S", "0.005")
    monkeypatch.setenv(variable, "17")
    session_with({32: True, 64: True})
    said = cli(*EXPORT).stderr
    assert exported_counts() == [64]
    assert "is left out" in said and cause in said and stack_exports.UNCHECKED not in said

    Path("t.csv").unlink()
    cli(*EXPORT, "--no-check")
    assert exported_counts() == [32, 64]


def test_a_pin_that_is_wrong_stops_the_export(site, monkeypatch):
    monkeypatch.setenv("FAST_KERNEL_ERRS_AT_M", "32")
    with pytest.raises(RocmtuneError, match=r"nothing is exported: trial 2 .* prune it"):
        export_check.hold_back_failures(session_with({32: True}, pinned=True), "stack", print)


def test_a_winner_that_the_stacks_layer_does_not_run_is_left_out(site):
    # The stand-in has a kernel of its own for so small an M, as vLLM has.
    session = session_with({2: True})
    [warning] = export_check.hold_back_failures(session, "aiter", print)
    assert "did not take the winner" in warning
    assert ranking.leaderboard_of(session, session.targets[1]).replacement is None


def test_on_another_setup_the_export_is_written_and_says_that_it_is_unchecked(
    cli, site, monkeypatch
):
    session_with({32: True})
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "0")
    said = cli(*EXPORT).stderr
    assert stack_exports.UNCHECKED in said and "VLLM_ROCM_USE_AITER was 1, is 0" in said
    assert exported_counts() == [32] and TABLE_KINDS["bf16"].variable not in os.environ


def test_a_session_cannot_name_modules_for_the_check_to_load(site):
    session = session_with({32: True})
    session.discoveries[1].facts["built_in"] = "/theirs"
    [warning] = export_check.hold_back_failures(session, "aiter", print)
    assert warning == f"{stack_exports.UNCHECKED}: it was tuned with AITER_JIT_DIR=/theirs"


def test_a_moe_key_that_is_not_plain_never_reaches_aiters_script():
    key = dict.fromkeys(TABLE_KINDS["fmoe"].shape, "1") | {"act_type": "ActivationType.Silu or f()"}
    with pytest.raises(CandidateError, match="no value of AITER's"):
        fused_moe._list_of(key)
