"""rocmtune's own GEMM as a rival to torch's in a server, where the plug-in runs it in graphs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rocmtune.core.backends import plug_in_export, stack_layers
from rocmtune.core.backends.backend import LoadCheck
from rocmtune.core.backends.export import Export, ExportFormat, TargetResult
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.hardware.stacks import MOST_TOKENS_IN_A_GRAPH
from rocmtune.core.kernels.gemm.triton_provider import TritonGemm, TritonGemv
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.kernels.provider import Provider
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.plug_in import gemm as carrier
from rocmtune.core.session.records import Environment, Params, Target
from rocmtune.core.session.state import Session

if TYPE_CHECKING:
    from torch import Tensor

# From this release on, an operator that is overridden can call the kernel that it replaces.
_OLDEST_TORCH = (2, 9)
_KEY = ("M", "N", "K", "dtype", "bias")


class OwnGemm(Provider[StackGemm]):
    """This provider offers the space of a built-in GEMM, launched as the plug-in launches it."""

    revision = 1
    compiles_at_launch = True

    def __init__(self, name: str, built_in: Provider[Gemm]) -> None:
        self.name, self._built_in = name, built_in

    def space(self, workload: StackGemm, environment: Environment) -> Space | None:
        if not workload.takes_our_gemm:
            return None
        shape = workload.shape
        plain = Gemm(shape.m, shape.n, shape.k, shape.dtype, shape.bias)
        return self._built_in.space(plain, environment)

    def bind(self, workload: StackGemm, params: Params, environment: Environment) -> Kernel:
        def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> None:
            bias = workload.bias_in(inputs)
            carrier.multiply(inputs[0], inputs[1], bias, out, params, environment.xcds)

        return Kernel(run)


PROVIDERS = (OwnGemm("rocmtune", TritonGemm()), OwnGemm("rocmtune_gemv", TritonGemv()))


def can_be_carried(gemm: StackGemm, target: Target, environment: Environment) -> bool:
    """Returns whether a server's graphs would give this GEMM to the plug-in."""
    is_plain = gemm.scales == "none" and gemm.layout is None and gemm.shape.batch == 1
    # vLLM computes its logits after the graph has ended.
    is_in_graphs = gemm.shape.m <= MOST_TOKENS_IN_A_GRAPH and not (
        environment.stack == "vllm" and target.source.endswith("lm_head")
    )
    return (
        environment.stack in plug_in_export.STACKS
        and environment.version_of("torch") >= _OLDEST_TORCH
        and is_plain
        and is_in_graphs
    )


def name_of(spec: Params) -> str:
    """Returns the name of a shape's entry, which the server's log gives as it first runs it."""
    bias = " with a bias" if spec["bias"] else ""
    return f"gemm {spec['M']}x{spec['N']}x{spec['K']} {spec['dtype']}{bias}"


def _export(session: Session, results: Sequence[TargetResult], output: Path) -> Export:
    plug_in_export.require_a_folder(output)
    environment = session.run.environment
    assert environment is not None
    entries = [
        {"name": name_of(result.target.spec), **{n: result.target.spec[n] for n in _KEY}}
        | {"params": result.winner.params, "xcds": environment.xcds}
        for result in results
        if result.winner
    ]
    tuned = {name_of(result.target.spec) for result in results if result.leaderboard.measured}
    export = plug_in_export.export_of(
        environment, "gemm", entries, output, lambda entry: entry.get("name") in tuned
    )
    export.nearby_counts = {result.target.id: lambda: [] for result in results if result.winner}
    return export


FORMAT = ExportFormat(
    "gemm", _export, is_checked=True, position=25, providers=tuple(e.name for e in PROVIDERS)
)


def checked_kernel(workload: StackGemm, check: LoadCheck) -> Kernel:
    """Returns the stack's own layer as a capture runs it."""
    layer = stack_layers.kernel_of(workload.stack, workload)

    def run(*arguments: Any) -> object:
        with carrier.intercepting(check.device.type):
            return layer.run(*arguments)

    return replace(layer, run=run)
