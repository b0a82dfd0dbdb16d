"""The command contract, through real processes."""

import signal
import stat
from collections import Counter

import pytest
from support import our_processes, wait_for

from rocmtune.core.session import places, store


def complete(cli):
    return [trial for trial in cli.load().trials.values() if trial.state == "complete"]


def test_tune_export_prune_pin_and_carry_on(cli):
    source = cli.shapes("4,32,64", "2000000,2000000,64", "16,48,32")
    tuned = cli.tune(
        source, "--trials", "12", "--seed", "3", "--cache", "cold", "--set", "rotate_factor=1"
    )
    assert "out of memory: this shape needs" in tuned.stderr
    assert (cli.status()["state"], cli.status()["engine_pid"]) == ("finished", None)
    assert not our_processes()

    measured = [row for row in cli.export("trials") if row["state"] == "complete"]
    assert len({(row["target"], row["params"]) for row in measured}) == len(measured) == 24
    assert all(float(row["time_us"]) > 0 and float(row["error"]) < 0.01 for row in measured)
    stages = Counter(row["stage"] for row in measured)
    assert stages["confirm"] == 4 and stages["precise"] in (16, 17, 18)
    assert {row["stage"] for row in cli.export("samples")} == {"coarse", "precise", "confirm"}
    first, too_large, last = cli.export("best")
    assert {first["verdict"], last["verdict"]} <= {"faster", "tie", "slower", "inconclusive"}
    assert (too_large["state"], first["device_kind"], first["cache"]) == ("failed", "cpu", "cold")
    assert {row["failure_kind"] for row in cli.export("trials")} == {"", "memory"}

    cli("prune", cli.session, first["trial"])
    assert cli.export("best")[0]["trial"] != first["trial"]
    slow = next(r for r in measured if r["stage"] == "coarse" and r["target"] == last["target"])
    assert "rocmtune resume" in cli("pin", cli.session, slow["trial"]).stderr
    pinned = cli.export("best")[2]
    assert (pinned["trial"], pinned["pinned"], pinned["verdict"]) == (
        slow["trial"],
        "True",
        "unconfirmed",
    )
    assert cli.status()["state"] == "finished"

    cli("tune", cli.session, "--trials", "14")
    pinned = cli.export("best")[2]
    assert (pinned["trial"], pinned["stage"]) == (slow["trial"], "confirm")
    assert pinned["verdict"] != "unconfirmed"
    assert len(complete(cli)) == 28
    assert cli.load().trials[int(first["trial"])].pruned


def test_pause_resume_and_stop(cli, faults):
    runs = faults("first", "gate", "last")
    tune = cli.tune_in_background(cli.shapes(), "--sampler", "grid")
    wait_for(lambda: runs("ran-gate"))
    assert cli.status()["state"] == "running"
    assert stat.S_IMODE(places.socket_path(cli.session).stat().st_mode) == 0o600

    cli("pause", cli.session)
    assert cli.status()["state"] == "paused"
    wait_for(lambda: cli.by_mode()["gate"].state == "queued")
    readings = len(cli.load().readings[0])
    wait_for(lambda: len(cli.load().readings[0]) >= readings + 2)
    assert (runs("ran-gate"), runs("ran-last")) == (1, 0)
    assert all(trial.state != "running" for trial in cli.load().trials.values())

    cli("resume", cli.session)
    wait_for(lambda: runs("ran-gate") == 2)
    cli("stop", cli.session)
    assert (cli.status()["state"], cli.status()["engine_pid"]) == ("stopped", None)
    assert tune.wait() == 1
    wait_for(lambda: not our_processes(), timeout_s=20)

    cli("resume", cli.session)
    joined = cli.tune_in_background(cli.shapes("4,32,64", "8,32,64"))
    wait_for(lambda: len(cli.load().targets) == 2)
    cli.open_gate()
    assert joined.wait() == 0
    assert len(complete(cli)) == 8
    assert sum(event.text.startswith("tuning on") for event in cli.load().events) == 2


