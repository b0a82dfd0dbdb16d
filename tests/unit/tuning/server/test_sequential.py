"""A confirmation takes the pairs that its gain needs, and looking after each costs no safety."""

import random

import pytest
import server_verdicts as model
from support.servers import command_of, launch_of
from support.simulated_server import LAUNCH_S, carry_on, simulate

from rocmtune.core.session.settings import Settings
from rocmtune.core.tuning.server import server_verdict
from rocmtune.core.tuning.server.budget import Budget
from rocmtune.core.tuning.server.sequential import SequentialTest

ONE_RIVAL = {"space": {"aiter": [1]}}


def pairs_launched(session):
    return sum(each.stage == "confirm" for each in session.launches.values()) / 2


@pytest.mark.parametrize("most_pairs", [3, 4, 5, 10, 400])
def test_the_looks_share_exactly_the_risk(most_pairs):
    test = SequentialTest(0.05, most_pairs, 0.01)
    alphas = [test.alpha_at(pairs) for pairs in range(2, most_pairs + 1)]
    assert sum(alphas) == pytest.approx(0.05) and min(alphas) > 0


@pytest.mark.parametrize("noise", [model.log_normal(0.05), model.with_slow_launches])
def test_under_a_twentieth_of_sessions_prove_a_gain_that_is_only_the_margin(noise):
    assert 0 < model.false_gains(model.sequential, noise, Settings().margin, 800) < 0.05


def test_large_gains_and_hopeless_ones_end_early_and_close_calls_get_the_pairs():
    none, close, large = (
        model.cost(model.sequential, model.log_normal(0.01), gain, 200) for gain in (0, 0.03, 0.35)
    )
    assert large[0] == 1 and large[1] < 3
    assert none[0] < 0.02 and none[1] < 4
    assert close[0] > 0.7 and close[1] > 6


@pytest.mark.parametrize("pairs", [3, 10])
def test_the_smallest_detectable_gain_is_detected_about_four_times_in_five(pairs):
    gain = SequentialTest.of(Settings()).detectable_gain(0.02, pairs)
    noise = model.log_normal(0.02)
    ends = [
        model.sequential(model.pairs_of(noise(random.Random(seed)), gain), 0) for seed in range(300)
    ]
    assert 0.7 < sum(is_proven and n <= pairs for is_proven, n in ends) / len(ends) < 0.9


@pytest.mark.parametrize(("confirm_pairs", "confirm_rounds"), [(3, 1), (3, 2), (5, 2)])
def test_the_settings_bound_the_pairs_of_a_call_that_stays_close(confirm_pairs, confirm_rounds):
    most = confirm_pairs * confirm_rounds
    settings = Settings(confirm_pairs=confirm_pairs, confirm_rounds=confirm_rounds)
    ratios = ((1.05 + 0.042 * (-1) ** index, 1.0) for index in range(99))
    test, sides = SequentialTest.of(settings), ([], [])
    for ratio in ratios:
        for side, speed in zip(sides, ratio, strict=True):
            side.append(launch_of(1, {1: {"tok_s_per_gpu": speed}}))
        if len(sides[0]) > 1:
            verdict = server_verdict.judge(model.RUN, *sides, test)
            if not server_verdict.deserves_another_pair(verdict, test):
                break
    assert verdict.pairs == most


def test_a_leader_that_was_only_lucky_gives_way_to_the_next_after_three_pairs(tmp_path):
    lucky = iter([2, 2])

    def speed(by_role):
        return {2048: lambda: next(lucky, 0.9), 4096: lambda: 1.4}.get(
            by_role["max_batched_tokens"], lambda: 1
        )()

    space = {"space": {"max_batched_tokens": [2048, 4096]}}
    first, second = simulate(tmp_path, speed, 0.02, space).session.verdicts.values()
    assert first.outcome != "faster" and first.pairs == 3 and second.outcome == "faster"
    assert second.alpha == SequentialTest.of(Settings(), 1).alpha_at(second.pairs)


def test_time_is_kept_for_the_pairs_that_the_leaders_gain_needs(tmp_path):
    def pairs_kept_for(factor):
        writer = simulate(
            tmp_path / str(factor), lambda by_role: factor ** by_role["aiter"], 0.001, ONE_RIVAL
        )
        return Budget.of(writer.session, writer.session.server_target).pairs

    assert pairs_kept_for(1.35) == 3 and pairs_kept_for(1.045) > 5


def test_a_confirmation_that_time_has_cut_goes_on_with_the_pairs_that_it_has(tmp_path):
    def speed(by_role):
        return 1.15 ** by_role["aiter"]

    writer = simulate(tmp_path, speed, 0.03, ONE_RIVAL, time_s=9 * LAUNCH_S + 1)
    session = writer.session
    assert (session.verdicts[2].outcome, session.verdicts[2].pairs) == ("inconclusive", 3)
    session.run.settings = session.settings.overridden({"time_s": 99 * LAUNCH_S})
    carry_on(writer, speed, 0.03)
    assert session.verdicts[2].outcome == "faster"
    assert session.verdicts[2].pairs == pairs_launched(session) > 3


def test_two_pairs_do_not_excuse_a_server_that_may_serve_fewer_tokens():
    run = command_of("any {port}", search={"objective": "tok_s_per_user"}).run

    def launches(per_user, totals):
        return [launch_of(2, {4: {"tok_s_per_user": per_user, "output_tok_s": t}}) for t in totals]

    test = SequentialTest.of(Settings())
    verdict = server_verdict.judge(run, launches(2, [0.5, 0.55]), launches(1, [1, 1]), test)
    assert verdict.outcome == "inconclusive" and server_verdict.deserves_another_pair(verdict, test)
