"""Samples that waited for a CPU: how that is seen, retaken, and kept out of every gain."""

import itertools
import os
import random
import types

import pytest
from support.commands import rows_of
from support.sessions import new_session
from support.simulated_node import SHAPES, Node, gpus, sense

from rocmtune.core.hardware import host
from rocmtune.core.measure import cpu_waits, sampling
from rocmtune.core.measure.cpu_waits import CPU_CONTENTION, WaitCounters
from rocmtune.core.measure.results import Report
from rocmtune.core.measure.sampling import Sample, Series
from rocmtune.core.search import verdict
from rocmtune.core.session import ranking, store
from rocmtune.core.session.summary import summarise
from rocmtune.core.tuning.kernels import csv_exports
from rocmtune.core.tuning.kernels.view import KernelView

CLEAN, STALLED = Sample(100, 1), Sample(48_200, 48_000)


@pytest.fixture(autouse=True)
def pauses_s(monkeypatch):
    taken = []
    monkeypatch.setattr(sampling, "time", types.SimpleNamespace(sleep=taken.append))
    return taken


def take(stage, ours, theirs, samples=12):
    def series(number, taken):
        taken = iter(taken)
        return Series(Report(number), 1, samples, lambda turn: next(taken))

    both = [series(1, ours), series(2, theirs)]
    sampling.take_in_turns(stage, both, random.Random(0))
    return [each.report for each in both]


def test_a_disturbed_pair_is_taken_again():
    ours, theirs = take("confirm", itertools.repeat(CLEAN), itertools.cycle([STALLED, CLEAN]))
    assert ours.samples == theirs.samples == [100] * 12
    assert ours.disturbance is theirs.disturbance is None


def test_a_confirmation_that_gets_no_clean_pairs_soon_gives_up():
    reports = take("confirm", [CLEAN] * 15, [STALLED] * 15, samples=120)
    assert [report.disturbance for report in reports] == [CPU_CONTENTION] * 2


def test_a_burst_of_load_is_waited_out(pauses_s):
    theirs = (CLEAN if sum(pauses_s) > 1.5 else STALLED for _ in itertools.count())
    reports = take("confirm", itertools.repeat(CLEAN), theirs)
    assert [(r.samples, r.disturbance) for r in reports] == [([100] * 12, None)] * 2


def test_the_search_flags_only_a_disturbed_median():
    rarely, mostly = [CLEAN, STALLED, CLEAN, CLEAN], [CLEAN, STALLED, CLEAN, STALLED]
    reports = take("coarse", rarely, mostly, samples=3)
    assert [(r.metrics["time_us"], r.disturbance) for r in reports] == [
        (100, None),
        (48_200, CPU_CONTENTION),
    ]


def test_no_verdict_rests_on_small_waits_that_one_side_had():
    def outcome(baseline_us, **waits):
        samples = [100.0] * 20, [baseline_us] * 20
        return verdict.judge(1, *samples, alpha=0.05, margin=0.01, **waits).outcome

    assert outcome(105.0) == "faster"
    assert outcome(105.0, baseline_waits_us=[5.0] * 20) == "inconclusive"
    assert outcome(150.0, baseline_waits_us=[5.0] * 20) == "faster"
    assert outcome(95.0, waits_us=[5.0] * 20) == "inconclusive"


