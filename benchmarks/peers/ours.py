"""Runs `rocmtune tune` as a user would, with every cache empty, and binds what it found."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from rocmtune.core.kernels import registry
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.session import store
from rocmtune.core.session.records import Environment, Trial
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.kernels.time_budget import TIME_EVENT_PREFIX

from .common import Linear

RUNS = {"first": ["--seed", "0"], "second": ["--seed", "1"], "quick": ["--preset", "quick"]}
_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "ROCMTUNE_HOME")


def run_cold(arguments: Sequence[object], folder: Path, output: int | None = None) -> float:
    """Returns the wall time of a whole Python process, with its caches in a new folder."""
    caches = folder / "caches"
    caches.mkdir(parents=True)
    started_at = time.monotonic()
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {name: str(caches / name.lower()) for name in _CACHES},
        stdout=output,
        stderr=subprocess.PIPE,
        text=True,
    )
    if done.returncode:
        raise SystemExit(done.stderr[-3000:])
    return time.monotonic() - started_at


def tune(gemms: Sequence[Gemm], folder: Path, *options: str) -> tuple[Session, float]:
    folder.mkdir(parents=True, exist_ok=True)
    shapes = folder / "shapes.csv"
    shapes.write_text("M,N,K\n" + "".join(f"{g.m},{g.n},{g.k}\n" for g in gemms))
    command = ["-c", "from rocmtune.cli.main import main; main()", "tune", shapes, *options]
    command += ["--session", folder / "session", "--device", "0", "--stack", "builtin"]
    # Or a shape whose vendor kernel is at the roof would have no Triton winner to compare.
    wall_s = run_cold([*command, "--set", "saturation=none"], folder, subprocess.DEVNULL)
    session = store.load(folder / "session")
    account = next(e.text for e in session.events if e.text.startswith(TIME_EVENT_PREFIX))
    print(f"{folder.name}: {wall_s:.1f} s, {len(session.trials)} trials; {account}", flush=True)
    return session, wall_s


def linear_of(gemm: Gemm, trial: Trial | None, here: Environment) -> Linear:
    assert trial is not None
    kernel = registry.provider("gemm", trial.provider).bind(gemm, trial.params, here)
    workspace = torch.empty(kernel.workspace_floats, device="cuda")

    def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(gemm.output_shape)
        kernel.run([x, weight], out, workspace)
        return out

    return linear
