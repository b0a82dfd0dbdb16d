"""The backend of PyTorch's TunableOp.

TunableOp cannot be asked for a given solution, so a target has one candidate: the solution that its
own search chooses. That is then checked and confirmed like any other. In vLLM and SGLang,
rocmtune's own GEMM competes with it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from rocmtune.core.backends import own_gemm, plug_in_export
from rocmtune.core.backends.activation import SetVariable
from rocmtune.core.backends.backend import (
    Availability,
    DiscoveryContext,
    Facts,
    LoadCheck,
    LogPattern,
    NothingToLoadError,
)
from rocmtune.core.backends.export import Export, ExportFormat, TargetResult, file_at
from rocmtune.core.backends.gemm_workload import StackGemm, with_row_stride
from rocmtune.core.backends.stack_layers import GemmBackend, Reached
from rocmtune.core.backends.tunableop import files
from rocmtune.core.backends.tunableop.files import Entry
from rocmtune.core.errors import InputError
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.provider import ListedProvider, is_capturing
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.plug_in import winners
from rocmtune.core.session.records import Discovery, Environment, Params
from rocmtune.core.session.state import Session
from rocmtune.core.workers.jobs import CandidateError

if TYPE_CHECKING:
    from torch import Tensor


TUNABLEOP = "tunableop"
# A server may use GPUs that the session was not shown.
_GPUS_IN_A_NODE = 8
# torch keeps a solution for as long as the process lives, and tunes nothing twice.
_tuned_here: dict[StackGemm, Entry] = {}


class TunableOpFacts(Facts):
    """These are the facts of a GEMM that TunableOp runs."""

    validators: dict[str, str]
    """Torch loads a file of results only if it names these versions and this GPU."""
    base: str | None
    """This is the path of the results that were in use, if any were."""
    gpus: int = 0
    """This is how many GPUs the machine had. Each reads a copy of its own."""


def _discover(context: DiscoveryContext, gemm: StackGemm) -> Discovery:
    if context.environment.kind == "cpu":
        raise NothingToLoadError("TunableOp needs a GPU")
    if gemm.is_preshuffled or (gemm.scales == "none" and gemm.result_dtype != gemm.shape.dtype):
        raise NothingToLoadError("only AITER runs such a GEMM, and this stack does not use it")
    validators = dict(_tunable().get_validators())
    in_use = _file_in_use(context, validators)
    facts = TunableOpFacts(validators=validators, base=str(in_use) if in_use else None)
    if in_use and any(e.shape == gemm.shape for e in files.read_results(in_use).entries):
        if context.settings.retune:
            raise NothingToLoadError(
                f"{in_use} has it, and torch holds one solution to a shape; to tune it afresh, "
                "unset PYTORCH_TUNABLEOP_ENABLED"
            )
        note = f"{in_use} has it"
        return Discovery(consumer=TUNABLEOP, facts=facts.stored(), is_tuned=True, note=note)
    if context.settings.collect:
        return Discovery(consumer=TUNABLEOP, facts=facts.stored())
    if gemm not in _tuned_here:
        _tuned_here[gemm] = _tune(context, gemm)
    entry = _tuned_here[gemm]
    found = entry.shape
    if gemm.layout and (found is None or found.variant != gemm.shape.variant):
        raise NothingToLoadError(f"its call could not be made again; the nearest is {entry.key}")
    facts.gpus = len(context.environment.devices + context.environment.other_devices)
    takes_ours = own_gemm.can_be_carried(gemm, context.target, context.environment)
    return Discovery(
        consumer=TUNABLEOP,
        spec={"table": entry.key, "takes_our_gemm": takes_ours},
        listed={TUNABLEOP: [{"solution": entry.solution}]},
        facts=facts.stored(),
        note=f"TunableOp chose {entry.solution}",
    )


def is_loaded(key: str, solution: str) -> bool:
    """Returns whether this process's TunableOp holds that solution for the key."""
    import torch

    results: Any = torch.cuda.tunable.get_results()
    return any((f"{op},{signature}", name) == (key, solution) for op, signature, name, _ in results)


def _tune(context: DiscoveryContext, gemm: StackGemm) -> Entry:
    tunable = _tunable()
    known = set(tunable.get_results())
    if context.settings.cache == "cold" and hasattr(tunable, "set_rotating_buffer_size"):
        tunable.set_rotating_buffer_size(2 * context.environment.cache_bytes >> 20)
    inputs = context.inputs_of(gemm)
    with _enabled(may_tune=True):
        context.run_once(gemm, TorchGemm().bind(gemm, {}, context.environment), inputs)
    for op, signature, solution, _ in set(tunable.get_results()) - known:
        return Entry(op, signature, solution)
    raise NothingToLoadError("this torch does not pass such a GEMM through TunableOp")


