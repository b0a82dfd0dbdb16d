"""The list of what rocmtune relies on in vLLM, SGLang, AITER and ATOM, and its check."""
