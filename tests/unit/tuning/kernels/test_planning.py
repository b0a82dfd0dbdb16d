"""Which trials are timed when, what the controls change, and what is exported."""

import pytest
from support.sessions import add_trial, add_verdict, new_session

from rocmtune.core.client.commands import Control
from rocmtune.core.engine import controls
from rocmtune.core.errors import InputError
from rocmtune.core.session import ranking, store
from rocmtune.core.tuning.kernels import planner


def next_step(writer):
    plan = planner.plan(writer.session, writer.session.targets[1], can_propose=False)
    if not plan.steps:
        return plan.state
    return plan.steps[0].stage, sorted(trial.id for trial in plan.steps[0].trials)


def best(writer):
    return ranking.leaderboard_of(writer.session, writer.session.targets[1]).best.id


def apply(writer, verb, trial_id=None, **subject):
    return controls.apply(writer, Control(verb, trial_id, **subject))


@pytest.fixture
def searched(tmp_path):
    """A slow baseline (1), then 14 candidates (2 to 15) from fastest to slowest."""
    writer = new_session(tmp_path)
    add_trial(writer, 500, is_baseline=True)
    for time_us in range(100, 114):
        add_trial(writer, time_us)
    return writer


@pytest.fixture
def finalised(tmp_path):
    writer = new_session(tmp_path, finalists=3)
    add_trial(writer, 100, 100, is_baseline=True)
    add_trial(writer, 80, 85)
    add_trial(writer, 82, 81)
    add_trial(writer, 83, 90)
    add_trial(writer, 84)
    return writer


def test_the_top_ten_and_the_baseline_are_timed_precisely(searched):
    assert next_step(searched) == ("precise", list(range(1, 12)))


@pytest.mark.parametrize("marks", [{"state": "failed"}, {"pruned": True}, {"paused": True}])
def test_a_finalist_that_drops_out_promotes_the_next(searched, marks):
    vars(searched.session.trials[4]).update(marks)
    assert next_step(searched) == ("precise", [1, 2, 3, *range(5, 13)])


def test_a_pin_is_timed_precisely_on_top_of_the_finalists(searched):
    apply(searched, "pin", 15)
    assert next_step(searched) == ("precise", [*range(1, 12), 15])


@pytest.mark.parametrize(("trials", "stage"), [(10, "precise"), (11, "coarse")])
def test_ten_candidates_or_fewer_skip_the_coarse_stage(tmp_path, trials, stage):
    writer = new_session(tmp_path, trials=trials)
    add_trial(writer, is_baseline=True)
    assert next_step(writer) == (stage, [1])


def test_the_precise_winner_is_confirmed_and_only_once_more_if_inconclusive(finalised):
    winner = finalised.session.trials[3]
    assert next_step(finalised) == ("confirm", [1, 3])
    add_verdict(finalised, winner, "inconclusive")
    assert next_step(finalised) == ("confirm", [1, 3])
    add_verdict(finalised, winner, "inconclusive", repeat=1)
    assert next_step(finalised) == "done"


@pytest.mark.parametrize(
    ("outcome", "expected"), [("faster", 3), ("tie", 1), ("slower", 1), ("inconclusive", 1)]
)
def test_only_a_confirmed_win_replaces_the_baseline(finalised, outcome, expected):
    add_verdict(finalised, finalised.session.trials[3], outcome)
    assert best(finalised) == expected


def test_a_verdict_is_never_lent_to_the_runner_up(finalised):
    add_verdict(finalised, finalised.session.trials[3], "faster")
    apply(finalised, "prune", 3)
    standing = ranking.leaderboard_of(finalised.session, finalised.session.targets[1])
    assert (standing.best.id, standing.outcome, standing.confirmed_speedup) == (2, "unconfirmed", 1)
    controls.undo(finalised)
    assert (best(finalised), next_step(finalised)) == (3, "done")


def test_the_fastest_pin_is_exported_and_outlasts_a_rule(finalised):
    add_verdict(finalised, finalised.session.trials[3], "faster")
    apply(finalised, "pin", 4)
    apply(finalised, "pin", 2)
    apply(finalised, "prune", rule="block_m>0")
    assert (best(finalised), next_step(finalised)) == (2, ("confirm", [1, 2]))
    apply(finalised, "prune", 2)
    assert best(finalised) == 4


def test_undo_walks_back_through_every_mark_after_a_restart(finalised):
    for verb in ("pin", "prune", "pause"):
        apply(finalised, verb, 2)
    finalised.close()
    reopened, seen = store.Writer(finalised.session.folder), []
    for _ in range(3):
        controls.undo(reopened)
        trial = store.load(reopened.session.folder).trials[2]
        seen.append((trial.pinned, trial.pruned, trial.paused))
    assert seen == [(False, True, False), (True, False, False), (False, False, False)]
    with pytest.raises(InputError, match="nothing to undo"):
        controls.undo(reopened)


@pytest.mark.parametrize(
    ("control", "message"),
    [
        (Control("pin", 6), "gave a wrong result"),
        (Control("pin", 99), "there is no trial 99; they are numbered 1 to 6"),
        (Control("pause", target_id=2), "there is no target 2"),
        (Control("prune"), "the session cannot be pruned"),
        (Control("prune", rule="blok_m=16"), "no candidate has a parameter 'blok_m'"),
        (Control("prune", rule="block_m=17"), "holds for no candidate; block_m can be 16, 32"),
        (Control("prune", rule="provider=trition"), "provider can be vendor, cpu"),
        (Control("prune", rule="block_m>big"), "needs a number"),
        (Control("prune", rule="block_m=16 or else"), "is not a rule"),
    ],
)
def test_a_refused_control_says_why_and_records_nothing(finalised, control, message):
    add_trial(finalised, state="failed", failure_kind="wrong", failure="3 elements are wrong")
    with pytest.raises(InputError, match=message):
        controls.apply(finalised, control)
    assert not store.load(finalised.session.folder).actions


def test_a_paused_target_that_is_owed_trials_is_held_not_done(finalised):
    add_verdict(finalised, finalised.session.trials[3], "faster")
    apply(finalised, "pause", target_id=1)
    target = finalised.session.targets[1]
    assert planner.plan(finalised.session, target, can_propose=False).state == "done"
    assert planner.plan(finalised.session, target, can_propose=True) == planner.Plan("held")


def test_pinning_a_trial_that_the_budget_skipped_runs_it(finalised):
    skipped = add_trial(finalised, state="skipped")
    apply(finalised, "pin", skipped.id)
    assert next_step(finalised) == ("coarse", [skipped.id])
