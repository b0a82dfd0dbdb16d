"""Loads plug-ins as a server does, in a program that has no rocmtune, and runs one scene.

Kernels run in Triton's interpreter. A scene prints what it has found as JSON.
"""

import __future__

import ast
import importlib
import importlib.metadata
import itertools
import json
import sys
import types
from pathlib import Path
from unittest import mock

import torch
import triton

sys.modules["rocmtune"] = None


def load_plug_ins(group="vllm.general_plugins"):
    for each in importlib.metadata.entry_points(group=group):
        each.load()()


def skip_the_init_of(package, source):
    """Makes a package's modules importable without running any `__init__` above them."""
    for name in itertools.accumulate(package.split("."), "{}.{}".format):
        sys.modules[name] = module = types.ModuleType(name)
        module.__path__ = [f"{source}/{name.replace('.', '/')}"]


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
    skip_the_init_of("vllm.v1.attention.ops", source)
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
    by_request = (each.view(requests, context, depth) for each in (keys, values))
    return relative_error(out, _attended(queries, new, *by_request))


def _attended(queries, new, keys, values):
    """Returns causal attention over one KV head, whose last tokens are each request's new ones."""
    (_, context, depth), right = keys.shape, []
    for own, k, v in zip(queries.split(new), keys, values, strict=True):
        scores = own.float().transpose(0, 1) @ k.float().t() * depth**-0.5
        scores += torch.full(scores.shape[1:], -torch.inf).triu(1 + context - len(own))
        right.append((scores.softmax(-1) @ v.float()).transpose(0, 1))
    return torch.cat(right)


def sglang_attention(source, platform):
    """Runs SGLang's own launchers and kernels, and returns each step's error and its tiles."""
    skip_the_init_of("sglang.kernels.ops.attention", source)
    variables = mock.Mock()
    variables.SGLANG_ROCM_MUSE_DFLASH_SPLITKV.get.return_value = False
    sys.modules |= {
        "sglang.kernels.arch": mock.Mock(current_arch=lambda: mock.Mock(is_sm=lambda *_: False)),
        "sglang.srt.environ": mock.Mock(envs=variables),
        "sglang.srt.utils": mock.Mock(
            is_hip=lambda: platform == "rocm", is_gfx95_supported=bool, is_gfx1250_supported=bool
        ),
    }
    load_plug_ins("sglang.srt.plugins")
    prefill = importlib.import_module("sglang.kernels.ops.attention.extend_attention")
    decoding = sys.modules["sglang.kernels.ops.attention.decode_attention"]
    steps = {
        "prefill": (prefill._fwd_kernel, [1, 1, 20], {}),
        "far": (prefill._fwd_kernel, [1, 60], {}),
        "capped": (prefill._fwd_kernel, [1, 1, 20], {"logit_cap": 1e3}),
        "decoding": (decoding._fwd_grouped_kernel_stage1, [1, 1, 1], {}),
        "ungrouped": (decoding._fwd_kernel_stage1, [1, 1, 1], {"heads": 1}),
    }
    found = {}
    for name, (kernel, new, options) in steps.items():
        with mock.patch.object(kernel.fn, "run", wraps=kernel.fn.run) as spy:
            error = _sglang_error(decoding, prefill, new, **options)
        found[name] = error, [spy.call_args.kwargs.get(n) for n in ("BLOCK_M", "BLOCK_N")]
    return found


