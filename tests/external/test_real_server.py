"""llama.cpp's real server and a real model, from the operator's command to the exported script."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from small_model import MODEL_ID, write_gguf
from support.commands import our_processes, wait_for
from support.paths import EXAMPLES, ROOT
from support.servers import command_of, optimize_through_kills, serves
from support.traffic import chat, written

from rocmtune.core.serving.accuracy.jobs import ScoreJob
from rocmtune.core.serving.accuracy.scorer import Scorer
from rocmtune.core.serving.load import readiness
from rocmtune.core.serving.load.jobs import ReadyJob
from rocmtune.core.serving.process import free_ports
from rocmtune.core.session.accuracy import Gate

INSTALLED_BY_SCRIPT = ROOT / ".venv" / "llama.cpp" / "bin"
CORRUPTING = "--override-kv=gpt2.attention.layer_norm_epsilon=float:1"


def unavailable(reason):
    (pytest.fail if os.environ.get("ROCMTUNE_NEEDS_REAL_SERVER") else pytest.skip)(reason)


@pytest.fixture
def llama(request, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{INSTALLED_BY_SCRIPT}")
    if shutil.which("llama-server") is None:
        unavailable("no llama-server is installed; scripts/install-llama-cpp installs one")
    try:
        # Its first layer makes a server do all that the whole does, in far less time.
        write_gguf(Path("small.gguf"), layers=1, words=getattr(request, "param", None))
    except OSError as error:
        unavailable(f"{MODEL_ID} cannot be downloaded: {error}")
    return "llama-server -m small.gguf -c 1024 -np 1 -t 1 --offline"


# With fewer words, those of a made-up prompt would split into tokens, and its length would vary.
@pytest.mark.timeout(600)
@pytest.mark.parametrize("llama", [12288], indirect=True)
def test_from_a_command_to_a_script_that_starts_a_working_server(cli, llama):
    load = ["--isl", 16, "--osl", 3, "--concurrency", "1,4", "--ttft", "p99:60000"]
    space = ["--space", "max_seqs=4", "--space", "--model=small.gguf,missing.gguf", "--allow-lossy"]
    cli("init", "--from-command", llama, *load, *space, "--strategy", "grid")
    run_file = Path("run.toml")
    run_file.write_text(run_file.read_text().replace("per_stream = 5", "per_stream = 2"))
    settings = [
        "--set",
        "confirm_pairs=3",
        "--set",
        "confirm_rounds=1",
        "--set",
        "baseline_repeats=2",
    ]
    tuning = cli("tune", run_file, "--session", cli.session, "--device", "cpu", *settings)
    assert "the budget buys about" in tuning.stderr and "smallest detectable gain" in tuning.stderr

    rows = {row["changes"].lstrip("'"): row for row in cli.export("trials")}
    assert "it could not load the model" in rows["--model=missing.gguf"]["failure"]
    batched = rows["max_seqs=4 context=4096"]
    assert (batched["state"], batched["output_tokens_mean"]) == ("complete", "3.0")
    # A new run file spreads the lengths over the fifth below --isl.
    assert float(batched["input_tokens_mean"]) == pytest.approx(14.5, abs=1.5)
    assert batched["server_version"] and cli.export("front")

    # A pin is confirmed whatever this machine's noise made of it.
    cli("pin", cli.session, batched["trial"])
    cli("tune", cli.session)
    status = json.loads(cli("status", cli.session, "--json", "--watch").stdout)
    assert status["state"] == "finished" and status["server"]["verdict"]["pairs"] in (2, 3)
    wait_for(lambda: not our_processes())

    cli("export", cli.session, "--format", "script", "-o", "serve.sh")
    assert "--parallel 4" in serves(Path("serve.sh"), llama)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("llama", [2048], indirect=True)
def test_a_server_is_tuned_on_chats_of_several_turns(cli, llama):
    # The baseline reads each turn's history again, and does so one token at a time.
    command = f"{llama} -ub 1 --no-cache-prompt --cache-ram 0"
    written([chat(number, words=12) for number in range(6)])
    load = ["--traffic", "traffic.jsonl", "--concurrency", 1, "--think-time", 0.01]
    cli(
        "init",
        "--from-command",
        command,
        *load,
        "--space=--cache-prompt=true",
        "--strategy",
        "grid",
    )
    settings = ["confirm_pairs=3", "confirm_rounds=1", "baseline_repeats=1", "server_finalists=1"]
    options = [word for each in settings for word in ("--set", each)]
    tuning = cli("tune", "run.toml", "--session", cli.session, "--device", "cpu", *options)

    baseline, cached = cli.export("trials")
    assert (baseline["requests"], baseline["output_tokens_mean"]) == ("6.0", "12.0")
    assert float(baseline["prefix_hit_rate"]) == 0 and "its cache may be off" in tuning.stderr
    intended = float(cached["prefix_hit_rate_intended"])
    assert float(cached["prefix_hit_rate"]) == pytest.approx(intended, abs=0.1) and intended > 0.7
    assert cached["verdict"] and f"({intended:.0%} intended)" in tuning.stderr


@pytest.mark.timeout(600)
@pytest.mark.parametrize("llama", [2048], indirect=True)
def test_the_loop_keeps_a_real_gain_and_rejects_two_planted_changes(cli, llama):
    # Reading a long prompt one token at a time is slower than a busy machine's noise can hide.
    load = ["--isl", 200, "--osl", 2, "--concurrency", 1, "--space", "max_batched_tokens=256"]
    cli("init", "--from-command", f"{llama} -ub 1", *load)
    run_file = Path("run.toml")
    run_file.write_text(run_file.read_text().replace("per_stream = 5", "per_stream = 1"))
    planted = ["--change", "--timeout=601", "--change", CORRUPTING]
    settings = ["confirm_pairs=5", "baseline_repeats=1", "server_finalists=1", "margin=0.25"]
    settings.append("confirm_rounds=1")
    options = [word for each in settings for word in ("--set", each)]
    optimize_through_kills(cli, ["settings", "verify"], *planted, *options)

    report = cli.status()["optimization"]
    fates = {each["name"]: (each["state"], each["reason"]) for each in report["changes"]}
    assert fates["max_batched_tokens=256"][0] == "kept" and report["is_proven_faster"]
    assert fates["--timeout=601"][0] == "dropped"
    assert "it harms answers: log-probabilities" in fates[CORRUPTING][1]
    notes = {each["name"]: each["note"] for each in report["phases"]}
    assert "no profiler" in notes["profile"] and "loads no tuned kernels" in notes["kernels"]
    started = serves(cli.session / "bundle/serve.sh", llama)
    assert "--ubatch-size 256" in started and "override" not in started and "timeout" not in started


@pytest.fixture
def whole_model(llama):
    """Serves all of the model's layers, which it needs to answer, and gives the server's URL."""
    write_gguf(Path("small.gguf"))
    [port] = free_ports(1)
    with subprocess.Popen([*llama.split(), "--host", "127.0.0.1", "--port", str(port)]) as server:
        try:
            run = command_of(llama, load={"input_tokens": 8, "output_tokens": 4}).run
            yield readiness.wait_for_a_token(ReadyJob(f"http://127.0.0.1:{port}", run, 120)).url
        finally:
            server.terminate()


@pytest.mark.timeout(600)
def test_a_real_models_answers_are_graded(whole_model):
    prompt = "I saw: red hat, blue car, green door. I saw: red hat, blue"
    entries = [{"prompt": prompt, "answer": "car"}, {"prompt": f"{prompt} car,", "answer": "cup"}]
    Path("recall.json").write_text(json.dumps(entries))
    gate = Gate(questions="recall.json")
    job = ScoreJob(gate=gate, url=whole_model, model="m", is_chat=False, max_tokens=2)
    assert Scorer(job).run().outcomes == {"0": 1, "1": 0}
    in_a_chat = Scorer(replace(job, is_chat=None)).run()
    assert in_a_chat.is_chat and len(in_a_chat.outcomes) == 2


@pytest.mark.timeout(600)
@pytest.mark.skipif(not shutil.which("lm_eval"), reason="lm_eval, of lm-eval[api], is not on PATH")
def test_the_example_scores_each_question_with_lm_evaluation_harness(whole_model, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(Path("datasets").absolute()))
    python = Path(shutil.which("lm_eval")).with_name("python")
    task = ["--tasks", "recall", "--include_path", EXAMPLES / "lm_eval_tasks", "--limit", 12]
    command = tuple(map(str, [python, EXAMPLES / "lm_eval_gate.py", "{url}", "{model}", *task]))
    job = ScoreJob(gate=Gate(command=command), command=command, url=whole_model, model="m")
    found = Scorer(job).run()
    assert len(found.outcomes) == 12 and found.value > 0.5
