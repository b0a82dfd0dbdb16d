"""rocmtune's own RMSNorm as a rival to AITER's in a server, where the plug-in runs it in graphs."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from unittest import mock

from rocmtune.core.backends import plug_in_export, stack_layers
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
    nearby_counts,
    reach_of,
)
from rocmtune.core.hardware import stacks
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.provider import ListedProvider, Provider, allocating_kernel
from rocmtune.core.kernels.reduction.family import TritonReduction
from rocmtune.core.kernels.reduction.workload import RmsNorm
from rocmtune.core.kernels.registry import SERVER_NORM
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.plug_in import norm as carrier
from rocmtune.core.plug_in import winners
from rocmtune.core.session.records import Discovery, Environment, Params
from rocmtune.core.session.state import Session

if TYPE_CHECKING:
    from torch import Tensor

_Layer = Callable[["Tensor", "Tensor", "Tensor"], Sequence["Tensor"]]
_TITLES = {"vllm": "vLLM", "sglang": "SGLang"}
_SWITCHES = {
    "vllm": "VLLM_ROCM_USE_AITER=1, unless VLLM_ROCM_USE_AITER_RMSNORM=0",
    "sglang": "SGLANG_USE_AITER=1",
}


@dataclass(frozen=True)
class ServerNorm(RmsNorm):
    """This workload is a norm that is run through a stack's own layer."""

    stack: str = ""

    @classmethod
    def from_spec(cls, spec: Params) -> ServerNorm:
        return cls(**vars(RmsNorm.from_spec(spec)), stack=str(spec["stack"]))


