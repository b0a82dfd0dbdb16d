"""A command is understood as its server, and its shell, would understand it."""

import re
from pathlib import Path

import pytest
from support.servers import command_of, model_folder

from rocmtune.core.errors import InputError
from rocmtune.core.serving.adapters import ADAPTERS
from rocmtune.core.serving.deployments import reader
from rocmtune.core.serving.help_text import Help
from rocmtune.core.serving.knobs.catalogue import catalogue_of
from rocmtune.core.serving.process import free_ports
from rocmtune.core.serving.run_config import describe

TP, SEQS = "--tensor-parallel-size", "--max-num-seqs"


@pytest.fixture(autouse=True)
def model(isolated):
    return model_folder()


def deployed(text, params):
    return " ".join(command_of(text).deployed(params).argv)


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve ./model --config serve.yaml",
        "vllm serve --config serve.yaml",
        "vllm serve ./model --config other.yaml -tp 4",
        "vllm serve ./model --tensor-parallel 4",
        "vllm serve ./model --tensor_parallel_size=4",
        "python -m sglang.launch_server --config serve.yaml",
        "python -m sglang.launch_server --model ./model --tp-s 4",
    ],
)
def test_the_parallel_size_is_found_however_it_is_given(text):
    Path("serve.yaml").write_text("model: ./model\ntensor_parallel_size: 4\n")
    Path("other.yaml").write_text("model: org/other\ntensor-parallel-size: 2\n")
    found = describe(None, {"server": {"command": text}})
    assert (found.gpus, found.run.model) == ([0, 1, 2, 3], "./model")
    assert command_of(text).changes({TP: 4}) == {}


def test_a_config_file_stays_unless_a_setting_must_be_taken_out_of_it():
    Path("serve.yaml").write_text(
        "max-num-seqs: 8\nenforce-eager: true\ndisable-log-stats: false\n"
        "served-model-name: [a, b]\nspeculative-config: {method: mtp}\n"
    )
    text = "vllm serve ./model --config serve.yaml"
    assert deployed(text, {SEQS: 16}) == f"{text} --max-num-seqs 16"
    assert deployed(text, {"--speculative-config": "default"}) == (
        "vllm serve ./model --max-num-seqs 8 --enforce-eager --served-model-name a b"
    )
    command = command_of(text)
    Path("serve.yaml").write_text("max-num-seqs: 9\n")
    with pytest.raises(InputError, match="not as it was when the session began"):
        command.reread_config_file()


