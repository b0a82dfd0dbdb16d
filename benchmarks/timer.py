"""Is the timer right, and does it see gains that are not there?

For each shape it times the vendor GEMM with the product's timer, cold and warm, and (on a GPU) with
one long graph over 8 cache sizes of weights, which is what a serving step does. It then confirms
the baseline against itself, where any verdict of faster or slower is a false one.

    python benchmarks/timer.py [--device 0] [--repeats 20]
"""

import argparse
import functools
import statistics
from collections import Counter

import torch

from rocmtune.core.hardware import identity
from rocmtune.core.kernels.gemm.torch_providers import VendorGemm
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.measure.results import Report
from rocmtune.core.measure.runner import Candidate, TimingJob
from rocmtune.core.search import verdict
from rocmtune.core.session.records import Environment, Stage
from rocmtune.core.session.settings import Settings

GPU_SHAPES = [(1, 4096, 4096), (32, 1280, 8192), (32, 28672, 4096), (2048, 4096, 4096)]
CPU_SHAPES = [(1, 576, 1536), (16, 960, 576)]


def run_job(
    gemm: Gemm, stage: Stage, times_us: list[float | None], settings: Settings, here: Environment
) -> list[Report]:
    bind = functools.partial(VendorGemm().bind, gemm, {}, here)
    candidates = tuple(Candidate(i, bind, time_us=time_us) for i, time_us in enumerate(times_us))
    pairs = verdict.fewest_pairs(verdict.alpha_for(settings, 1))
    job = TimingJob(gemm, stage, candidates, settings, here, here.devices, pairs)
    return job.run(lambda: None).reports


def product_time_us(gemm: Gemm, settings: Settings, here: Environment) -> float:
    return run_job(gemm, "precise", [None], settings, here)[0].metrics["time_us"]


def long_graph_time_us(gemm: Gemm, here: Environment) -> float:
    generator = torch.Generator("cuda")
    copies = [
        gemm.make_inputs(generator) for _ in range(8 * here.cache_bytes // gemm.input_bytes + 2)
    ]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for x, weight in copies * 4:
            torch.nn.functional.linear(x, weight)
    times_us = []
    for _ in range(9):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times_us.append(start.elapsed_time(end) * 1000 / (4 * len(copies)))
    return float(statistics.median(times_us))


def self_verdicts(gemm: Gemm, time_us: float, repeats: int, here: Environment) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    for seed in range(repeats):
        settings = Settings(seed=seed)
        first, second = run_job(gemm, "confirm", [time_us, time_us], settings, here)
        alpha = verdict.alpha_for(settings, 1)
        found = verdict.judge(0, first.samples, second.samples, alpha=alpha, margin=settings.margin)
        outcomes[found.outcome] += 1
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=20)
    arguments = parser.parse_args()
    here, _ = identity.inspect(arguments.device)
    print(here.name, here.toolchain)
    print("| M, N, K | cold µs | long graph µs | warm µs | baseline against itself |")
    for shape in CPU_SHAPES if here.kind == "cpu" else GPU_SHAPES:
        gemm = Gemm(*shape, "bf16", bias=False)
        cold_us = product_time_us(gemm, Settings(), here)
        warm_us = product_time_us(gemm, Settings(cache="warm"), here)
        long_graph = "" if here.kind == "cpu" else f"{long_graph_time_us(gemm, here):.1f}"
        outcomes = dict(self_verdicts(gemm, cold_us, arguments.repeats, here))
        print(
            f"| {shape} | {cold_us:.1f} | {long_graph} | {warm_us:.1f} | {outcomes} |", flush=True
        )


if __name__ == "__main__":
    main()
