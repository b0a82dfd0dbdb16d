"""Two-stage timing against a fixed schedule of 20 samples, over the same 256 random candidates.

    python -m benchmarks.peers.two_stages NEW_FOLDER

A candidate's GPU time is its runs times its duration. The fixed schedule is charged one run to
check and 20 bundles, and not the warm-ups that it gets here.
"""

import sys
from pathlib import Path

from rocmtune.core.hardware import identity
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.session import ranking
from rocmtune.core.session.records import Trial
from rocmtune.core.session.settings import FIXED_SCHEDULE_SAMPLES
from rocmtune.core.session.state import Session

from . import ours
from .common import medians, retime

GEMMS = [Gemm(32, 4096, 4096, "bf16", False), Gemm(256, 4096, 14336, "bf16", False)]
SEARCH = ["--sampler", "random", "--trials", "256"]
FIXED = [
    "--set",
    f"coarse_min_samples={FIXED_SCHEDULE_SAMPLES}",
    "--set",
    f"coarse_max_samples={FIXED_SCHEDULE_SAMPLES}",
]


def coarse_us(trial: Trial) -> float:
    return trial.results["coarse"]["time_us"]


def measured(session: Session, target_id: int) -> list[Trial]:
    return ranking.leaderboard_of(session, session.targets[target_id]).measured


def main(folder: Path) -> None:
    staged, _ = ours.tune(GEMMS, folder / "two stages", *SEARCH)
    fixed, _ = ours.tune(GEMMS, folder / "fixed", *SEARCH, *FIXED)
    here, _ = identity.inspect("0")
    for target_id, gemm in enumerate(GEMMS, start=1):
        our_trials, their_trials = measured(staged, target_id), measured(fixed, target_id)
        our_us = sum(trial.executions * coarse_us(trial) for trial in our_trials)
        their_us = sum(
            (1 + FIXED_SCHEDULE_SAMPLES * (t.bundle or 1)) * coarse_us(t) for t in their_trials
        )
        winners = {
            "ours": ranking.leaderboard_of(staged, staged.targets[target_id]).challenger,
            "theirs": min((t for t in their_trials if not t.is_baseline), key=coarse_us),
        }
        linears = {name: ours.linear_of(gemm, trial, here) for name, trial in winners.items()}
        times_us = medians(retime(gemm, linears, here))
        print(
            f"{gemm.m}, {gemm.n}, {gemm.k}: {len(our_trials)} candidates, {our_us / 1e6:.2f} s "
            f"against {their_us / 1e6:.2f} s ({our_us / their_us:.0%}); the winner takes "
            f"{times_us['ours'] / times_us['theirs']:.3f} of the time of the fixed schedule's"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
