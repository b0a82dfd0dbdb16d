"""From the operator's command and run file to each trial's command."""

import itertools
import re
from dataclasses import replace
from pathlib import Path

import pytest
from support.servers import command_of, model_folder
from support.sessions import amd_environment

from rocmtune.core.errors import InputError
from rocmtune.core.hardware.host import visible_devices
from rocmtune.core.hardware.parts import PARTS
from rocmtune.core.serving import diagnosis, space
from rocmtune.core.serving.help_text import Help
from rocmtune.core.serving.run_config import describe


@pytest.fixture(autouse=True)
def model(isolated):
    return model_folder()


def measured(command, **changes):
    params = {command.setting_named(n): v for n, v in changes.items()}
    invocation = command.measured({n: command.spelled(n, v) for n, v in params.items()}, 1, 2)
    return " ".join(invocation.argv), invocation.env


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [
        (
            "numactl -N 0 vllm serve ./model -tp 1 --host 0.0.0.0 --port=80 --max_num_seqs=9",
            "numactl -N 0 vllm serve ./model --tensor-parallel-size 4 --max-num-seqs 64 "
            "--kv-cache-dtype fp8 --host 127.0.0.1 --port 1",
        ),
        (
            "python -m sglang.launch_server --model-path ./model --tp 1 --api-key a b",
            "python -m sglang.launch_server --model-path ./model --tensor-parallel-size 4 "
            "--max-running-requests 64 --kv-cache-dtype fp8_e4m3 --host 127.0.0.1 --port 1 "
            "--watchdog-timeout 7200",
        ),
        (
            "python -m atom.entrypoints.openai_server --model ./model --kv-cache-dtype bf16",
            "python -m atom.entrypoints.openai_server --model ./model --tensor-parallel-size 4 "
            "--max-num-seqs 64 --kv_cache_dtype fp8 --host 127.0.0.1 --server-port 1 --port 2",
        ),
    ],
)
def test_one_change_in_each_frameworks_own_words(baseline, expected):
    command = command_of(baseline)
    assert measured(command, tp=4, max_seqs=64, kv_dtype="fp8")[0] == expected
    assert command.run.model == "./model"


def test_what_the_shell_exports_is_part_of_the_baseline_and_stays_so(monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    command = command_of("NCCL_X=2 vllm serve ./model")
    monkeypatch.setenv("VLLM_LATER", "1")
    assert command.changes({"VLLM_ROCM_USE_AITER": 1, "NCCL_X": 2}) == {}
    env = measured(command, aiter=False, NCCL_X="default")[1]
    assert env["VLLM_ROCM_USE_AITER"] == "0" and not {"NCCL_X", "VLLM_LATER"} & set(env)


def test_gpus_are_counted_within_the_mask_that_rocmtune_has(monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,5,6,7")
    assert describe(
        None, {"server": {"command": "HIP_VISIBLE_DEVICES=6,7 vllm serve ./model -tp 2"}}
    ).gpus == [2, 3]
    assert visible_devices([2, 3], "rocm") == {
        "HIP_VISIBLE_DEVICES": "6,7",
        "CUDA_VISIBLE_DEVICES": "6,7",
    }


SERVER = '[server]\ncommand = "vllm serve ./model"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            SERVER + "[load]\nconcurency = 4",
            "line 4: [load] has no key 'concurency'; did you mean concurrency?",
        ),
        (SERVER + "[limit]\na = 1", "line 3: there is no table 'limit'; did you mean limits?"),
        (SERVER + "output_tokens = 4", "line 3: output_tokens belongs under [load]"),
        (
            SERVER + "[limits]\nttft_p99 = 1",
            "line 4: no limit 'ttft_p99'; did you mean ttft_p99_ms?",
        ),
        (
            SERVER + "[search]\nstratgy = 'grid'",
            "line 4: [search] has no key 'stratgy'; did you mean strategy?",
        ),
        (SERVER + "[search]\ntime = 'long'", "line 4: 'long' is not a duration"),
        (
            SERVER + "[space]\nmax_seq = [1]",
            "line 4: there is no setting 'max_seq'; did you mean max_seqs?",
        ),
        (SERVER + "[space]\nkv_dtype = ['fp8']", "line 4: kv_dtype can change the model's answers"),
        (
            SERVER + "[space]\nVLLM_ROCM_QUICK_REDUCE_QUANTIZATION = 'INT4'",
            "can change the model's",
        ),
        (SERVER + "[space]\ntp = [0]", "line 4: tp takes whole numbers"),
        (SERVER + "[space]\n'--host' = ['0.0.0.0']", "line 4: --host cannot be tuned"),
        (
            SERVER + "[load]\nrate = 1\nconcurrency = 2",
            "line 4: give concurrency or rate, not both",
        ),
        (SERVER + "[load]\nconcurrency = [0]", "line 4: concurrency: should be greater"),
        (SERVER + "[notify]\nurl = 'x'", "line 3: notification addresses are secrets"),
        (SERVER + "gpus = ", "line 3: not valid TOML"),
        ("format = 2\n" + SERVER, "line 1: format = 2, and this rocmtune reads format 1"),
        (
            "[server]\ngpus = 2\ncommand = 'vllm serve ./model -tp 4'",
            "line 3: the baseline cannot run: it needs 4",
        ),
        ("[server]\ncommand = 'vllm serve ./model | tee log'", "line 2: the command holds `|`"),
        ("[server]\ncommand = 'vllm serve $(cat m)'", "line 2: the command holds $("),
        ("[server]\ncommand = 'docker run image vllm serve m'", "through docker is not our child"),
        ("[server]\ncommand = 'my-server'", "write {host} and {port}"),
        (
            "[server]\ncommand = 'my-server {port} {batch}'",
            "{batch} needs its values under [space]",
        ),
        ("", "give the server's command"),
    ],
)
def test_a_bad_run_file_is_explained(text, message):
    Path("run.toml").write_text(text)
    with pytest.raises(InputError, match=f"^run.toml.*{re.escape(message)}"):
        describe(Path("run.toml"), {})


