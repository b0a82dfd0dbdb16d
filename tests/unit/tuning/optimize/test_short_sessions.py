"""A session with time for about ten launches finds and proves one large gain."""

import pytest
from support.servers import launch_of
from support.simulated_optimize import GRAPH_SIZES, Optimize, new_session, steps_of
from support.simulated_server import figures

from rocmtune.core.session.records import Trial
from rocmtune.core.tuning.optimize import changes, time_plan
from rocmtune.core.tuning.server.recorder import LaunchRecorder

TWENTY_MINUTES_S = 1200
BUDGET = "--max-num-batched-tokens"


@pytest.mark.parametrize(
    ("first_s", "later_s"), [(115, 115), (137, 115), (137, 137), (170, 105), (240, 110)]
)
def test_twenty_minutes_prove_a_large_gain_also_after_a_slow_first_start(
    tmp_path, first_s, later_s
):
    writer = new_session(tmp_path / "session", time_s=TWENTY_MINUTES_S)
    session = Optimize(writer, steps_of(500, 1500), lambda n: later_s if n else first_s).run()
    verdict = session.phases["verify"].verdict
    assert any(GRAPH_SIZES in each.params for each in changes.kept(session))
    assert verdict.outcome == "faster" and verdict.speedup > 1.3
    assert session.run.elapsed_s < TWENTY_MINUTES_S


def test_the_proofs_spare_launch_goes_to_a_search_that_has_found_nothing(tmp_path):
    def candidates(host_ms):
        writer = new_session(tmp_path / str(host_ms), time_s=TWENTY_MINUTES_S)
        session = Optimize(writer, steps_of(500, 1500), lambda n: 110, host_ms, noise=0).run()
        return len(session.trials) - 1

    assert (candidates(host_ms=30), candidates(host_ms=0)) == (2, 3)


def after_a_search(folder, time_s, speed_with_both):
    """Graphs gain 36%, and the leader adds a token budget to them. A launch takes 100 s."""
    writer = new_session(folder, time_s=time_s)
    session, graphs = writer.session, {GRAPH_SIZES: "[1,1024]"}
    for params, speed in (({}, 1.0), (graphs, 1.36), (graphs | {BUDGET: 4096}, speed_with_both)):
        trial = Trial(target_id=1, provider="vllm", params=params) if params else session.trials[1]
        writer.save(trial)
        launch = launch_of(trial.id, {16: figures(16, speed)}, "coarse")
        launch.wall_s = 100
        LaunchRecorder(writer).finish(session.targets[1], launch, [])
    session.run.elapsed_s = 340
    session.phases["baseline"].state = session.phases["settings"].state = "done"
    session.phases["verify"].budget_s = time_plan.divide(session)["verify"]
    return writer


@pytest.mark.parametrize(
    ("time_s", "speed_with_both", "expected"),
    [
        (TWENTY_MINUTES_S, 1.39, {GRAPH_SIZES}),
        (TWENTY_MINUTES_S, 1.55, {GRAPH_SIZES, BUDGET}),
        (8 * 3600, 1.39, {GRAPH_SIZES, BUDGET}),
    ],
)
def test_a_setting_that_leads_by_chance_is_left_out_unless_it_can_be_tested_alone(
    tmp_path, time_s, speed_with_both, expected
):
    writer = after_a_search(tmp_path / "session", time_s, speed_with_both)
    session = Optimize(writer, steps_of(500, 1500)).run(["profile"])
    assert {name for each in changes.in_play(session) for name in each.params} == expected


@pytest.mark.parametrize(("time_s", "has_a_profile"), [(TWENTY_MINUTES_S, False), (3600, True)])
def test_a_profile_that_would_not_fit_takes_nothing_from_the_proof(tmp_path, time_s, has_a_profile):
    session = after_a_search(tmp_path / "session", time_s, 1.39).session
    plan = time_plan.divide(session)
    assert plan["profile"] >= 200 if has_a_profile else plan["profile"] == 0
    assert sum(filter(None, plan.values())) == pytest.approx(time_plan.left_s(session))


def test_the_advised_time_allows_for_a_first_launch_that_outlasted_the_guess(tmp_path):
    session = new_session(tmp_path / "session", time_s=TWENTY_MINUTES_S).session
    del session.phases["settings"]
    session.run.elapsed_s = TWENTY_MINUTES_S
    left_s = time_plan.enough_s(session) - TWENTY_MINUTES_S
    assert left_s > time_plan.FEWEST_TO_VERIFY * TWENTY_MINUTES_S