def _file_in_use(context: DiscoveryContext, validators: dict[str, str]) -> Path | None:
    setup = context.environment.stack_setup
    name = setup.get("PYTORCH_TUNABLEOP_FILENAME")
    if setup.get("PYTORCH_TUNABLEOP_ENABLED") != "1" or not name:
        return None
    path = files.file_of_gpu(Path(name), context.timer.device.index)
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
    """This baseline runs the GEMM in torch, in the layout that the stack passes."""

    name = "vendor"

    def bind(self, workload: StackGemm, params: Params, environment: Environment) -> Kernel:
        return Kernel(
            lambda inputs, *_: _in_torch(workload, inputs),
            prepack=_relayouts(workload),
            returns_outputs=True,
        )


class TunableOp(ListedProvider[StackGemm]):
    """This provider runs the GEMM in torch, with a given solution loaded into TunableOp."""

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


def _export(session: Session, results: Sequence[TargetResult], output: Path) -> Export:
    """Returns the winners laid over the results in use today, in a copy for each GPU."""
    path, facts = file_at(output, "tunableop.csv"), TunableOpFacts.of(results[0].discovery)
    if "%d" in str(path):
        raise InputError(f"torch would put a GPU's number in place of the %d in {path}")
    entries = []
    for result in reversed(results):
        if result.winner:
            op, _, signature = str(result.discovery.spec["table"]).partition(",")
            time_ms = f"{result.time_us_of(result.winner) / 1000:.6g}"
            entries.append(Entry(op, signature, str(result.winner.params["solution"]), time_ms))
    if path.is_file():
        earlier = files.read_results(path)
        if earlier.validators != facts.validators:
            raise InputError(f"{path} is not of this torch and GPU, and is not overwritten")
        ours = {result.discovery.spec.get("table") for result in results}
        entries += [entry for entry in earlier.entries if entry.key not in ours]
    if facts.base:
        entries += files.read_results(Path(facts.base)).entries
    if not entries and not path.is_file() and any(r.leaderboard.replacement for r in results):
        return Export()  # Only our own GEMM has won, and TunableOp would take the host's time.
    gpus = max(_GPUS_IN_A_NODE, *(TunableOpFacts.of(r.discovery).gpus for r in results))
    copies = [files.file_of_gpu(path, ordinal) for ordinal in range(gpus)]
    settings = {"ENABLED": "1", "TUNING": "0", "FILENAME": str(path)}
    return Export(
        dict.fromkeys([path, *copies], files.as_text(facts.validators, entries)),
        [SetVariable(f"PYTORCH_TUNABLEOP_{name}", value) for name, value in settings.items()],
        nearby_counts={result.target.id: lambda: [] for result in results if result.winner},
    )


class TunableOpBackend(GemmBackend):
    """This backend tunes the GEMMs that a stack leaves to torch."""

    name = TUNABLEOP
    export_formats = (
        ExportFormat("tunableop", _export, is_checked=True, position=20),
        own_gemm.FORMAT,
    )
    facts_model = TunableOpFacts
    matches_exact_shapes = True
    log_patterns_by_variable: ClassVar[Mapping[str, LogPattern]] = {
        "PYTORCH_TUNABLEOP_FILENAME": ["ResultEntry found for"],
        **plug_in_export.LOG_PATTERNS,
    }
    # At this level TunableOp writes a line for every call.
    audit_variables: ClassVar[Params] = {"PYTORCH_TUNABLEOP_VERBOSE": 3}

    def make_family(self) -> Family:
        return Family(
            self.name, StackGemm.from_spec, TorchGemm(), [TunableOp(), *own_gemm.PROVIDERS]
        )

    def availability(self, environment: Environment) -> Iterable[Availability]:
        why_not = "it needs a GPU" if environment.kind == "cpu" else None
        return [Availability("TunableOp", TUNABLEOP, why_not, "torch", "gemm:M=19,N=264,K=520")]

    def discover(self, context: DiscoveryContext) -> Discovery:
        return _discover(context, StackGemm.from_spec(context.target.spec | context.route_spec))

    def log_patterns(self, result: TargetResult, export: Export) -> list[LogPattern]:
        if result.winner and result.winner.provider != TUNABLEOP:
            return [plug_in_export.log_pattern(own_gemm.name_of(result.target.spec))]
        return [[f"ResultEntry found for {result.discovery.spec['table']}"]]

    def is_reached(self, reached: Reached, gemm: StackGemm) -> bool:
        return reached.torch_call is not None

    def stack_kernel(self, workload: StackGemm, check: LoadCheck) -> Kernel:
        if check.winner.provider != TUNABLEOP:
            return own_gemm.checked_kernel(workload, check)
        return super().stack_kernel(workload, check)

    def is_loaded(self, workload: StackGemm, check: LoadCheck) -> bool:
        if check.winner.provider != TUNABLEOP:
            return own_gemm.name_of(check.spec) in winners.used
        return is_loaded(workload.table, str(check.winner.params["solution"]))
