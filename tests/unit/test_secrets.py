"""No secret reaches anything that is stored, and the server and its script still get them."""

import shlex
from pathlib import Path

import pytest

from rocmtune.core import secrets
from rocmtune.core.errors import InputError
from rocmtune.core.serving.run_config import describe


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
        ("--proxy bob:X@X1@127.0.0.1:3128", "--proxy bob:${PROXY_PASSWORD}@127.0.0.1:3128"),
        ("--alert-webhook-url http://h/T0/XX1", "--alert-webhook-url ${ALERT_WEBHOOK_URL}"),
        (
            "--to https://hooks.slack.com/services/T0/B0/XX1",
            "--to https://hooks.slack.com/services/${ACCESS_TOKEN}",
        ),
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
        "--image vllm:latest@sha256:0123 --to org/vllm:v1@sha256:0123",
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


def test_a_count_of_tokens_in_a_log_is_no_secret():
    line = "Prefill batch, #new-token: 128, #cached-token: 64"
    assert secrets.scrubbed(line, {}) == line
    assert "XX1" not in secrets.scrubbed("#hf-token: 12XX1", {})
    assert "1234" not in secrets.scrubbed("access-token: 1234", {})


@pytest.mark.parametrize("piece", ["a", "://a:", 'key="', "key=[", "token=", '\\"'])
def test_a_secret_is_found_after_a_long_line_of_near_misses(piece):
    assert "XX1" not in secrets.scrubbed(piece * 200_000 + "\nopening pg://u:XX1@h", {})


def test_a_setting_to_search_cannot_hold_a_secret():
    tables = {"server": {"command": "any {port}"}, "space": {"--db": ["pg://u:XX1@h"]}}
    with pytest.raises(InputError, match="holds a secret") as error:
        describe(None, tables)
    assert "XX1" not in str(error.value)


def test_a_config_files_secrets_take_no_name_from_the_commands_and_a_missing_one_is_named():
    Path("serve.yaml").write_text("api-key: XX1\n")
    command = "vllm serve org/m --api-key XX2 XX3 --config serve.yaml --db pg://u:XX4@h"
    described = describe(None, {"server": {"command": command}, "space": {"max_seqs": [8]}})
    assert described.secret_values == {"API_KEY": "XX2", "API_KEY_2": "XX3", "DB_PASSWORD": "XX4"}
    stored = {"server": {"command": list(described.run.command)}, "space": {"max_seqs": [8]}}
    assert describe(None, stored).notes == [
        "DB_PASSWORD is a secret, so it is not stored; export it before you tune"
    ]
