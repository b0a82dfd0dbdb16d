"""Describes vLLM, with the flags and variables of releases 0.26 to 0.36."""

import functools
import json

from rocmtune.core.serving.adapters.adapter import (
    Adapter,
    Drafting,
    Profiler,
    Router,
)
from rocmtune.core.session.server_run import UNSET
from rocmtune.core.session.settings import Value


def _drafting(depth: int, head: str | None) -> dict[str, Value]:
    method = {"method": "eagle3", "model": head} if head else {"method": "mtp"}
    config = {**method, "num_speculative_tokens": depth}
    return {"--speculative-config": json.dumps(config, separators=(",", ":"))}


def _profiling(folder: str, **more: bool) -> dict[str, Value]:
    config = {"profiler": "torch", "torch_profiler_dir": folder, "ignore_frontend": True, **more}
    config |= {"torch_profiler_record_shapes": True, "torch_profiler_with_stack": False}
    # Its table for the log takes longer to work out than the trace does to write.
    config |= {"torch_profiler_dump_cuda_time_total": False}
    return {"--profiler-config": json.dumps(config)}


VLLM = Adapter(
    name="vllm",
    title="vLLM",
    marker=r"(.*/)?vllm|vllm\.entrypoints\.[\w.]+",
    program=("vllm", "serve"),
    help_flags=("--help=all", "--help"),
    version_routes={"/version": "version"},
    roles={
        "tp": "--tensor-parallel-size",
        "pp": "--pipeline-parallel-size",
        "dp": "--data-parallel-size",
        "ep": "--enable-expert-parallel",
        "max_seqs": "--max-num-seqs",
        "max_batched_tokens": "--max-num-batched-tokens",
        "memory_fraction": "--gpu-memory-utilization",
        "context": "--max-model-len",
        "block_size": "--block-size",
        "kv_dtype": "--kv-cache-dtype",
        "attention": "--attention-backend",
        "aiter": "VLLM_ROCM_USE_AITER",
        "speculative": "--speculative-config",
        "quantised_all_reduce": "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION",
    },
    role_values={
        "kv_dtype": {"bf16": "bfloat16"},
        "speculative": {
            "off": UNSET,
            "ngram": '{"method":"ngram","num_speculative_tokens":3,"prompt_lookup_max":4}',
            "mtp": '{"method":"mtp","num_speculative_tokens":1}',
        },
    },
    aliases={
        "-tp": "--tensor-parallel-size",
        "-pp": "--pipeline-parallel-size",
        "-dp": "--data-parallel-size",
        "-ep": "--enable-expert-parallel",
        "-sc": "--speculative-config",
        "-q": "--quantization",
        "-pcp": "--prefill-context-parallel-size",
        "-cc": "--compilation-config",
        "-ac": "--attention-config",
        "-O": "--optimization-level",
    },
    lists=("--api-key", "--served-model-name", "--lora-modules"),
    keys={
        "--attention-backend": "--attention-config.backend",
        "--cudagraph-capture-sizes": "--compilation-config.cudagraph_capture_sizes",
        "--max-cudagraph-capture-size": "--compilation-config.max_cudagraph_capture_size",
        "--spec-method": "--speculative-config.method",
        "--spec-model": "--speculative-config.model",
        "--spec-tokens": "--speculative-config.num_speculative_tokens",
    },
    takes_a_config_file=True,
    switches=(
        *("--enable-expert-parallel", "--enforce-eager", "--trust-remote-code"),
        *("--enable-prefix-caching", "--no-enable-prefix-caching", "--async-scheduling"),
    ),
    env_prefixes=("VLLM_",),
    tuning_env={"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"},
    time_outs=("VLLM_ENGINE_READY_TIMEOUT_S", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"),
    start_time_out=("VLLM_ENGINE_READY_TIMEOUT_S", 600),
    # From release 0.36 it takes all the memory that it finds free.
    default_capacities={"max_seqs": 1024, "memory_fraction": 1.0},
    request={"skip_special_tokens": False},
    disaggregation={
        side: ("--kv-transfer-config", f'{{"kv_connector":"NixlConnector","kv_role":"{role}"}}')
        for side, role in (("prefill", "kv_producer"), ("decode", "kv_consumer"))
    },
    link_variables=("VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"),
    router=Router(
        ("vllm-router",),
        ("command", "-v", "vllm-router"),
        "Run: pip install vllm-router",
        "--vllm-pd-disaggregation",
        takes_link_ports=False,
    ),
    drafting=Drafting(
        _drafting, "--speculative-config.method", "--speculative-config.num_speculative_tokens"
    ),
    caching_recurrent_states=("--enable-prefix-caching",),
    profilers=(
        Profiler(
            functools.partial(
                _profiling, capture_torch_profiler=True, detailed_trace_annotation=True
            ),
            records_captures=True,
        ),
        Profiler(functools.partial(_profiling, detailed_trace_annotation=True)),
        Profiler(_profiling),
    ),
    without_graphs={"--compilation-config.cudagraph_mode": "NONE"},
    loads_the_plug_in=True,
    catalogue="vllm.toml",
)
