"""This module checks an export for the Python API, in a new process."""

from dataclasses import dataclass
from pathlib import Path

from rocmtune.core.io.display import first_line
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.runtime.winners_file import Winner, read_winners
from rocmtune.core.session.records import Environment
from rocmtune.core.workers.jobs import Heartbeat
from rocmtune.core.workers.process import describe_exception

_FUNCTIONS = {"batched_gemm": "batched_linear", "moe": "fused_moe"}


@dataclass(frozen=True)
class CheckWinnersJob:
    """This job loads an export as a user's program would, and checks each winner's result."""

    export: Path
    environment: Environment
    tolerance_eps: float

    def run(self, heartbeat: Heartbeat) -> dict[int, float | str]:
        """Returns, by trial, the winner's error or else what went wrong."""
        import warnings

        import torch

        from rocmtune.core.kernels.runtime.tuned_kernels import TunedKernels
        from rocmtune.core.kernels.runtime.winners import Winners
        from rocmtune.core.measure.accuracy import Reference, tolerance_for
        from rocmtune.core.measure.buffers import BenchmarkBuffers

        # Or torch's own kernel would run in the winner's place, and pass.
        warnings.filterwarnings("error", "these winners were tuned elsewhere")
        device = (
            "cpu" if self.environment.kind == "cpu" else f"cuda:{self.environment.devices[0].index}"
        )
        if device != "cpu":
            torch.cuda.set_device(device)
        rows, found = read_winners(self.export), dict[int, float | str]()
        winners = Winners(rows)
        kernels = TunedKernels(winners)

        def error_of(winner: Winner) -> float:
            workload = registry.workload(winner.family, winner.spec)
            if (function := getattr(kernels, _function_name(winner), None)) is None:
                # The API has no function for a plug-in's family, so the kernel itself is checked.
                kernel = winners.kernel_for(workload, torch.device(device))
                assert kernel is not None
                buffers = BenchmarkBuffers(workload, torch.device(device), 1, winner.trial)
                return buffers.check_alone(kernel, self.tolerance_eps)
            inputs = workload.make_inputs(torch.Generator(device).manual_seed(winner.trial))
            result = function(*inputs, is_causal=True) if winner.causal else function(*inputs)
            out = torch.stack(result) if isinstance(result, tuple) else result
            tolerance = tolerance_for(workload, self.tolerance_eps)
            return Reference.of(workload, inputs).check(out, tolerance)

        for winner in (row.winner for row in rows if row.winner.replaces_baseline):
            heartbeat()
            try:
                found[winner.trial] = error_of(winner)
            except Exception as error:
                found[winner.trial] = first_line(describe_exception(error))
        return found


def _function_name(winner: Winner) -> str:
    """Returns the name of the method of `TunedKernels` that runs the winner's family."""
    if winner.family == "gemm":
        return "scaled_linear" if winner.dtype in ("fp8", "int8") else "linear"
    return _FUNCTIONS.get(winner.family, winner.family)
