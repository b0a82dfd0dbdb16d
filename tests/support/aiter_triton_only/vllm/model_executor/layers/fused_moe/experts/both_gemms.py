from aiter.ops.triton.moe.moe_routing.routing import routing


def run(gemm, x, weights, scores, topk, quantisation, options):
    """Routes the tokens and calls one of AITER's kernels twice, each time with its own options."""
    routes, gather, scatter = routing(scores, topk)
    usual = (
        {"gather_indx": gather, "apply_swiglu": True},
        {"scatter_indx": scatter, "gammas": routes.gate_scal},
    )
    precisions = quantisation.w1_precision, quantisation.w2_precision
    for i, scales in enumerate(each.weight_scale.storage for each in precisions):
        x = gemm(
            *(x, weights[i].storage.data, None, scales.data),
            x_static_scale=precisions[i].input_scale,
            bias=quantisation.biases[i],
            routing_data=routes,
            swizzle_mx_scale=scales.layout.label,
            **usual[i] | options[i],
        )
    return x
