import types

rocm_aiter_ops = types.SimpleNamespace(
    is_linear_enabled=lambda: True, is_fused_moe_enabled=lambda: True
)
