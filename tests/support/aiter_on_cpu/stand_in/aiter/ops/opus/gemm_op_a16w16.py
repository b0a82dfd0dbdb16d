from aiter.jit import core


def require_compiled(number):
    if number not in core.get_module("module_deepgemm_opus").KIDS:
        raise RuntimeError(f"kernel {number} is not compiled into module_deepgemm_opus")
