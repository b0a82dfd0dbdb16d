import types

rocm_aiter_ops = types.SimpleNamespace(is_linear_enabled=lambda: True)
