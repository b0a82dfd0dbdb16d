import os


class rocm_aiter_ops:
    @staticmethod
    def is_linear_enabled():
        return os.environ.get("VLLM_ROCM_USE_AITER") == "1"

    @staticmethod
    def is_shuffled_per_token_w8a8_gemm_tuned(N, K, q_dtype_w):
        from aiter.ops.gemm_op_a8w8 import AITER_CONFIGS, get_GEMM_config_with_quant_type

        table = AITER_CONFIGS.AITER_CONFIG_GEMM_A8W8_BPRESHUFFLE_FILE
        sizes = (2**exponent for exponent in range(19))
        return any(get_GEMM_config_with_quant_type(m, N, K, q_dtype_w, table) for m in sizes)

    @staticmethod
    def is_fp8bmm_enabled():
        return os.environ.get("VLLM_ROCM_USE_AITER_FP8BMM", "1") == "1"

    is_fp4bmm_enabled = is_mla_enabled = is_linear_enabled

    @staticmethod
    def is_triton_bf16_bmm_tuned(B, M, N, K):
        return N == 128

    @staticmethod
    def is_asm_fp4_gemm_tuned(n, k_bytes):
        return n == 256

    @staticmethod
    def is_triton_gemm_afp4wfp4_presh_ws_tuned(n, k_bytes):
        return True
