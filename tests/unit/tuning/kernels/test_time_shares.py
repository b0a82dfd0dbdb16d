"""A session's time is shared among its targets."""

import time
from types import SimpleNamespace

from support.sessions import new_session
from support.simulated_node import SHAPES, Node, gpus


def test_a_slow_start_does_not_use_up_the_first_targets_share(monkeypatch, tmp_path):
    writer = new_session(tmp_path, SHAPES, trials=4, time_s=600)
    node = Node(monkeypatch, writer, gpus(1))
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 200 * bool(node.jobs))
    monkeypatch.setattr("rocmtune.core.tuning.kernels.scheduler.time", clock)
    assert node.run() == ["done"] * len(SHAPES)
    targets = writer.session.targets.values()
    assert [len(writer.session.trials_of(target)) for target in targets] == [4] * len(SHAPES)
