"""Loads an export as a user's program would, and checks each winner against its reference."""

from dataclasses import dataclass
from pathlib import Path

from rocmtune.core.io.display import first_line
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.winners_file import read_winners
from rocmtune.core.session.records import Environment
from rocmtune.core.workers.jobs import Heartbeat
from rocmtune.core.workers.process import describe_exception

_FUNCTIONS = {"batched_gemm": "batched_linear", "moe": "fused_moe"}


@dataclass(frozen=True)
class CheckWinnersJob:
    export: Path
    environment: Environment
    tolerance_eps: float

    def run(self, heartbeat: Heartbeat) -> dict[int, float | str]:
        """By trial, its error; or what went wrong."""
        import warnings

        import torch

        from rocmtune.core.kernels.tuned_kernels import TunedKernels
        from rocmtune.core.kernels.winners import Winners
        from rocmtune.core.measure.accuracy import Reference, tolerance_for

        # Or torch's own kernel would run in the winner's place, and pass.
        warnings.filterwarnings("error", "these winners were tuned elsewhere")
        device = (
            "cpu" if self.environment.kind == "cpu" else f"cuda:{self.environment.devices[0].index}"
        )
        if device != "cpu":
            torch.cuda.set_device(device)
        rows, found = read_winners(self.export), dict[int, float | str]()
        kernels = TunedKernels(Winners(rows))
        for winner in (row.winner for row in rows if row.winner.replaces_baseline):
            heartbeat()
            workload = registry.workload(winner.family, winner.sizes)
            name = _FUNCTIONS.get(winner.family, winner.family)
            if name == "gemm":
                name = "scaled_linear" if winner.dtype in ("fp8", "int8") else "linear"
            try:
                inputs = workload.make_inputs(torch.Generator(device).manual_seed(winner.trial))
                result = getattr(kernels, name)(*inputs, *[True] * winner.causal)
                out = torch.stack(result) if isinstance(result, tuple) else result
                tolerance = tolerance_for(workload, self.tolerance_eps)
                found[winner.trial] = Reference.of(workload, inputs).check(out, tolerance)
            except Exception as error:
                found[winner.trial] = first_line(describe_exception(error))
        return found
