"""PyTorch's TunableOp. It cannot be asked for a given solution, so it has one candidate: the
solution that its own search chooses, which is then checked and confirmed like any other."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rocmtune.core.backends.discovery_context import DiscoveryContext, NothingToLoadError
from rocmtune.core.backends.gemm_routes import TUNABLEOP
from rocmtune.core.backends.gemm_workload import StackGemm, with_row_stride
from rocmtune.core.backends.tunableop import files
from rocmtune.core.backends.tunableop.files import Entry
from rocmtune.core.kernels.provider import ListedProvider, is_capturing
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.records import Discovery, Environment, Params
from rocmtune.core.workers.jobs import CandidateError

if TYPE_CHECKING:
    from torch import Tensor

# torch keeps a solution for as long as the process lives, and tunes nothing twice.
_tuned_here: dict[StackGemm, Entry] = {}


def discover(inquiry: DiscoveryContext, gemm: StackGemm) -> Discovery:
    if inquiry.environment.kind == "cpu":
        raise NothingToLoadError("TunableOp needs a GPU")
    if gemm.is_preshuffled or (gemm.scales == "none" and gemm.result_dtype != gemm.shape.dtype):
        raise NothingToLoadError("only AITER runs such a GEMM, and this stack does not use it")
    validators = dict(_tunable().get_validators())
    in_use = _file_in_use(inquiry, validators)
    facts = {"validators": validators, "base": str(in_use) if in_use else None}
    if in_use and any(e.shape == gemm.shape for e in files.read_results(in_use).entries):
        if inquiry.settings.retune:
            raise NothingToLoadError(
                f"{in_use} has it, and torch holds one solution to a shape; to tune it afresh, "
                "unset PYTORCH_TUNABLEOP_ENABLED"
            )
        return Discovery(consumer=TUNABLEOP, facts=facts, is_tuned=True, note=f"{in_use} has it")
    if inquiry.settings.collect:
        return Discovery(consumer=TUNABLEOP, facts=facts)
    if gemm not in _tuned_here:
        _tuned_here[gemm] = _tune(inquiry, gemm)
    entry = _tuned_here[gemm]
    found = entry.shape
    if gemm.layout and (found is None or found.variant != gemm.shape.variant):
        raise NothingToLoadError(f"its call could not be made again; the nearest is {entry.key}")
    return Discovery(
        consumer=TUNABLEOP,
        spec={"table": entry.key},
        listed={TUNABLEOP: [{"solution": entry.solution}]},
        facts=facts
        | {"gpus": len(inquiry.environment.devices + inquiry.environment.other_devices)},
        note=f"TunableOp chose {entry.solution}",
    )


def is_loaded(key: str, solution: str) -> bool:
    import torch

    results: Any = torch.cuda.tunable.get_results()
    return any((f"{op},{signature}", name) == (key, solution) for op, signature, name, _ in results)


def _tune(inquiry: DiscoveryContext, gemm: StackGemm) -> Entry:
    tunable = _tunable()
    known = set(tunable.get_results())
    if inquiry.settings.cache == "cold" and hasattr(tunable, "set_rotating_buffer_size"):
        tunable.set_rotating_buffer_size(2 * inquiry.environment.cache_bytes >> 20)
    inputs = inquiry.inputs_of(gemm)
    with _enabled(may_tune=True):
        inquiry.started(gemm, TorchGemm().bind(gemm, {}, inquiry.environment), inputs)
    for op, signature, solution, _ in set(tunable.get_results()) - known:
        return Entry(op, signature, solution)
    raise NothingToLoadError("this torch does not pass such a GEMM through TunableOp")


def _file_in_use(inquiry: DiscoveryContext, validators: dict[str, str]) -> Path | None:
    setup = inquiry.environment.stack_setup
    name = setup.get("PYTORCH_TUNABLEOP_FILENAME")
    if setup.get("PYTORCH_TUNABLEOP_ENABLED") != "1" or not name:
        return None
    path = files.file_of_gpu(Path(name), inquiry.timer.device.index)
    return path if path.is_file() and files.read_results(path).validators == validators else None


@functools.cache
def _tunable() -> Any:
    import torch

    # Or it would read and append to a file in the working folder.
    torch.cuda.tunable.set_filename(os.devnull)
    return torch.cuda.tunable


@contextlib.contextmanager
def _enabled(*, may_tune: bool = False) -> Iterator[None]:
    _tunable().tuning_enable(may_tune)
    _tunable().enable(True)
    try:
        yield
    finally:
        _tunable().enable(False)


def _in_torch(gemm: StackGemm, inputs: Sequence[Tensor], out: Tensor | None = None) -> list[Tensor]:
    import torch

    x, w, bias = inputs[0], inputs[1], gemm.bias_in(inputs)
    into: dict[str, Any] = {} if out is None else {"out": out}
    if gemm.scales != "none":
        scales = inputs[2], inputs[3].t()
        return [torch._scaled_mm(x, w.t(), *scales, bias=bias, out_dtype=gemm.output_dtype, **into)]
    if gemm.shape.batch > 1:
        return [torch.bmm(x, w.transpose(1, 2), **into)]
    return [torch.nn.functional.linear(x, w, bias, **into)]


def _relayouts(gemm: StackGemm) -> dict[int, Callable[[Tensor], Tensor]]:
    def stored_as(is_transposed: bool, leading: int, tensor: Tensor) -> Tensor:
        padded = with_row_stride(tensor.transpose(-1, -2) if is_transposed else tensor, leading)
        return padded.transpose(-1, -2) if is_transposed else padded

    if (layout := gemm.layout) is None:
        return {}
    # BLAS takes w first, and by columns.
    return {
        0: functools.partial(stored_as, layout.transposes[1] == "t", layout.leading[1]),
        1: functools.partial(stored_as, layout.transposes[0] == "n", layout.leading[0]),
    }


class TorchGemm(ListedProvider[StackGemm]):
    name = "vendor"

    def bind(self, workload: StackGemm, params: Params, environment: Environment) -> Kernel:
        return Kernel(
            lambda inputs, *_: _in_torch(workload, inputs),
            prepack=_relayouts(workload),
            returns_outputs=True,
        )


class TunableOp(ListedProvider[StackGemm]):
    name = TUNABLEOP

    def bind(self, workload: StackGemm, params: Params, environment: Environment) -> Kernel:
        op, _, signature = workload.table.partition(",")
        entry = Entry(op, signature, str(params["solution"]))
        tunable = _tunable()
        with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
            file.write(files.as_text(dict(tunable.get_validators()), [entry]))
            file.flush()
            tunable.read_file(file.name)
        if not is_loaded(entry.key, entry.solution):
            raise CandidateError("error", f"torch did not take {entry.solution} for {entry.key}")

        is_first = True

        def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> list[Tensor]:
            # The first call is checked, and must not get memory that holds an earlier right answer.
            # `allocating_kernel` sees to that through torch's deterministic mode, but there ROCm
            # forbids the atomics that some of rocBLAS's solutions need.
            nonlocal is_first
            is_checked, is_first = is_first and not is_capturing(out), False
            poisoned = out.new_full(out.shape, math.nan) if is_checked else None
            with _enabled():
                return _in_torch(workload, inputs, poisoned)

        return Kernel(run, prepack=_relayouts(workload), returns_outputs=True)
