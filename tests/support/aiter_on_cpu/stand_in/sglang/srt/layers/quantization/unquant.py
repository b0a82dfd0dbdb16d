import torch
from aiter.tuned_gemm import tgemm


class UnquantizedLinearMethod:
    def process_weights_after_loading(self, layer):
        pass

    def apply(self, layer, x, bias=None):
        if len(x) > 4096:
            return torch.nn.functional.linear(x, layer.weight, bias)
        return tgemm.mm(x, layer.weight, bias, otype=x.dtype)
