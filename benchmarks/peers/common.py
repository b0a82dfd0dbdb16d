"""The shapes, and the one timer that judges every tuner's winners."""

import random
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch

from rocmtune.core.hardware import host
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.measure.buffers import input_copies
from rocmtune.core.measure.runner import timer_for
from rocmtune.core.measure.schedule import bundle_for
from rocmtune.core.session.records import Environment
from rocmtune.core.session.settings import Settings

LLAMA_8B_LAYERS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
TOKENS = [1, 16, 32, 128, 256, 2048]
GEMMS = [Gemm(m, n, k, "bf16", False) for n, k in LLAMA_8B_LAYERS for m in TOKENS]
PLACEMENTS = 8
_ROUNDS = 40
_TOLERANCE = 0.03

Linear = Callable[[torch.Tensor, torch.Tensor], Any]


def inputs_of(gemm: Gemm) -> list[torch.Tensor]:
    return gemm.make_inputs(torch.Generator("cuda"))


def say_the_time_so_far(name: str) -> None:
    torch.cuda.synchronize()
    print(f"{name}: {host.process_age_s():.1f} s", flush=True)


def retime(gemm: Gemm, linears: Mapping[str, Linear], here: Environment) -> dict[str, list[float]]:
    """Samples in µs, taken in alternation, with the weights out of the cache."""
    settings = Settings()
    timer = timer_for(settings, here, here.devices[0])
    count = input_copies(gemm, settings, here)
    placements = [[inputs_of(gemm) for _ in range(count)] for _ in range(PLACEMENTS)]
    reference = gemm.reference(placements[0][0])
    for name, linear in linears.items():
        error = (linear(*placements[0][0]) - reference).norm() / reference.norm()
        if not error < _TOLERANCE:
            raise SystemExit(f"{name} is wrong on {gemm}")

    def graph_of(linear: Linear, copies: list[Any], runs: int) -> Callable[[], object]:
        def run_all() -> None:
            for index in range(runs):
                linear(*copies[index % count])

        return timer.bundled([run_all])

    once = graph_of(next(iter(linears.values())), placements[0], 1)
    bundle = bundle_for(settings, min(timer.sample_us(once) for _ in range(3)))
    graphs = {n: [graph_of(f, each, bundle) for each in placements] for n, f in linears.items()}
    samples_us: dict[str, list[float]] = {name: [] for name in linears}
    for turn in range(PLACEMENTS + _ROUNDS):
        for name in random.sample(list(graphs), len(graphs)):
            samples_us[name].append(timer.sample_us(graphs[name][turn % PLACEMENTS]) / bundle)
    return {name: samples[PLACEMENTS:] for name, samples in samples_us.items()}


def medians(samples_us: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(samples) for name, samples in samples_us.items()}
