"""Real engines against a server that fails, hangs, lies or will not die."""

import http.server
import json
import os
import signal
import threading
from pathlib import Path

import psutil
import pytest
from support.commands import our_processes, wait_for
from support.servers import FAULTY, faulty_run, noted

from rocmtune.core.serving import supervisor


def tune(cli, path, *options, code=0):
    return cli("tune", path, "--session", cli.session, "--device", "cpu", *options, code=code)


def server_processes():
    def is_the_servers(process):
        try:
            return any(
                w == "600" or w.endswith(("faulty_server.py", supervisor.__name__))
                for w in process.cmdline()
            )
        except psutil.Error:
            return False

    return list(filter(is_the_servers, our_processes()))


def test_each_failure_is_named_and_none_ranks(cli):
    faults = ["loading", "short", "crashes", "refuses"]
    tune(cli, faulty_run(space=f'"--fault" = {json.dumps(faults)}'))
    rows = {json.loads(row["params"])["--fault"]: row for row in cli.export("trials")}
    assert {name: row["state"] for name, row in rows.items()} == {
        **dict.fromkeys(faults, "failed"),
        **dict.fromkeys(["default", "loading"], "complete"),
    }
    assert "were short (3 of 4 tokens)" in rows["short"]["failure"]
    assert "Memory access fault by GPU" in rows["crashes"]["failure"]
    assert "HTTP 422: ignore_eos is not known" in rows["refuses"]["failure"]
    assert {row["trial"] for row in cli.export("points")} == {"1", "2"}
    assert not our_processes()


def test_a_launch_that_runs_out_of_memory_closes_what_asks_for_more(cli):
    tune(cli, faulty_run("--max-num-seqs", "2", "--fits", "4", space="max_seqs = [4, 8, 16, 32]"))
    rows = cli.export("trials")
    assert [(row["changes"], row["failure_kind"]) for row in rows] == [
        ("", ""),
        ("max_seqs=4", ""),
        ("max_seqs=8", "memory"),
    ]
    assert rows[2]["failure"].startswith("it ran out of memory: torch.OutOfMemoryError")


def test_a_flag_that_the_server_lacks_costs_no_launch_and_the_fixed_file_carries_on(cli):
    error = tune(cli, faulty_run("--max-num-seq", "1", "--kv-cache-dtipe", "auto"), code=2).stderr
    assert "it has no --kv-cache-dtipe; did you mean --kv-cache-dtype?" in error
    assert not noted("launches")

    tune(cli, faulty_run("--async-scheduling", space='"--async-scheduling" = [false]'))
    assert "--no-async-scheduling" in noted("launches")[1]["argv"]
    error = tune(cli, faulty_run("--token-ms", "3"), code=2).stderr
    assert "was measured with another command" in error

    Path("version").write_text("2")
    cli("try", cli.session, 1, "max_seqs=3")
    assert "was release 1 and is now 2" in cli("tune", cli.session, code=2).stderr


def test_a_candidate_that_hangs_does_not_outlast_the_budget(cli):
    # The baseline runs without a budget, which then grows until it has room for the candidate.
    path = faulty_run(space='"--fault" = ["hangs"]')
    tune(cli, path, "--trials", 1)
    for more_s in (6, 12, 24, 48, 96):
        tune(cli, path, "--trials", 2, "--time", f"{cli.load().run.elapsed_s + more_s:.0f}s")
        if len(cli.load().launches) > 1:
            break
    assert [row["state"] for row in cli.export("trials")] == ["complete", "skipped"]
    assert not our_processes()


def test_a_baseline_that_cannot_start_ends_the_run_with_its_cause(cli):
    result = tune(cli, faulty_run("--fits", "0", space="max_seqs = [4]"), code=1)
    assert "the baseline failed: it ran out of memory" in result.stderr
    assert len(noted("launches")) == 1


