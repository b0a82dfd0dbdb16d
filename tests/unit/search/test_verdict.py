import random

import pytest

from rocmtune.core.search import verdict
from rocmtune.core.session.settings import Settings


def outcome(speedup, noise, seed=0, pairs=40, alpha=0.05, **options):
    """Samples with skewed noise, rare stalls, and a drift that both sides share."""
    generator = random.Random(seed)

    def sample(time_us, index):
        stall = 5 if generator.random() < 0.03 else 1
        return time_us * (1 + index / pairs) * generator.lognormvariate(0, noise) * stall

    ours, theirs = ([sample(t, index) for index in range(pairs)] for t in (100 / speedup, 100))
    return verdict.judge(1, ours, theirs, alpha=alpha, margin=0.01, **options).outcome


@pytest.mark.parametrize(
    ("speedup", "noise", "expected"),
    [
        (1.05, 0.005, "faster"),
        (1.005, 0.001, "tie"),
        (1.0, 0.001, "tie"),
        (0.95, 0.005, "slower"),
        (1.02, 0.2, "inconclusive"),
    ],
)
def test_outcomes(speedup, noise, expected):
    assert outcome(speedup, noise) == expected


def test_a_metric_to_maximise_turns_the_verdict_round():
    assert outcome(1.05, 0.005, maximize=True) == "slower"


def test_the_interval_is_the_sign_tests():
    # Tables give the 6th and 15th of 20 values for 95%.
    found = verdict.judge(1, [1.0] * 20, [float(i) for i in range(1, 21)], alpha=0.05, margin=0)
    assert (found.speedup_low, found.speedup, found.speedup_high) == (6, 10.5, 15)


def test_too_few_pairs_prove_nothing():
    assert outcome(3.0, 0.001, pairs=5) == "inconclusive"
    assert verdict.fewest_pairs(0.05) == 9


def test_a_session_of_156_equal_pairs_rarely_claims_any_gain():
    def sessions_with_a_gain(alpha):
        return sum(
            any(outcome(1.0, 0.1, f"{session} {i}", alpha=alpha) == "faster" for i in range(156))
            for session in range(20)
        )

    assert sessions_with_a_gain(verdict.alpha_for(Settings(), 156)) <= 1
    assert sessions_with_a_gain(0.05) >= 10


def test_a_gain_must_hold_at_every_placement_of_the_inputs():
    ours, theirs = [18.2] * 120, [19.0, 19.0, 19.0, 17.5] * 30
    assert verdict.judge(1, ours, theirs, alpha=0.01, margin=0.01).outcome == "faster"
    found = verdict.judge(1, ours, theirs, alpha=0.01, margin=0.01, placements=4)
    assert (found.outcome, found.speedup_low) == ("inconclusive", 17.5 / 18.2)


def test_the_speed_up_is_the_ratio_of_the_two_times_beside_it():
    generator = random.Random(0)
    ours, theirs = ([t * generator.lognormvariate(0, 0.1) for _ in range(40)] for t in (80, 100))
    found = verdict.judge(1, ours, theirs, alpha=0.05, margin=0.01)
    assert found.speedup == found.baseline_value / found.value
