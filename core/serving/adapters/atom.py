"""Describes ROCm's ATOM, with the flags and variables of August 2026 as older builds spell them."""

from rocmtune.core.serving.adapters.adapter import (
    Adapter,
    Drafting,
    Profiler,
    Router,
)
from rocmtune.core.session.server_run import UNSET

ATOM = Adapter(
    name="atom",
    title="ATOM",
    marker=r"atom\.entrypoints\.[\w.]+",
    program=("python3", "-m", "atom.entrypoints.openai_server", "--model"),
    port_flag="--server-port",
    internal_port_flag="--port",
    roles={
        "tp": "--tensor-parallel-size",
        "pp": "--pipeline-parallel-size",
        "dp": "--data-parallel-size",
        "ep": "--enable-expert-parallel",
        "dp_attention": "--enable-dp-attention",
        "max_seqs": "--max-num-seqs",
        "max_batched_tokens": "--max-num-batched-tokens",
        "memory_fraction": "--gpu-memory-utilization",
        "context": "--max-model-len",
        "block_size": "--block-size",
        "kv_dtype": "--kv_cache_dtype",
        "speculative": "--method",
        "quantised_all_reduce": "AITER_QUICK_REDUCE_QUANTIZATION",
    },
    role_values={"speculative": {"off": UNSET}},
    aliases={
        "-tp": "--tensor-parallel-size",
        "-pp": "--pipeline-parallel-size",
        "-dp": "--data-parallel-size",
        "--kv-cache-dtype": "--kv_cache_dtype",
        "--online-quant-config": "--online_quant_config",
    },
    switches=(
        "--enable-expert-parallel",
        "--enable-dp-attention",
        "--enforce-eager",
        "--trust-remote-code",
    ),
    env_prefixes=("ATOM_",),
    default_capacities={"max_seqs": 512, "memory_fraction": 0.9},
    shared_cache=".cache/atom",
    blank_replies_allowed=0.1,
    disaggregation={
        side: (
            "--kv-transfer-config",
            f'{{"kv_connector":"mooncake","kv_role":"{role}","handshake_port":LINK_PORT}}',
        )
        for side, role in (("prefill", "kv_producer"), ("decode", "kv_consumer"))
    },
    router=Router(
        ("atomesh", "launch", "--backend", "atom"),
        ("command", "-v", "atomesh"),
        "Build atomesh from the folder atom/mesh of the source of ATOM.",
    ),
    drafting=Drafting(
        lambda depth, head: {
            **({"--method": "eagle3", "--draft-model": head} if head else {"--method": "mtp"}),
            "--num-speculative-tokens": depth,
        },
        "--method",
        "--num-speculative-tokens",
    ),
    pipelining={"--enforce-eager": True},
    profilers=(
        Profiler(
            lambda folder: {
                "--torch-profiler-dir": folder,
                "--mark-trace": True,
                "ATOM_PROFILER_MORE": 1,
                "ATOM_ENABLE_DETAILED_ANNOTATION": 1,
                # Shapes come only with stacks, and a rank's trace can then take gigabytes.
                "ATOM_PROFILER_TIMEOUT": 1800,
            },
            records_captures=True,
        ),
    ),
    catalogue="atom.toml",
)