def test_a_pruned_trial_is_stopped_now_and_a_held_one_waits(cli, faults):
    runs = faults("hang", "held", "right")
    tune = cli.tune_in_background(cli.shapes(), "--sampler", "grid", "--set", "run_timeout_s=500")
    wait_for(lambda: runs("ran-hang") and "held" in cli.by_mode())
    trials = cli.by_mode()
    cli("pause", cli.session, trials["held"].id)
    cli("prune", cli.session, trials["hang"].id)
    assert tune.wait() == 1
    assert [row["state"] for row in cli.export("trials")] == [
        "complete",
        "pruned",
        "paused",
        "complete",
    ]
    assert (runs("ran-hang"), runs("ran-held"), cli.status()["state"]) == (1, 0, "stopped")

    cli("resume", cli.session, trials["held"].id)
    wait_for(lambda: cli.load().state == "finished")
    assert cli.by_mode()["held"].state == "complete"
    assert runs("ran-hang") == 1


def test_a_time_budget_ends_an_open_search_with_verdicts(cli, faults):
    faults(*(f"ms-{1 + i / 1000}" for i in range(2000)))
    cli.tune(cli.shapes("4,32,64", "8,32,64"), "--time", "8s", "--sampler", "grid")
    assert all(target.search_ended_by == "time" for target in cli.load().targets.values())
    assert [row["verdict"] for row in cli.export("best")] == ["slower", "slower"]


def test_ctrl_c_stops_the_engine_too(cli, faults):
    faults("gate")
    tune = cli.tune_in_background(cli.shapes())
    wait_for(lambda: complete(cli))
    tune.send_signal(signal.SIGINT)
    assert tune.wait() == 1
    assert "the same command carries on" in tune.stderr.read()
    assert cli.load().state == "stopped"
    wait_for(lambda: not our_processes())


def test_results_of_other_conditions_are_never_mixed_in(cli, faults, monkeypatch):
    faults("right")
    source = cli.shapes()
    cli.tune(source)
    before = cli.export("trials")

    assert "cache=warm, not cold" in cli.tune(source, "--cache", "cold", code=2).stderr
    monkeypatch.setenv("FAULT_REVISION", "2")
    refused = cli.tune(cli.shapes("8,8,8"), code=2)
    assert "gemm/faulty kernel revision was 1, is 2" in refused.stderr
    monkeypatch.delenv("FAULT_REVISION")
    writer = store.Writer(cli.session)
    writer.session.run.environment.toolchain["torch"] = "2.0.0"
    writer.save(writer.session.run)
    writer.close()
    assert "torch was 2.0.0" in cli.tune(source, code=2).stderr
    assert [row["time_us"] for row in cli.export("trials")] == [row["time_us"] for row in before]
    assert (cli.status()["state"], cli.status()["targets"]) == ("finished", 1)


def test_a_long_odd_session_path_works_and_its_files_are_never_imported(cli, faults):
    faults("right")
    cli.session = cli.folder / ("a [b] ?#%20 é" + "x" * 150) / "session"
    cli.session.mkdir(parents=True)
    (cli.session / "torch.py").write_text("raise SystemExit('imported from the session')")
    cli.tune(cli.shapes())
    assert cli.status()["state"] == "finished"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune", "bad.csv"], "bad.csv, line 3: K is 'x'"),
        (["tune", "absent.csv"], "absent.csv: cannot read it"),
        (["tune", "int8.csv"], "int8.csv, line 2: torch's int8 GEMM needs N and K to be multiples"),
        (["tune", "demo", "--time", "soon"], "is not a duration"),
        (["tune", "demo", "--trials", "0"], "--trials"),
        (["tune", "demo", "--set", "bundle=-1"], "bundle=-1"),
        (["tune", "demo", "--session", "bad.csv"], "cannot make the session folder"),
        (["status", "nowhere", "--json"], "nowhere is not a session"),
        (["pin", ".", "1"], "holds no session.db"),
        (["prune", ".", "first"], "not a trial's number"),
    ],
)
def test_bad_input_exits_with_2_and_makes_no_session(cli, arguments, message):
    cli.shapes("1,2,3", "1,2,x", name="bad.csv")
    (cli.folder / "int8.csv").write_text("M,N,K,q_dtype_w\n1,2,3,torch.int8\n")
    result = cli(*arguments, code=2)
    assert message in result.stderr
    assert not result.stdout
    assert not list(cli.folder.rglob("session.db"))


def test_a_gpu_that_is_not_there_is_refused_and_not_remembered(cli):
    assert "GPU 99" in cli.tune(cli.shapes(), "--device", "99", code=2).stderr
    assert cli.load().settings.device == "auto"
