"""A small gain on a GPU counts only if a new process sees it too."""

import pytest
from support.sessions import amd_environment, new_session
from support.simulated_node import SHAPES, Node, gpus

from rocmtune.core.session import ranking, store


def tuned(monkeypatch, folder, baselines_us, shapes=1, **settings):
    """The rival takes 18.2 us, and the baseline has a time of its own in each worker."""
    writer = new_session(folder, SHAPES[:shapes], trials=2, **settings)
    node = Node(monkeypatch, writer, gpus(1))
    writer.session.run.environment = amd_environment()
    node.time_of = lambda job, entrant: (
        baselines_us[node.workers - 1]
        if writer.session.trials[entrant.trial_id].is_baseline
        else 18.2
    )
    assert node.run() == ["done"] * shapes
    session = store.load(folder)
    return node, [ranking.leaderboard_of(session, target) for target in session.targets.values()]


@pytest.mark.parametrize("rounds", [1, 2])
@pytest.mark.parametrize(
    ("baselines_us", "outcome"),
    [([19.0, 17.7], "slower"), ([19.0, 18.2], "tie"), ([19.0, 19.1], "faster"), ([21.0], "faster")],
)
def test_a_small_gain_must_hold_in_a_new_process(
    monkeypatch, tmp_path, baselines_us, outcome, rounds
):
    node, [standing] = tuned(monkeypatch, tmp_path, baselines_us, confirm_rounds=rounds)
    assert (standing.outcome, standing.verdict.note) == (outcome, None)
    assert (standing.replacement is not None) == (outcome == "faster")
    assert node.workers == len(baselines_us)


def test_the_interval_covers_the_first_round_too(monkeypatch, tmp_path):
    _, [standing] = tuned(monkeypatch, tmp_path, [18.6, 19.6])
    assert standing.verdict.speedup_low == pytest.approx(18.6 / 18.2)


@pytest.mark.parametrize("settings", [{}, {"time_s": 600}])
def test_one_new_process_serves_every_target(monkeypatch, tmp_path, settings):
    monkeypatch.setattr(
        "rocmtune.core.tuning.kernels.scheduler.KernelScheduler._open_per_device", 3
    )
    node, standings = tuned(monkeypatch, tmp_path, [19.0, 19.0], shapes=6, **settings)
    assert [standing.outcome for standing in standings] == ["faster"] * 6
    assert node.workers == 2
