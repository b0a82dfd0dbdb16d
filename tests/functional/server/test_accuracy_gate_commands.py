"""`tune`, `optimize` and `verify` with an accuracy gate, on the faulty server and its sums."""

import json
import re
import sys
from pathlib import Path

from support.gates import sums
from support.servers import faulty_run, noted

CPU = ["--device", "cpu"]
SLOW = ["--token-ms", "30"]
BOTH_SCORES = re.compile(r"90.0% \(\S+ to \S+\) against the baseline's 90.0% \(\S+ to \S+\)")
ASKS = """
import json, sys, time, urllib.request

def is_right(n):
    body = json.dumps({"prompt": f"{n} + 7", "stream": False}).encode()
    with urllib.request.urlopen(sys.argv[1] + "/v1/completions", body) as reply:
        return int(json.load(reply)["choices"][0]["text"]) == n + 7
"""


def command_gate(last_lines):
    Path("score.py").write_text(ASKS + last_lines)
    words = [sys.executable, "-I", "-S", "score.py", "{url}"]
    return f"[accuracy]\ncommand = {json.dumps(words)}\nmax_loss = '10%'\n"


def test_tune_drops_the_faster_setting_that_loses_accuracy_and_keeps_the_other(cli):
    path = faulty_run(*SLOW, space="'--quantization' = ['fp8', 'awq']", search="server_finalists=1")
    gate = ["--accuracy", sums(80), "--max-loss", "10%"]
    cli("tune", path, *gate, "--session", cli.session, *CPU)
    rows = {row["changes"].rpartition("=")[2]: row for row in cli.export("trials")}
    assert (rows["fp8"]["verdict"], rows["fp8"]["accuracy_verdict"]) == ("faster", "passed")
    # A busy machine may put fp8 ahead, and then awq is never scored.
    assert (rows["awq"]["state"], rows["awq"]["accuracy"]) in [("failed", "0.5"), ("complete", "")]
    assert BOTH_SCORES.search(cli("status", cli.session).stdout)
    accuracy = cli.status()["server"]["verdict"]["accuracy"]
    assert (accuracy["score"]["value"], accuracy["baseline_score"]["value"]) == (0.9, 0.9)
    script = cli("export", cli.session, "--format", "script").stdout
    assert "--quantization fp8" in script and BOTH_SCORES.search(script)


def test_verify_runs_a_command_on_each_side_and_the_bundle_gives_both_scores(cli):
    gate = command_gate('print(json.dumps({"scores": [is_right(n) for n in range(80)]}))')
    given = ["--change", "--quantization=fp8", "--change", "--dtype=half"]
    path = faulty_run(*SLOW, more=gate)
    cli("verify", path, *given, "--session", cli.session, *CPU, "-o", "out")
    kept, dropped = cli.status()["optimization"]["changes"]
    assert (kept["state"], dropped["state"]) == ("kept", "dropped")
    assert "does not pass the accuracy gate: 50.0%" in dropped["reason"]
    for name in ("README.md", "serve.sh"):
        assert BOTH_SCORES.search(Path("out", name).read_text())
    accuracy = json.loads(Path("out/bundle.json").read_text())["verdict"]["accuracy"]
    assert accuracy["loss"]["value"] == 0 < accuracy["loss"]["high"] < 0.1


def test_optimize_searches_lossy_settings_and_takes_a_command_that_prints_only_a_score(cli):
    gate = command_gate("print(sum(map(is_right, range(20))) / 20)")
    path = faulty_run(*SLOW, more=gate, space="'--quantization' = ['fp8']")
    done = cli("optimize", path, "--session", cli.session, *CPU)
    [change] = cli.status()["optimization"]["changes"]
    assert (change["state"], change["accuracy"]["outcome"]) == ("kept", "passed")
    assert "does not say how many questions it asks" in done.stderr


def test_a_gate_that_could_pass_nothing_stops_the_session_at_once(cli):
    gate = command_gate("is_right(1); print('0/500')")
    path = faulty_run(more=gate, space="'--quantization' = ['fp8']")
    assert "too close to zero" in cli("tune", path, "--session", cli.session, *CPU, code=2).stderr
    assert len(noted("launches")) == 1
