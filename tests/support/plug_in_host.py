"""Loads plug-ins as a server does, in a program that has no rocmtune, and runs one scene.

Kernels run in Triton's interpreter. A scene prints what it has found as JSON.
"""

import importlib
import importlib.metadata
import json
import sys
import types
from unittest import mock

import torch
import triton

sys.modules["rocmtune"] = None


def load_plug_ins():
    for each in importlib.metadata.entry_points(group="vllm.general_plugins"):
        each.load()()


def relative_error(ours, theirs):
    return float((ours.float() - theirs).norm() / theirs.norm())


def gemm():
    """Returns, for each way to ask for a product, its error and whether our kernel ran it."""
    load_plug_ins()
    if "rocmtune_plug_in.gemm" not in sys.modules:
        return "not attached"
    carrier, found = sys.modules["rocmtune_plug_in.gemm"], {}
    x, w, bias = (torch.randn(shape).half() for shape in ((16, 128), (64, 128), (64,)))
    out, linear = torch.empty(16, 64).half(), torch.nn.functional.linear
    right = x.float() @ w.float().t()
    calls = {
        "linear": (lambda: linear(x, w), right),
        "compiled": (lambda: torch.mm(x, w.t(), out=out), right),
        "bias": (lambda: linear(x, w, bias), right + bias),
        "one row": (lambda: linear(x[:1], w), right[:1]),
        "other size": (lambda: linear(x[:8], w), right[:8]),
        "other layout": (lambda: x @ w.t().contiguous(), right),
        "scaled": (lambda: torch.addmm(bias, x, w.t(), alpha=2), 2 * right + bias),
    }

    def run(name, call, expected):
        with mock.patch.object(carrier, "multiply", wraps=carrier.multiply) as spy:
            found[name] = relative_error(call(), expected), spy.called

    with carrier.intercepting("cpu"):
        for name, (call, expected) in calls.items():
            run(name, call, expected)
    run("after the capture", *calls["linear"])
    return found


def attention(source):
    """Runs a release's own launcher and kernels, and returns each step's error and its launches."""
    platform = mock.Mock(fp8_dtype=lambda: torch.float8_e4m3fn, num_compute_units=lambda *_: 8)
    for name in ("rocm", "xpu", "cuda", "device_capability", "device_capability_family"):
        setattr(platform, f"is_{name}", lambda *_: False)
    modes = ("NONE", "FP8_PER_TENSOR", "INT8_PER_TOKEN_HEAD", "FP8_PER_TOKEN_HEAD")
    quantisation = {name: n for n, name in enumerate((*modes, "INT4_PER_TOKEN_HEAD", "NVFP4"))}
    for name in ("vllm", "vllm.v1", "vllm.v1.attention", "vllm.v1.attention.ops"):
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__ = [f"{source}/{name.replace('.', '/')}"]
    sys.modules |= {
        "vllm.envs": mock.Mock(VLLM_BATCH_INVARIANT=False),
        "vllm.logger": mock.Mock(),
        "vllm.platforms": mock.Mock(current_platform=platform),
        "vllm.triton_utils": mock.Mock(triton=triton, tl=triton.language),
        "vllm.v1.kv_cache_interface": mock.Mock(KVQuantMode=mock.Mock(**quantisation)),
    }
    load_plug_ins()
    module = importlib.import_module("vllm.v1.attention.ops.triton_unified_attention")
    kernel = module.kernel_unified_attention.fn
    steps = {"prefill": [1, 1, 20], "decoding": [1, 1, 1], "far": [1, 60]}
    found = {}
    for name, new in steps.items():
        with mock.patch.object(kernel, "run", wraps=kernel.run) as spy:
            error = _attention_error(module, new)
        found[name] = error, [spy.call_args.kwargs[n] for n in ("BLOCK_M", "TILE_SIZE", "IS_3D")]
    return found


def _attention_error(module, new, heads=4, depth=32, context=80, segments=2):
    requests, lengths = len(new), torch.tensor(new)
    queries = torch.randn(sum(new), heads, depth).half()
    keys, values = torch.randn(2, requests * context // 16, 16, 1, depth).half()
    out, starts = torch.empty_like(queries), torch.cat([torch.zeros(1), lengths.cumsum(0)]).int()
    module.unified_attention(
        *(queries, keys, values, out, starts, max(new), torch.full((requests,), context).int()),
        *(context, depth**-0.5, True, (-1, -1), torch.arange(len(keys)).view(requests, -1).int()),
        *(0, None, None, None),
        seq_threshold_3D=3 if max(new) == 1 else None,
        num_par_softmax_segments=segments,
        softmax_segm_output=torch.empty(3, heads, segments, depth),
        softmax_segm_max=torch.empty(3, heads, segments),
        softmax_segm_expsum=torch.empty(3, heads, segments),
    )
    right = []
    for own, k, v in zip(
        queries.split(new), *(e.view(requests, context, depth) for e in (keys, values)), strict=True
    ):
        scores = own.float().transpose(0, 1) @ k.float().t() * depth**-0.5
        scores += torch.full(scores.shape[1:], -torch.inf).triu(1 + context - len(own))
        right.append((scores.softmax(-1) @ v.float()).transpose(0, 1))
    return relative_error(out, torch.cat(right))


class Graph:
    """A replay writes new experts into the tensor that the capture has made, as a GPU's does."""

    def capture_begin(self): ...
    def capture_end(self): ...
    def replay(self):
        self.chosen.copy_(torch.tensor([[0, 1], [0, 2], [0, 1], [-1, -1]]))


def routing():
    """Captures and replays a step, runs another without a graph, and waits to be asked."""

    class Router:
        def select_experts(self, hidden_states, router_logits):
            return None, router_logits.topk(2).indices

    sys.modules["torch.cuda.graphs"] = types.SimpleNamespace(CUDAGraph=Graph)
    name = "vllm.model_executor.layers.fused_moe.router.fused_moe_router"
    sys.modules[name] = types.SimpleNamespace(FusedMoERouter=Router)
    load_plug_ins()
    graph, scores = Graph(), torch.arange(8.0).expand(6, 8)
    graph.capture_begin()
    graph.chosen = Router().select_experts(None, scores[:4])[1]
    graph.capture_end()
    for _ in range(2):
        graph.replay()
        Router().select_experts(hidden_states=None, router_logits=scores)
        print("stepped", flush=True)
        sys.stdin.readline()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
