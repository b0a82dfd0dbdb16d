"""Tunes GPU kernels and LLM servers. The public Python API is `rocmtune.core.api`."""
