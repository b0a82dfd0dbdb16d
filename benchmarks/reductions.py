"""A session's reductions against torch.compile's, all timed in alternation by our cold timer.

rocmtune tune rms_norm:M=…,N=… softmax:M=…,N=… --session DIR --set saturation=none
python benchmarks/reductions.py DIR
"""

import functools
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from rocmtune.core.kernels import registry
from rocmtune.core.kernels.reduction import workload as reduction
from rocmtune.core.measure import buffers
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.measure.timers import shared_timer
from rocmtune.core.session import ranking, store

ROUTES: dict[str, Any] = {
    "softmax": reduction.softmax_in_torch,
    "rms_norm": reduction.rms_norm_in_torch,
}
MODES = {"default": "default", "max-autotune": "max-autotune-no-cudagraphs"}
BUNDLE, SAMPLES = 32, 15


def compiled(family: str, workload: object, mode: str) -> Kernel:
    function = torch.compile(functools.partial(ROUTES[family], workload), mode=mode, dynamic=False)

    def run(inputs: Sequence[torch.Tensor], *_: torch.Tensor) -> object:
        return function(inputs)

    return Kernel(run, returns_outputs=True)


def main(folder: Path) -> None:
    session = store.load(folder)
    settings, environment = session.settings, session.run.environment
    assert environment is not None
    timer = shared_timer("cuda:0", buffers.rotation_bytes(settings, environment))
    gains: dict[str, list[float]] = {name: [] for name in ("eager", *MODES)}
    for target in session.targets.values():
        workload = registry.workload(target.family, target.spec)
        leader = ranking.leaderboard_of(session, target).challenger
        assert leader is not None
        torch.compiler.reset()
        kernels = {
            "ours": registry.provider(target.family, leader.provider).bind(
                workload, leader.params, environment
            ),
            "eager": registry.family(target.family).baseline.bind(workload, {}, environment),
            **{name: compiled(target.family, workload, mode) for name, mode in MODES.items()},
        }
        bench = buffers.BenchmarkBuffers(
            workload,
            timer.device,
            min(BUNDLE, buffers.input_copies(workload, settings, environment)),
            seed=0,
        )
        replays = {}
        for name, kernel in kernels.items():
            workspace = bench.workspace_for(kernel)
            bench.check(bench.calls(kernel, workspace, 1)[0], workspace, settings.tolerance_eps)
            replays[name] = timer.bundled(bench.calls(kernel, workspace, BUNDLE))
        rounds = [
            {n: timer.sample_us(r) / BUNDLE for n, r in replays.items()} for _ in range(SAMPLES)
        ]
        times_us = {name: statistics.median(each[name] for each in rounds) for name in replays}
        print(
            target.name,
            *(f"{name} {time_us:.2f} us" for name, time_us in times_us.items()),
            sep=", ",
        )
        for name, found in gains.items():
            found.append(times_us[name] / times_us["ours"])
    for name, found in gains.items():
        print(
            f"against {name}: {statistics.geometric_mean(found):.3f}x, at worst {min(found):.3f}x"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
