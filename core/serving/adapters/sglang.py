"""Describes SGLang, with the flags and variables of release 1.0."""

import math
import secrets
from collections.abc import Mapping

from rocmtune.core.serving.adapters.adapter import (
    Adapter,
    Drafting,
    Profiler,
    ReportedLimit,
    Roles,
    Router,
)
from rocmtune.core.session.server_run import UNSET

_PROFILE_REQUEST = {"record_shapes": True, "with_stack": False, "detailed_annotations": True}
_ADMIN_KEY = "SGLANG_ADMIN_API_KEY"


def _profiling(folder: str) -> dict[str, str]:
    """Returns the variables of one profiled launch. SGLang refuses to profile without a key.

    That key also unlocks the loading of other weights, so it is random, and is no part of the
    command, which other users could read.
    """
    return {"SGLANG_TORCH_PROFILER_DIR": folder, _ADMIN_KEY: secrets.token_hex()}


def _keeping_capacity(baseline: Roles, trial: Roles, reported: Mapping[str, int]) -> Roles:
    """Keeps the baseline's limit on requests, which SGLang lowers to 48 when it speculates."""
    starts_to_speculate = baseline["speculative"] == UNSET != trial["speculative"]
    if starts_to_speculate and trial["max_seqs"] == UNSET and "max_seqs" in reported:
        return {"max_seqs": reported["max_seqs"]}
    return {}


SGLANG = Adapter(
    name="sglang",
    title="SGLang",
    marker=r"(.*/)?sglang|sglang\.launch_server",
    program=("python3", "-m", "sglang.launch_server", "--model-path"),
    model_flags=("--model-path",),
    version_routes={"/server_info": "version", "/get_server_info": "version"},
    roles={
        "tp": "--tensor-parallel-size",
        "pp": "--pipeline-parallel-size",
        "dp": "--data-parallel-size",
        "ep": "--ep-size",
        "dp_attention": "--attn-dp-size",
        "max_seqs": "--max-running-requests",
        "max_batched_tokens": "--chunked-prefill-size",
        "memory_fraction": "--mem-fraction-static",
        "context": "--context-length",
        "block_size": "--page-size",
        "kv_dtype": "--kv-cache-dtype",
        "attention": "--attention-backend",
        "aiter": "SGLANG_USE_AITER",
        "speculative": "--speculative-algorithm",
        "quantised_all_reduce": "ROCM_QUICK_REDUCE_QUANTIZATION",
    },
    role_values={
        "kv_dtype": {"fp8": "fp8_e4m3"},
        "speculative": {"off": UNSET, "ngram": "NGRAM", "mtp": "NEXTN"},
    },
    aliases={
        "--model": "--model-path",
        **dict.fromkeys(("--tp", "--tp-size"), "--tensor-parallel-size"),
        **dict.fromkeys(("--pp", "--pp-size"), "--pipeline-parallel-size"),
        **dict.fromkeys(("--dp", "--dp-size"), "--data-parallel-size"),
        **dict.fromkeys(("--ep", "--expert-parallel-size"), "--ep-size"),
        "--attention-data-parallel-size": "--attn-dp-size",
    },
    takes_a_config_file=True,
    switches=("--trust-remote-code", "--disable-radix-cache", "--enable-dp-attention"),
    env_prefixes=("SGLANG_", "SGL_"),
    tuning_env={"SGLANG_HOST_IP": "127.0.0.1"},
    time_outs=("--watchdog-timeout",),
    capacity_reports=(
        ReportedLimit("context", "/v1/models", ("data", 0, "max_model_len")),
        # A request must also fit the cache.
        ReportedLimit("context", "/server_info", ("max_total_num_tokens",)),
        ReportedLimit(
            "max_seqs",
            "/server_info",
            ("internal_states", 0, "effective_max_running_requests_per_dp"),
        ),
    ),
    # It works both out from the memory, so no value is known to be above its own.
    default_capacities={"max_seqs": math.inf, "memory_fraction": math.inf},
    keeping_capacity=_keeping_capacity,
    # Before release 1.0, its attention replicas were counted inside the TP group.
    replicas_share_gpus_with="--enable-dp-attention",
    request={
        "skip_special_tokens": False,
        "return_cached_tokens_details": True,
        "return_spec_tokens_details": True,
    },
    disaggregation={
        side: ("--disaggregation-mode", side, "--disaggregation-bootstrap-port", "LINK_PORT")
        for side in ("prefill", "decode")
    },
    router=Router(
        ("python3", "-m", "sglang_router.launch_router"),
        ("python3", "-c", "import sglang_router"),
        "Run: pip install sglang-router",
    ),
    drafting=Drafting(
        lambda depth, head: {
            "--speculative-algorithm": "EAGLE3" if head else "NEXTN",
            **({"--speculative-draft-model-path": head} if head else {}),
            "--speculative-num-steps": depth,
            "--speculative-eagle-topk": 1,
            "--speculative-num-draft-tokens": depth + 1,
        },
        "--speculative-algorithm",
        "--speculative-num-steps",
        usual_depth=3,
    ),
    profilers=(
        Profiler(
            lambda folder: {
                **_profiling(folder),
                "SGLANG_GRAPH_BATCH_CAPTURE": 1,
                "--enable-profile-cuda-graph": True,
            },
            _PROFILE_REQUEST,
            "graph_capture_profile",
            records_captures=True,
        ),
        Profiler(_profiling, _PROFILE_REQUEST),
    ),
    counters_flag="--enable-metrics",
    admin_key_variable=_ADMIN_KEY,
    loads_the_plug_in=True,
    catalogue="sglang.toml",
)
