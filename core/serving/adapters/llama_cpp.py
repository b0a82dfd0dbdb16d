"""llama.cpp's server. Flags are those of build 9222."""

from rocmtune.core.serving.adapters.adapter import Adapter, Choices, Situation
from rocmtune.core.session.server_run import UNSET


def _default_space(situation: Situation) -> Choices:
    space: Choices = {
        "max_seqs": situation.sequence_limits[:2],
        "max_batched_tokens": [256, 1024, 2048] if situation.is_gpu else [64, 256],
        "attention": ["on", "off"],
        "kv_dtype": ["q8_0"],
    }
    if not situation.is_gpu:
        space["--threads"] = sorted({max(1, situation.cores // 2), situation.cores})
    if situation.gpus > 1:
        space["--split-mode"] = ["layer", "row"]
    if situation.has_real_prompts:
        space["speculative"] = ["ngram"]
    return space


LLAMA_CPP = Adapter(
    name="llama.cpp",
    title="llama.cpp",
    marker=r"(.*/)?llama-server",
    program=("llama-server", "--model"),
    model_flags=("--model", "--hf-repo"),
    version_routes={"/props": "build_info"},
    roles={
        "max_seqs": "--parallel",
        "max_batched_tokens": "--ubatch-size",
        "context": "--ctx-size",
        "kv_dtype": "--cache-type-k",
        "attention": "--flash-attn",
        "speculative": "--spec-type",
    },
    role_values={
        "attention": {True: "on", False: "off"},
        "speculative": {"off": UNSET, "ngram": "ngram-simple", "mtp": "draft-mtp"},
    },
    aliases={
        "-m": "--model",
        "-hf": "--hf-repo",
        "-hft": "--hf-token",
        "-np": "--parallel",
        "-b": "--batch-size",
        "-ub": "--ubatch-size",
        "-c": "--ctx-size",
        "-t": "--threads",
        "-tb": "--threads-batch",
        "-ctk": "--cache-type-k",
        "-ctv": "--cache-type-v",
        "-fa": "--flash-attn",
        "-sm": "--split-mode",
        "-ngl": "--gpu-layers",
        "--n-gpu-layers": "--gpu-layers",
    },
    env_prefixes=("LLAMA_ARG_", "GGML_"),
    typical_start_s=10.0,
    default_space=_default_space,
)
