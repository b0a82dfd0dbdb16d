"""The gate's statistics: a published interval, and error rates that are summed exactly."""

import numpy as np
import pytest
from scipy import special, stats
from support.gates import score_on

from rocmtune.core.serving.accuracy import noninferiority
from rocmtune.core.session.accuracy import Gate, Score

GATE, ALPHA = Gate(questions="sums.jsonl", count=1000), 0.05


def chance_of_a_pass(count, lose_rate, gain_rate, max_loss=0.02):
    """Sums the probability of every count of lost and gained questions that passes."""
    total = 0.0
    for gained in range(int(stats.binom.isf(1e-7, count, gain_rate)) + 1):
        lost = gained
        while noninferiority.paired_loss(lost, gained, count, ALPHA).high < max_loss:
            lost += 1
        while lost >= 0 and noninferiority.paired_loss(lost, gained, count, ALPHA).high >= max_loss:
            lost -= 1
        at_most = stats.binom.cdf(lost, count - gained, lose_rate / (1 - gain_rate))
        total += stats.binom.pmf(gained, count, gain_rate) * at_most
    return total


@pytest.mark.parametrize(("lost", "gained", "count"), [(12, 5, 200), (0, 3, 40), (30, 0, 90)])
def test_each_bound_is_where_the_likelihoods_score_test_begins_to_reject(lost, gained, count):
    found = noninferiority.paired_loss(lost, gained, count, ALPHA)
    for loss in (found.low, found.high):
        gain_rates = np.linspace(max(0, -loss), (1 - loss) / 2, 400_001)
        cells = (gain_rates + loss, gain_rates, np.maximum(0, 1 - 2 * gain_rates - loss))
        counts = (lost, gained, count - lost - gained)
        likelihood = sum(special.xlogy(n, rate) for n, rate in zip(counts, cells, strict=True))
        variance = 2 * gain_rates[np.argmax(likelihood)] + loss - loss**2
        z = (lost - gained - count * loss) / np.sqrt(count * variance)
        assert abs(z) == pytest.approx(1.96, abs=0.002)


@pytest.mark.parametrize("count", [200, 500, 1319])
@pytest.mark.parametrize("gain_rate", [0.0, 0.01, 0.04])
def test_a_change_that_loses_the_allowed_share_passes_about_one_time_in_40(count, gain_rate):
    assert chance_of_a_pass(count, gain_rate + 0.02, gain_rate) < 0.03


def test_the_advised_number_of_questions_passes_a_harmless_change_four_times_in_five():
    count = noninferiority.questions_needed(0.02, 0.05, ALPHA)
    assert chance_of_a_pass(count, 0.025, 0.025) == pytest.approx(0.8, abs=0.02)
    advised = noninferiority.chance_to_pass(500, 0.02, 0.05, ALPHA)
    assert chance_of_a_pass(500, 0.025, 0.025) == pytest.approx(advised, abs=0.03)


def test_the_risks_of_any_number_of_servers_add_up_to_less_than_one_in_20():
    assert sum(noninferiority.alpha_for(0.95, before) / 2 for before in range(30)) < 0.05


@pytest.mark.parametrize(
    ("lost", "gained", "outcome"),
    [(0, 0, "passed"), (20, 20, "passed"), (15, 0, "inconclusive"), (40, 0, "failed")],
)
def test_only_a_loss_that_is_ruled_out_passes(lost, gained, outcome):
    verdict = noninferiority.compare(score_on(GATE, lost, gained), score_on(GATE), GATE, ALPHA)
    assert (verdict.outcome, verdict.loss.value) == (outcome, (lost - gained) / 1000)
    assert (verdict.questions_needed is not None) == (outcome == "inconclusive")


def test_a_scores_interval_is_wilsons():
    expected = stats.binomtest(800, 1000).proportion_ci(method="wilson")
    found = noninferiority.estimate(score_on(GATE), ALPHA)
    assert (found.low, found.high) == pytest.approx(tuple(expected))


def test_a_question_that_only_the_candidate_could_not_be_asked_is_lost():
    answered = dict(list(score_on(GATE).outcomes.items())[50:])
    ours = Score(value=750 / 950, outcomes=answered)
    assert noninferiority.compare(ours, score_on(GATE), GATE, ALPHA).loss.value == 0.05


def test_totals_give_newcombes_interval():
    # This is the first example of Newcombe, Statistics in Medicine 17 (1998), by his method 10.
    ours, baseline = Score(value=48 / 80, count=80), Score(value=56 / 70, count=70)
    loss = noninferiority.compare(ours, baseline, GATE, ALPHA).loss
    assert (loss.low, loss.high) == pytest.approx((0.0524, 0.3339), abs=1e-4)


@pytest.mark.parametrize(
    ("baseline", "chance", "reason"),
    [
        (score_on(GATE, lost=790), 0, "too close to zero"),
        (score_on(GATE, lost=530), 0.25, "too close to the 25% of guessing"),
        (Score(value=0.8, count=1000), 0, "even an equal score leaves"),
        (Score(value=0.8, stderr=0.011), 0, "even an equal score leaves"),
        (Score(value=1, outcomes={str(n): 1 for n in range(188)}), 0, "at least 189 questions"),
    ],
)
def test_a_baseline_that_can_judge_nothing_is_named_and_passes_nothing(baseline, chance, reason):
    gate = GATE.model_copy(update={"chance": chance})
    assert reason in noninferiority.why_useless(baseline, gate, ALPHA)
    assert not noninferiority.compare(baseline, baseline, gate, ALPHA).has_passed
