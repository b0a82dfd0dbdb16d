import contextlib

VllmConfig = object
set_current_vllm_config = contextlib.nullcontext
