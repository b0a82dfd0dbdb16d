"""The whole loop on a real vLLM for CPUs, whose Python $ROCMTUNE_VLLM_PYTHON names."""

import os
from pathlib import Path

import pytest
from small_model import download_model
from support.servers import optimize_through_kills, serves

from rocmtune.core.session.optimization import PHASES

PYTHON = os.environ.get("ROCMTUNE_VLLM_PYTHON")
VARIABLES = (
    "HF_HUB_OFFLINE=1 VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 "
    "VLLM_LOOPBACK_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_CPU_KVCACHE_SPACE=1 "
    "VLLM_CPU_OMP_THREADS_BIND=nobind"
)


@pytest.mark.skipif(not PYTHON, reason="needs ROCMTUNE_VLLM_PYTHON")
@pytest.mark.timeout(5400)
def test_the_loop_survives_a_kill_in_each_phase_and_its_bundle_serves(cli):
    model = download_model()
    command = (
        f"{VARIABLES} {PYTHON} -m vllm.entrypoints.openai.api_server --model {model} "
        "--dtype bfloat16 --max-model-len 512 --max-num-seqs 1 --enforce-eager"
    )
    load = ["--isl", 16, "--osl", 16, "--concurrency", 8, "--space", "max_seqs=8"]
    cli("init", "--from-command", command, *load)
    run_file = Path("run.toml")
    run_file.write_text(run_file.read_text().replace("per_stream = 5", "per_stream = 2"))
    settings = ["confirm_pairs=3", "baseline_repeats=2", "server_finalists=1", "kernel_trials=3"]
    options = [word for each in settings for word in ("--set", each)]
    running = [name for name in PHASES if name != "kernels"]
    print(optimize_through_kills(cli, running, *options, timeout_s=1800).stdout)

    session, report = cli.load(), cli.status()["optimization"]
    assert report["is_proven_faster"] and session.profile.rows
    assert "on a CPU, vLLM loads no tuned kernels" in session.phases["kernels"].note
    assert "--max-num-seqs 8" in serves(cli.session / "bundle/serve.sh", command)
