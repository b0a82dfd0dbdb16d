"""Importing this module does the slow work that Triton needs before its first compilation."""

import contextlib

# A real fault shows again in the compilation, which reports it. Older releases lack the function.
with contextlib.suppress(Exception):
    from triton.runtime.cache import triton_key

    triton_key()
