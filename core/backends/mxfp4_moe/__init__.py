"""The backend of gpt-oss's MXFP4 experts, which vLLM runs on `_matmul_ogs` or on AITER."""
