"""Tunes and exports the tiles of the fused-MoE Triton kernel of vLLM and SGLang."""