@functools.lru_cache(maxsize=16)
def _layer_of(norm: ServerNorm) -> _Layer:
    """Returns the stack's own call, which takes x, the residual and the weight."""
    import torch

    if norm.stack == "vllm":
        importlib.import_module("vllm.kernels.aiter_ops")
        return lambda *inputs: torch.ops.vllm_aiter.fused_add_rms_norm(*inputs, norm.eps)
    stack_layers.publish_sglangs_defaults()
    layer = importlib.import_module("sglang.srt.layers.layernorm").RMSNorm(norm.n, norm.eps)

    def call(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
        layer.weight = torch.nn.Parameter(weight, requires_grad=False)
        return layer.forward(x, residual)

    return call


class NormToday(ListedProvider[ServerNorm]):
    """This baseline runs the stack's layer as it is."""

    name = "as_today"

    def warm_up(self, workload: ServerNorm) -> None:
        _layer_of(workload)

    def bind(self, workload: ServerNorm, params: Params, environment: Environment) -> Kernel:
        layer = _layer_of(workload)
        return allocating_kernel(lambda inputs, *_: layer(*inputs))


class OwnNorm(Provider[ServerNorm]):
    """This provider offers the space of the built-in norm, run through the stack's layer."""

    name = "rocmtune_norm"
    revision = 1
    compiles_at_launch = True

    def space(self, workload: ServerNorm, environment: Environment) -> Space | None:
        return TritonReduction().space(workload, environment)

    def bind(self, workload: ServerNorm, params: Params, environment: Environment) -> Kernel:
        layer = _layer_of(workload)

        def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> Sequence[Tensor]:
            with carrier.replacing(lambda x: params):
                return layer(*inputs)

        return allocating_kernel(run)


TODAY, OURS = NormToday(), OwnNorm()


def _gives_norms_to_aiter(stack: str) -> bool:
    if stack == "vllm":
        variables = importlib.import_module("vllm.envs")
        return bool(variables.VLLM_ROCM_USE_AITER and variables.VLLM_ROCM_USE_AITER_RMSNORM)
    return stack_layers.uses_aiter(stack)


def _name_of(spec: Params) -> str:
    return f"norm {spec['N']} {spec['dtype']} at about {spec['M']} tokens"


def _export(session: Session, results: Sequence[TargetResult], output: Path) -> Export:
    plug_in_export.require_a_folder(output)
    environment = session.run.environment
    assert environment is not None
    measured = [result.target.spec for result in results if result.leaderboard.measured]

    def counts_of(layer: Mapping[str, Any]) -> list[int]:
        alike = (
            e for e in measured if (e["N"], e["dtype"]) == (layer.get("N"), layer.get("dtype"))
        )
        return [int(spec["M"]) for spec in alike]

    def is_superseded(entry: winners.Entry) -> bool:
        return plug_in_export.reaches_any(entry, counts_of(entry))

    entries, checks = [], {}
    for result in results:
        if result.winner:
            spec = result.target.spec
            reach = reach_of(int(spec["M"]), counts_of(spec))
            entries.append(
                {"name": _name_of(spec), "N": spec["N"], "dtype": spec["dtype"]}
                | {"fewest_tokens": reach[0], "most_tokens": reach[-1]}
                | {"params": result.winner.params}
            )
            checks[result.target.id] = nearby_counts(result, [], reach.__contains__)
    export = plug_in_export.export_of(environment, carrier.KIND, entries, output, is_superseded)
    export.nearby_counts = checks
    return export


class OwnNormBackend(Backend):
    """This backend tunes the norms that vLLM or SGLang gives to AITER."""

    name = "aiter_norm"
    export_formats = (ExportFormat("norm", _export, is_checked=True, position=45),)
    log_patterns_by_variable: ClassVar[Mapping[str, LogPattern]] = plug_in_export.LOG_PATTERNS

    def make_family(self) -> Family:
        return Family(self.name, ServerNorm.from_spec, TODAY, [OURS])

    def availability(self, environment: Environment) -> Iterable[Availability]:
        for stack, title in _TITLES.items():
            why_not = stacks.unavailability_reason(stack) or why_no_triton(environment)
            if not (environment.kind == "rocm" and stacks.is_installed("aiter")):
                why_not = why_not or "it competes only with AITER's, on an AMD GPU"
            sample = f"{SERVER_NORM}:M=19,N=1024"
            yield Availability(f"{title} norm", OURS.name, why_not, stack, sample, needs_aiter=True)

    def serves(self, family: str, stack: str) -> bool:
        # Under any other stack, the discovery says why there is nothing to tune.
        return family == SERVER_NORM

    def discover(self, context: DiscoveryContext) -> Discovery:
        stack = context.environment.stack
        norm = ServerNorm.from_spec(context.target.spec | {"stack": stack})
        if stack not in _TITLES:
            raise NothingToLoadError(
                "only vLLM and SGLang load a tuned norm; for the Python API, tune rms_norm"
            )
        if norm.m > stacks.MOST_TOKENS_IN_A_GRAPH:
            raise NothingToLoadError(
                f"our norm runs only in graphs, of up to {stacks.MOST_TOKENS_IN_A_GRAPH} tokens"
            )
        if not stacks.is_installed("aiter"):
            raise NothingToLoadError("our norm replaces only AITER's, and this Python has no aiter")
        with context.keep_alive():
            if not _gives_norms_to_aiter(stack):
                raise NothingToLoadError(
                    f"our norm replaces only AITER's, which runs with {_SWITCHES[stack]}"
                )
            kernel = TODAY.bind(norm, {}, context.environment)
        run_again = context.run_once(norm, kernel, context.inputs_of(norm))
        with carrier.replacing(choose := mock.Mock(return_value=None)):
            run_again()
        if not choose.called:
            raise NothingToLoadError(f"{_TITLES[stack]} does not give this norm to AITER")
        note = f"{_TITLES[stack]} runs AITER's norm"
        return Discovery(consumer=self.name, spec={"stack": stack}, note=note)

    def log_patterns(self, result: TargetResult, export: Export) -> list[LogPattern]:
        return [plug_in_export.log_pattern(_name_of(result.target.spec))]

    def stack_kernel(self, workload: ServerNorm, check: LoadCheck) -> Kernel:
        """Returns the stack's own layer as a capture runs it."""
        layer = TODAY.bind(workload, {}, check.environment)

        def run(*arguments: Any) -> object:
            with carrier.intercepting(check.device.type):
                return layer.run(*arguments)

        return replace(layer, run=run)

    def is_loaded(self, workload: ServerNorm, check: LoadCheck) -> bool:
        return _name_of(check.spec) in winners.used
