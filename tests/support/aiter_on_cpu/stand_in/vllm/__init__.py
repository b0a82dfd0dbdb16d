"""vLLM's linear layers on ROCm, reduced to their choice of kernel. It imports nothing of ours.

Its kernels are slow, as the stand-in for AITER's are, so that one of AITER's can win.
"""
