"""No secret reaches anything that is stored, and the server and its script still get them."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
from servers import faulty_run, noted

from rocmtune.core import secrets
from rocmtune.core.errors import InputError
from rocmtune.core.serving.description import describe


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("--api-key XX1 XX2 {port}", "--api-key ${API_KEY} ${API_KEY_2} {port}"),
        ("--api_key=-XX1 --use-key --x", "--api_key ${API_KEY} --use-key --x"),
        ("--hf-token=XX1 model", "--hf-token ${HF_TOKEN} model"),
        ("--kv.extra.password XX1", "--kv.extra.password ${PASSWORD}"),
        ("--url=redis://:XX1@h:1", "--url=redis://:${URL_PASSWORD}@h:1"),
        ("--to https://bob:X@X/1@h/v1", "--to https://bob:${TO_PASSWORD}@h/v1"),
        ("--to https://XX34567890123@h", "--to https://${TO_PASSWORD}@h"),
        ("--to https://h/a?v=1&sig=XX1&b=2", "--to https://h/a?v=1&sig=${SIG}&b=2"),
        (
            """--x '{"a":{"secretKey": "X\\"X 1"}}'""",
            '--x {"a":{"secretKey": "${SERVER_SECRETKEY_SECRET}"}}',
        ),
        (
            """--x '{"api_keys":["XX1","XX2"]}'""",
            '--x {"api_keys":["${API_KEYS}","${API_KEYS_2}"]}',
        ),
        ("""--x '{"a":"{\\"token\\":\\"XX1\\"}"}'""", '--x {"a":"{\\"token\\":\\"${TOKEN}\\"}"}'),
        ("-H 'Authorization: Bearer XX1'", "-H Authorization: Bearer ${AUTHORIZATION}"),
        ("--header X-Api-Key=XX1,a=b", "--header X-Api-Key=${X_API_KEY},a=b"),
        ("--x 'host=h password=XX1 db=d'", "--x host=h password=${PASSWORD} db=d"),
        ("--x hf_" + "X" * 34, "--x ${ACCESS_TOKEN}"),
    ],
)
def test_a_secret_is_withheld_and_can_be_put_back(given, stored, monkeypatch):
    withholder, words = secrets.Withholder(), shlex.split(given)
    found = withholder.in_command(words)
    assert " ".join(found) == stored
    assert secrets.Withholder().in_command(found) == found
    for name, value in withholder.values.items():
        monkeypatch.setenv(name, value)
    restored = " ".join(map(secrets.revealed, found))
    assert restored.replace("=", " ") == " ".join(words).replace("=", " ")


@pytest.mark.parametrize(
    "text",
    [
        "--max-num-batched-tokens 8192 --tokenizer org/m --api-key-file /run/key",
        """--compilation-config '{"pass_config":{"fuse":true},"eos_token":"</s>"}'""",
        "--endpoint http://host:8080/a@b --model git@host:org/m",
        "SGLANG_USE_AITER_FP8_PER_TOKEN=2 HF_HUB_DISABLE_IMPLICIT_TOKEN=1 PWD=/home",
    ],
)
def test_what_only_looks_like_a_secret_is_kept(text):
    assert secrets.Withholder().in_command(shlex.split(text)) == shlex.split(text)


def test_a_log_loses_its_secrets_and_keeps_its_sentences():
    line = "args: {'api_key': ['XX1'], 'db': 'pg://u:XX2@h'} got XX345678; missing key: lm_head"
    assert secrets.scrubbed(line, {"XX345678": "HF_TOKEN"}) == (
        "args: {'api_key': ['<secret>'], 'db': 'pg://u:<secret>@h'} got <HF_TOKEN>; "
        "missing key: lm_head"
    )


@pytest.mark.parametrize("piece", ["a", "://a:", 'key="', "key=[", "token=", '\\"'])
def test_a_secret_is_found_after_a_long_line_of_near_misses(piece):
    assert "XX1" not in secrets.scrubbed(piece * 200_000 + "\nopening pg://u:XX1@h", {})


def test_a_setting_to_search_cannot_hold_a_secret():
    tables = {"server": {"command": "any {port}"}, "space": {"--db": ["pg://u:XX1@h"]}}
    with pytest.raises(InputError, match="holds a secret") as error:
        describe(None, tables)
    assert "XX1" not in str(error.value)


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


def test_a_config_files_secrets_take_no_name_from_the_commands_and_a_missing_one_is_named():
    Path("serve.yaml").write_text("api-key: XX1\n")
    command = "vllm serve org/m --api-key XX2 XX3 --config serve.yaml --db pg://u:XX4@h"
    described = describe(None, {"server": {"command": command}, "space": {"max_seqs": [8]}})
    assert described.secret_values == {"API_KEY": "XX2", "API_KEY_2": "XX3", "DB_PASSWORD": "XX4"}
    stored = {"server": {"command": list(described.run.command)}, "space": {"max_seqs": [8]}}
    assert describe(None, stored).notes == [
        "DB_PASSWORD is a secret, so it is not stored; export it before you tune"
    ]
