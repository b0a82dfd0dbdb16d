"""The MoE family computes a fused mixture-of-experts layer with SwiGLU experts."""
