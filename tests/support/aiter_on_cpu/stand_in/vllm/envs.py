import os

VLLM_ROCM_USE_AITER = os.environ.get("VLLM_ROCM_USE_AITER") == "1"
VLLM_ROCM_USE_AITER_RMSNORM = os.environ.get("VLLM_ROCM_USE_AITER_RMSNORM", "1") == "1"
