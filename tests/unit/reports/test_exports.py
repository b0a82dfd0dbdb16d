import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.commands import rows_of
from support.sessions import add_trial, add_verdict, new_session

from rocmtune.core.api import InputError, load_linear
from rocmtune.core.hardware import identity
from rocmtune.core.io.csv_table import as_csv
from rocmtune.core.reports import export_formats
from rocmtune.core.session import ranking

PARAMS = {"layout": "kn", "compute": "fp32", "blocks": 2, "threads": 1}


@pytest.fixture
def writer(tmp_path):
    """Four targets: a confirmed win, a tie, a failure, and one that is pruned."""
    shapes = [(4, 32, 64, "bf16", True), (8, 32, 64), (9, 32, 64), (10, 32, 64)]
    writer = new_session(tmp_path / "session", shapes, identity.inspect("cpu")[0])
    for target_id, outcome in ((1, "faster"), (2, "tie")):
        add_trial(writer, 12, 12, target_id=target_id, is_baseline=True)
        add_verdict(writer, add_trial(writer, 10, 10, target_id=target_id, params=PARAMS), outcome)
    failed, pruned = writer.session.targets[3], writer.session.targets[4]
    failed.state, failed.failure, pruned.pruned = "failed", "out of memory", True
    writer.save(failed, pruned)
    return writer


def exported(writer, format_name="best"):
    export_formats.write(writer.session, format_name, Path("best.csv"))
    return Path("best.csv")


def ran_torchs_own(linear, *arguments):
    with torch.profiler.profile() as profile:
        result = linear(*arguments)
    torch.testing.assert_close(result, torch.nn.functional.linear(*arguments), rtol=0.02, atol=0.1)
    return any(event.name == "aten::linear" for event in profile.events())


def operands(m):
    return [torch.randn(*shape, dtype=torch.bfloat16) for shape in ((m, 64), (32, 64), (32,))]


def test_best_has_a_row_per_target_and_unknowns_are_empty(writer):
    columns = ("trial", "state", "time_us", "verdict", "challenger", "failure")
    assert [[row[c] for c in columns] for row in rows_of(exported(writer).read_text())] == [
        ["2", "complete", "10.0", "faster", "2", ""],
        ["3", "complete", "12.0", "tie", "4", ""],
        ["", "failed", "", "", "", "out of memory"],
    ]


def test_the_times_beside_a_verdict_are_the_confirmations(tmp_path):
    writer = new_session(tmp_path / "session")
    add_trial(writer, 30, 30, is_baseline=True)
    add_verdict(writer, add_trial(writer, 21, 21), "faster", 1.1)
    add_verdict(writer, add_trial(writer, 20, 20), "faster", 1.2)
    add_trial(writer, 25)
    columns = ("stage", "time_us", "baseline_time_us", "speedup")
    trials, [best] = (rows_of(exported(writer, name).read_text()) for name in ("trials", "best"))
    assert [[row[c] for c in columns] for row in trials] == [
        ["confirm", "12.0", "12.0", ""],
        ["confirm", "10.0", "11.0", "1.1"],
        ["confirm", "10.0", "12.0", "1.2"],
        ["coarse", "25.0", "30.0", ""],
    ]
    assert [best[c] for c in columns] == ["confirm", "10.0", "12.0", "1.2"]
    assert best["challenger_time_us"] == "10.0"


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        ("=1+1", "'=1+1"),
        (" \t@SUM(A1)", "'@SUM(A1)"),
        ("-2+3", "'-2+3"),
        ("a;+cmd", "a;'+cmd"),
        ("a\r\n=b\x1b[2J", "a | =b\ufffd[2J"),
        (-2.5, "-2.5"),
    ],
)
def test_text_cannot_become_a_formula(value, cell):
    assert rows_of(as_csv(["text"], [{"text": value}])) == [{"text": cell}]


def test_an_export_cannot_replace_the_store(writer):
    with pytest.raises(InputError, match="part of a session"):
        export_formats.write(writer.session, "best", writer.session.folder / "session.db")


def test_an_export_cannot_replace_the_input(writer):
    Path("shapes.csv").write_text("M,N,K\n4,32,64\n")
    with pytest.raises(InputError, match="an input of this session"):
        export_formats.write(writer.session, "best", Path("shapes.csv"))


@pytest.mark.parametrize("from_session", [False, True])
def test_only_confirmed_wins_are_dispatched_and_only_on_their_own_shape(writer, from_session):
    linear = load_linear(writer.session.folder if from_session else exported(writer))
    x, weight, bias = operands(4)
    assert linear.shapes == [(4, 32, 64, "bf16", True)]
    assert not ran_torchs_own(linear, x, weight, bias)
    assert not ran_torchs_own(linear, x.view(2, 2, 64), weight, bias)
    assert ran_torchs_own(linear, x, weight)
    assert ran_torchs_own(linear, *operands(8)[:2])
    assert ran_torchs_own(linear, x.t().contiguous().t(), weight, bias)
    assert ran_torchs_own(linear, x, weight.requires_grad_(), bias)


def test_a_weight_that_changes_is_packed_again(writer):
    linear = load_linear(exported(writer))
    x, weight, bias = operands(4)
    linear(x, weight, bias)
    assert not ran_torchs_own(linear, x, weight.neg_(), bias)
    weight.data.copy_(operands(4)[1])
    assert not ran_torchs_own(linear, x, weight, bias)


def test_winners_from_other_hardware_are_not_used(writer):
    writer.session.run.environment = replace(writer.session.run.environment, name="Another CPU")
    linear = load_linear(exported(writer))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert ran_torchs_own(linear, *operands(4))
    assert any("device was Another CPU" in str(warning.message) for warning in caught)


def test_a_wrong_or_edited_file_is_refused(writer):
    with pytest.raises(InputError, match="--format best"):
        load_linear(exported(writer, "trials"))
    path = exported(writer)
    path.write_text(path.read_text().replace('""blocks"": 2', '""blocks"": 3'))
    with pytest.raises(InputError, match=r"line 2: .* is not a cpu candidate"):
        load_linear(path)(*operands(4))


def test_a_newer_leader_that_is_not_confirmed_leaves_the_proven_winner(tmp_path):
    writer = new_session(tmp_path)
    add_trial(writer, 20, 20, is_baseline=True)
    add_verdict(writer, proven := add_trial(writer, 15, 15), "faster")
    add_verdict(writer, leader := add_trial(writer, 14, 14), "slower", 0.8)
    target = writer.session.targets[1]
    assert ranking.leaderboard_of(writer.session, target).replacement is proven
    add_verdict(writer, leader, "faster", 1.4)
    assert ranking.leaderboard_of(writer.session, target).replacement is leader
