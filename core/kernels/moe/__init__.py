"""A fused mixture-of-experts layer with SwiGLU experts."""
