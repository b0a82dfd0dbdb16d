"""With limits and no list of loads, every command finds its own, and compares at the same ones."""

from pathlib import Path

from support.paths import INPUTS
from support.servers import faulty_run
from support.traffic import trace, written


def run_without_loads(**options):
    """No server meets its limit, so each search goes from four streams to one on any machine."""
    path = faulty_run(**options)
    listed = path.read_text().replace("concurrency = [2]\n", "")
    path.write_text(f"{listed}\n[limits]\nttft_mean_ms = 0.0001\n")
    return path


def loads_of(launch):
    return [result.load for result in launch.results]


def test_a_trial_starts_from_the_baselines_best_load(cli):
    path = run_without_loads(space='"--token-ms" = [40]')
    cli("tune", path, "--session", cli.session, "--device", "cpu", "--set", "server_finalists=1")
    baseline, trial, *_ = cli.load().launches.values()
    assert loads_of(baseline) == [4, 1]
    nearest = min(baseline.results, key=lambda result: result.metrics["ttft_mean_ms"])
    assert loads_of(trial)[0] == nearest.load and loads_of(trial)[-1] == 1


def test_verify_times_both_sides_at_the_loads_that_its_audits_found(cli):
    change = "--change", "--token-ms=3", "--set", "confirm_rounds=1"
    cli("verify", run_without_loads(), *change, "--session", cli.session, "--device", "cpu")
    first, *checks = cli.load().checks.values()
    timed = [loads_of(each) for each in checks if each.stage != "audit"]
    assert loads_of(first) == [4, 1]
    assert len(timed) == 6 and all(each == timed[0] for each in timed) and max(timed[0]) <= 4


def test_a_trace_is_profiled_at_the_load_that_was_found(cli):
    Path("trace.json").write_bytes((INPUTS / "trace.json").read_bytes())
    path = run_without_loads()
    options = "--traffic", written(trace(8)), "--set", "profile_s=0.1", "--device", "cpu"
    Path("traffic.jsonl").write_text(Path("traffic.jsonl").read_text().replace("timestamp", "n"))
    cli("profile", path, *options, "--session", cli.session)
    phase = cli.load().phases["profile"]
    assert phase.state == "done" and phase.facts["load"] in (1, 4)


def test_a_session_is_not_resumed_with_a_changed_traffic_file(cli):
    options = "--traffic", written(trace(8)), "--session", cli.session, "--device", "cpu"
    cli("tune", faulty_run(), *options)
    written(trace(9))
    assert "measured with another traffic" in cli("tune", "run.toml", *options, code=2).stderr
    cli("try", cli.session, 1, "--token-ms=3")
    assert "traffic.jsonl has changed" in cli("tune", cli.session, code=2).stderr
