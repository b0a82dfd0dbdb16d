"""The backend that tunes gpt-oss's MXFP4 experts under vLLM, and exports them in the plug-in."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from rocmtune.core.backends import plug_in_export, stack_layers
from rocmtune.core.backends.backend import (
    Availability,
    Backend,
    DiscoveryContext,
    Facts,
    LoadCheck,
    LogPattern,
    NothingToLoadError,
    why_no_triton,
)
from rocmtune.core.backends.export import (
    Export,
    ExportFormat,
    TargetResult,
    nearby_counts,
    reach_of,
)
from rocmtune.core.backends.mxfp4_moe.aiter_space import block_m_at
from rocmtune.core.backends.mxfp4_moe.providers import AITER_TILES, TILES, TODAY, vllms_layer
from rocmtune.core.backends.mxfp4_moe.space import LAYOUTS
from rocmtune.core.backends.mxfp4_moe.workload import (
    GPT_OSS_WIDTH,
    MATMUL_OGS,
    Mxfp4Moe,
    is_gpt_oss,
)
from rocmtune.core.hardware import stacks
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.gemm.shape import FP8_ACTIVATIONS
from rocmtune.core.plug_in import mxfp4_moe as carrier
from rocmtune.core.plug_in import winners
from rocmtune.core.session.records import Discovery, Environment, Params
from rocmtune.core.session.state import Session

_SIZES = ("block_m", "block_n", "block_k", "split_k")
# vLLM picks each of AITER's kernels on this architecture, for tokens of this type.
_AITER_SAMPLES = {carrier.A8W4: ("gfx950", "fp8"), carrier.A16W4: ("gfx942", "bf16")}


class LayerFacts(Facts):
    """These facts describe the layer as the plug-in meets it, with vLLM's padding."""

    layer: dict[str, int | str]


def _discover(context: DiscoveryContext, backend_name: str) -> Discovery:
    with context.keep_alive():
        kernel = _chosen_kernel(context)
    moe = Mxfp4Moe.from_spec(context.target.spec | {"kernel": kernel})
    with carrier.trying({}) as call:
        context.run_once(moe, TODAY.bind(moe, {}, context.environment), context.inputs_of(moe))
    picked = [each if isinstance(each, dict) else _fields_of(each) for each in call.replaced]
    layout = call.layer["layout"]
    if layout not in LAYOUTS or any(each.get("is_persistent") for each in picked):
        raise NothingToLoadError(f"vLLM runs these experts in a form that is not tuned ({layout})")
    tiles: Params = {}
    # On `_matmul_ogs`, the two GEMMs share their tiles, and the search starts from the first's.
    for prefix, own in zip([""] if kernel == MATMUL_OGS else carrier.GEMMS, picked, strict=False):
        tiles |= {prefix + name: value for name, value in own.items() if isinstance(value, int)}
        tiles[f"{prefix}w_cache_modifier"] = own["w_cache_modifier"] or ""
    sizes = ("x".join(str(each[name]) for name in _SIZES) for each in picked)
    return Discovery(
        consumer=backend_name,
        spec={"kernel": kernel, "today": json.dumps({"layer": call.layer, "tiles": tiles})},
        facts=LayerFacts(layer=call.layer).stored(),
        note=f"vLLM runs _{kernel} with tiles of {' and '.join(dict.fromkeys(sizes))}",
    )


def _chosen_kernel(context: DiscoveryContext) -> str:
    if context.environment.kind == "cpu" and not stack_layers.uses_aiter("vllm", for_moe=True):
        raise NothingToLoadError("vLLM's MXFP4 kernel needs a GPU")
    spec, layer = context.target.spec, vllms_layer()
    wants_fp8_tokens = spec.get("variant") == FP8_ACTIVATIONS
    chosen = layer.chosen_backend(Mxfp4Moe.from_spec(spec), wants_fp8_tokens=wants_fp8_tokens)
    for kernel, backend in layer.BACKENDS.items():
        if backend == chosen:
            return str(kernel)
    raise NothingToLoadError(f"vLLM gives these experts to its {chosen} back end")


def _fields_of(flags: Any) -> dict[str, Any]:
    """Returns the flags of `triton_kernels` in the form that AITER has for its tiles."""
    return {**vars(flags), **flags.target_kernel_kwargs}


