import torch
from aiter import rmsnorm2d_fwd_with_add as fused_add_rms_norm


class RMSNorm(torch.nn.Module):
    def __init__(self, hidden_size, eps):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.ones(hidden_size)), eps

    def forward(self, x, residual):
        out, total = torch.empty_like(x), torch.empty_like(x)
        fused_add_rms_norm(out, x, residual, total, self.weight.data, self.eps)
        return out, total
