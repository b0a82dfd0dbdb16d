"""The backend of the fused-MoE Triton kernel of vLLM and SGLang."""