@pytest.mark.parametrize(
    ("cgroup", "folder", "throttled"),
    [
        ("0::/pod/box", "pod", "throttled_usec {}"),
        ("3:cpu,cpuacct:/box", "cpu,cpuacct/box", "throttled_time {}000"),
    ],
)
def test_run_queues_steal_and_throttling_are_all_read(
    monkeypatch, tmp_path, cgroup, folder, throttled
):
    monkeypatch.setattr(cpu_waits, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(host, "SYSFS", tmp_path / "sys")
    monkeypatch.setattr(host, "usable_cpus", lambda: [0])
    monkeypatch.setattr(cpu_waits, "_cgroup_statistics", cpu_waits._cgroup_statistics.__wrapped__)

    def counters(queued_us=0, steal_ticks=0, throttled_us=0):
        cpus = f"cpu 1 1 1 1 1 1 1 999 0\ncpu0 1 1 1 1 1 1 1 {steal_ticks} 0\n"
        files = {
            "proc/self/cgroup": cgroup,
            "proc/stat": f"{cpus}cpu1 1 1 1 1 1 1 1 {9 * steal_ticks} 0\n",
            f"sys/fs/cgroup/{folder}/cpu.stat": f"nr_throttled 7\n{throttled.format(throttled_us)}",
            **{f"proc/{os.getpid()}/task/{t}/schedstat": f"5 {queued_us}000 5" for t in (1, 2)},
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return WaitCounters.now()

    before = counters()
    assert counters(queued_us=30).waited_since_us(before) == 60
    assert counters(queued_us=30, throttled_us=500).waited_since_us(before) == 500
    assert counters(steal_ticks=2).waited_since_us(before) == 2e6 / os.sysconf("SC_CLK_TCK")


def stalled_baseline(node):
    is_baseline = lambda entrant: node.writer.session.trials[entrant.trial_id].is_baseline  # noqa: E731
    node.time_of = lambda job, entrant: 4820.0 if is_baseline(entrant) else 10.0
    return is_baseline


@pytest.mark.parametrize("cause", [CPU_CONTENTION, "foreign load"])
def test_a_disturbed_comparison_shows_no_gain_and_is_retaken_on_resuming(
    monkeypatch, tmp_path, cause
):
    writer = new_session(tmp_path, SHAPES[:1], trials=2, quiet_wait_s=0)
    node = Node(monkeypatch, writer, gpus(1), is_watched=cause != CPU_CONTENTION)
    is_baseline = stalled_baseline(node)
    if cause == CPU_CONTENTION:
        node.disturbance_of = lambda job, e: (
            cause if is_baseline(e) or job.stage == "confirm" else None
        )
    else:
        sense(node, cause)
    assert node.run() == ["done"]
    assert [job.stage for job in node.jobs].count("confirm") == 3

    session = store.load(tmp_path)
    standing = ranking.leaderboard_of(session, session.targets[1])
    assert standing.replacement is None and standing.speedup_of(standing.challenger) is None
    [best], trials = (
        rows_of(csv_exports.best_csv(session)),
        rows_of(csv_exports.trials_csv(session)),
    )
    for row in (best, trials[1]):
        assert (row["verdict"], row["speedup"], row["disturbed"]) == ("inconclusive", "", "True")
        assert row["verdict_note"] == f"disturbed by {cause}"
    assert KernelView(session).target_table()[1][-1] == (f"inconclusive, disturbed by {cause}")
    assert "1 inconclusive (1 disturbed" in summarise(session).verdict_text()

    quiet = Node(monkeypatch, writer, gpus(1))
    quiet.time_of = lambda job, entrant: 12.0 if is_baseline(entrant) else 10.0
    assert quiet.run() == ["done"]
    [best] = rows_of(csv_exports.best_csv(writer.session))
    assert (best["verdict"], best["speedup"], best["disturbed"]) == ("faster", "1.2", "False")


@pytest.mark.parametrize(
    ("cause", "came_before", "is_flagged"),
    [
        ("foreign load", False, False),
        ("foreign load", True, True),
        ("thermal throttling", False, True),
    ],
)
def test_a_commands_own_load_on_a_gpu_is_not_a_strangers(
    monkeypatch, tmp_path, cause, came_before, is_flagged
):
    writer = new_session(tmp_path, SHAPES[:1], trials=1)
    node = Node(monkeypatch, writer, gpus(1))
    node.run()
    [measurement] = store.measurements_of(tmp_path)
    node = Node(monkeypatch, writer, gpus(1), is_watched=True)
    sense(node, cause if came_before else None)
    node.disturbances.note_start(gpus(1))
    sense(node, cause)
    node.disturbances.note_end(gpus(1), [measurement], may_look_foreign=True)
    sense(node, cause)
    assert bool(measurement.disturbance) == is_flagged
