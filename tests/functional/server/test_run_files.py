"""The run files that `init` writes, and the variables and secrets that a server's script gets."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.servers import command_of, faulty_run, model_folder, noted

from rocmtune.core.serving import private_home, template
from rocmtune.core.serving.run_config import describe


@pytest.fixture(autouse=True)
def model(isolated):
    return model_folder()


def test_init_writes_the_run_that_was_described_and_every_suggestion_in_it_is_valid(cli):
    command = """HF_TOKEN=hf_x vllm serve ./model -tp 2 --hf-overrides '{"a": "it'"'"'s é"}'"""
    options = ["--gpus", 8, "--rate", "0.5,2", "--ttft", "p99:900", "--space", "--block-size=16,32"]
    cli("init", "--from-command", command, *options, "--time", "90m")
    text = Path("run.toml").read_text()
    assert "hf_x" not in text
    found = describe(Path("run.toml"), {})
    assert found.run.command[-1] == """{"a": "it's é"}"""
    assert (found.run.traffic.loads, found.run.limits_ms) == ((0.5, 2), {"ttft_p99_ms": 900})
    assert (found.run.space, found.run.secret_env) == ({"--block-size": (16, 32)}, ("HF_TOKEN",))
    assert (found.overrides["time_s"], len(found.gpus)) == (5400, 8)
    assert template.text_of(found, Path.cwd()) == text

    head, heading, suggestions = text.partition("\n[space]\n")
    uncommented = re.sub(r"^# (\S+ = \[)", r"\1", suggestions, flags=re.MULTILINE)
    Path("run.toml").write_text(
        head.replace("allow_lossy = false", "allow_lossy = true") + heading + uncommented
    )
    plan = cli("tune", "run.toml", "--dry-run").stdout
    assert "kv_dtype default, fp8 (lossy)" in plan and "the budget buys about" in plan


def test_init_keeps_what_was_exported_and_no_secret(cli):
    text = "export VLLM_ROCM_USE_AITER=1 HF_TOKEN=hf_x\nvllm serve ./model --api-key $NOT_SET b"
    assert "export HF_TOKEN, API_KEY_2 before" in cli("init", "--from-command", text).stderr
    run = describe(Path("run.toml"), {}).run
    assert (run.env, run.secret_env) == ({"VLLM_ROCM_USE_AITER": "1"}, ("HF_TOKEN",))
    assert run.command == ("vllm", "serve", "./model", "--api-key", "${API_KEY}", "${API_KEY_2}")
    assert run.traffic.length_spread == 0.2


def test_each_atom_server_has_its_own_compile_cache_and_shares_everything_else(tmp_path):
    home = tmp_path / "my home"
    for name in (".cache/atom/graph", ".cache/huggingface/weights", ".aws/config"):
        (home / name).parent.mkdir(parents=True)
        (home / name).touch()
    command = command_of("python -m atom.entrypoints.openai_server --model ./model")
    program = (
        "import json, pathlib; home = pathlib.Path.home(); cache = home / '.cache/atom';"
        "seen = [(home / n).exists() for n in ('.cache/huggingface/weights', '.aws/config')];"
        "print(json.dumps([cache.exists(), *seen])); cache.mkdir(exist_ok=True)"
    )

    def start(params):
        argv = private_home.wrapped(command, params, ["/usr/bin/env", "python3", "-c", program])
        env = {"HOME": str(home), "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
        return json.loads(subprocess.check_output(argv, env=env))

    switched = {"ATOM_USE_TRITON_GEMM": 1}
    assert start({}) == start(switched) == start({"--kv_cache_dtype": "fp8"}) == [False, True, True]
    assert start(switched) == [True, True, True]
    assert private_home.wrapped(command_of("vllm serve ./model"), {}, ["x"]) == ["x"]


def test_the_server_and_the_script_get_what_the_session_never_stores(cli, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_URL", "redis://:LEAK1aaaa@cache.invalid")
    Path("serve.yaml").write_text("model: 's3://bob:LEAK2aaaa@bucket/m'\n")
    url = "https://bob:LEAK3@otel.invalid"
    path = faulty_run(
        *("--api-key", "LEAK4", "LEAK5", "--idle", url, "--config", "serve.yaml"),
        space='"--fault" = ["tells"]',
        more="env = { PROXY_URL = 'http://bob:LEAK6aaaa@proxy.invalid' }",
    )
    path.write_text(
        path.read_text().replace("[search]", "request = { api_key = 'LEAK7' }\n[search]")
    )
    output = cli("tune", path, "--session", cli.session, "--device", "cpu")
    first = noted("launches")[0]
    assert url in first["argv"] and "--api-key" not in first["argv"]
    assert "LEAK6" in first["env"]["PROXY_URL"] and "LEAK1" in first["env"]["VLLM_CACHE_URL"]

    cli("report", cli.session)
    cli("export", cli.session, "--format", "script", "-o", "serve.sh")
    files = [*cli.session.rglob("*"), *Path().glob("report.*"), Path("serve.sh")]
    texts = [file.read_text(errors="replace") for file in files if file.is_file()]
    texts += [output.stdout, output.stderr, json.dumps(cli.export("trials"))]
    assert "cannot reach https://bob:<secret>@otel.invalid" in output.stderr
    assert not [text[max(0, text.find("LEAK") - 60) :][:80] for text in texts if "LEAK" in text]

    def run_the_script(**variables):
        command = ["./serve.sh", "--fits", "0"]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    assert "PROXY_URL: export it first" in run_the_script().stderr
    run_the_script(PROXY_URL="p", API_KEY="one", API_KEY_2="t wo", IDLE_PASSWORD="$x")
    argv = noted("launches")[-1]["argv"]
    assert argv[:5] == ["--api-key", "one", "t wo", "--idle", "https://bob:$x@otel.invalid"]

    cli("retry", cli.session, 2)
    assert "needs the secret $" in cli("tune", cli.session, code=2).stderr
