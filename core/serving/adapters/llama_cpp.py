"""Describes llama.cpp's server, with the flags of build 9222."""

from collections.abc import Mapping, Sequence

from rocmtune.core.serving.adapters.adapter import (
    Adapter,
    ReportedLimit,
    Roles,
    number,
)
from rocmtune.core.serving.argv import count_in
from rocmtune.core.session.server_run import UNSET


def _keeping_capacity(baseline: Roles, trial: Roles, reported: Mapping[str, int]) -> Roles:
    """Grows the context with the number of slots, since the slots divide it among them."""
    slots = int(number(trial, "max_seqs"))
    if trial["max_seqs"] == baseline["max_seqs"] or trial["context"] != baseline["context"]:
        return {}
    total = int(number(baseline, "context", 0))
    each = reported.get("context") or total // max(1, int(number(baseline, "max_seqs")))
    return {"context": each * slots} if each * slots > total else {}


def _context_per_request(tokens: int, by_role: Roles, arguments: Sequence[str]) -> int:
    """Returns a slot's share of the context, which llama.cpp rounds up to a multiple of 256."""
    is_unified = not {"-kvu", "--kv-unified"}.isdisjoint(arguments)
    slots = 1 if is_unified else count_in(by_role["max_seqs"]) or 1
    return tokens if slots == 1 else -(-tokens // slots // 256) * 256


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
    takes_abbreviations=False,
    capacity_reports=(
        ReportedLimit("context", "/props", ("default_generation_settings", "n_ctx")),
    ),
    default_capacities={"max_seqs": 4},
    keeping_capacity=_keeping_capacity,
    context_per_request=_context_per_request,
    # These are from its issues 24327 and 27543.
    broken_character_errors=(
        "Failed to parse input at pos",
        "output that does not match the expected",
    ),
    env_prefixes=("LLAMA_ARG_", "GGML_"),
    typical_start_s=10.0,
    catalogue="llama_cpp.toml",
)
