import types

current_platform = types.SimpleNamespace(is_cpu=lambda: False, is_rocm=lambda: True)
