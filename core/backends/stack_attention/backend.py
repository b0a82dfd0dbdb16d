"""The backends that choose among a server's attention back ends, and tune its Triton one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from rocmtune.core.backends import plug_in_export
from rocmtune.core.backends.activation import AddFlag, LeaveFlag, flags_of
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
from rocmtune.core.backends.stack_attention.providers import AttentionLayer, TritonTiles, layer_of
from rocmtune.core.backends.stack_attention.workload import PagedAttention
from rocmtune.core.hardware import stacks
from rocmtune.core.io.display import first_line
from rocmtune.core.kernels.family import Family
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.plug_in import sglang_attention, vllm_attention, winners
from rocmtune.core.session import attention_choice
from rocmtune.core.session.records import Discovery, Environment, Params
from rocmtune.core.session.state import Session

_LAYER = ("H", "HKV", "K", "dtype")
_COMMANDS = {"vllm": "vllm serve", "sglang": "sglang.launch_server"}
_TODAY, _RIVAL = "as_today", "backend"


def _export(session: Session, results: Sequence[TargetResult], output: Path) -> Export:
    """Returns the flags that select the back ends, and any tiles for each shape."""
    path, environment = file_at(output, "attention.txt"), session.run.environment
    assert environment is not None
    choices = attention_choice.choose(session, [each.leaderboard for each in results])
    steps = [
        AddFlag(_COMMANDS[environment.stack], each.flag, each.backend)
        for each in choices
        if each.backend and each.is_a_change
    ]
    text = "".join(f"{step.words}\n" for step in steps)
    left = [LeaveFlag(each.flag) for each in choices if each.backend is None]
    doubts = [doubt for each in choices for doubt in each.doubts]
    export = Export({path: text}, [*steps, *left], doubts)
    chosen = {target_id: trial for each in choices for target_id, trial in each.trials.items()}
    measured = [result.target.spec for result in results if result.leaderboard.measured]
    entries = [
        _entry(result.target.spec, measured) | {"params": trial.params}
        for result in reversed(results)
        if (trial := chosen.get(result.target.id)) and trial.provider != _RIVAL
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


class _AttentionBackend(Backend):
    """This backend compares a stack's attention back ends, and exports the flags that select one.

    Only tiles have a log pattern. A server refuses to start with a back end that it cannot use.
    """

    stack: ClassVar[str]
    title: ClassVar[str]
    rivals: ClassVar[Mapping[str, Sequence[str]]]
    """By the kind of device, these are the back ends that are compared."""
    export_formats = (ExportFormat("attention", _export, position=40),)
    log_patterns_by_variable: ClassVar[Mapping[str, LogPattern]] = plug_in_export.LOG_PATTERNS

    def __init__(self) -> None:
        self._today = AttentionLayer(self.stack, _TODAY)
        self._rival, self._tiles = AttentionLayer(self.stack, _RIVAL), TritonTiles(self.stack)

    def make_family(self) -> Family:
        return Family(self.name, PagedAttention.from_spec, self._today, [self._rival, self._tiles])

    def availability(self, environment: Environment) -> Iterable[Availability]:
        why_not = stacks.unavailability_reason(self.stack) or why_no_triton(environment)
        sample = "attention:B=3,H=8,HKV=2,M=1,N=200,K=128"
        return [
            Availability(f"{self.title} attention", provider.name, why_not, self.stack, sample)
            for provider in (self._rival, self._tiles)
        ]

    def serves(self, family: str, stack: str) -> bool:
        return family == "attention" and stack == self.stack

    def discover(self, context: DiscoveryContext) -> Discovery:
        environment = context.environment
        found: Params = {"is_on_a_cpu": True} if environment.kind == "cpu" else {}
        step = PagedAttention.from_spec(context.target.spec | found)
        if environment.kind not in self.rivals:
            raise NothingToLoadError(f"{self.title}'s back ends are compared only on a GPU")
        if not (step.is_decoding or step.is_causal):
            raise NothingToLoadError("a server's prompts are causal, so give causal=true")
        with context.keep_alive():
            today = layer_of(self.stack, step, step.backend).backend
        inputs = context.inputs_of(step)
        context.run_once(step, self._today.bind(step, {}, environment), inputs)
        notes = [f"{self.title} chooses {today}"]
        if context.settings.collect:
            return Discovery(consumer=self.name, spec=found, note=notes[0])

        def can_run(what: str, provider: AttentionLayer | TritonTiles, params: Params) -> bool:
            try:
                with context.keep_alive():
                    kernel = provider.bind(step, params, environment)
                context.run_once(step, kernel, inputs)
            except Exception as error:
                notes.append(f"{what} cannot run: {first_line(str(error))[:160]}")
                return False
            return True

        others = [name for name in self.rivals[environment.kind] if name != today]
        running = [name for name in others if can_run(name, self._rival, {"backend": name})]
        has_triton = attention_choice.TRITON_BACKENDS[self.stack] in (today, *running)
        if others and not running:
            context.warnings.append(f"no other attention back end can run: {'; '.join(notes[1:])}")
        takes_tiles = has_triton and can_run("other tiles", self._tiles, {})
        return Discovery(
            consumer=self.name,
            spec=found | {"today": today} | ({} if takes_tiles else {"takes_tiles": False}),
            listed={_RIVAL: [{"backend": name} for name in running]},
            note="\n".join(notes),
        )

    def log_patterns(self, result: TargetResult, export: Export) -> list[LogPattern]:
        if not (export.env and result.winner and result.winner.provider == self._tiles.name):
            return []
        return [plug_in_export.log_pattern(_entry(result.target.spec, [])["name"])]

    def stack_kernel(self, workload: PagedAttention, check: LoadCheck) -> Kernel:
        # A flag is no part of the environment, so it is handed over as a server's would be.
        backend = attention_choice.backend_of(check.winner, self.stack)
        return self._rival.bind(workload, {"backend": backend}, check.environment)

    def is_loaded(self, workload: PagedAttention, check: LoadCheck) -> bool:
        flag = attention_choice.flag_of(self.stack, check.spec)
        backend = flags_of(check.steps).get(flag, check.spec.get("today"))
        needs_tiles = check.winner.provider == self._tiles.name
        has_tiles = _entry(check.spec, [])["name"] in winners.used
        is_selected = backend == attention_choice.backend_of(check.winner, self.stack)
        return is_selected and has_tiles == needs_tiles


class VllmAttentionBackend(_AttentionBackend):
    """This backend tunes vLLM's attention, which has one back end for all steps."""

    name, stack, title = attention_choice.BACKEND_NAMES["vllm"], "vllm", "vLLM"
    rivals: ClassVar[Mapping[str, Sequence[str]]] = {
        "rocm": ("ROCM_ATTN", "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN", "TRITON_ATTN"),
        # ROCM_ATTN's Triton kernels run on NVIDIA too.
        "cuda": ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "ROCM_ATTN"),
    }
    triton_modules: ClassVar[Mapping[str, str]] = {"vllm": vllm_attention.MODULE}


class SglangAttentionBackend(_AttentionBackend):
    """This backend tunes SGLang's attention, which has one back end for each phase."""

    name, stack, title = attention_choice.BACKEND_NAMES["sglang"], "sglang", "SGLang"
    rivals: ClassVar[Mapping[str, Sequence[str]]] = {
        "rocm": ("aiter", "triton"),
        "cuda": ("fa3", "flashinfer", "triton"),
        # On a CPU, `triton` runs only in Triton's interpreter, which is how this is tested.
        "cpu": ("torch_native", "triton"),
    }
    # This module imports the one that decodes.
    triton_modules: ClassVar[Mapping[str, str]] = {"sglang": sglang_attention.PREFILL_MODULE}