def test_a_key_in_a_config_file_guards_the_deployment_and_not_the_measurement():
    Path("serve.yaml").write_text("api-key: hunter22\nhost: 0.0.0.0\n")
    command = command_of("vllm serve ./model --config serve.yaml")
    assert command.deployed({}).argv[3:] == ["--api-key", "${CONFIG_API_KEY}", "--host", "0.0.0.0"]
    assert command.measured({}, 1, 2).argv[3:] == ["--host", "127.0.0.1", "--port", "1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "serve.yaml: cannot read it"),
        ("a: 1\n b: [", "line 2: not valid YAML"),
        ("- a", "name: value"),
    ],
)
def test_a_config_file_that_cannot_be_read_is_refused(text, message):
    if text:
        Path("serve.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        command_of("vllm serve ./model --config serve.yaml")


@pytest.mark.parametrize(
    ("flags", "params", "expected"),
    [
        (
            "--speculative-config.method mtp -sc.num_speculative_tokens=3",
            {"--speculative-config": "default"},
            "",
        ),
        ("--spec-method mtp --spec-tokens 3", {"--speculative-config": "default"}, ""),
        ("--attention-config.backend A", {"--attention-backend": "B"}, "--attention-backend B"),
        (
            "--attention-config.backend A",
            {"--attention-backend": "A"},
            "--attention-config.backend A",
        ),
        (
            """-ac '{"backend": "A", "x": 1}'""",
            {"--attention-backend": "B"},
            '--attention-config {"x": 1} --attention-backend B',
        ),
        (
            """-cc '{"a": {"b": 1}}'""",
            {"--compilation-config.a.c": False},
            '--compilation-config {"a": {"b": 1, "c": false}}',
        ),
        ("-cc.a 1 -cc.b 2", {"--compilation-config.a": 3}, "-cc.b 2 --compilation-config.a 3"),
        ("-cc.a 1 -cc.b x", {"--compilation-config": '{"b": "x", "a": 1}'}, "-cc.a 1 -cc.b x"),
        (
            "-O3 --max-num-s 4",
            {"--optimization-level": 2, SEQS: 8},
            "--optimization-level 2 --max-num-seqs 8",
        ),
    ],
)
def test_a_change_replaces_its_setting_in_any_spelling(flags, params, expected):
    assert (
        deployed(f"vllm serve ./model {flags}", params) == f"vllm serve ./model {expected}".strip()
    )


def test_a_flag_that_was_removed_is_not_taken_for_an_abbreviation():
    lines = [f"  --filler-{n} N   text" for n in range(10)]
    dialect = command_of("python -m sglang.launch_server --model ./model").dialect
    server_help = Help.parse("\n".join([*lines, "  --enable-dp-attention-broadcast"]), dialect)
    assert server_help.rejection_reason("--enable-dp-attention")
    assert not server_help.rejection_reason("--enable-dp-attention-broad")


def test_a_pasted_script_is_read_as_a_shell_would(monkeypatch):
    monkeypatch.setenv("M", "my model")
    found = reader.from_command(
        "#!/bin/bash\r\nset -eu\r\nexport A=1 B='x y'  # why\r\n\r\nTP=${TP:-2}; unset C\n"
        'cd models && D=$A vllm\xa0serve "$M" \\\n --x \'{"a": "$b|c"}\' -tp $TP\n  --y "${M}s"#1'
    )
    assert found.words == [
        "vllm",
        "serve",
        "my model",
        "--x",
        '{"a": "$b|c"}',
        "-tp",
        "2",
        "--y",
        "my models#1",
    ]
    assert (found.env, found.unset) == ({"A": "1", "B": "x y", "D": "1"}, ("C",))
    assert Path(found.folder) == Path("models")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pip install vllm\nvllm serve ./model", "`pip` is followed by a second command"),
        ("vllm serve ./model\nsleep 1", "followed by a second command"),
        ("source env.sh\nvllm serve ./model", "holds `source`"),
        ("vllm serve $NOT_SET", "uses $NOT_SET, which is not exported"),
        ("export A=1", "names no program"),
    ],
)
def test_what_needs_a_shell_is_refused(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        command_of(text)


def test_the_baseline_has_the_settings_that_were_exported_and_not_the_images_labels(monkeypatch):
    settings = ["AMDGCN_USE_BUFFER_OPS", "MORI_SHMEM_MODE", "TORCH_NCCL_X", "TRITON_X"]
    settings += [
        "SAFETENSORS_FAST_GPU",
        "HSA_OVERRIDE_GFX_VERSION",
        "VLLM_FLASH_ATTN_VERSION",
        "MINE",
    ]
    labels = [
        "NCCL_VERSION",
        "CUDA_VERSION",
        "PYTORCH_ROCM_ARCH",
        "ROCM_PATH",
        "AITER_BRANCH",
        "EDITOR",
    ]
    for name in settings + labels:
        monkeypatch.setenv(name, "2")
    command = command_of("vllm serve ./model", space={"MINE": [3]})
    assert command.deployed({}).env.keys() & {*settings, *labels} == set(settings)
    assert command.measured({}, 1, 2).env.keys() >= {*settings, *labels}


def test_the_servers_own_time_outs_are_raised_unless_the_operator_set_them():
    command = command_of("VLLM_ENGINE_READY_TIMEOUT_S=9 vllm serve ./model")
    env = command.measured({}, 1, 2).env
    assert (env["VLLM_ENGINE_READY_TIMEOUT_S"], env["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"]) == (
        "9",
        "7200",
    )
    assert "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS" not in command.deployed({}).env


def test_a_servers_port_is_not_one_that_the_kernel_hands_out():
    assert max(free_ports(20)) < 32768


@pytest.mark.parametrize(
    ("setting", "lossy_value", "exact_value"),
    [
        ("VLLM_ROCM_USE_AITER_FP4BMM", 1, 0),
        ("VLLM_ROCM_USE_AITER_FP8BMM", 1, 0),
        ("AITER_MXFP4_INTERMEDIATE", 1, 0),
        ("AITER_BF16_FP8_MOE_BOUND", 0, "default"),
        ("--mamba-ssm-cache-dtype", "bfloat16", "float32"),
        ("--kv-cache-dtype", "fp8", "bfloat16"),
        ("--load-format", "dummy", "safetensors"),
        ("SGLANG_SIMULATE_ACC_LEN", 3, "default"),
        ("--speculative-accept-threshold-single", 0.5, 1.0),
        ("--speculative-accept-threshold-acc", 0, 1),
        (
            "--speculative-config",
            '{"rejection_sample_method":"synthetic"}',
            '{"method":"mtp","model":"d"}',
        ),
        ("--attention-config", '{"use_prefill_query_quantization":true}', '{"backend":"A"}'),
    ],
)
def test_settings_that_change_answers_are_lossy(setting, lossy_value, exact_value):
    for adapter in ADAPTERS.values():
        is_lossy = catalogue_of(adapter.catalogue).is_lossy
        assert is_lossy(setting, lossy_value) and not is_lossy(setting, exact_value)
        assert is_lossy("--hf-overrides", "{}") and not is_lossy("VLLM_ROCM_FP8_PADDING", 1)