@pytest.mark.parametrize("how", ["prune", "pause", "stop", "engine", "keeper"])
def test_nothing_of_a_server_survives(cli, how):
    path = faulty_run(space='"--fault" = ["stubborn"]')
    following = cli.tune_in_background(path)
    wait_for(Path("at-gate").exists)
    running = server_processes()
    assert any(process.cmdline() == ["sleep", "600"] for process in running)
    if how == "engine":
        os.kill(cli.load().engine_pid, signal.SIGKILL)
    elif how == "keeper":
        wait_for(lambda: cli.load().run.elapsed_s - cli.load().launches[1].wall_s > 4)
        psutil.Process(noted("launches")[-1]["pid"]).parent().kill()
    else:
        cli(how, cli.session, *([2] if how == "prune" else []))
    wait_for(lambda: not set(running) & set(server_processes()))
    if how == "keeper":
        Path("gate-open").touch()
        wait_for(lambda: cli.load().state == "finished")
        # Noise may put the candidate ahead, which earns it more launches.
        assert [each.cause for each in cli.load().launches.values()][:3] == [None, "killed", None]
    if how in ("pause", "engine"):
        Path("gate-open").touch()
        cli("resume", cli.session)
        wait_for(lambda: cli.load().state == "finished")
        states = [launch.state for launch in cli.load().launches.values()]
        assert states[:3] == ["complete", "cancelled", "complete"]
    following.communicate()
    wait_for(lambda: not our_processes())


def test_secrets_reach_the_notified_service_and_nothing_that_is_stored(cli, monkeypatch):
    received = []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append((self.path, json.loads(body)["message"]))
            self.send_response(500 if "in a row" in received[-1][1] else 200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as hook:
        threading.Thread(target=hook.serve_forever, daemon=True).start()
        monkeypatch.setenv("ROCMTUNE_NOTIFY", f"json://127.0.0.1:{hook.server_port}/hookSECRET")
        monkeypatch.setenv("HF_TOKEN", "hf_SECRET_of_the_shell")
        path = faulty_run(
            *("--api-key", "keySECRET", "--token-ms", "80"),
            space='"--fault" = ["none", "empty", "errors", "short"]',
            more="env = { MY_PASSWORD = 'passSECRET' }",
        )
        output = tune(cli, path)
        hook.shutdown()
    assert {route for route, _ in received} == {"/hookSECRET"}
    assert [text.partition(":")[0] for _, text in received] == [
        "3 trials in a row have failed; the last",
        "finished",
    ]
    assert "a notification was not delivered" in output.stderr
    launch = noted("launches")[0]
    assert "--api-key" not in launch["argv"] and "ROCMTUNE_NOTIFY" not in launch["env"]
    assert launch["env"]["HF_TOKEN"] == "hf_SECRET_of_the_shell"

    texts = [output.stdout + output.stderr, cli("status", cli.session, "--json").stdout]
    texts += [cli("export", cli.session, "--format", name).stdout for name in ("trials", "script")]
    assert '--api-key "${API_KEY:?export it first}"' in texts[-1]
    texts += [file.read_text(errors="replace") for file in cli.session.rglob("*.*")]
    assert not [text for text in texts if "SECRET" in text]


def test_a_bad_notification_address_is_refused_without_being_quoted(cli, monkeypatch):
    monkeypatch.setenv("ROCMTUNE_NOTIFY", "nosuch://SECRET")
    error = tune(cli, faulty_run(), code=2).stderr
    assert "address 1 of $ROCMTUNE_NOTIFY" in error and "SECRET" not in error


def test_a_template_takes_its_words_as_they_are(cli):
    hostile = "$(touch pwned); `touch pwned` 'x'"
    words = [*FAULTY, "--model", "{name}", "--host", "{host}", "--port={port}"]
    Path("run.toml").write_text(
        f"[server]\ncommand = {json.dumps(words)}\n[load]\nconcurrency = 1\noutput_tokens = 2\n"
        f"[search]\nbaseline_repeats = 1\nmargin = 0.9\n"
        f"[space]\nname = {json.dumps(['a', hostile])}"
    )
    tune(cli, "run.toml")
    cli("export", cli.session, "--format", "script", "--trial", 2, "-o", "serve.sh")
    with psutil.Popen(["./serve.sh", "--fits", "0"], env=os.environ | {"PORT": "0"}):
        pass
    assert [launch["argv"][1] for launch in noted("launches")] == ["a", hostile, hostile]
    assert noted("launches")[-1]["argv"][2:5] == ["--host", "127.0.0.1", "--port=0"]
    assert not Path("pwned").exists()

    assert "needs a value" in cli("try", cli.session, 1, "name=default", code=2).stderr
    Path("run.toml").write_text(Path("run.toml").read_text().replace('["a", ', '["b", "a", '))
    assert "measured with another baseline" in tune(cli, "run.toml", code=2).stderr
