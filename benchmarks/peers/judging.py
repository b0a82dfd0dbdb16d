"""Times a peer's winners in alternation with ours and the vendor library's, and sums that up."""

import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch

from rocmtune.core.hardware import identity
from rocmtune.core.search import verdict
from rocmtune.core.session import ranking, store
from rocmtune.core.session.settings import Settings

from . import ours
from .common import GEMMS, PLACEMENTS, Linear, medians, retime

Samples = dict[str, list[float]]


def judge(theirs: Sequence[Linear], folder: Path) -> None:
    """Times a peer's winners against ours.

    `triton` is a run's fastest Triton candidate, and `best` is what it would export.
    """
    here, _ = identity.inspect("0")
    sessions = [store.load(folder / run / "session") for run in ours.RUNS]
    samples, gains = [], []
    for target_id, gemm in enumerate(GEMMS, start=1):
        linears: dict[str, Linear] = dict.fromkeys(("vendor", "again"), torch.nn.functional.linear)
        for run, session in zip(ours.RUNS, sessions, strict=True):
            leaderboard = ranking.leaderboard_of(session, session.targets[target_id])
            linears[f"triton {run}"] = ours.linear_of(gemm, leaderboard.challenger, here)
            linears[f"best {run}"] = ours.linear_of(gemm, leaderboard.best, here)
        if theirs:
            linears["peer"] = theirs[target_id - 1]
        samples.append(retime(gemm, linears, here))
        shown = (f"{name} {time_us:.1f}" for name, time_us in medians(samples[-1]).items())
        print(f"{gemm.m}, {gemm.n}, {gemm.k}:", *shown, sep="  ", flush=True)
        for run, session in zip(ours.RUNS, sessions, strict=True):
            leaderboard = ranking.leaderboard_of(session, session.targets[target_id])
            if leaderboard.replacement:
                times_us = medians(samples[-1])
                gains.append(
                    (leaderboard.confirmed_speedup, times_us["vendor"] / times_us[f"best {run}"])
                )

    print(here.name, here.toolchain)
    for run in ours.RUNS:
        print(_speed_up(samples, f"triton {run}", "peer" if theirs else "vendor"))
        print(_speed_up(samples, f"best {run}", "vendor"), _verdicts(samples, f"best {run}"))
    if gains:
        kept = [again / confirmed for confirmed, again in gains]
        print(
            f"{len(gains)} exported winners, timed again: the least gain is "
            f"{min(again for _, again in gains):.3f}x, and each is {min(kept):.3f} to "
            f"{max(kept):.3f} of its confirmed gain"
        )
    for kind in ("best", "triton"):
        print(_speed_up(samples, *(f"{kind} {run}" for run in ("first", "second"))))
    print(_speed_up(samples, "again", "vendor"), _verdicts(samples, "again"))


def _speed_up(samples: list[Samples], name: str, other: str) -> str:
    ratios = [times_us[other] / times_us[name] for times_us in map(medians, samples)]
    mean = statistics.geometric_mean(ratios)
    return f"{name} against {other}: {mean:.3f}x ({min(ratios):.3f} to {max(ratios):.3f})"


def _verdicts(samples: list[Samples], name: str) -> dict[str, int]:
    """Counts the verdicts against the vendor library, judged as a session would judge them."""
    settings = Settings()
    alpha = verdict.alpha_for(settings, len(samples))
    found = (
        verdict.judge(
            0,
            each[name],
            each["vendor"],
            alpha=alpha,
            margin=settings.margin,
            placements=PLACEMENTS,
        )
        for each in samples
    )
    return dict(Counter(each.outcome for each in found))
