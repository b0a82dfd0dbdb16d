"""The backend of the reduction and pointwise kernels that Inductor generates.

A target is one such kernel, and its candidates are block sizes. Its reference is the same kernel
under Inductor's own configuration.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rocmtune.core.backends.activation import Step
from rocmtune.core.backends.backend import (
    Availability,
    Backend,
    LoadCheck,
    require_loaded,
    why_no_triton,
)
from rocmtune.core.backends.export import Export, ExportFormat, TargetResult, file_at
from rocmtune.core.errors import InputError
from rocmtune.core.io.files import read_text
from rocmtune.core.io.json_text import parse_json
from rocmtune.core.kernels import triton_options
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.provider import Provider
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Kernel, Workload
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.session.state import Session

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from rocmtune.core.backends.inductor.capture import Captured


FORMAT_VERSION = 1
_FIRST_TORCH_WITH_A_LOOKUP_TABLE = (2, 9)
_SAMPLE = """import torch
from rocmtune.core.api import CompiledFunction

softmax = CompiledFunction(
    function=lambda x: (x * 2).softmax(dim=-1),
    inputs=lambda shape, device: [torch.randn(300, 200, device=device)],
)
"""
# More than this spills registers, and takes seconds to compile.
_MOST_ELEMENTS_PER_LANE = 64
_SMALLEST_TILE = 128
_LARGE_TILE = 4096
_TINY_ROW = 256


@dataclass(frozen=True)
class InductorKernel(Workload):
    """This workload is one kernel that Inductor generates for a user's function and shape."""

    file: str
    digest: str
    name: str
    shape: str
    key: str
    largest_blocks: str
    size_hints: str

    @classmethod
    def from_spec(cls, spec: Params) -> InductorKernel:
        names = ("_file", "_digest", "definition", "shape", "_key", "_largest", "_sizes")
        return cls(*(str(spec[name]) for name in names))

    @property
    def input_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in captured(self).inputs)

    @property
    def output_shape(self) -> tuple[int]:
        return (sum(tensor.numel() for tensor in captured(self).expected),)

    @property
    def output_dtype(self) -> torch.dtype:
        import torch

        floats = [t.dtype for t in captured(self).expected if t.is_floating_point()]
        narrowest = max([*floats, torch.float32], key=lambda dtype: torch.finfo(dtype).eps)
        return narrowest if narrowest.itemsize > 1 else torch.bfloat16

    @property
    def least_eps(self) -> float:
        import torch

        floats = [t.dtype for t in captured(self).expected if t.is_floating_point()]
        return max([2.0**-15, *(torch.finfo(dtype).eps for dtype in floats)])

    def make_inputs(self, generator: torch.Generator) -> list[Tensor]:
        return captured(self).inputs

    def reference(self, inputs: Sequence[Tensor]) -> Tensor:
        return comparable(captured(self).expected, captured(self).expected)


@functools.lru_cache(maxsize=8)
def captured(kernel: InductorKernel) -> Captured:
    from rocmtune.core.backends.inductor.capture import Captured, KernelSource

    return Captured(KernelSource(kernel.file, kernel.digest, kernel.name, kernel.shape), kernel.key)


