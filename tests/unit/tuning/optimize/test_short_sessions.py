"""A session with time for about ten launches finds and proves one large gain."""

import pytest
from support.simulated_optimize import GRAPH_SIZES, Optimize, new_session, steps_of

from rocmtune.core.tuning.optimize import changes

TWENTY_MINUTES_S = 1200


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
