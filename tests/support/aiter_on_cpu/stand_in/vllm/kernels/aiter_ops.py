import torch


@torch.library.custom_op("vllm_aiter::fused_add_rms_norm", mutates_args=())
def fused_add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    from aiter import rmsnorm2d_fwd_with_add

    out, total = torch.empty_like(x), torch.empty_like(x)
    rmsnorm2d_fwd_with_add(out, x, residual, total, weight, eps)
    return out, total