def _name_of(layer: Mapping[str, Any], tokens: int) -> str:
    n, k, top_k, experts = map(layer.get, ("N", "K", "topk", "E"))
    kernel = f" on {layer['kernel']}" if "kernel" in layer else ""
    return f"MXFP4 experts {n}x{k} {top_k}/{experts}{kernel} at about {tokens} tokens"


def _reach_of(layer: Mapping[str, Any], tokens: int, measured: Sequence[int]) -> Sequence[int]:
    """Returns the token counts that get a winner. On AITER, they must share its tiles' height."""
    if "kernel" not in layer:
        return reach_of(tokens, measured)

    def alike(counts: Sequence[int]) -> list[int]:
        return [each for each in counts if block_m_at(each, layer) == block_m_at(tokens, layer)]

    return alike(reach_of(tokens, alike(measured)))


def _place_of(result: TargetResult) -> tuple[dict[str, int | str], int]:
    return LayerFacts.of(result.discovery).layer, int(result.target.spec["M"])


def _export(session: Session, results: Sequence[TargetResult], output: Path) -> Export:
    plug_in_export.require_a_folder(output)
    environment = session.run.environment
    assert environment is not None
    measured = [_place_of(result) for result in results if result.leaderboard.measured]

    def counts_of(layer: object) -> list[int]:
        return [tokens for its_layer, tokens in measured if its_layer == layer]

    def is_superseded(entry: winners.Entry) -> bool:
        return plug_in_export.reaches_any(entry, counts_of(entry.get("layer")))

    # Targets that differ only in their routing share an entry, and the last has the best claim.
    chosen = {_name_of(*_place_of(each)): (each, each.winner) for each in results if each.winner}
    entries, checks = [], {}
    for name, (result, winner) in chosen.items():
        layer, tokens = _place_of(result)
        reach = _reach_of(layer, tokens, counts_of(layer))
        limits = {"fewest_tokens": reach[0], "most_tokens": reach[-1]}
        entries.append({"name": name, "layer": layer, **limits, "tiles": winner.params})
        checks[result.target.id] = nearby_counts(result, [], reach.__contains__)
    export = plug_in_export.export_of(environment, carrier.KIND, entries, output, is_superseded)
    export.nearby_counts = checks
    return export


class Mxfp4MoeBackend(Backend):
    """This backend tunes the experts that vLLM runs on `triton_kernels` or on AITER's Triton."""

    name = "mxfp4_moe"
    export_formats = (ExportFormat("mxfp4-moe", _export, is_checked=True, position=35),)
    facts_model = LayerFacts
    log_patterns_by_variable: ClassVar[Mapping[str, LogPattern]] = plug_in_export.LOG_PATTERNS

    def make_family(self) -> Family:
        return Family(self.name, Mxfp4Moe.from_spec, TODAY, [TILES, AITER_TILES])

    def availability(self, environment: Environment) -> Iterable[Availability]:
        why_not = stacks.unavailability_reason("vllm") or why_no_triton(environment)
        if environment.kind == "cuda" and environment.arch != "sm_90":
            why_not = why_not or "of NVIDIA's GPUs, it is tuned only on Hopper"
        sample = f"moe:M=19,N=256,K={GPT_OSS_WIDTH},E=32,topk=4,dtype=fp4"
        yield Availability("vLLM MXFP4 moe", TILES.name, why_not, "vllm", sample)
        for kernel, (arch, tokens) in _AITER_SAMPLES.items():
            lack = why_not or (None if stacks.is_installed("aiter") else "this Python has no aiter")
            if environment.arch != arch:
                lack = lack or f"vLLM picks it only on {arch}"
            yield Availability(
                *(f"vLLM {kernel}", AITER_TILES.name, lack, "vllm"),
                sample=f"{sample},activations={tokens}",
                needs_aiter=True,
            )

    def serves(self, family: str, stack: str) -> bool:
        return family == "moe" and stack == "vllm"

    def applies(self, context: DiscoveryContext) -> bool:
        return is_gpt_oss(context.target.spec) and "aiter_key" not in context.target.spec

    def discover(self, context: DiscoveryContext) -> Discovery:
        return _discover(context, self.name)

    def log_patterns(self, result: TargetResult, export: Export) -> list[LogPattern]:
        return [plug_in_export.log_pattern(_name_of(*_place_of(result)))]

    def is_loaded(self, workload: Mxfp4Moe, check: LoadCheck) -> bool:
        return _name_of(json.loads(workload.today)["layer"], workload.m) in winners.used
