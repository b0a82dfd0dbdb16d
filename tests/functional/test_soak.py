"""Kills at seeded random moments. ROCMTUNE_SOAK_KILLS=200 makes it the long soak."""

import contextlib
import os
import random
import time
from collections import Counter

import psutil
import pytest
from support.commands import QUICK, our_processes, wait_for
from support.consoles import OnATerminal

from rocmtune.core.session import store
from rocmtune.core.workers.executor import WORKER_MODULES

KILLS = int(os.environ.get("ROCMTUNE_SOAK_KILLS", 6))
CANDIDATES = 15 if KILLS > 6 else 5


def timings(session):
    return {t.id: t.results["coarse"] for t in session.trials.values() if "coarse" in t.results}


def has_moved_on(folder, count):
    time.sleep(0.1)
    return len(store.measurements_of(folder)) > count or not store.peek(folder).engine_pid


def workers_of(engine):
    found = []
    for child in engine.children():
        with contextlib.suppress(psutil.Error):
            found += [child] * (child.cmdline()[-1:] == WORKER_MODULES[-1:])
    return found


@pytest.mark.timeout(300 + 20 * KILLS)
def test_kills_at_random_moments_lose_no_finished_trial_and_leave_no_process(cli, faults):
    faults(*(f"ms-{8 + i / 100}" for i in range(CANDIDATES)))
    generator, shapes, console = random.Random(0), ["1,32,64", "2,32,64"], None
    victims = (["engine", "worker", "console"] * KILLS)[:KILLS]
    generator.shuffle(victims)
    kept, timed, killed = [], {}, Counter()

    while victims:
        session = cli.load() if console else None
        done = sum(t.state == "done" for t in session.targets.values()) if session else 0
        open_targets = len(shapes) - done
        if not console or console.process.poll() or not session.engine_pid or open_targets < 2:
            if console:
                console.close()
            # There is always work to interrupt.
            shapes += [f"{len(shapes) + 1 + n},32,64" for n in range(2 * (open_targets < 2))]
            console = OnATerminal(cli.shapes(*shapes), "--session", cli.session, *QUICK)
            wait_for(lambda console=console: b"Candidates" in console.shown)
        # Most kills fall among the timings, and the rest while processes start.
        if generator.random() < 0.7:
            count = len(store.measurements_of(cli.session))
            wait_for(lambda count=count: has_moved_on(cli.session, count))
        time.sleep(generator.uniform(0, 0.8))

        session = cli.load()
        taken = store.measurements_of(cli.session)
        assert taken[: len(kept)] == kept
        assert timings(session).items() >= timed.items()
        kept, timed = taken, timings(session)
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            if session.engine_pid:
                engine = psutil.Process(session.engine_pid)
                choices = {"engine": [engine], "console": [console.process]}
                choices.get(victims[-1], workers_of(engine))[0].kill()
                killed[victim := victims.pop()] += 1
                if victim == "console":
                    console.process.wait()
                elif victim == "engine":
                    wait_for(lambda: not store.peek(cli.session).engine_pid)

    console.close()
    cli.tune(cli.shapes(*shapes))
    session = cli.load()
    assert store.measurements_of(cli.session)[: len(kept)] == kept
    assert timings(session).items() >= timed.items()
    rows = cli.export("trials")
    assert len({(row["target"], row["params"]) for row in rows}) == len(rows)
    assert len(rows) == len(shapes) * (CANDIDATES + 1)
    # A candidate under which two workers die is rightly taken for their cause.
    failed = [row for row in rows if row["state"] != "complete"]
    assert {row["failure_kind"] for row in failed} <= {"crash"}
    assert len(failed) <= killed["worker"] // 2
    assert {row["verdict"] for row in cli.export("best")} == {"slower"}
    wait_for(lambda: not our_processes())
    print(f"{dict(killed)}; {len(rows)} trials, {len(failed)} blamed, {len(kept)} measurements")
