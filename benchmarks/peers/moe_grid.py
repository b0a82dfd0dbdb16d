"""rocmtune against vLLM's own exhaustive tuning of its MoE kernel. It needs a GPU and vLLM.

    python -m benchmarks.peers.moe_grid NEW_FOLDER path/to/vllm/benchmarks/kernels/benchmark_moe.py

vLLM's time is that of its own script on a random sample of its grid, scaled to the whole. The
grid's best is found by rocmtune, which compiles in parallel. All caches start empty.
"""

import argparse
import contextlib
import functools
import json
import os
import random
import runpy
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

from rocmtune.core.backends.triton_moe.backend import FusedMoe
from rocmtune.core.backends.triton_moe.stack_kernels import StackMoe
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.runner import Candidate, TimingJob
from rocmtune.core.session import ranking, store
from rocmtune.core.session.records import Environment, Params, Target
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.kernels.time_budget import TIME_EVENT_PREFIX

from .ours import run_cold

TOKENS, N, K, EXPERTS, TOP_K = (32, 256, 8192), 768, 2048, 128, 8
GRID_VARIABLE = "MOE_GRID"


class WholeGrid(FusedMoe):
    """This provider offers vLLM's grid, less the tiles that cannot fit in shared memory."""

    def space(self, workload: StackMoe, environment: Environment) -> Space:
        def fits(config: Params) -> bool:
            m, n, k = (int(config[f"BLOCK_SIZE_{size}"]) for size in "MNK")
            buffers = int(config["num_stages"]) - 1
            return 2 * buffers * (m + n) * k <= (environment.lds_bytes or 0)

        grid = json.loads(Path(os.environ[GRID_VARIABLE]).read_text())
        # A search that runs out of time has then seen a fair sample.
        random.Random(0).shuffle(grid)
        return Space.of_list(list(filter(fits, grid)))


def register(families: dict[str, Family]) -> None:
    """Makes a session search the whole grid. `ROCMTUNE_PLUGIN` names this module for that."""
    families["moe_json"].providers = [WholeGrid()]


def time_vllms_sample(script: Path, size: int, folder: Path) -> None:
    """Runs in a process of its own, and writes the grid and the time of the sample."""
    import torch

    # The script uses Ray only to give token counts to several GPUs.
    unused = dict.fromkeys(("ray", "ray.experimental", "ray.experimental.tqdm_ray"), mock.Mock())
    sys.modules.update(unused)
    theirs: dict[str, Any] = runpy.run_path(str(script))
    grid = theirs["get_configs_compute_bound"](True, None)
    (folder / "grid.json").write_text(json.dumps(grid))
    torch.set_default_device("cuda")

    def measure(config: Params, tokens: int) -> None:
        layer = tokens, EXPERTS, 2 * N, K, TOP_K, torch.bfloat16, False, False
        theirs["benchmark_config"](config, *layer, num_iters=20)

    def time_s_of(config: Params) -> float:
        started_at = time.monotonic()
        for tokens in TOKENS:
            with contextlib.suppress(theirs["triton"].TritonError):
                measure(config, tokens)
        return time.monotonic() - started_at

    for tokens in TOKENS:
        measure(grid[0], tokens)  # What only the first configuration costs must not be scaled up.
    times_s = [time_s_of(config) for config in random.Random(0).sample(grid[1:], size)]
    (folder / "sample.json").write_text(json.dumps(times_s))


def tune(folder: Path, *options: str) -> tuple[Session, float]:
    layer = f"moe:M={','.join(map(str, TOKENS))},N={N},K={K},E={EXPERTS},topk={TOP_K}"
    command = ["-c", "from rocmtune.cli.main import main; main()", "tune", layer, "--retune"]
    command += ["--stack", "vllm", "--device", "0", "--session", str(folder / "session"), *options]
    wall_s = run_cold([*command, "--set", "saturation=none"], folder, subprocess.DEVNULL)
    session = store.load(folder / "session")
    account = next(e.text for e in session.events if e.text.startswith(TIME_EVENT_PREFIX))
    print(f"{folder.name}: {wall_s:.1f} s, {len(session.trials)} trials; {account}", flush=True)
    return session, wall_s


def times_us(session: Session, target: Target, configs: list[Params]) -> list[float]:
    """Times the configurations in alternation, as a confirmation does."""
    environment = session.run.environment
    assert environment is not None
    moe = registry.workload(*registry.routed(target, session.discoveries[target.id]))
    assert isinstance(moe, StackMoe)
    candidates = tuple(
        Candidate(number, functools.partial(FusedMoe().bind, moe, config, environment))
        for number, config in enumerate(configs)
    )
    job = TimingJob(moe, "confirm", candidates, session.settings, environment, environment.devices)
    return [statistics.median(report.samples) for report in job.run(lambda: None).reports]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("script", type=Path)
    parser.add_argument("--sample", type=int, default=24, help="of vLLM's configurations")
    parser.add_argument("--trials", default="128", help="of rocmtune's, for each token count")
    parser.add_argument("--grid-time", default="1h", help="for the search of the whole grid")
    parser.add_argument("--only-sample", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    folder = given.folder.absolute()
    if given.only_sample:
        return time_vllms_sample(given.script, given.sample, folder)

    ours, ours_s = tune(folder / "rocmtune", "--trials", given.trials)
    run_cold(["-m", __spec__.name, *sys.argv[1:], "--only-sample"], folder / "vllm")
    grid, sample_s = (json.loads((folder / f"{n}.json").read_text()) for n in ("grid", "sample"))
    theirs_s = statistics.fmean(sample_s) * len(grid)
    error_s = statistics.stdev(sample_s) / len(sample_s) ** 0.5 * len(grid)
    print(
        f"vLLM: {theirs_s:.0f} s (standard error {error_s:.0f}), scaled from {len(sample_s)} of "
        f"{len(grid)} configurations; rocmtune takes 1/{theirs_s / ours_s:.0f} of that",
        flush=True,
    )

    os.environ[GRID_VARIABLE] = str(folder / "grid.json")
    search = {"ROCMTUNE_PLUGIN": __spec__.name, "PYTHONPATH": os.pathsep.join([".", *sys.path])}
    with mock.patch.dict(os.environ, search):
        options = "--trials", str(len(grid) + 1), "--set", "sampler=grid", "--set", "lookahead=32"
        whole, _ = tune(folder / "grid", *options, "--time", given.grid_time)
    for target in ours.targets.values():
        found = [ranking.leaderboard_of(s, s.targets[target.id]).ranked for s in (ours, whole)]
        best = [next(t.params for t in ranked if not t.is_baseline) for ranked in found]
        our_us, grid_us, today_us = times_us(ours, target, [*best, {}])
        searched = whole.targets[target.id]
        print(
            f"{target.name}: rocmtune's best takes {our_us / grid_us:.3f} of the time of the "
            f"grid's best ({our_us:.1f} and {grid_us:.1f} us; {today_us:.1f} as today): {best}; "
            f"{len(found[1]) - 1} of the grid ran, and its search was ended by "
            f"{searched.search_ended_by or 'the last configuration'}",
            flush=True,
        )
    return None


if __name__ == "__main__":
    main()
