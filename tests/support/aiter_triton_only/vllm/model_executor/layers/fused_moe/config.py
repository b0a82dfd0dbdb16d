from types import SimpleNamespace

FusedMoEConfig = SimpleNamespace
FusedMoEParallelConfig = SimpleNamespace(make_no_parallel=lambda: None)
RoutingMethodType = SimpleNamespace(Renormalize=None)


def mxfp4_w4a16_moe_quant_config(w1_scale, w2_scale, w1_bias, w2_bias, **activation):
    return SimpleNamespace(
        w1_precision=w1_scale, w2_precision=w2_scale, biases=(w1_bias, w2_bias), **activation
    )


def mxfp4_w4a8_moe_quant_config(w1_scale, w2_scale, *, w1_bias, w2_bias):
    return mxfp4_w4a16_moe_quant_config(w1_scale, w2_scale, w1_bias, w2_bias)