@pytest.mark.parametrize("framework", ["vllm", "sglang", "atom"])
@pytest.mark.parametrize("part", ["mi300x", "mi325x", "mi355x"])
def test_a_default_space_fits_the_node_and_the_model_and_is_exact(framework, part):
    model = model_folder("moe", num_attention_heads=12, n_routed_experts=8, kv_lora_rank=512)
    command = command_of(None, server={"framework": framework, "model": model, "gpus": 8})
    environment = replace(amd_environment(), memory_bytes=PARTS[part].memory_gib << 30)
    situation = replace(space.context_on(command.run, environment), gpus=8)
    searched, _ = space.resolve(command, situation, None)
    command.run = command.run.model_copy(update={"searched": searched})
    points = list(itertools.islice(space.search_space(command, 8), 300))
    roles = [command.by_role(point) for point in points]
    assert {role["tp"] for role in roles} == {1, 2, 4}
    assert max(map(command.gpus_needed, points)) <= 8
    assert len({role["ep"] for role in roles}) > 1
    assert (65536 in {role["max_batched_tokens"] for role in roles}) == (part != "mi300x")
    assert not any(map(command.lossy_changes, points))


HELP = "\n".join([
    *(f"  --filler-{n} N   text" for n in range(10)),
    "  --attention-backend {TRITON_ATTN,ROCM_ATTN}",
    "                        As --max-num-seqs used to be.",
    "  --tensor-parallel-size N, -tp N",
    "--draft, --draft-n N        the argument has been removed. use --other",
])  # fmt: skip


def test_the_default_space_loses_what_the_installed_release_lacks():
    command = command_of("vllm serve ./model -tp 1")
    server_help = Help.parse(HELP, command.dialect)
    searched, notes = space.resolve(
        command, space.context_on_part(command.run, PARTS["mi300x"], 1), server_help
    )
    flags = {name: values for name, values in searched.items() if name.startswith("--")}
    assert flags == {"--attention-backend": ("default", "TRITON_ATTN")}
    # The layout of the cache matters only to a back end that has been left out.
    assert "VLLM_ROCM_USE_AITER" in searched and "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT" not in searched
    assert any("it has no --max-num-batched-tokens" in note for note in notes)
    assert server_help.rejection_reason("--draft-n") and not server_help.rejection_reason(
        "--tensor-parallel"
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("AssertionError: Not enough memory for KV cache with block size(16)", "no room"),
        ("ValueError: No available memory for the cache blocks.", "no room"),
        (
            "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
            "no room",
        ),
        (
            "ValueError: Free memory (1/192 GiB) is less than desired GPU memory utilization",
            "occupied",
        ),
        ("RuntimeError: CUDA out of memory occurred when warming up sampler", "out of memory"),
        ("ValueError: max_num_seqs (9) exceeds available Mamba cache blocks (4).", "no room"),
        ("ValueError: Free memory on startup is less than the engine's budget after", "occupied"),
        ("ValueError: heads (9) must be divisible by tensor parallel size (2)", "layout"),
        ("vllm: error: unrecognized arguments: --x", "flag"),
        ("KeyError: 'the first error'", "other"),
    ],
)
def test_the_cause_is_found_far_above_the_last_line(line, cause):
    log = f"(EngineCore pid=3) ERROR 12-25 10:00:01 [core.py:9] {line}\n" + "  File x\n" * 60
    found = diagnosis.diagnose(log + "RuntimeError: Engine core initialization failed.")
    assert found.cause == cause and found.text.endswith(line) and "pid=" not in found.text


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("HOME=/home/op", "/home/op/.triton/cache"),
        ("HOME=/home/op TRITON_HOME=/scratch", "/scratch/.triton/cache"),
        ("TRITON_CACHE_DIR=/kernels", "/kernels"),
    ],
)
def test_every_launch_shares_the_triton_cache_that_the_operator_has(
    monkeypatch, variables, expected
):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    command = command_of(f"{variables} vllm serve ./model")
    assert measured(command, max_seqs=8)[1]["TRITON_CACHE_DIR"] == expected
    assert ("TRITON_CACHE_DIR" in command.deployed({}).env) == ("CACHE_DIR" in variables)
