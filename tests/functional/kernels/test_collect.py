"""Timing a model's kernels and collectives for the performance database."""

import os

import pytest
from support import installed_aiter
from support.commands import rows_of
from support.estimates import SPARSE, TINY, folder_of

from rocmtune.core.api import load_kernels
from rocmtune.core.estimate import database
from rocmtune.core.estimate.collection import Collection
from rocmtune.core.estimate.database import KernelRow
from rocmtune.core.tuning.kernels.start import work_to_collect

pytestmark = pytest.mark.usefixtures("quiet_machine")

FEW = ["--tokens", "4", "--contexts", "32", "--device", "cpu", "--set", "warmup_ms=0"]
ALWAYS_WAITING = """
from rocmtune.core.measure import cpu_waits
cpu_waits.WaitCounters.waited_since_us = lambda now, before: 1e9
"""


def stored():
    return database.read(database.usual_path(), KernelRow)


def test_a_models_kernels_and_its_all_reduce_are_timed_once(cli):
    command = "collect", folder_of(TINY), "--tp", "2", "--session", cli.session, *FEW
    cli(*command)
    session, rows = cli.load(), stored()
    assert [trial.state for trial in session.trials.values()] == ["complete"] * len(rows)
    assert {row.family for row in rows} == {"gemm", "attention", "rms_norm", "all_reduce"}
    sizes = {(row.family, row.sizes) for row in rows}
    assert {("gemm", "4x192x128"), ("gemm", "4x128x64"), ("all_reduce", "2x1024")} <= sizes
    assert all(row.hardware.startswith("CPU") and "torch" in row.software for row in rows)
    assert sorted(row.time_us for row in rows) == sorted(
        trial.metrics["time_us"] for trial in session.trials.values()
    )
    cli(*command)
    assert len(cli.load().trials) == len(stored()) == len(rows)


def test_disturbed_timings_are_counted_and_the_same_command_takes_them_again(
    cli, tmp_path, monkeypatch
):
    command = "collect", folder_of(TINY), "--only", "gemm", "--session", cli.session, *FEW
    (tmp_path / "busy").mkdir()
    (tmp_path / "busy/sitecustomize.py").write_text(ALWAYS_WAITING)
    with monkeypatch.context() as busy:
        busy.setenv("PYTHONPATH", str(tmp_path / "busy"), prepend=os.pathsep)
        assert "(4 disturbed, which the same command takes again)" in cli(*command).stdout
    assert stored() == []
    assert "disturbed" not in cli(*command).stdout
    assert len(stored()) == 4


def test_the_other_collectives_give_right_results_between_real_ranks(cli):
    names = [f"{n}:ranks=2,bytes=4096" for n in ("all_gather", "reduce_scatter", "all_to_all")]
    cli.tune(*names)
    assert [row["state"] for row in cli.export("best")] == ["complete"] * 3
    assert load_kernels(cli.session).linear.shapes == []


def test_under_a_stack_it_is_the_stacks_kernel_that_is_timed(cli, tmp_path, monkeypatch):
    installed_aiter.install("stand_in", tmp_path / "site", monkeypatch)
    cli("collect", folder_of(TINY), "--only", "gemm", "--stack", "atom", *FEW)
    assert [row.stack for row in stored()] == ["atom"] * 4


@pytest.mark.parametrize(("cache", "count"), [("cold", 1), ("warm", 0)])
def test_tuning_feeds_it_the_baselines_that_were_timed_as_a_server_meets_them(cli, cache, count):
    cli.tune(cli.shapes(), "--trials", 2, "--cache", cache)
    assert [row.time_us for row in stored()] == [cli.load().trials[1].metrics["time_us"]] * count


def test_what_cannot_be_timed_is_named():
    wanted = Collection((2,), (4,), (32,), weights="fp4", ep=True)
    work = work_to_collect([folder_of(SPARSE)], wanted, "builtin")
    assert any("moe fp4 are left out" in note for note in work.notes)
    assert [target.family for target in work.targets[-2:]] == ["all_reduce", "all_to_all"]


def test_a_model_without_such_kernels_is_bad_input(cli):
    result = cli("collect", folder_of(TINY), "--only", "moe", *FEW, code=2)
    assert "no kernel of those kinds" in result.stderr and not rows_of(result.stdout)
