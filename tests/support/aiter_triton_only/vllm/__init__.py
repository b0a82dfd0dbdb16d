"""A vLLM whose 16-bit layer and MXFP4 experts call AITER's Triton kernels, as for gpt-oss.

It imports nothing of rocmtune's.
"""
