"""Real servers and the real scheduler, on four GPUs that exist only as numbers."""

import itertools
import time
from dataclasses import replace

from support.servers import FAULTY, noted, server_session
from support.sessions import amd_environment

from rocmtune.core.session import store
from rocmtune.core.session.records import Device
from rocmtune.core.tuning.interference import InterferenceMonitor
from rocmtune.core.tuning.server.scheduler import ServerScheduler

NODE = replace(amd_environment(), devices=tuple(map(Device, range(4))))


def tuned(folder, space, **settings):
    """The session, and every set of launches that ran at one moment."""
    command = [*FAULTY, "--tensor-parallel-size", "1", "--token-ms", "20"]
    tables = {
        "server": {"framework": "vllm", "command": command, "gpus": 4},
        "load": {"input_tokens": 21, "output_tokens": 4, "concurrency": [1]},
        "search": {"default_space": False},
        "space": space,
    }
    usual = {"strategy": "grid", "baseline_repeats": 1, "server_finalists": 1, "confirm_pairs": 3}
    writer = server_session(folder, tables, NODE, confirm_rounds=1, **usual, **settings)
    session, moments = writer.session, set()
    disturbances = InterferenceMonitor(writer, NODE.devices, is_watched=False)
    scheduler = ServerScheduler(writer, NODE, session.server_target, disturbances)
    while scheduler.has_work:
        scheduler.tick()
        moments.add(tuple(i for i, each in session.launches.items() if each.activity != "ended"))
        time.sleep(0.01)
    scheduler.close()
    return session, moments


def test_the_search_runs_servers_on_disjoint_gpus_and_the_proof_runs_alone(tmp_path):
    session, moments = tuned(tmp_path / "s", {"tp": [1, 2], "--token-ms": [2, 30]})
    gpus = {m.conditions["launch"]: set(m.devices) for m in store.measurements_of(tmp_path / "s")}
    assert max(map(len, moments)) >= 3
    for together in moments:
        assert not any(gpus[a] & gpus[b] for a, b in itertools.combinations(together, 2))
        if len(together) > 1:
            assert {session.launches[i].stage for i in together} == {"coarse"}
            assert 1 not in together
    assert all(len(gpus[i]) == each.gpus for i, each in session.launches.items())
    masks = [launch["env"]["HIP_VISIBLE_DEVICES"] for launch in noted("launches")]
    assert sorted(masks) == sorted(",".join(sorted(each)) for each in gpus.values())
    proof = [gpus[i] for i, each in session.launches.items() if each.stage == "confirm"]
    assert proof in ([{"0"}] * 4, [{"0"}] * 6)


def test_a_server_that_fails_beside_another_is_judged_alone(tmp_path):
    session, _ = tuned(tmp_path / "s", {"--fault": ["lingers", "jealous"]}, margin=0.9)
    jealous = next(t for t in session.trials.values() if t.params["--fault"] == "jealous")
    assert [each.state for each in session.launches_of(jealous)] == ["cancelled", "complete"]


def test_side_by_side_can_be_turned_off(tmp_path):
    session, moments = tuned(tmp_path / "s", {"--token-ms": [30, 40]}, side_by_side=1, margin=0.9)
    assert (len(session.launches), max(map(len, moments))) == (3, 1)
