"""What rocmtune relies on in vLLM, SGLang, AITER and ATOM, and whether a copy of them has it."""