def comparable(outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
    """Returns all outputs in one tensor, each on its own scale, so that none hides a smaller one.

    A value that must match exactly, such as an index or a mask's -inf, becomes 1 if it does and
    otherwise 0.
    """
    import torch

    parts = []
    for found, right in zip(outputs, expected, strict=True):
        if not right.is_floating_point():
            parts.append((found == right).float())
            continue
        found, right = found.double(), right.double()
        is_ordinary = right.abs() < torch.finfo(torch.float16).max ** 2
        scale = right.where(is_ordinary, 0).square().mean().sqrt().item() or 1.0
        is_same = found.isclose(right, equal_nan=True)
        parts.append(torch.where(is_ordinary, found / scale, is_same).float())
    return torch.cat(parts)


class InductorBlocks(Provider[InductorKernel]):
    """This provider runs Inductor's kernel with other blocks or, given no parameters, as it is."""

    revision = 1

    def __init__(self, name: str) -> None:
        self.name = name

    def space(self, workload: InductorKernel, environment: Environment) -> Space:
        """Returns more blocks than Inductor tries.

        It filters its own list by a hint, and caps a persistent tile at 4,096 elements.
        """
        largest: dict[str, int] = json.loads(workload.largest_blocks)
        sizes = {f"{n.upper()}BLOCK": size for n, size in json.loads(workload.size_hints).items()}
        # A persistent reduction holds its whole row, and has no block for it.
        row = math.prod(s for name, s in sizes.items() if name[0] == "R" and name not in largest)
        elements = math.prod(sizes.values())
        widest = {name: sizes[name] for name in largest if name[0] != "R"}
        fewest_programs = min(
            environment.compute_units // 2, elements // _LARGE_TILE, math.prod(widest.values())
        )
        lanes = triton_options.lanes_per_warp(environment)
        choices = {name: _powers_of_two(most) for name, most in largest.items()}
        choices["num_warps"] = _powers_of_two(triton_options.MOST_LANES // lanes)

        def tile(params: Params) -> int:
            return row * math.prod(int(params[name]) for name in largest)

        def is_valid(params: Params) -> bool:
            warps = int(params["num_warps"])
            per_lane = tile(params) / (warps * lanes)
            programs = math.prod(size // int(params[name]) for name, size in widest.items())
            return (
                (per_lane >= 1 or warps == 1)
                and per_lane <= _MOST_ELEMENTS_PER_LANE
                and tile(params) >= min(_SMALLEST_TILE, elements // environment.compute_units)
                and programs >= fewest_programs
            )

        def guess(wanted: int, per_lane: int) -> Params:
            params: Params = dict.fromkeys(largest, 1)
            for name in sorted(largest, key=lambda name: not name.startswith("R")):
                params[name] = max(1, min(largest[name], wanted // tile(params)))
            warps = max(1, tile(params) // (per_lane * lanes))
            return params | {"num_warps": min(warps, triton_options.MOST_LANES // lanes)}

        # The tiny tile of PyTorch's PR 163908 comes first.
        tiny = guess(2 * _TINY_ROW if row <= _TINY_ROW else row, 4)
        others = [
            guess(2**size, per_lane) for size, per_lane in ((11, 16), (10, 8), (13, 32), (12, 8))
        ]
        return Space(choices, is_valid, [tiny, *others])

    def warm_up(self, workload: InductorKernel) -> None:
        captured(workload)

    def bind(self, workload: InductorKernel, params: Params, environment: Environment) -> Kernel:
        kernel = captured(workload)
        launch = kernel.launcher(params)

        def from_fresh_copies(inputs: Sequence[Tensor], *_: Tensor) -> list[Tensor]:
            return [comparable(kernel.outputs_of(launch, inputs), kernel.expected)]

        return Kernel(
            lambda inputs, *_: launch(list(inputs)),
            prepack=dict.fromkeys(kernel.written, lambda tensor: tensor.clone()),
            checked_form=Kernel(from_fresh_copies, returns_outputs=True),
        )


def _powers_of_two(most: int) -> list[int]:
    return [2**exponent for exponent in range(most.bit_length())]


@dataclass(frozen=True)
class LoadLookupTable(Step):
    """This step gives Inductor a lookup table, which a program must do before it compiles."""

    kind = "python"
    path: Path

    def lines(self) -> list[str]:
        text = f"pathlib.Path({str(self.path)!r}).read_text()"
        return [
            "import json, pathlib, torch._inductor.config as inductor",
            f"inductor.autotune_lookup_table = json.loads({text})",
            "inductor.compile_threads = 1  # its compiling processes miss some entries",
        ]

    def apply(self) -> None:
        from torch._inductor import config

        config.autotune_lookup_table = json.loads(self.path.read_text())
        config.compile_threads = 1


def _export(session: Session, results: Sequence[TargetResult], output: Path) -> Export:
    """Returns Inductor's lookup table, which names each kernel by a hash of its source."""
    environment, path = session.run.environment, file_at(output, "inductor.json")
    assert environment is not None
    # Inductor looks up only hashes, and in an entry only its blocks, warps and stages.
    about = {"format_version": FORMAT_VERSION, "device": environment.name, **environment.toolchain}
    ours = {result.target.spec["_key"] for result in results}
    table = {key: entry for key, entry in _earlier_entries(path).items() if key not in ours}
    table |= {"rocmtune": about} | {
        str(r.target.spec["_key"]): {**r.winner.params, "num_stages": 1, "target": r.target.name}
        for r in results
        if r.winner
    }
    return Export({path: json.dumps(table, indent=2) + "\n"}, [LoadLookupTable(path)])


def _earlier_entries(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    with contextlib.suppress(InputError):
        entries = parse_json(read_text(path), path)
        if isinstance(entries, dict) and all(isinstance(each, dict) for each in entries.values()):
            return entries
    raise InputError(f"{path} is not a lookup table of Inductor's, and is not overwritten")


class InductorBackend(Backend):
    """This backend tunes Inductor's kernels. Its targets are of its own family from the start."""

    name = "inductor"
    export_formats = (ExportFormat("inductor", _export, position=50),)

    def make_family(self) -> Family:
        baseline, blocks = InductorBlocks("as_today"), InductorBlocks("blocks")
        return Family(self.name, InductorKernel.from_spec, baseline, [blocks])

    def availability(self, environment: Environment) -> Iterable[Availability]:
        why_not = why_no_triton(environment)
        if not why_not and environment.version_of("torch") < _FIRST_TORCH_WITH_A_LOOKUP_TABLE:
            why_not = "it needs torch 2.9"
        return [Availability("Inductor", "blocks", why_not, "torch", "f.py", _SAMPLE)]

    def check_loaded(self, check: LoadCheck) -> float:
        """Compiles the user's whole function, and compares its result with the eager one."""
        from rocmtune.core.backends.inductor import capture
        from rocmtune.core.measure.accuracy import Reference

        kernel, launched = InductorKernel.from_spec(check.spec), {}
        source = capture.KernelSource(kernel.file, kernel.digest, kernel.name, kernel.shape)
        out = capture.launch_all(source, lambda k, _: launched.update({capture.key_of(k): k}))
        require_loaded(capture.config_in_use(launched[kernel.key]) == check.winner.params)
        expected = capture.definition_of(source).function(*capture.inputs_of(source))
        return Reference(expected.float()).check(out, check.settings.tolerance_eps * 2.0**-15)
