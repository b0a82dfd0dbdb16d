"""The backend that chooses among vLLM's attention back ends, and tunes its Triton one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from rocmtune.core.backends import plug_in_export
from rocmtune.core.backends.activation import AddFlag, flags_of
from rocmtune.core.backends.backend import (
    Availability,
    Backend,
    DiscoveryContext,
    LoadCheck,
    LogPattern,
    NothingToLoadError,
    why_no_triton,
)
from rocmtune.core.backends.export import (
    Export,
    ExportFormat,
    TargetResult,
    file_at,
    reach_of,
)
from rocmtune.core.backends.vllm_attention.providers import RIVAL, TILES, TODAY, layer_of
from rocmtune.core.backends.vllm_attention.workload import PagedAttention
from rocmtune.core.hardware import stacks
from rocmtune.core.io.display import first_line
from rocmtune.core.kernels.family import Family
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.plug_in import attention as carrier
from rocmtune.core.plug_in import winners
from rocmtune.core.session import attention_choice
from rocmtune.core.session.records import Discovery, Environment, Params
from rocmtune.core.session.state import Session

_FLAG = "--attention-backend"
_LAYER = ("H", "HKV", "K", "dtype")
_BACKENDS = {
    "rocm": ("ROCM_ATTN", "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN", "TRITON_ATTN"),
    # ROCM_ATTN's Triton kernels run on NVIDIA too.
    "cuda": ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "ROCM_ATTN"),
}


def _discover(context: DiscoveryContext, backend_name: str) -> Discovery:
    shape, environment = PagedAttention.from_spec(context.target.spec), context.environment
    if environment.kind == "cpu" or (shape.m > 1 and not shape.is_causal):
        raise NothingToLoadError("vLLM's back ends are compared on a GPU, and with causal=true")
    with context.keep_alive():
        today = layer_of(shape, shape.backend).backend
    inputs = context.inputs_of(shape)
    context.run_once(shape, TODAY.bind(shape, {}, environment), inputs)
    if context.settings.collect:
        return Discovery(consumer=backend_name, note=f"vLLM chooses {today}")
    listed: list[Params] = []
    notes = [f"vLLM chooses {today}"]
    for name in [name for name in _BACKENDS[environment.kind] if name != today]:
        try:
            with context.keep_alive():
                kernel = RIVAL.bind(shape, {"backend": name}, environment)
            context.run_once(shape, kernel, inputs)
        except Exception as error:
            notes.append(f"{name} cannot run: {first_line(str(error))[:160]}")
        else:
            listed.append({"backend": name})
    return Discovery(
        consumer=backend_name,
        spec={"today": today},
        listed={RIVAL.name: listed},
        note="\n".join(notes),
    )


def _export(session: Session, results: Sequence[TargetResult], output: Path) -> Export:
    """Returns the flag that selects one back end for every shape, and any tiles for each shape."""
    path, environment = file_at(output, "attention.txt"), session.run.environment
    assert environment is not None
    choice = attention_choice.choose(session, [result.leaderboard for result in reversed(results)])
    export = Export({path: ""}, [], choice.doubts)
    if choice.backend and any(r.discovery.spec.get("today") != choice.backend for r in results):
        step = AddFlag("vllm serve", _FLAG, choice.backend)
        export = Export({path: f"{step.words}\n"}, [step], choice.doubts)
    measured = [result.target.spec for result in results if result.leaderboard.measured]
    entries = [
        _entry(result.target.spec, measured) | {"params": trial.params}
        for result in reversed(results)
        if (trial := choice.trials.get(result.target.id)) and trial.provider == TILES.name
    ]
    layers = {_layer_of(_entry(spec, [])) for spec in measured}
    export.include(
        plug_in_export.export_of(
            environment, "attention", entries, path.parent, lambda e: _layer_of(e) in layers
        )
    )
    return export


def _entry(spec: Params, measured: Sequence[Params]) -> winners.Entry:
    """Returns the steps that get a shape's tiles: those near it, unless another shape is nearer."""

    def described(spec: Params) -> tuple[winners.Entry, int]:
        layer = {name: spec[name] for name in _LAYER} | {"is_decoding": spec["M"] == 1}
        return layer, sum(PagedAttention.from_spec(spec).new_tokens)

    layer, tokens = described(spec)
    others = [count for its_layer, count in map(described, measured) if its_layer == layer]
    reach = reach_of(tokens, others)
    phase = "decoding" if layer["is_decoding"] else "prefill"
    name = f"attention {spec['H']}/{spec['HKV']}x{spec['K']}, {phase} of about {tokens} tokens"
    return {"name": name, **layer, "fewest_tokens": reach[0], "most_tokens": reach[-1]}


def _layer_of(entry: winners.Entry) -> str:
    return repr([entry.get(name) for name in (*_LAYER, "is_decoding")])


class VllmAttentionBackend(Backend):
    """This backend compares vLLM's attention back ends, and exports the flag that selects one.

    Only tiles have a log pattern. vLLM refuses to start with a back end that it cannot use.
    """

    name = attention_choice.BACKEND_NAME
    export_formats = (ExportFormat("attention", _export, position=40),)
    log_patterns_by_variable: ClassVar[Mapping[str, LogPattern]] = plug_in_export.LOG_PATTERNS
    triton_modules: ClassVar[Mapping[str, str]] = {"vllm": carrier.MODULE}

    def make_family(self) -> Family:
        return Family(self.name, PagedAttention.from_spec, TODAY, [RIVAL, TILES])

    def availability(self, environment: Environment) -> Iterable[Availability]:
        no_vllm = stacks.unavailability_reason("vllm") or why_no_triton(environment)
        no_sglang = "only a server's session compares them"
        sample = "attention:B=3,H=8,HKV=2,M=1,N=200,K=128"
        return [
            Availability("vLLM attention", RIVAL.name, no_vllm, "vllm", sample),
            Availability("vLLM attention", TILES.name, no_vllm, "vllm", sample),
            Availability("SGLang attention", RIVAL.name, no_sglang, "sglang"),
        ]

    def serves(self, family: str, stack: str) -> bool:
        return family == "attention" and stack == "vllm"

    def discover(self, context: DiscoveryContext) -> Discovery:
        return _discover(context, self.name)

    def log_patterns(self, result: TargetResult, export: Export) -> list[LogPattern]:
        if not (export.env and result.winner and result.winner.provider == TILES.name):
            return []
        return [plug_in_export.log_pattern(_entry(result.target.spec, [])["name"])]

    def stack_kernel(self, workload: PagedAttention, check: LoadCheck) -> Kernel:
        # A flag is no part of the environment, so it is handed over as a server's would be.
        backend = attention_choice.backend_of(check.winner)
        return RIVAL.bind(workload, {"backend": backend}, check.environment)

    def is_loaded(self, workload: PagedAttention, check: LoadCheck) -> bool:
        backend = flags_of(check.steps).get(_FLAG, check.spec.get("today"))
        needs_tiles = check.winner.provider == TILES.name
        has_tiles = _entry(check.spec, [])["name"] in winners.used
        return backend == attention_choice.backend_of(check.winner) and has_tiles == needs_tiles
