"""Replaces the GEMM providers with one whose candidates misbehave to order, in real workers.

FAULT_MODES lists the candidates. FAULT_FOLDER receives a line for each run and each compilation.
"""

import ctypes
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from rocmtune.core.kernels.gemm.torch_providers import VendorGemm
from rocmtune.core.kernels.provider import Provider
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.measure.cpu_waits import WaitCounters

HOSTILE_TEXT = "=HYPERLINK(1) [/opt/rocm/lib] [bold]\x1b[2J"
_first_place = {}


def register(families):
    families["gemm"].providers = [Faulty()]
    if "FAULT_BASELINE" in os.environ:
        families["gemm"].baseline = FaultyBaseline()


# These candidates sleep, and differ by far more than any noise. On a busy machine each would wake
# late, which rightly counts as a disturbance and would cost the tests their verdicts. A worker
# imports this module to unpickle its job, and does not call `register`.
if "pytest" not in sys.modules:
    mock.patch.object(WaitCounters, "waited_since_us", lambda self, before: 0.0).start()


def tally(name):
    """Counts across processes, and returns the new count."""
    path = Path(os.environ["FAULT_FOLDER"]) / name
    with path.open("a") as file:
        file.write("x")
    return path.stat().st_size


@dataclass(frozen=True)
class FakeBinary:
    mode: str

    def build(self):
        tally(f"built-{self.mode}")
        if self.mode == "compile_error":
            raise RuntimeError("no such instruction")
        if self.mode == "compile_crash":
            os.abort()
        if self.mode == "compile_hang":
            subprocess.run(["sleep", "600"], check=False)


class Faulty(Provider):
    name = "faulty"
    revision = int(os.environ.get("FAULT_REVISION", "1"))

    def space(self, workload, environment):
        return Space({"mode": os.environ["FAULT_MODES"].split(",")})

    def binaries(self, workload, params, environment):
        return [FakeBinary(params["mode"])] if params["mode"].startswith("compile") else []

    def bind(self, workload, params, environment):
        vendor = VendorGemm().bind(workload, {}, environment)

        def run(inputs, out, workspace):
            count = tally(f"ran-{params['mode']}")
            kept = out[-1, -1].clone()
            vendor.run(inputs, out, workspace)
            misbehave(params["mode"], count, inputs, out, kept)

        return Kernel(run)


class FaultyBaseline(Faulty):
    name = "vendor"

    def bind(self, workload, params, environment):
        return super().bind(workload, {"mode": os.environ["FAULT_BASELINE"]}, environment)

    def binaries(self, workload, params, environment):
        return []


def misbehave(mode, count, inputs, out, kept):
    import torch

    kind, _, argument = mode.partition("-")
    if kind == "ms":
        time.sleep(float(argument) / 1000)
    elif kind == "slow_in_one_place":
        _first_place.setdefault("w", inputs[1].data_ptr())
        time.sleep(0.02 if inputs[1].data_ptr() == _first_place["w"] else 0)
    elif kind == "gate":
        # Holds the session at a known point, however slow the test's own steps are.
        while not (Path(os.environ["FAULT_FOLDER"]) / "gate-open").exists():
            time.sleep(0.02)
        time.sleep(0.01)
    elif kind == "wrong_corner":
        out[-1, -1] += 0.5
    elif kind == "unwritten":
        out[-1, -1] = kept
    elif kind == "changes_input":
        inputs[1].zero_()
    elif kind == "overrun":
        out.view(-1).as_strided([out.numel() + 1], [1])[-1:].fill_(1)
    elif kind == "segfault" or (kind == "segfault_after" and count > int(argument)):
        ctypes.string_at(0)
    elif kind == "raises" or (kind == "raises_after" and count > int(argument)):
        raise ValueError(HOSTILE_TEXT)
    elif kind == "wrong_after" and count > int(argument):
        out[0, 0] += 0.5
    elif kind == "hang":
        subprocess.run(["sleep", "600"], check=False)
    elif kind == "oom":
        torch.empty(1 << 50, device=out.device)
    elif kind == "gpu_fault":
        out.view(-1)[torch.tensor([1 << 40], device=out.device)] = 1
    elif kind == "gpu_hang":
        torch.cuda._sleep(60_000_000_000)