def _sglang_error(decoding, prefill, new, heads=4, depth=32, context=80, splits=2, **options):
    requests, lengths = len(new), torch.tensor([0, *new])
    queries = torch.randn(sum(new), heads, depth).half()
    keys, values = torch.randn(2, requests * context, 1, depth).half()
    out, slots = torch.empty_like(queries), torch.arange(requests * context).view(requests, context)
    if max(new) == 1:
        decoding.decode_attention_fwd(
            *(queries, keys, values, out, torch.arange(requests + 1) * context, slots.flatten()),
            *(torch.empty(requests, heads, splits, depth), torch.empty(requests, heads, splits)),
            *(torch.full((requests,), splits), splits, depth**-0.5, 1.0, 1.0),
        )
    else:
        is_new = torch.arange(context) >= context - lengths[1:, None]
        cached_starts = torch.arange(requests + 1) * context - lengths.cumsum(0)
        prefill.extend_attention_fwd(
            *(queries, keys[slots[is_new]], values[slots[is_new]], out, keys, values),
            *(
                lengths.cumsum(0),
                cached_starts,
                slots[~is_new],
                None,
                True,
                None,
                max(new),
                1.0,
                1.0,
            ),
            extend_seq_lens_cpu=new,
            **options,
        )
    by_request = (each.view(requests, context, depth) for each in (keys, values))
    return relative_error(out, _attended(queries, new, *by_request))


def _functions_in(path, namespace):
    """Defines a module's functions and methods in the namespace, without running the module."""
    found = [
        n for n in ast.walk(ast.parse(Path(path).read_text())) if isinstance(n, ast.FunctionDef)
    ]
    for function in found:
        function.decorator_list = []
    flags = __future__.annotations.compiler_flag
    exec(compile(ast.Module(found, []), path, "exec", flags), namespace)
    return namespace


class _OnAGpu(torch.Tensor):
    is_cuda = True


def norm(source):
    """Returns, for each of a release's own calls of AITER, its error and whether ours ran it."""

    def aiters(out, x, residual, total, weight, eps, gemma_norm=False):
        calls_of_aiter.append(1)
        whole = x.float() + residual
        out.copy_(torch.rms_norm(whole, weight.shape, weight.float() + gemma_norm, eps))
        total.copy_(whole)

    calls_of_aiter, found = [], {}
    sys.modules["aiter"] = types.SimpleNamespace(rmsnorm2d_fwd_with_add=aiters)
    if "sglang" in Path(source).name:
        sys.modules["sglang.srt.layers.layernorm"] = module = types.ModuleType("layernorm")
        vars(module).update(torch=torch, is_batch_invariant_mode_enabled=bool)
        module.fused_add_rms_norm = aiters
        forward = _functions_in(f"{source}/sglang/srt/layers/layernorm.py", vars(module))

        def call(x, residual, weight, eps):
            layer = mock.Mock(weight=weight, variance_epsilon=eps, _fused_pad_kernel=None)
            return forward["forward_aiter"](layer, x.as_subclass(_OnAGpu), residual)

        ways = {"plain": call}
        load_plug_ins("sglang.srt.plugins")
    else:
        functions = _functions_in(f"{source}/vllm/kernels/aiter_ops.py", {"torch": torch})
        ways = {"plain": functions["_rocm_aiter_rmsnorm2d_fwd_with_add_impl"]}
        if in_place := functions.get("_rocm_aiter_rmsnorm2d_fwd_with_add_inplace_impl"):
            ways["in place"] = lambda *given: in_place(*given) or given[:2]
            ways["gemma"] = lambda x, r, weight, eps: ways["plain"](x, r, weight - 1, eps, True)
        load_plug_ins()

    def run(name, call, tokens=16, width=96):
        x, residual, weight = (torch.randn(n, width).half() for n in (tokens, tokens, 1))
        total = x.float() + residual
        right = torch.stack([torch.rms_norm(total, [width], weight[0].float(), 0.5), total])
        calls_of_aiter.clear()
        error = relative_error(torch.stack(call(x, residual, weight[0], 0.5)), right)
        found[name] = error, not calls_of_aiter

    with sys.modules["rocmtune_plug_in.norm"].intercepting("cpu"):
        for name, call in ways.items():
            run(name, call)
        run("near", ways["plain"], tokens=19)
        run("far", ways["plain"], tokens=32)
        run("other width", ways["plain"], width=64)
    run("after the capture", ways["plain"])
    return found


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
