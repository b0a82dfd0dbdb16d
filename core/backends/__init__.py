"""Providers that drive the kernels of vLLM, SGLang, AITER and PyTorch, which load the winners."""
