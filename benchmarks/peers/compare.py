"""rocmtune, twice, against Inductor's max-autotune and @triton.autotune, all with empty caches.

    python -m benchmarks.peers.compare NEW_FOLDER [--without triton]

The shapes are Llama-3.1-8B's four linear layers at six token counts. One timer then times all
the winners in alternation with the vendor library, and that library against itself.
"""

import argparse
import os
import statistics
from collections import Counter
from pathlib import Path

import torch

from rocmtune.core.hardware import identity
from rocmtune.core.search import verdict
from rocmtune.core.session import ranking
from rocmtune.core.session.settings import Settings

from . import ours, with_inductor, with_triton_autotune
from .common import GEMMS, Linear, medians, retime

Samples = dict[str, list[float]]


def outcomes(samples: list[Samples], name: str) -> dict[str, int]:
    """Against the vendor library, as a session would judge."""
    settings = Settings()
    alpha = verdict.alpha_for(settings, len(samples))
    return Counter(
        verdict.judge(0, each[name], each["vendor"], alpha=alpha, margin=settings.margin).outcome
        for each in samples
    )


def ratio_text(times_us: list[dict[str, float]], name: str, other: str) -> str:
    ratios = [each[other] / each[name] for each in times_us]
    mean = statistics.geometric_mean(ratios)
    return f"{name} against {other}: {mean:.3f}x ({min(ratios):.3f} to {max(ratios):.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--without", choices=["inductor", "triton"], nargs="*", default=[])
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    folder.mkdir()

    runs = [ours.tune(GEMMS, folder / f"rocmtune-{seed}", "--seed", seed) for seed in "01"]
    slower_run_s = max(wall_s for _, wall_s in runs)
    winners = folder / "triton.json"
    peers = {
        "inductor": [with_inductor.__name__],
        "triton": [with_triton_autotune.__name__, str(winners)],
    }
    for name in arguments.without:
        del peers[name]
    for name, command in peers.items():
        wall_s = ours.run_cold(["-m", *command], folder / name)
        print(f"{name}: {wall_s:.1f} s, {wall_s / slower_run_s:.1f} times ours", flush=True)

    os.environ.update(ours.caches_in(folder / "inductor"))
    here, _ = identity.inspect("0")
    inductor, samples = with_inductor.compiled(), []
    for index, gemm in enumerate(GEMMS):
        linears: dict[str, Linear] = dict.fromkeys(("vendor", "again"), torch.nn.functional.linear)
        for seed, (session, _) in enumerate(runs):
            standing = ranking.standing(session, session.targets[index + 1])
            linears[f"tiles {seed}"] = ours.linear_of(gemm, standing.challenger, here)
            linears[f"best {seed}"] = ours.linear_of(gemm, standing.best, here)
        if "inductor" in peers:
            linears["inductor"] = inductor
        if "triton" in peers:
            linears["triton"] = with_triton_autotune.winners_in(winners)[index]
        samples.append(retime(gemm, linears, here))
        shown = (f"{name} {time_us:.1f}" for name, time_us in medians(samples[-1]).items())
        print(f"{gemm.m}, {gemm.n}, {gemm.k}:", *shown, sep="  ", flush=True)

    times_us = [medians(each) for each in samples]
    print(here.name, here.toolchain)
    for seed in range(len(runs)):
        for peer in peers:
            print(ratio_text(times_us, f"tiles {seed}", peer))
        print(ratio_text(times_us, f"best {seed}", "vendor"), outcomes(samples, f"best {seed}"))
    print(ratio_text(times_us, "best 0", "best 1"))
    print(ratio_text(times_us, "tiles 0", "tiles 1"))
    print("the vendor library against itself:", outcomes(samples, "again"))


if __name__ == "__main__":
    main()
