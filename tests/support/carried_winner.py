"""Takes one Triton candidate from its target's discovery to the check of its export, on a CPU.

A session offers no such candidate there. This is a program of its own, because TRITON_INTERPRET
must be set before the kernels are imported.
"""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from support.paths import TESTS
from support.sessions import CPU, add_trial, add_verdict, new_session

from rocmtune.core.backends import stack_exports
from rocmtune.core.backends.discovery import DiscoveryJob
from rocmtune.core.backends.load_check import ExportedWinner, LoadCheckJob
from rocmtune.core.kernels import registry
from rocmtune.core.measure.buffers import BenchmarkBuffers
from rocmtune.core.session.settings import Settings


def carried(stack, family, spec, provider, params):
    """Returns the discovery's note and, unless the target is skipped, the errors and flags."""
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    ran = subprocess.run(
        [sys.executable, "-m", __name__, json.dumps([stack, family, spec, provider, params])],
        env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout.splitlines()[-1])


def _carry(stack, family, spec, provider, params):
    environment, settings = dataclasses.replace(CPU, stack=stack, toolchain={}), Settings()
    writer = new_session(Path("session"), [], environment)
    writer.save(target := registry.family(family).target(spec, "test"))
    job = DiscoveryJob(target, settings, environment, environment.devices[0], Path("journal"))
    writer.save(found := job.run(lambda: None).discovery)
    if not found.consumer:
        return {"note": found.note}
    workload = registry.workload(*registry.routed(target, found))
    kernel = registry.provider(found.consumer, provider).bind(workload, params, environment)
    buffers = BenchmarkBuffers(workload, torch.device("cpu"), copies=1, seed=0)
    error = buffers.check_alone(kernel, settings.tolerance_eps)
    add_trial(writer, 12, 12, is_baseline=True)
    add_verdict(
        writer, winner := add_trial(writer, 9, 9, provider=provider, params=params), "faster"
    )
    export = stack_exports.export_of(writer.session, stack_exports.EVERYTHING, Path("tuned"))
    export.write_files()

    def checked(steps):
        check = LoadCheckJob([ExportedWinner(target, found, winner)], steps, environment, settings)
        return check.run(lambda: None)[winner.id]

    return {
        "note": found.note,
        "error": error,
        "without the export": checked([]),
        "with the export": checked(export.steps),
        "flags": export.flags,
    }


if __name__ == "__main__":
    print(json.dumps(_carry(*json.loads(sys.argv[1]))))
