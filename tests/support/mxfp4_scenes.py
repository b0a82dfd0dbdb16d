"""Runs gpt-oss's experts on a release's own code, in one scene that prints its findings as JSON.

The arguments are the release's folder, the architecture, the scene and its JSON arguments.
"""

import dataclasses
import importlib
import importlib.metadata
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from support import vllm_experts
from support.sessions import amd_environment

from rocmtune.core.backends import registry
from rocmtune.core.backends.backend import DiscoveryContext, LoadCheck, NothingToLoadError
from rocmtune.core.backends.mxfp4_moe import space
from rocmtune.core.backends.mxfp4_moe.providers import TILES, TODAY
from rocmtune.core.backends.mxfp4_moe.workload import Mxfp4Moe
from rocmtune.core.measure.buffers import BenchmarkBuffers
from rocmtune.core.measure.triton_launches import noting_launches
from rocmtune.core.session.records import Target
from rocmtune.core.session.settings import Settings
from rocmtune.core.workers.jobs import CandidateError

BACKEND, CPU = registry.backend("mxfp4_moe"), torch.device("cpu")
SHOWN = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "SPLIT_K", "kpack", "W_CACHE_MODIFIER")


def environment():
    if (arch := sys.argv[2]) == "sm_90":
        return dataclasses.replace(amd_environment(), kind="cuda", arch=arch, lds_bytes=232_448)
    return amd_environment(arch)


def discovered(spec, chosen="TRITON"):
    """The choice among vLLM's back ends needs all of them, so its answer is given."""
    oracle = importlib.import_module(f"{vllm_experts.MOE}.oracle.mxfp4")
    timer = SimpleNamespace(device=CPU, synchronize=lambda: None)
    target = Target(family="moe", name="experts", spec=spec)
    context = DiscoveryContext(target, Settings(), environment(), timer, mock.Mock(), Path())
    answer = oracle.Mxfp4MoeBackend[chosen], None
    with mock.patch.object(oracle, "select_mxfp4_moe_backend", return_value=answer):
        return BACKEND.discover(context)


def launches():
    found = [[each[name] for name in SHOWN] for each in vllm_experts.launches]
    vllm_experts.launches.clear()
    return found


def tuning(spec, tiles):
    """Returns the discovery, and the error and launches of a candidate and then of the baseline."""
    discovery = discovered(spec)
    found = {"discovery": {"spec": discovery.spec, "facts": discovery.facts}, "first": launches()}
    moe = Mxfp4Moe.from_spec(spec | discovery.spec)
    buffers = BenchmarkBuffers(moe, CPU, 1, 0)
    for provider, params in ((TILES, tiles), (TODAY, {})):
        error = buffers.check_alone(provider.bind(moe, params, environment()), 2)
        found[provider.name] = error, launches()
    try:
        discovered(spec, "AITER_MXFP4_BF16")
    except NothingToLoadError as error:
        found["refusal"] = str(error)
    return found


def serving(*specs):
    """Returns the launches of each layer in a server that has loaded the export's plug-in."""
    for each in importlib.metadata.entry_points(group="vllm.general_plugins"):
        each.load()()
    from rocmtune.core.backends.mxfp4_moe import layer

    found = []
    for moe in map(Mxfp4Moe.from_spec, specs):
        inputs = moe.make_inputs(torch.Generator())
        out, right = layer.run(moe, layer.step_of(moe, inputs)), moe.reference(inputs)
        assert (out - right).norm() < 0.02 * right.norm()
        found.append(launches())
    return found


def checking(*specs):
    """Returns the result of the check of an export for each layer."""
    found = []
    for spec in specs:
        try:
            check = LoadCheck(spec, None, [], environment(), Settings(), CPU)
            found.append(BACKEND.check_loaded(check))
        except CandidateError as error:
            found.append(str(error))
    return found


def compiling(spec):
    """Has another process compile a guess, and returns its kernels and what is still missing."""
    with noting_launches():
        moe = Mxfp4Moe.from_spec(spec | discovered(spec).spec)
    candidates = TILES.space(moe, environment())
    tiles = [each for each in candidates.starting_points if each in candidates][-1]
    kernel = TILES.bind(moe, tiles, environment())
    arguments = kernel.packed(moe.make_inputs(torch.Generator())), torch.empty(1), None
    with noting_launches() as noted:
        kernel.run(*arguments)
    pool = "import pickle, sys; [each.compile() for each in pickle.load(sys.stdin.buffer)]"
    # The pool gets no stand-in, so it is given a package that has only the vendored library.
    Path("pool/vllm").mkdir(parents=True)
    Path("pool/vllm/third_party").symlink_to(Path(sys.argv[1], "vllm/third_party"))
    subprocess.run([sys.executable, "-c", pool], input=pickle.dumps(noted), cwd="pool", check=True)

    cache, run, kernels = Path(os.environ["TRITON_CACHE_DIR"]), triton.JITFunction.run, []
    built = set(cache.glob("*/*.ttir"))

    def only_compile(function, *ordered, warmup, **named):
        kernels.append(run(function, *ordered, warmup=True, **named))

    with mock.patch.object(triton.JITFunction, "run", only_compile):
        kernel.run(*arguments)
    return {
        "layer": json.loads(moe.today)["layer"],
        "tiles": tiles,
        "missing": [path.name for path in set(cache.glob("*/*.ttir")) - built],
        "lds_bytes": {e.name: e.metadata.shared for e in kernels if "matmul" in e.name},
        "estimate_bytes": space.lds_bytes(tiles, environment()),
    }


if __name__ == "__main__":
    vllm_experts.install(*sys.argv[1:3])
    print(json.dumps(globals()[sys.argv[3]](*map(json.loads, sys.argv[4:]))))
