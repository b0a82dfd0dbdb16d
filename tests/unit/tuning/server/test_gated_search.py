"""A search with an accuracy gate keeps a lossy setting only if it passes, and loses no other."""

import pytest
from support.commands import rows_of
from support.gates import sums
from support.simulated_server import carry_on, simulate

from rocmtune.core.errors import InputError
from rocmtune.core.reports import export_formats
from rocmtune.core.serving.accuracy import gate_table
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import ranking
from rocmtune.core.tuning.server import gate_checks
from rocmtune.core.tuning.server.view import ServerView

KV, AITER, INT4 = "--kv-cache-dtype", "VLLM_ROCM_USE_AITER", "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION"
SPACE = {KV: ["fp8"], AITER: [1], INT4: ["INT4"]}


def has_fp8(by_role):
    return by_role["kv_dtype"] == "fp8"


def has_int4(by_role):
    return by_role["quantised_all_reduce"] == "INT4"


def speed(by_role):
    return 1.3 ** has_fp8(by_role) * 1.2 ** (by_role["aiter"] == 1) * 1.1 ** has_int4(by_role)


def gated_search(folder, max_loss="2%", space=SPACE, seed=0, **faults):
    tables = {"accuracy": {"questions": sums(), "max_loss": max_loss}, "space": space}
    return simulate(folder, speed, tables=tables, faults=faults, seed=seed)


def winner_of(writer):
    target = writer.session.server_target
    best = ranking.leaderboard_of(writer.session, target).best
    return set(ServerCommand(target.server).changes(best.params))


def scorings(writer):
    return sum(launch.score is not None for launch in writer.session.launches.values())


def test_lossy_settings_that_hold_the_score_win_and_every_output_gives_both_scores(tmp_path):
    # Their tokens differ from the baseline's, which only the gate may excuse.
    writer = gated_search(tmp_path, lies=has_fp8, forgets=lambda by_role: 5 * has_fp8(by_role))
    assert winner_of(writer) == {KV, AITER, INT4} and scorings(writer) == 2
    both = "79.5% (76.9 to 81.9) against the baseline's 80.0% (77.4 to 82.4)"
    assert both in export_formats.text_of(writer.session, "script")
    assert both in export_formats.text_of(writer.session, "markdown")
    assert both in ServerView(writer.session).status_text()
    [row] = rows_of(export_formats.text_of(writer.session, "best"))
    assert (row["accuracy_verdict"], row["accuracy"]) == ("passed", "0.795")
    assert float(row["accuracy_loss_low"]) < 0.005 < float(row["accuracy_loss_high"]) < 0.02


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(("is_harmful", "kept"), [(has_fp8, INT4), (has_int4, KV)])
def test_the_default_space_keeps_all_but_the_harmful_setting(tmp_path, is_harmful, kept, seed):
    writer = gated_search(tmp_path, space={}, seed=seed, forgets=lambda r: 60 * is_harmful(r))
    assert winner_of(writer) == {AITER, kept}
    assert scorings(writer) <= 4


def test_a_loss_that_is_not_ruled_out_does_not_pass(tmp_path):
    writer = gated_search(tmp_path, forgets=lambda r: 15 * (has_fp8(r) or has_int4(r)))
    assert winner_of(writer) == {AITER}
    verdicts = {t.accuracy.outcome for t in writer.session.trials.values() if t.accuracy}
    assert verdicts == {"inconclusive"}


def test_a_corrupting_setting_does_not_get_through_beside_a_lossy_one(tmp_path):
    writer = gated_search(tmp_path, lies=lambda by_role: by_role["aiter"] == 1)
    assert winner_of(writer) == {KV, INT4}


def test_a_server_that_cannot_be_scored_does_not_win(tmp_path):
    writer = gated_search(tmp_path, fails=lambda step: step.stage == "score" and "replies")
    assert winner_of(writer) == {AITER}


def test_a_space_with_nothing_lossy_is_never_scored(tmp_path):
    writer = gated_search(tmp_path, space={AITER: [1], KV: ["default"], INT4: ["default"]})
    assert winner_of(writer) == {AITER} and scorings(writer) == 0


@pytest.mark.parametrize(
    ("before", "after", "winner"), [(0.02, 0.1, {KV, AITER, INT4}), (0.1, 0.02, {AITER, INT4})]
)
def test_another_max_loss_judges_the_stored_scores_again(tmp_path, before, after, winner):
    def forgets(by_role):
        return 40 * has_fp8(by_role)

    writer = gated_search(tmp_path, max_loss=before, forgets=forgets)
    assert winner_of(writer) == winner ^ {KV}
    target = writer.session.server_target
    gate_checks.adopt(writer, target, target.server.accuracy.model_copy(update={"max_loss": after}))
    carry_on(writer, speed, forgets=forgets)
    assert winner_of(writer) == winner


def test_a_pass_on_other_questions_no_longer_counts(tmp_path):
    writer = gated_search(tmp_path)
    target = writer.session.server_target
    sums(1200)
    assert gate_checks.adopt(writer, target, gate_table.as_it_is_now(target.server.accuracy))
    assert not winner_of(writer) & {KV, INT4}
    carry_on(writer, speed)
    assert winner_of(writer) == {KV, AITER, INT4} and scorings(writer) == 4


def test_the_gate_cannot_be_taken_from_lossy_results(tmp_path):
    session = gated_search(tmp_path).session
    without = session.server_target.server.model_copy(update={"accuracy": None})
    with pytest.raises(InputError, match="only its accuracy gate may judge"):
        gate_checks.gate_after(session, without)
