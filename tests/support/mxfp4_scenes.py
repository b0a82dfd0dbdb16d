"""Runs gpt-oss's experts on a release's own code, in one scene that prints its findings as JSON.

The arguments are the release's folder, the architecture, the scene and its JSON arguments. A spec's
`kernel` says which back end vLLM picks. For one of AITER's, it or its stand-in must be on the path.
"""

import dataclasses
import importlib
import importlib.metadata
import importlib.util
import json
import os
import pickle
import runpy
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
from rocmtune.core.backends.mxfp4_moe.providers import AITER_TILES, TILES, TODAY
from rocmtune.core.backends.mxfp4_moe.workload import Mxfp4Moe
from rocmtune.core.measure.buffers import BenchmarkBuffers
from rocmtune.core.measure.triton_launches import noting_launches
from rocmtune.core.plug_in.mxfp4_moe import tiles_of_gemm
from rocmtune.core.session.records import Target
from rocmtune.core.session.settings import Settings
from rocmtune.core.workers.jobs import CandidateError

BACKEND, CPU = registry.backend("mxfp4_moe"), torch.device("cpu")
SHOWN = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "SPLIT_K", "kpack", "W_CACHE_MODIFIER")
CHOSEN = {"moe_gemm_a8w4": "AITER_MXFP4_FP8", "moe_gemm_a16w4": "AITER_TRITON_MXFP4_BF16"}


def provider_of(spec):
    return AITER_TILES if spec.get("kernel") in CHOSEN else TILES


def watch_aiter():
    """Collects the launches of AITER's kernels with those of `_matmul_ogs`."""
    if importlib.util.find_spec("aiter") is None:
        return
    if importlib.util.find_spec("aiter.triton_experts"):
        importlib.import_module("aiter.triton_experts").LAUNCHED = vllm_experts.launches
        return
    # This gives AITER's modules their earlier names too, by which vLLM imports some of them.
    runpy.run_path(f"{os.environ['ROCMTUNE_AITER_SOURCE']}/aiter/ops/triton/__init__.py")
    for kernel in CHOSEN:
        name = kernel.replace("moe_", "moe_op_")
        module = importlib.import_module(f"aiter.ops.triton._triton_kernels.moe.{name}")
        function = getattr(module, f"_{kernel}")

        def noting(*ordered, function=function, **named):
            vllm_experts.launches.append(
                dict(zip(function.arg_names, ordered, strict=False)) | named
            )
            return type(function).run(function, *ordered, **named)

        function.run = noting
    # vLLM passes an argument for expert parallelism that only a later AITER takes.
    module = importlib.import_module("aiter.ops.triton.moe.moe_op_gemm_a16w4")
    gemm = module.moe_gemm_a16w4
    module.moe_gemm_a16w4 = lambda *ordered, gate_valid, **named: gemm(*ordered, **named)


def environment():
    if (arch := sys.argv[2]) == "sm_90":
        return dataclasses.replace(amd_environment(), kind="cuda", arch=arch, lds_bytes=232_448)
    return amd_environment(arch)


def discovered(spec, chosen=None):
    """The choice among vLLM's back ends needs all of them, so its answer is given."""
    oracle = importlib.import_module(f"{vllm_experts.MOE}.oracle.mxfp4")
    timer = SimpleNamespace(device=CPU, synchronize=lambda: None)
    target = Target(family="moe", name="experts", spec=spec)
    context = DiscoveryContext(target, Settings(), environment(), timer, mock.Mock(), Path())
    answer = oracle.Mxfp4MoeBackend[chosen or CHOSEN.get(spec.get("kernel"), "TRITON")], None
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
    for provider, params in ((provider_of(spec), tiles), (TODAY, {})):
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
    empty = torch.empty
    # AITER asks for one tensor on "cuda", whichever device its inputs are on.
    torch.empty = lambda *sizes, device=None, **named: empty(*sizes, **named)
    with noting_launches():
        moe = Mxfp4Moe.from_spec(spec | discovered(spec).spec)
    candidates = provider_of(spec).space(moe, environment())
    tiles = [each for each in candidates.starting_points if each in candidates][-1]
    kernel = provider_of(spec).bind(moe, tiles, environment())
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
    first = tiles_of_gemm(tiles, "w1_")
    return {
        "layer": json.loads(moe.today)["layer"],
        "tiles": tiles,
        "missing": [path.name for path in set(cache.glob("*/*.ttir")) - built],
        "lds_bytes": {
            e.name: e.metadata.shared for e in kernels if "matmul" in e.name or "gemm" in e.name
        },
        "estimate_bytes": space.lds_bytes(first, environment(), 1 if moe.has_fp8_tokens else 2),
    }


if __name__ == "__main__":
    vllm_experts.install(*sys.argv[1:3])
    watch_aiter()
    print(json.dumps(globals()[sys.argv[3]](*map(json.loads, sys.argv[4:]))))
