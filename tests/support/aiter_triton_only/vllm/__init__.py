"""A vLLM whose 16-bit layer calls AITER's Triton GEMM, as the real one does for gpt-oss."""
