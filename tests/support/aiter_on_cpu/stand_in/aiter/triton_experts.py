"""AITER's routing and its GEMMs of MXFP4 experts, in torch, for scales that are not swizzled."""

from types import SimpleNamespace

import torch

LAUNCHED = []
"""This collects the tiles of each GEMM, also by the names that the real kernels have for them."""
_FP4 = torch.tensor([sign * v for sign in (1, -1) for v in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def routing(logits, n_expts_act, *, sm_first=False):
    scores, experts = logits.float().topk(n_expts_act)
    experts, order = experts.flatten().sort(stable=True)
    rows = len(experts) // logits.shape[1]
    routes = SimpleNamespace(
        block_m=next((height for height in (16, 32, 64) if rows <= height), 128),
        gate_scal=scores.softmax(dim=-1).flatten()[order],
        experts=experts,
        n_expts_act=n_expts_act,
    )
    return routes, order, order.argsort()


def downcast_to_static_fp8(x, scale):
    return (x.float() / scale).to(torch.float8_e4m3fn)


def usual_tiles(m, n, k, routing_data):
    return {
        **{"block_m": routing_data.block_m, "block_n": 32, "block_k": 256 if n < k else 128},
        **{"num_warps": 4, "num_stages": 2, "group_m": 4, "xcd_swizzle": 8, "split_k": 1},
        **{"w_cache_modifier": ".cg", "waves_per_eu": 0, "matrix_instr_nonkdim": 16, "kpack": 1},
    }


def gemm_of(module):
    """Returns a GEMM that finds its lookup among that module's names at each call."""

    def gemm(
        x, w, x_scales, w_scales, x_static_scale=None, quant_static_scale=None, bias=None,
        routing_data=None, gather_indx=None, scatter_indx=None, gammas=None, swizzle_mx_scale=None,
        out_dtype=torch.bfloat16, apply_swiglu=False, alpha=1.0, limit=1.0, unpadded_N=None,
        unpadded_K=None, swiglu_add_residual=True, backend=None, gate_valid=None,
    ):  # fmt: skip
        assert swizzle_mx_scale is None and swiglu_add_residual
        n, k, routes = w.shape[-1], x.shape[-1], routing_data
        if routes.block_m == 16:
            n, k = unpadded_N or n, unpadded_K or k
        tiles = module["get_kernel_config_triton"](len(routes.experts), n, k, routes)
        assert tiles["block_m"] == routes.block_m and tiles["w_cache_modifier"] in (None, ".cg")
        constants = {name.upper(): value for name, value in tiles.items()}
        LAUNCHED.append(tiles | constants | {"N": n, "K": k})
        x = x.float() * (1 if x_static_scale is None else x_static_scale)
        x = x if gather_indx is None else x[gather_indx // routes.n_expts_act]
        y = torch.full((len(x), w.shape[-1]), torch.nan)
        for expert in routes.experts.unique().tolist():
            codes = torch.stack([w[expert] % 16, w[expert] // 16], dim=1).flatten(0, 1)
            scales = (w_scales[expert].float() - 127).exp2().repeat_interleave(32, dim=0)
            rows, weights = routes.experts == expert, _FP4[codes.long()] * scales
            y[rows, :n] = x[rows, :k] @ weights[:k, :n] + bias[expert, :n]
        if apply_swiglu:
            gate, linear = y[:, ::2].clamp(max=limit), y[:, 1::2].clamp(-limit, limit)
            y = gate * (alpha * gate).sigmoid() * (linear + 1)
        if scatter_indx is not None:
            y = (y * gammas[:, None])[scatter_indx.view(-1, routes.n_expts_act)].sum(dim=1)
        return (y if quant_static_scale is None else y / quant_static_scale).to(out_dtype)

    return gemm
